"""Inductor's outputs and gradients against eager mode's, on seeded random layers."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import frugalconv as fc

ALGEBRAS = {"Complex": 2, "Quaternion": 4, "Octonion": 8, "Vectormap": 3, "PHM": 4}
KERNEL_SIZES = [(3, 1), (1, 3), (1, 1), (3, 3), (2, 3), (3,), (1,), (3, 1, 1), (1, 3, 1), (1, 2, 3)]
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def assert_compiled_matches_eager(layer, input):
    """The reference is float64, which does not go through oneDNN."""
    torch.compiler.reset()
    reference, float64_input = copy.deepcopy(layer).double(), input.double().requires_grad_()
    compiled = torch.compile(layer, fullgraph=True)
    expected, actual = reference(float64_input), compiled(input.requires_grad_())
    upstream = torch.randn_like(actual)
    expected_gradients = torch.autograd.grad(
        expected, [float64_input, *reference.parameters()], upstream.double()
    )
    actual_gradients = torch.autograd.grad(actual, [input, *layer.parameters()], upstream)
    assert_close(
        [actual, *actual_gradients], [expected, *expected_gradients], atol=1e-3, rtol=1e-3, check_dtype=False
    )
    with torch.no_grad():  # Inductor compiles a different graph for inference.
        assert_close(compiled(input), expected, atol=1e-3, rtol=1e-3, check_dtype=False)


def make_random_case(generator, prefix, multiple, kernel_size, groups, **options):
    """Return a layer and its input. Axes of size 1 are frequent, because their strides are ambiguous."""
    dims, channel_multiple = len(kernel_size), multiple * groups
    in_channels, out_channels = (channel_multiple * generator.choice([1, 2, 6]) for _ in range(2))
    stride, padding = generator.choice([(1, 0), (1, "same"), (2, 0), (2, 1)])
    layer = getattr(fc.nn, f"{prefix}Conv{dims}d")(
        in_channels, out_channels, kernel_size, stride, padding, groups=groups, **options
    )
    size = [length + generator.choice([0, 3, 5]) for length in kernel_size]
    input = torch.randn(generator.choice([1, 3, 3]), in_channels, *size)
    if dims in CHANNELS_LAST:
        formats = generator.choice(["weight", "input", "weight input", "weight input", ""])
        layer = layer.to(memory_format=CHANNELS_LAST[dims]) if "weight" in formats else layer
        input = input.to(memory_format=CHANNELS_LAST[dims]) if "input" in formats else input
    return layer, input


def test_grouped_channels_last_layer_with_unit_kernel_axis_matches_eager():
    torch.compiler.reset()
    layer = fc.nn.QuaternionConv2d(48, 48, (3, 1), groups=2).to(memory_format=torch.channels_last)
    input = torch.randn(3, 48, 8, 6)
    assert_close(torch.compile(layer, fullgraph=True)(input), layer(input), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_hypercomplex_layer_matches_eager(seed):
    generator = random.Random(seed)
    prefix, n = list(ALGEBRAS.items())[seed // 2 % len(ALGEBRAS)]
    kernel_size = KERNEL_SIZES[seed % 2 if seed < 10 else (seed + seed // 10) % len(KERNEL_SIZES)]
    groups = generator.choice([2, 3] if seed < 10 else [1, 2, 3])
    assert_compiled_matches_eager(*make_random_case(generator, prefix, n, kernel_size, groups, n=n))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_tropical_layer_matches_eager(seed):
    generator = random.Random(seed)
    prefix = ["Compound", "Parallel", "MinPlusSum", "MaxPlusMin"][seed % 4]
    kernel_size, groups = generator.choice(KERNEL_SIZES), generator.choice([1, 2])
    assert_compiled_matches_eager(*make_random_case(generator, prefix, 2, kernel_size, groups))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: fc.nn.AdderConv2d(16, 8, (3, 1), groups=2),
        lambda: fc.nn.RCNBlock(16, 3, 2),
        lambda: fc.nn.RCNBlock(16, (3, 1), norm=False),
        lambda: fc.nn.AxialAttention(16, 8, heads=2),
        lambda: fc.nn.QuaternionBatchNorm(16),
    ],
    ids=["adder", "rcn", "merged_rcn", "attention", "quaternion_norm"],
)
def test_other_layers_match_eager_in_channels_last(build_layer):
    layer, input = build_layer(), torch.randn(3, 16, 8, 6)
    assert_compiled_matches_eager(*(value.to(memory_format=torch.channels_last) for value in (layer, input)))
