"""The registered operator, under autograd and the torch.func transforms."""

import pytest
import torch
from torch.autograd import forward_ad

import frugalconv as fc
from tests.ops.parity import convolve_case, make_fixed_case, make_tensors


@pytest.mark.parametrize("form", ["minplus_max", "compound", "parallel"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_operators_pass_opcheck(form, channels_last):
    case = make_fixed_case(form, channels_last=channels_last, values="normal")
    tensors, output_gradient = make_tensors(case)
    leaves = [tensors.get(name) for name in ("input", "weight0", "weight1", "min_gain", "max_gain", "bias")]
    options = (form, *case.window[1:], 1, False, channels_last)
    torch.library.opcheck(
        torch.ops.frugalconv.tropical_conv_backward,
        (output_gradient, [leaf is not None for leaf in leaves], *leaves, *options),
    )
    for tensor in tensors.values():
        tensor.requires_grad_()
    report = torch.library.opcheck(torch.ops.frugalconv.tropical_conv, (*leaves, *options))
    assert set(report.values()) == {"SUCCESS"}


@pytest.fixture
def function_and_input():
    case = make_fixed_case("compound", size=(4, 4), values="normal", dtype=torch.float64)
    tensors, _ = make_tensors(case)
    return lambda input: convolve_case(case, tensors | {"input": input}), tensors["input"]


def test_second_derivative_requires_reference_backend(function_and_input):
    function, input = function_and_input
    input.requires_grad_()
    (gradient,) = torch.autograd.grad(function(input).square().sum(), input, create_graph=True)
    with pytest.raises(NotImplementedError, match="reference_backend"):
        gradient.square().sum().backward()
    with fc.reference_backend():
        assert torch.autograd.gradgradcheck(function, [input], fast_mode=True)


def _make_jvp(function):
    def compute_tangent(input):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(input, input.cos()))).tangent

    return compute_tangent


def _make_loss_gradient(function):
    return torch.func.grad(lambda input: function(input).square().sum())


@pytest.mark.parametrize(
    "transform",
    [
        _make_jvp,
        _make_loss_gradient,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda function: lambda input: torch.vmap(function)(input[:, None]),
        lambda function: lambda input: torch.vmap(_make_loss_gradient(function))(input[:, None]),
        lambda function: torch.compile(_make_loss_gradient(function), backend="aot_eager", fullgraph=True),
    ],
    ids=["forward mode", "grad", "jacrev", "jacfwd", "vmap", "per-sample gradients", "compiled grad"],
)
@pytest.mark.filterwarnings("error:There is a performance drop.*frugalconv", "ignore:.*unfold_backward")
def test_function_transforms_match_reference(function_and_input, transform):
    function, input = function_and_input
    actual = transform(function)(input)
    with fc.reference_backend():
        torch.testing.assert_close(actual, transform(function)(input))


def test_broadcast_output_gradient_matches_dense_gradient(function_and_input):
    function, input = function_and_input
    output = function(input.requires_grad_())
    broadcast = torch.autograd.grad(output.sum(), input, retain_graph=True)
    torch.testing.assert_close(broadcast, torch.autograd.grad(output, input, torch.ones_like(output)))
