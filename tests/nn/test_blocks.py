"""Axial attention and the RCN block, against their formulas and with PyTorch's tools."""

import copy
import pickle
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc


def randomize_norms(layer):
    """Give the batch norms random parameters and statistics, so that none is close to the identity."""
    for norm in layer.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                tensor.data.normal_()
            norm.running_var.uniform_(0.5, 2)
    return layer


def run_forward_backward(layer, input, function=None):
    input = input.detach().requires_grad_()
    output = function(layer, input) if function else layer(input)
    leaves = [input, *layer.parameters()]
    return output, *torch.autograd.grad(output.float().sin().sum(), leaves)


def compute_attention_with_loops(layer, input):
    projected = layer.projection_norm(layer.projection(input))
    lines = projected.transpose(2, 3) if layer.axis == "height" else projected
    length, key_channels = lines.shape[3], layer.channels // layer.heads // 2
    query, key, value = lines.unflatten(1, (layer.heads, -1)).split(
        [key_channels, key_channels, 2 * key_channels], 2
    )
    table = layer.table if layer.span else F.interpolate(layer.table[None], 2 * length - 1, mode="linear")[0]
    query_table, key_table, value_table = table[:, :, None].split(
        [key_channels, key_channels, 2 * key_channels]
    )
    center, span = table.shape[1] // 2, min(layer.span or length, length)
    starts = [min(max(i - span // 2, 0), length - span) for i in range(length)]
    pairs = [(i, j) for i in range(length) for j in range(starts[i], starts[i] + span)]

    terms = [
        [query[..., i] * key[..., j] for i, j in pairs],
        [query[..., i] * query_table[:, center + i - j] for i, j in pairs],
        [key[..., j] * key_table[:, center + j - i] for i, j in pairs],
    ]
    logits = sum(
        norm(torch.stack(term, -1).sum(2).flatten(2))
        for norm, term in zip(layer.logit_norms, terms, strict=True)
    )
    weights = logits.unflatten(2, (-1, length, span)).softmax(-1)
    values, position_terms = torch.zeros_like(value), torch.zeros_like(value)
    for i, j in pairs:
        weight = weights[:, :, None, :, i, j - starts[i]]
        values[..., i] += weight * value[..., j]
        position_terms[..., i] += weight * value_table[:, center + i - j]
    output = layer.output_norms[0](values.flatten(1, 2)) + layer.output_norms[1](position_terms.flatten(1, 2))
    return output.transpose(2, 3) if layer.axis == "height" else output


@pytest.mark.parametrize("backend", [nullcontext, fc.reference_backend])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("axis", ["height", "width"])
@pytest.mark.parametrize(("size", "span"), [((5, 5), None), ((7, 3), None), ((6, 7), 3), ((3, 6), 4)])
def test_attention_matches_loop_reference(backend, training, axis, size, span):
    layer = randomize_norms(fc.nn.AxialAttention(12, 5, axis, 3, span, dtype=torch.float64)).train(training)
    layer_copy, input = copy.deepcopy(layer), torch.randn(2, 12, *size, dtype=torch.float64)
    with backend():
        assert_close(
            run_forward_backward(layer, input),
            run_forward_backward(layer_copy, input, compute_attention_with_loops),
        )
    assert_close(layer.state_dict(), layer_copy.state_dict())
    with torch.no_grad():
        assert_close(layer(input), compute_attention_with_loops(layer_copy, input))


@pytest.mark.parametrize(("channels", "heads", "span"), [(64, 4, None), (16, 8, 7), (24, 1, None)])
def test_attention_float32_kernels_match_float64_reference(channels, heads, span):
    layer = randomize_norms(fc.nn.AxialAttention(channels, 20, heads=heads, span=span))
    input = torch.randn(3, channels, 20, 37)
    with fc.reference_backend():
        expected = run_forward_backward(copy.deepcopy(layer).double(), input.double())
    for actual, expected_tensor in zip(run_forward_backward(layer, input), expected, strict=True):
        assert (actual - expected_tensor).norm() < 1e-3 * expected_tensor.norm() + 0.02


def test_attention_propagates_nan_only_along_its_axis():
    input = torch.randn(1, 16, 4, 5)
    input[0, 0, 1, 2] = torch.nan
    nan_mask = fc.nn.AxialAttention(16, 4).eval()(input).isnan()
    assert torch.equal(nan_mask, (torch.arange(5) == 2).expand_as(input))


@pytest.mark.parametrize(
    ("training", "kernel_size", "stride"), list(product([True, False], [1, 3, 4, 9], [1, 2]))
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_rcn_matches_formula(training, kernel_size, stride):
    def compute_formula(block, features):
        padding = (kernel_size - 1) // 2, kernel_size // 2
        for axis, conv, norm in zip((2, 3), block.convs, block.norms, strict=True):
            padded = F.pad(features, (0, 0, *padding) if axis == 2 else padding)
            taps = padded.unfold(axis, kernel_size, 1) * conv.weight.view(-1, 1, 1, kernel_size)
            features = features + norm(taps.sum(-1))
        return F.avg_pool2d(features, stride, ceil_mode=True)

    block = randomize_norms(fc.nn.RCNBlock(5, kernel_size, stride, dtype=torch.float64)).train(training)
    layer_copy, input = copy.deepcopy(block), torch.randn(2, 5, 7, 6, dtype=torch.float64)
    assert sum(parameter.numel() for parameter in block.parameters()) == (2 * kernel_size + 4) * 5
    assert_close(run_forward_backward(block, input), run_forward_backward(layer_copy, input, compute_formula))
    with torch.no_grad():
        assert_close(block(input), compute_formula(layer_copy, input))


@pytest.mark.parametrize(
    "geometry", [((3,), 2, 0), ((5, 3), (1, 3), (4, 0), 2), ((3, 3, 3), 2, 1), ((2, 2), 2, 0)]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_rcn_output_size_matches_conv(geometry):
    dims = len(geometry[0])
    input = torch.randn(2, 3, *(11, 8, 1)[:dims])
    assert (
        fc.nn.RCNBlock(3, *geometry)(input).shape == getattr(nn, f"Conv{dims}d")(3, 3, *geometry)(input).shape
    )


BLOCKS = {
    "rcn": lambda **options: fc.nn.RCNBlock(16, stride=2, **options),
    "attention": lambda **options: fc.nn.AxialAttention(16, 6, **options),
    "local attention": lambda **options: fc.nn.AxialAttention(16, 6, "width", span=3, **options),
}


@pytest.mark.parametrize("build_layer", BLOCKS.values(), ids=BLOCKS)
def test_block_accepts_unbatched_empty_meta_and_channels_last_input(build_layer):
    block, input = randomize_norms(build_layer()).eval(), torch.randn(2, 16, 6, 7)
    output = block(input)
    assert output.is_contiguous()
    assert_close(block(input[0]), output[0], rtol=1e-4, atol=1e-4)
    channels_last_output = block(input.to(memory_format=torch.channels_last))
    assert channels_last_output.is_contiguous(memory_format=torch.channels_last)
    assert_close(channels_last_output, output, rtol=1e-4, atol=1e-4)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert block(input[:0]).shape == (0, *output.shape[1:])
            assert build_layer(device="meta").eval()(input.to("meta")).shape == output.shape
            with torch.autocast("cpu", torch.bfloat16):
                assert (block(input) - output).norm() < 0.1 * output.norm()
    with pytest.raises(ValueError, match="input must have 16 channels"):
        block(input[:, :3])


@pytest.mark.parametrize("build_layer", BLOCKS.values(), ids=BLOCKS)
def test_block_supports_pickle_fx_export_and_compile(build_layer):
    model, input = (
        nn.Sequential(randomize_norms(build_layer())).double().eval(),
        torch.randn(3, 16, 6, 7).double(),
    )
    program = torch.export.export(model, (input[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for layer_copy in (
        pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace(model),
        program.module(),
        compiled,
    ):
        assert_close(layer_copy(input), model(input))
    assert_close(run_forward_backward(compiled.train(), input), run_forward_backward(model, input))


@pytest.mark.parametrize(
    ("build_layer", "message"),
    [
        (lambda: fc.nn.AxialAttention(24, 5), "the nearest valid counts are 16 and 32"),
        (lambda: fc.nn.AxialAttention(16, 5, "depth"), "axis must be"),
        (lambda: fc.nn.AxialAttention(16, 5, span=0), "span must be"),
        (lambda: fc.nn.RCNBlock(4, 0), "kernel_size must be"),
    ],
)
def test_block_rejects_invalid_arguments(build_layer, message):
    with pytest.raises(ValueError, match=message):
        build_layer()


def test_attention_kernels_reject_second_derivative():
    layer, input = fc.nn.AxialAttention(16, 5), torch.randn(2, 16, 5, 5)
    with pytest.raises(NotImplementedError, match="reference_backend"):
        torch.autograd.functional.hvp(lambda x: (x + layer(x)).square().sum(), input, input)


def test_submodule_hooks_are_called():
    input, calls = torch.randn(2, 16, 5, 4), []
    for layer, name in [(fc.nn.AxialAttention(16, 5), "projection"), (fc.nn.RCNBlock(16), "norms.0")]:
        expected = run_forward_backward(layer.double(), input.double())
        layer.get_submodule(name).register_full_backward_hook(lambda *_, name=name: calls.append(name))
        assert_close(run_forward_backward(layer, input.double()), expected)
    assert calls == ["projection", "norms.0"]


def test_rcn_accepts_bfloat16_and_rejects_undersized_input():
    volume = torch.randn(2, 4, 5, 5, 1, dtype=torch.bfloat16)
    assert fc.nn.RCNBlock(4, (3, 3, 3), 2, dtype=torch.bfloat16)(volume).shape == (2, 4, 3, 3, 1)
    with pytest.raises(ValueError, match="smaller than the kernel"):
        fc.nn.RCNBlock(4, 5, padding=0)(torch.randn(2, 4, 4, 4))
