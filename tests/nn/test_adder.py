import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc

BACKENDS = pytest.mark.parametrize("backend", [nullcontext, fc.reference_backend])


@BACKENDS
@pytest.mark.parametrize("geometry", [{"padding": 1}, {"stride": 2, "dilation": (1, 2), "padding": (0, 3)}])
def test_output_and_gradients_match_addernet(backend, geometry):
    layer, input = fc.nn.AdderConv2d(3, 5, 3, **geometry), torch.randn(2, 3, 8, 9, requires_grad=True)
    with backend():
        output = layer(input)
    upstream = torch.randn_like(output)
    output.backward(upstream)

    with torch.no_grad():  # Shapes are (batch, out_channels, taps, positions).
        difference = F.unfold(input, 3, **geometry)[:, None] - layer.weight.flatten(1)[..., None]
        gradient = upstream.flatten(2)[:, :, None]
        assert_close(output.flatten(2), layer.bias[:, None] - difference.abs().sum(2))
        assert_close(layer.weight.grad.flatten(1), (gradient * difference).sum((0, 3)), rtol=1e-4, atol=1e-4)
        assert_close(input.grad, F.fold((gradient * -difference.clamp(-1, 1)).sum(1), (8, 9), 3, **geometry))


@BACKENDS
def test_nan_and_infinity_affect_only_their_windows(backend):
    layer, input = fc.nn.AdderConv1d(1, 2, 3), torch.randn(1, 1, 12)
    input[0, 0, 2], input[0, 0, 11] = math.nan, math.inf
    with backend():
        output = layer(input)[0]
    assert output[:, :3].isnan().all()
    assert output[:, 3:9].isfinite().all()
    assert output[:, 9].isneginf().all()


def test_jacrev_uses_the_surrogate_gradient():
    layer, input = fc.nn.AdderConv1d(1, 1, 1), torch.tensor([[0.25, -4.0]])
    nn.init.zeros_(layer.weight)
    assert_close(torch.func.jacrev(layer)(input).view(2, 2), torch.tensor([[-0.25, 0], [0, 1]]))


def test_scale_adder_gradients_rescales_only_adder_weights():
    model = nn.Sequential(fc.nn.AdderConv3d(2, 3, 2), nn.Conv3d(3, 1, 1))
    model(torch.randn(2, 2, 4, 4, 4)).square().sum().backward()
    adder_gradient, *other_gradients = (parameter.grad.clone() for parameter in model.parameters())
    fc.nn.scale_adder_gradients(model)
    expected = [adder_gradient / adder_gradient.norm() * 0.2 * math.sqrt(48), *other_gradients]
    assert_close([parameter.grad for parameter in model.parameters()], expected)
    model.zero_grad(set_to_none=False)
    fc.nn.scale_adder_gradients(model)
    assert not model[0].weight.grad.any()


def test_adder_rejects_neutral_padding():
    with pytest.raises(ValueError, match="padding_mode must be one of"):
        fc.nn.AdderConv2d(1, 1, 3, padding_mode="neutral")
