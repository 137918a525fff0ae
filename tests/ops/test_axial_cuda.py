"""The attention kernels against the reference: on a GPU if there is one, or else in Triton's interpreter."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from tests.ops import test_rcn_cuda
from tests.ops.test_rcn_cuda import (
    DEVICE,
    assert_graph_replay_matches,
    assert_is_deterministic,
    assert_matches_reference,
    assert_second_derivative_matches,
    compile_steps,
    make_input,
    needs_gpu,
    randomize_norms,
    slow_without_gpu,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
launches = test_rcn_cuda.launches


def make_layer(*arguments, training=True, **options):
    return randomize_norms(fc.nn.AxialAttention(*arguments, **options, device=DEVICE)).train(training)


def test_layer_matches_reference(launches):
    output = assert_matches_reference(make_layer(18, 3, heads=3, span=2), make_input((1, 18, 3, 2)))["output"]
    assert output.is_contiguous()
    assert len(set(launches)) == len(launches) == 6


@slow_without_gpu
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("channels", "heads", "axis", "span", "size"),
    [
        (64, 8, "height", None, (7, 3)),
        (64, 8, "width", None, (1, 10)),  # The table is interpolated.
        (64, 8, "width", 4, (1, 11)),
        (64, 8, "height", 5, (7, 2)),
        (64, 8, "height", 9, (4, 3)),
        (64, 8, "width", 1, (3, 2)),
        (64, 8, "height", None, (1, 5)),
        (2, 1, "width", 3, (3, 9)),
        (120, 10, "height", None, (7, 1)),
        (128, 2, "width", None, (2, 7)),
        (256, 1, "height", 2, (3, 2)),
    ],
)
def test_geometries(launches, training, channels, heads, axis, span, size):
    layer = make_layer(channels, 7, axis, heads, span, training=training)
    input = make_input((2, channels, *size), channels_last=training)
    output = assert_matches_reference(layer, input)["output"]
    assert "differentiate_table" in launches
    with torch.no_grad():
        assert_close(layer(input), output)


@slow_without_gpu
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, torch.bfloat16), (torch.float16, None)])
def test_half_types(launches, dtype, autocast):
    layer = fc.nn.AxialAttention(64, 6, device=DEVICE, dtype=dtype)
    results = assert_matches_reference(layer, make_input((2, 64, 6, 4), True, dtype), autocast)
    assert results["output"].dtype == (autocast or dtype)
    assert "attend" in launches


@slow_without_gpu
def test_nan_stays_in_its_line():
    input = make_input((1, 64, 4, 5))
    input[0, 0, 1, 2] = torch.nan
    is_nan = make_layer(64, 4, training=False)(input).isnan().cpu()
    assert torch.equal(is_nan, (torch.arange(5) == 2).expand_as(is_nan))


@slow_without_gpu
@pytest.mark.parametrize(("axis", "training"), [("height", True), ("width", False)])
def test_second_derivative(axis, training):
    assert_second_derivative_matches(make_layer(64, 4, axis, training=training), make_input((2, 64, 4, 3)))


@pytest.mark.parametrize(
    "modify",
    [
        lambda layer: layer.logit_norms[2].register_forward_hook(lambda *_: None),
        lambda layer: layer.logit_norms.__setitem__(0, nn.SyncBatchNorm(2)),
        lambda layer: layer.logit_norms[1].eval(),
    ],
)
def test_modified_logit_norms_use_no_triton_kernel(launches, monkeypatch, modify):
    monkeypatch.setattr("frugalconv.ops.backend.is_eager_cpu_tensor", lambda tensor: False)
    layer = make_layer(8, 3, heads=2)
    modify(layer)
    assert_matches_reference(layer.to(DEVICE), make_input((2, 8, 3, 4)))
    assert launches == []


@needs_gpu
@pytest.mark.parametrize(("axis", "span"), [("height", None), ("width", 7)])
def test_graph_replay_and_determinism(axis, span):
    layer, input = make_layer(64, 40, axis, span=span), make_input((3, 64, 40, 40), channels_last=True)
    assert_matches_reference(layer, input)
    assert_graph_replay_matches(layer, input)
    assert_is_deterministic(layer, input)


@pytest.mark.slow
def test_many_kernels_compile(python):
    source = """
for channels, heads in [(2, 1), (120, 10), (128, 8), (512, 8), (256, 1)]:
    step(fc.nn.AxialAttention(channels, 4, heads=heads), 2, channels, 4, 4)
"""
    launch_count, _ = compile_steps(python, source)
    assert launch_count == 30
