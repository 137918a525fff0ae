"""The layers' arguments, parameters and errors."""

import re
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import frugalconv as fc
from frugalconv.nn import functional

LAYERS = [
    name for name in fc.nn.__all__ if getattr(getattr(fc.nn, name), "__module__", "").endswith("tropical")
]


def test_all_tropical_layers_are_exported():
    mixed_prefixes = ["Compound", "Parallel"]
    prefixes = [
        f"{extreme}Plus{reduction}" for extreme in ("Min", "Max") for reduction in ("Sum", "Min", "Max")
    ]
    names = {f"{prefix}Conv{dims}d" for prefix in prefixes + mixed_prefixes for dims in (1, 2, 3)}
    names |= {
        f"{prefix}MinMaxPlusSumConv{dims}d{gain_count}p"
        for prefix, dims, gain_count in product(mixed_prefixes, (1, 2, 3), (1, 2))
    }
    assert set(LAYERS) == names


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_the_formula_in_its_name(name):
    dims = int(re.search(r"(\d)d", name)[1])
    layer = getattr(fc.nn, name)(3, 4, (1,) * (dims - 1) + (11,))
    assert not isinstance(layer, nn.modules.conv._ConvNd)
    input = torch.randn(3, *layer.kernel_size)  # One window.
    parameters = dict(layer.named_parameters())
    minimum = (input + parameters.get("min_weight", parameters.get("weight"))).flatten(2).amin(2)
    maximum = (input + parameters.get("max_weight", parameters.get("weight"))).flatten(2).amax(2)
    if name.startswith(("Compound", "Parallel")):
        max_gain = 1 - layer.min_gain if "1p" in name else layer.max_gain
        expected = (layer.min_gain * minimum + max_gain * maximum).sum(1)
    else:
        reduce = {"Sum": torch.sum, "Min": torch.amin, "Max": torch.amax}[name[7:10]]
        expected = reduce(minimum if name.startswith("Min") else maximum, 1)
    torch.testing.assert_close(layer(input).flatten(), expected + layer.bias)


@pytest.mark.parametrize("layer_class", [fc.nn.CompoundConv2d, fc.nn.ParallelConv2d])
@pytest.mark.parametrize(
    ("mix", "learned", "get_gains"),
    [
        ("free", {"min_gain", "max_gain"}, lambda layer: (layer.min_gain, layer.max_gain)),
        ("complementary", {"min_gain"}, lambda layer: (layer.min_gain, 1 - layer.min_gain)),
        ("shared", {"min_gain"}, lambda layer: (layer.min_gain, layer.min_gain)),
        ("opposite", {"min_gain"}, lambda layer: (layer.min_gain, -layer.min_gain)),
        ((1, -0.5), set(), lambda layer: (1, -0.5)),
    ],
)
def test_mix_selects_learned_and_tied_gains(layer_class, mix, learned, get_gains):
    layer, input = layer_class(1, 4, 3, bias=False, mix=mix), torch.randn(2, 1, 6, 6)
    assert {name for name in layer.state_dict() if "gain" in name} == learned
    weights = [getattr(layer, name) for name in layer.weight_names]
    minimum = functional.tropical_conv(input, weights[0], extreme="min")
    maximum = functional.tropical_conv(input, weights[-1], extreme="max")
    alpha, beta = (torch.as_tensor(gain).reshape(-1, 1, 1) for gain in get_gains(layer))
    outputs = layer(input), alpha * minimum + beta * maximum
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().mean(), list(layer.parameters())) for y in outputs)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 2},
        {"kernel_size": (2, 5), "padding": "same", "dilation": (3, 1), "groups": 2},
        {"kernel_size": [3, 3], "padding": "valid", "groups": 4, "bias": False},
        {"kernel_size": np.int64(3), "padding": (2, 1), "padding_mode": "reflect"},
        {"kernel_size": (2, 5), "padding": "same", "padding_mode": "replicate"},
        {"kernel_size": 3, "padding": 2, "stride": (1, 2), "padding_mode": "circular"},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_window_geometry_matches_nn_conv(options):
    """log Σ exp(t·(x + w)) / t tends to the maximum, and is an ordinary convolution of exponentials."""
    layer = fc.nn.MaxPlusMaxConv2d(4, 8, **options, dtype=torch.float64)
    conv = nn.Conv2d(4, 8, **options | {"bias": False}, dtype=torch.float64)
    input, scale = torch.rand(2, 4, 9, 8, dtype=torch.float64) + 1, 200
    conv.weight.data = (scale * layer.weight).exp()
    expected = conv((scale * input).exp()).log() / scale
    if layer.bias is not None:
        expected = expected + layer.bias[:, None, None]
    torch.testing.assert_close(layer(input), expected, rtol=0, atol=0.01)


def test_init_matches_nn_conv_with_normal_gains():
    torch.manual_seed(1)
    layer = fc.nn.CompoundConv2d(32, 64, 3)
    torch.manual_seed(1)
    conv = nn.Conv2d(32, 64, 3)
    torch.testing.assert_close((layer.weight, layer.bias), (conv.weight, conv.bias))
    for gain in (layer.min_gain, layer.max_gain):
        assert gain.std().item() == pytest.approx(1, abs=0.1)


def test_skip_init_builds_the_layer():
    assert nn.utils.skip_init(fc.nn.CompoundConv2d, 3, 4, 3).min_gain.shape == (4, 3)


def test_gain_accepts_any_scalar():
    input, weight = torch.randn(2, 5, 5), torch.randn(4, 2, 3, 3)
    expected = functional.compound_conv(input, weight, torch.full((4, 2), 0.5), 2)
    assert torch.equal(functional.compound_conv(input, weight, torch.tensor(0.5), np.float32(2)), expected)


def test_repr_lists_non_default_arguments():
    layer = fc.nn.ParallelConv2d(
        4, 8, 3, padding="same", groups=2, bias=False, padding_mode="neutral", mix=(1, 1)
    )
    assert repr(layer) == (
        "ParallelConv2d(4, 8, kernel_size=(3, 3), stride=(1, 1), padding='same', groups=2, "
        "padding_mode='neutral', bias=False, mix=(1.0, 1.0))"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_channels": 0}, "in_channels must be a positive integer"),
        ({"out_channels": 7, "groups": 2}, "out_channels must be a multiple of groups=2"),
        ({"groups": 0}, "groups must be a positive integer"),
        ({"kernel_size": (3, 3, 3)}, "kernel_size must be an integer of at least 1, or 2 of them"),
        ({"kernel_size": 2.5}, "kernel_size must be an integer"),
        ({"stride": 0}, "stride must be"),
        ({"dilation": (1, -1)}, "dilation must be"),
        ({"padding": -1}, "padding must be an integer of at least 0"),
        ({"padding": "full"}, "padding must be 'same', 'valid'"),
        ({"padding": "same", "stride": 2}, "needs stride=1"),
        ({"padding_mode": "mirror"}, "padding_mode must be one of .*reflect"),
        ({"mix": "both"}, "mix must be 'free'"),
        ({"mix": (1, 2, 3)}, "mix must be"),
        ({"mix": (1, float("nan"))}, "mix must be"),
        ({"dtype": torch.int32}, "dtype must be float32"),
    ],
)
def test_layer_rejects_invalid_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fc.nn.CompoundConv2d(**{"in_channels": 4, "out_channels": 8, "kernel_size": 3} | options)


def test_preset_rejects_another_mix():
    with pytest.raises(ValueError, match="always has mix='complementary'"):
        fc.nn.CompoundMinMaxPlusSumConv2d1p(1, 1, 3, mix="free")


@pytest.mark.parametrize(
    ("options", "input", "message"),
    [
        ({}, torch.zeros(1, 3, 8, 8), r"must have 4 channels.*got \(1, 3, 8, 8\)"),
        ({}, torch.zeros(8, 8), r"\(N, 4, H, W\) or \(4, H, W\)"),
        ({}, torch.zeros(1, 4, 2, 8), "too small"),
        ({}, torch.zeros(1, 4, 8, 8, dtype=torch.uint8), "input must be float32"),
        (
            {},
            torch.zeros(1, 4, 8, 8, dtype=torch.float64),
            "input is torch.float64 but weight is torch.float32",
        ),
        ({}, torch.zeros(1, 4, 8, 8, device="meta"), "input is on meta but weight is on cpu"),
        ({}, np.zeros((1, 4, 8, 8)), "input must be a tensor"),
        ({"padding": 3, "padding_mode": "neutral"}, torch.zeros(1, 4, 8, 8), "wholly in the padding"),
        ({"padding": 2, "padding_mode": "reflect"}, torch.zeros(1, 4, 2, 2), "too wide"),
    ],
)
def test_layer_rejects_invalid_input(options, input, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fc.nn.MinPlusSumConv2d(4, 8, 3, **options)(input)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: functional.tropical_conv(x, w, extreme="mean"), "extreme must be"),
        (lambda x, w: functional.tropical_conv(x, w, reduction="mean"), "reduction must be"),
        (lambda x, w: functional.tropical_conv(x, w[0, 0]), "weight must have shape"),
        (lambda x, w: functional.tropical_conv(x, None), "weight must be a tensor"),
        (
            lambda x, w: functional.tropical_conv(x, w, torch.zeros(3)),
            r"bias must be a tensor of shape \(4,\)",
        ),
        (lambda x, w: functional.compound_conv(x, w, torch.ones(2, 4), 1), r"min_gain must be .* \(4, 2\)"),
        (lambda x, w: functional.parallel_conv(x, w, w[:1], 1, 1), "max_weight must be"),
    ],
)
def test_functional_rejects_invalid_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(1, 2, 5, 5), torch.zeros(4, 2, 3, 3))
