"""Rules for torch's convolutions, linear layers and pooling."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv._torch_compat import convolve_onednn_packed, pack_onednn_weight
from frugalconv.families.common.folding import (
    compute_channel_affine,
    copy_with_parameters,
    has_channels_on_axis_1,
)
from frugalconv.families.registry import register_layer_rules, register_operator_cost_rule
from frugalconv.families.rules import Counts, FreezeContext, LayerRules, OperatorCall, scale_counts
from frugalconv.introspection.dense_layers import DENSE_TYPES, get_unsupported_reason, normalize_layer
from frugalconv.ops.window import make_window


def _count_dot_products(output: Tensor, length: int, has_bias: bool) -> Counts:
    additions = max(length - 1, 0) + int(has_bias)
    return scale_counts(output.numel(), multiplications=length, multiply_adds=length, additions=additions)


def _count_convolution(call: OperatorCall) -> Counts:
    input, weight, bias, _, _, _, is_transposed, *_ = call.args
    if not is_transposed:
        return _count_dot_products(call.output, weight[0].numel(), bias is not None)
    products = input.numel() * weight[0].numel()  # Every input element is multiplied by every tap.
    additions = max(products - call.output.numel(), 0)
    if bias is not None:
        additions += call.output.numel()
    return Counter(multiplications=products, multiply_adds=products, additions=additions)


def _count_matmul(call: OperatorCall) -> Counts:
    return _count_dot_products(call.output, call.args[0].shape[-1], has_bias=False)


def _count_addmm(call: OperatorCall) -> Counts:
    return _count_dot_products(call.output, call.args[1].shape[-1], has_bias=True)


class PackedConv2d(nn.Module):
    """A convolution whose weight is reordered for oneDNN once, instead of on every call."""

    def __init__(self, conv: nn.Conv2d, input_shape: torch.Size) -> None:
        super().__init__()
        padding = make_window(2, conv.kernel_size, conv.stride, conv.padding, conv.dilation).before
        self.geometry = list(padding), list(conv.stride), list(conv.dilation), conv.groups
        self.bias, self._input_shape = conv.bias, list(input_shape)
        self._pack_weight(conv.weight.detach())

    def _pack_weight(self, weight: Tensor) -> None:
        self._channels = weight.shape[1] * self.geometry[3]
        self._packed = pack_onednn_weight(weight, self.geometry, self._input_shape)

    @property
    def weight(self) -> Tensor:
        return self._packed.to_dense()

    def forward(self, input: Tensor) -> Tensor:
        is_image_batch = input.dim() == 4 and input.shape[1] == self._channels
        if is_image_batch and input.dtype == torch.float32 and input.numel():
            return convolve_onednn_packed(input, self._packed, self.bias, self.geometry)
        padding, stride, dilation, groups = self.geometry
        return torch.conv2d(input, self.weight, self.bias, stride, padding, dilation, groups)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack_weight(self._packed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if (key := f"{prefix}weight") in state:
            self._pack_weight(state.pop(key))
        super()._load_from_state_dict(state, prefix, *args)


def _can_pack_weight(conv: nn.Conv2d) -> bool:
    if not (
        torch.backends.mkldnn.is_available() and conv.weight.is_cpu and conv.weight.dtype == torch.float32
    ):
        return False
    has_symmetric_padding = conv.padding != "same" or all(length % 2 for length in conv.kernel_size)
    # With one input channel, oneDNN's strided channels-last convolutions can give wrong results.
    return has_symmetric_padding and conv.padding_mode == "zeros" and conv.in_channels > 1


def pack_dense_layer(layer: Any, context: FreezeContext) -> nn.Module:
    """Return a convolution or linear layer with its weight in the fastest layout."""
    if not (context.channels_last and isinstance(layer, nn.Conv2d)):
        return layer
    if len(context.input_shape) == 4 and _can_pack_weight(layer):
        return PackedConv2d(layer, context.input_shape)
    return copy_with_parameters(layer, weight=layer.weight.to(memory_format=torch.channels_last))


def _freeze_layer(layer: Any, norm: Any, context: FreezeContext) -> nn.Module:
    layer = normalize_layer(layer)
    if norm is not None:
        affine = compute_channel_affine(layer.weight, len(layer.weight), layer.bias, norm)
        layer = copy_with_parameters(layer, weight=affine.scale_weight(layer.weight), bias=affine.shift)
    return pack_dense_layer(layer, context)


def _supports_channels_last(conv: Any) -> bool:
    """Return False if a window can lie entirely in the padding, which can crash oneDNN."""
    if isinstance(conv.padding, str):
        return True
    conv = normalize_layer(conv)
    axes = zip(conv.padding, conv.kernel_size, conv.dilation, strict=True)
    return all(padding <= dilation * (length - 1) for padding, length, dilation in axes)


_RULES = LayerRules(
    freeze=_freeze_layer,
    can_freeze=lambda layer: get_unsupported_reason(layer) is None,
    can_fold_batch_norm=has_channels_on_axis_1,
)
register_layer_rules(DENSE_TYPES, _RULES)
register_layer_rules(
    [nn.Conv2d], replace(_RULES, prefers_channels_last=True, supports_channels_last=_supports_channels_last)
)
register_layer_rules([nn.AvgPool2d, nn.MaxPool2d], LayerRules(prefers_channels_last=True))
register_operator_cost_rule(["convolution", "_convolution"], _count_convolution)
register_operator_cost_rule(["mm", "bmm", "mv", "dot"], _count_matmul)
register_operator_cost_rule(["addmm", "baddbmm", "addmv"], _count_addmm)
