"""The grouped scheme and the selection by time: on a GPU if there is one, or else in Triton's interpreter."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import frugalconv as fc
from frugalconv.ops.hypercomplex import autotune, dispatch
from tests.ops import test_rcn_cuda
from tests.ops.test_rcn_cuda import (
    DEVICE,
    HAS_GPU,
    assert_graph_replay_matches,
    assert_matches_reference,
    assert_second_derivative_matches,
    compile_steps,
    make_input,
    needs_gpu,
    run_reference_step,
    run_step,
    slow_without_gpu,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
launches = test_rcn_cuda.launches


@pytest.fixture(autouse=True)
def _autotune_small_layers(monkeypatch):
    monkeypatch.setattr(dispatch, "_AUTOTUNE_MIN_COST", 0)
    monkeypatch.setattr(dispatch, "_list_gpu_algorithms", dispatch._list_gpu_algorithms.__wrapped__)
    monkeypatch.setattr(autotune, "_selections", {})
    if not HAS_GPU:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture
def force_gpu_algorithm(monkeypatch):
    return lambda method: monkeypatch.setattr(dispatch, "_list_gpu_algorithms", lambda *_: (method,))


@pytest.fixture
def durations(monkeypatch):
    """A list of the seconds that the next measurements report. Each measurement removes the first."""
    queue = []

    def measure_seconds(task):
        task()
        return queue.pop(0)

    monkeypatch.setattr(autotune, "_measure_seconds", measure_seconds)
    return queue


def make_small_case():
    return fc.nn.ComplexConv1d(4, 4, 1, device=DEVICE), make_input((2, 4, 4))


def test_grouped_scheme_matches_reference(launches, force_gpu_algorithm):
    force_gpu_algorithm("grouped")
    layer = fc.nn.QuaternionConv2d(12, 8, (3, 2), padding="same", device=DEVICE)
    output = assert_matches_reference(layer, make_input((2, 12, 3, 5), channels_last=True))["output"]
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert launches == ["combine_components"] * 6


@slow_without_gpu
@pytest.mark.parametrize("n", [2, 4, 8, 16])
@pytest.mark.parametrize("dims", [0, 1, 2, 3])
def test_algebras_and_dimensions(force_gpu_algorithm, n, dims):
    force_gpu_algorithm("grouped")
    if dims == 0:
        layer = fc.nn.HypercomplexLinear(4 * n, 12 * n, algebra=n, device=DEVICE)
    else:
        layer_type = getattr(fc.nn, f"HypercomplexConv{dims}d")
        layer = layer_type(4 * n, 12 * n, 3, 2, 2, 2, algebra=n, device=DEVICE)
    layer.bias.data.normal_()
    assert_matches_reference(layer, make_input((3, 4 * n, *(5, 4, 3)[:dims]), channels_last=dims == 3))


@slow_without_gpu
@pytest.mark.parametrize("n", [2, 4, 8])
def test_bfloat16_error_is_close_to_that_of_dense_weights(force_gpu_algorithm, n):
    layer = fc.nn.HypercomplexConv2d(8 * n, 8 * n, 3, algebra=n, device=DEVICE)
    input = make_input((4, 8 * n, 6, 6), channels_last=True)
    expected, errors = run_reference_step(layer, input), {}
    for method in ("expanded", "grouped"):
        force_gpu_algorithm(method)
        actual = run_step(layer, input, torch.bfloat16)
        assert actual["output"].dtype == torch.bfloat16
        errors[method] = [(actual[name].cpu() - expected[name]).norm() for name in ("output", "weight.grad")]
    # The interpreter converts to bfloat16 by truncation, which doubles the rounding error.
    assert (torch.tensor(errors["grouped"]) / torch.tensor(errors["expanded"])).max() < (2 if HAS_GPU else 7)


@slow_without_gpu
def test_second_derivative_and_batched_gradients(force_gpu_algorithm):
    force_gpu_algorithm("grouped")
    layer, input = make_small_case()
    assert_second_derivative_matches(layer, input)
    jacobian = torch.autograd.functional.jacobian(layer, input, vectorize=True)
    with fc.reference_backend():
        assert_close(jacobian, torch.autograd.functional.jacobian(layer, input))


@pytest.mark.parametrize(("grouped_seconds", "launch_count"), [(0.95, 0), (0.8, 3)])
def test_selection_is_measured_once_and_favors_dense_weights(
    launches, durations, grouped_seconds, launch_count
):
    layer, input = make_small_case()
    durations += 1.0, grouped_seconds
    with torch.no_grad():
        expected = layer(input)
        assert durations == []
        launches.clear()
        assert_close(layer(input), expected)
    assert len(launches) == launch_count


def test_measurement_has_no_side_effects(durations):
    (layer, input), hook_calls = make_small_case(), []
    layer.weight.register_hook(hook_calls.append)
    durations += 1.0, 2.0, 1.0, 0.5
    get_rng_state = torch.cuda.get_rng_state if HAS_GPU else torch.get_rng_state
    state = get_rng_state()
    with torch.no_grad():
        layer(input)
    output = checkpoint(layer, input, use_reentrant=False)  # Another gradient mode is measured again.
    assert (durations, hook_calls, layer.weight.grad) == ([], [], None)
    assert torch.equal(get_rng_state(), state)
    output.sum().backward()
    assert len(hook_calls) == 1


@pytest.mark.parametrize("condition", ["capture", "deterministic", "float16", "vmap"])
def test_dense_weights_are_used_without_measurement(launches, durations, monkeypatch, condition):
    layer, input = make_small_case()
    durations += 1.0, 0.5
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: condition == "capture")
    torch.use_deterministic_algorithms(condition == "deterministic")
    with torch.autocast(DEVICE, torch.float16, enabled=condition == "float16"):
        (torch.func.vmap(layer) if condition == "vmap" else layer)(input)
    assert (durations, launches, autotune._selections) == ([1.0, 0.5], [], {})


def test_out_of_memory_during_measurement_selects_another_method(durations, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(dispatch.grouped_conv, "convolve", raise_out_of_memory)
    durations.append(1.0)
    assert_matches_reference(*make_small_case())
    assert list(autotune._selections.values()) == ["expanded"]


@needs_gpu
@pytest.mark.parametrize("forces_grouped", [False, True])
def test_graph_replay(force_gpu_algorithm, forces_grouped):
    if forces_grouped:
        force_gpu_algorithm("grouped")
    layer = fc.nn.QuaternionConv2d(64, 64, 3, device=DEVICE)
    assert_graph_replay_matches(layer, make_input((4, 64, 8, 8), channels_last=True))
    assert len(autotune._selections) == (0 if forces_grouped else 1)


@pytest.mark.slow
def test_kernel_compiles_once_for_all_batch_sizes(python):
    source = """
from frugalconv.ops.hypercomplex import dispatch
dispatch._list_gpu_algorithms = lambda *_: ("grouped",)
for batch in (1, 2, 16):
    step(fc.nn.QuaternionConv1d(16, 16, 1), batch, 16, 4)
"""
    assert compile_steps(python, source) == (18, 6)
