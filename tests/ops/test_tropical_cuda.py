"""The Triton kernels against the reference: on a GPU if there is one, or else in Triton's interpreter."""

import copy

import pytest
import torch

import frugalconv as fc
from tests.ops.parity import (
    TROPICAL_FORMS,
    assert_matches_reference,
    convolve_case,
    make_fixed_case,
    make_random_adder_case,
    make_random_case,
    make_tensors,
    run_case,
)

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.usefixtures("triton_backend"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about the interpreter's NaN.
]

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
DEPTHWISE = {"groups": 5, "group_in": 1, "group_out": 1, "size": (3, 4)}


def list_seeds(quick_count, count):
    """Seeds from `quick_count` on are slow tests in the interpreter."""
    marks = [] if HAS_GPU else [pytest.mark.slow]
    return [*range(quick_count), *(pytest.param(seed, marks=marks) for seed in range(quick_count, count))]


def check_random_case(seed, **options):
    torch.use_deterministic_algorithms(seed % 3 == 0)
    assert_matches_reference(make_random_case(seed, scale=int(HAS_GPU), **options), DEVICE)


@pytest.mark.parametrize("seed", list_seeds(16, 30))
def test_random_geometries(seed):
    check_random_case(seed)


@pytest.mark.parametrize("seed", range(12))
def test_nan_and_infinities(seed):
    check_random_case(seed, values=["special"], kernels=[(3, 3), (2, 5)])


@pytest.mark.parametrize(
    "seed", [*list_seeds(8, 14), *(pytest.param(n, marks=pytest.mark.slow) for n in range(14, 120))]
)
def test_adder(seed):
    assert_matches_reference(make_random_adder_case(seed, scale=int(HAS_GPU)), DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1300))
def test_geometry_sweep(seed):
    check_random_case(seed, values=["ties", "normal", "special"])


@pytest.mark.parametrize("form", TROPICAL_FORMS)
def test_every_form(form):
    for values, seed in [("ties", 0), ("special", 1), ("special", 2)]:
        assert_matches_reference(make_fixed_case(form, values=values, seed=seed), DEVICE)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [5, 32])
def test_depthwise(channels_last, groups):
    options = DEPTHWISE | {"groups": groups, "batch": 1 + channels_last}
    assert_matches_reference(make_fixed_case("compound", channels_last=channels_last, **options), DEVICE)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("programs", [1, 20])
def test_programs_with_several_images_and_column_tiles(monkeypatch, programs, deterministic):
    monkeypatch.setattr("frugalconv.ops.tropical.cuda.schedule.TARGET_PROGRAM_COUNT", programs)
    torch.use_deterministic_algorithms(deterministic)
    case = make_fixed_case(
        "compound", size=(49,), kernel=2, padding="same", batch=10, group_in=2, group_out=9
    )
    assert_matches_reference(case, DEVICE)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("form", ["compound", "minplus_max", "adder"])
def test_input_channels_in_unequal_splits(monkeypatch, form, channels_last):
    monkeypatch.setattr("frugalconv.ops.tropical.cuda.schedule.MIN_SPLIT_CHANNELS", 2)
    sizes = {"size": (2, 3), "groups": 2, "group_in": 5, "group_out": 3}
    assert_matches_reference(make_fixed_case(form, channels_last=channels_last, **sizes), DEVICE)


@pytest.mark.parametrize(
    ("form", "gradient_name"),
    [
        *(("parallel", name) for name in ("input", "weight1", "min_gain", "bias")),
        ("maxplus_min", "input"),
        ("maxplus_min", "weight0"),
    ],
)
def test_single_gradient(form, gradient_name):
    assert_matches_reference(make_fixed_case(form), DEVICE, gradient_names=[gradient_name])


@pytest.mark.parametrize("form", ["compound", "minplus_max", "adder"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(form, dtype):
    assert_matches_reference(make_fixed_case(form, input_dtype=dtype), DEVICE)


@pytest.mark.parametrize("form", ["compound", "minplus_max"])
def test_gradcheck(form):
    case = make_fixed_case(form, size=(5,), group_in=2, group_out=2, values="normal", dtype=torch.float64)
    tensors, _ = make_tensors(case, DEVICE)
    assert torch.autograd.gradcheck(
        lambda *args: convolve_case(case, dict(zip(tensors, args, strict=True))),
        [tensor.requires_grad_() for tensor in tensors.values()],
        fast_mode=True,
        nondet_tol=1e-12,
    )


@pytest.mark.parametrize("shape", [(5, 1, 2**29 + 8), (1, 5, 2**29 + 8)], ids=["images", "channels"])
@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_offsets_past_two_to_the_31(shape, reduction):
    """Only the first two elements of a row are read, so on a CPU the rest is never given memory."""
    if HAS_GPU and torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB")
    input = torch.empty(shape, dtype=torch.float16, device=DEVICE)
    input[..., :2] = torch.arange(10.0).view(*shape[:2], 2)
    weight = torch.zeros(2, shape[1], 2, device=DEVICE, requires_grad=True)
    step_results = []
    for source in (input, input[..., :2].clone()):
        leaves = [weight, source.requires_grad_()] if HAS_GPU else [weight]
        output = fc.nn.functional.tropical_conv(
            source, weight, stride=2**30, extreme="max", reduction=reduction
        )
        gradients = torch.autograd.grad(output, leaves, output.detach())
        step_results.append([output, *(gradient[..., :2] for gradient in gradients)])
    torch.testing.assert_close(*step_results)


@needs_gpu
@pytest.mark.parametrize("form", ["compound", "minplus_max"])
@pytest.mark.parametrize("options", [{"group_in": 32, "group_out": 48}, DEPTHWISE | {"channels_last": True}])
def test_deterministic_mode_is_bitwise_reproducible(form, options):
    torch.use_deterministic_algorithms(True)
    case = make_fixed_case(form, **options | {"size": (30, 30), "batch": 32, "values": "normal"})
    first = run_case(case, DEVICE)
    for _ in range(5):
        torch.testing.assert_close(run_case(case, DEVICE), first, rtol=0, atol=0)


def run_step(layer, input):
    output = layer(input.requires_grad_())
    return output, *torch.autograd.grad(output, [input, *layer.parameters()], output.detach().sign())


def assert_same_step(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3, check_device=False)


@pytest.fixture
def layer():
    return fc.nn.CompoundConv2d(3, 4, 3, padding=1, device=DEVICE)


@pytest.fixture
def input():
    return torch.randn(2, 3, 6, 7, device=DEVICE)


def test_autocast(layer, input):
    with torch.autocast(DEVICE, torch.float16):
        output, *gradients = run_step(layer, input)
    torch.testing.assert_close(output, layer(input.half().float()).half())
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


def test_compile(layer, input):
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    assert_same_step(run_step(compiled, input), run_step(layer, input))


def test_empty_batch(layer, input):
    assert not any(tensor.any() for tensor in run_step(layer, input[:0]))


@needs_gpu
def test_side_stream_and_cuda_graph(layer, input):
    expected = run_step(copy.deepcopy(layer), input.clone())
    delayed_input, stream = torch.zeros_like(input), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A kernel launched on the default stream would read zeros.
        actual = [tensor.detach() for tensor in run_step(layer, delayed_input.copy_(input))]
    stream.synchronize()
    assert_same_step(actual, expected)

    graph, captured = torch.cuda.CUDAGraph(), torch.zeros_like(input)
    with torch.cuda.graph(graph):
        replayed = run_step(layer, captured)
    captured.detach().copy_(input)
    for _ in range(2):
        graph.replay()
    assert_same_step(replayed, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu(layer, input):
    assert_same_step(run_step(copy.deepcopy(layer).to("cuda:1"), input.to("cuda:1")), run_step(layer, input))
