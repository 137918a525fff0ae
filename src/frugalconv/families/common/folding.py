"""A batch norm as a per-channel scale and shift, for the families' `freeze` rules."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frugalconv._torch_compat import has_hooks
from frugalconv.introspection.dense_layers import DENSE_TYPES

_BATCH_NORM_TYPES = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class ChannelAffine(NamedTuple):
    """`output * scale + shift`, with one value per output channel."""

    scale: Tensor
    shift: Tensor

    def scale_weight(self, weight: Tensor) -> Tensor:
        """Multiply `weight`, of shape (out_channels, ...), by `scale`."""
        return weight * self.scale.view(-1, *[1] * (weight.dim() - 1))


def is_foldable_batch_norm(norm: Any) -> bool:
    if type(norm) not in _BATCH_NORM_TYPES or has_hooks(norm) or "forward" in vars(norm):
        return False
    # An overridden `train` method may keep a norm in training mode after `eval()`.
    return norm.running_var is not None and not norm.training


def get_spatial_dims(layer: Any) -> int:
    return layer.weight.dim() - 2 if isinstance(layer, DENSE_TYPES) else getattr(layer, "dims", 0)


def has_channels_on_axis_1(layer: Any, input_shape: torch.Size) -> bool:
    """Return whether a batch norm after a convolution or linear layer normalizes its output channels."""
    return len(input_shape) == get_spatial_dims(layer) + 2


def compute_channel_affine(weight: Tensor, channels: int, bias: Tensor | None, norm: Any) -> ChannelAffine:
    """Combine a layer's `bias` and the following `norm`, in the dtype of `weight`. Either may be None."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    scale = torch.ones(channels, dtype=dtype, device=weight.device)
    shift = torch.zeros_like(scale) if bias is None else bias.to(dtype)
    if norm is not None:
        scale = (norm.running_var.to(dtype) + norm.eps).rsqrt()
        if norm.weight is not None:
            scale = norm.weight * scale
        shift = (shift - norm.running_mean) * scale + (0 if norm.bias is None else norm.bias)
    return ChannelAffine(scale.to(weight.dtype), shift.to(weight.dtype))


def copy_with_parameters(layer: nn.Module, **tensors: Tensor) -> Any:
    """Return a copy with the named parameters replaced, so that layers that share them are unaffected."""
    duplicate = copy.deepcopy(layer, {id(parameter): parameter for parameter in layer.parameters()})
    for name, tensor in tensors.items():
        setattr(duplicate, name, nn.Parameter(tensor, requires_grad=False))
    return duplicate


class ScaledLayer(nn.Module):
    """A layer whose parameters cannot absorb a batch norm, followed by that norm as one multiply-add."""

    def __init__(self, layer: nn.Module, affine: ChannelAffine) -> None:
        super().__init__()
        self.layer = layer
        shape = -1, *[1] * get_spatial_dims(layer)
        self.scale, self.shift = (nn.Buffer(tensor.view(shape)) for tensor in affine)

    def forward(self, input: Tensor) -> Tensor:
        output = self.layer(input)
        return torch.addcmul(self.shift, output, self.scale, out=output)


def append_batch_norm(layer: Any, norm: Any) -> nn.Module:
    """Return `layer` followed by `norm` as one multiply-add, or `layer` itself if `norm` is None."""
    if norm is None:
        return layer
    return ScaledLayer(layer, compute_channel_affine(layer.weight, len(norm.running_var), None, norm))
