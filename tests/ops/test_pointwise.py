"""Narrow, strided 1×1 convolutions in channels-last, whose weight gradient oneDNN computes incorrectly."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.models.layers import REAL_CONV
from frugalconv.nn.pointwise import is_unsafe_in_channels_last
from frugalconv.runs.config import ModelConfig
from frugalconv.runs.model_building import set_memory_format


@pytest.mark.parametrize("build_layer", [REAL_CONV, fc.nn.QuaternionConv2d, fc.nn.ComplexConv2d])
@pytest.mark.parametrize("in_channels", [4, 12])
def test_weight_gradient_matches_float64(build_layer, in_channels):
    layer, input = build_layer(in_channels, 8, 1, 2), torch.randn(8, in_channels, 32, 32)
    reference = copy.deepcopy(layer).double()
    reference(input.double()).square().mean().backward()
    layer.to(memory_format=torch.channels_last)(input).square().mean().backward()
    assert_close(layer.weight.grad, reference.weight.grad.float())


def test_subsampling_layer_equals_conv2d_and_is_converted():
    layer, input = REAL_CONV(4, 8, 1, 2), torch.randn(2, 4, 7, 8)
    assert_close(layer(input), nn.functional.conv2d(input, layer.weight, stride=2))
    assert fc.convert(layer, "quaternion").stride == (2, 2)


def test_third_party_model_with_unsafe_layer_stays_contiguous():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 1, 2))
    assert is_unsafe_in_channels_last(model[1])
    set_memory_format(
        model, ModelConfig(name="timm/example", in_shape=(3, 8, 8), options={}, conversion=None)
    )
    assert model[0].weight.is_contiguous()
