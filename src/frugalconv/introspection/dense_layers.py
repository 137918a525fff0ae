"""Reading torch's convolutions and linear layers, which users may have subclassed or edited."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from frugalconv._torch_compat import CONV_FORWARD_METHOD, get_explicit_padding, has_hooks
from frugalconv.nn.pointwise import SubsamplingConv2d

CONV_TYPES = nn.Conv1d, nn.Conv2d, nn.Conv3d
DENSE_TYPES = *CONV_TYPES, nn.Linear


def get_unsupported_reason(layer: nn.Module) -> str | None:
    """Return the behaviour that replacing a convolution or linear layer would lose, or None."""
    base = next((base for base in (SubsamplingConv2d, *DENSE_TYPES) if isinstance(layer, base)), None)
    if base is None:
        return "it is a transposed convolution"
    if isinstance(layer.weight, nn.UninitializedParameter):
        return "it is a lazy layer that is not initialized"
    if parametrize.is_parametrized(layer) or not isinstance(layer.weight, nn.Parameter):
        return "its weight is parametrized or pruned"
    methods = ("forward", CONV_FORWARD_METHOD)
    if "forward" in vars(layer) or any(
        getattr(type(layer), name, None) is not getattr(base, name, None) for name in methods
    ):
        return f"{type(layer).__name__} overrides forward"
    if not isinstance(layer.bias, nn.Parameter | None):
        return "its bias is not a parameter"
    return "it has hooks" if has_hooks(layer) else None


def normalize_layer(layer: Any, weight_shape: Sequence[int] | None = None) -> Any:
    """Return a shallow copy of a convolution or linear layer whose attributes describe what it computes.

    Users prune weights and assign integers to `padding` by hand, and torch's `forward` accepts both.
    `weight_shape` is (out, in / groups, *kernel), for a layer whose `weight` does not have that shape.
    """
    normalized, shape = copy.copy(layer), tuple(weight_shape or layer.weight.shape)
    dims = len(shape) - 2
    if dims == 0:
        normalized.out_features, normalized.in_features = shape
        return normalized
    normalized.out_channels, normalized.in_channels = shape[0], shape[1] * layer.groups
    normalized.kernel_size = shape[2:]
    for name in ("stride", "padding", "dilation"):
        if not isinstance(value := getattr(layer, name), str):
            values = tuple(value) if isinstance(value, Sequence) else (value,)
            setattr(normalized, name, values * (dims // len(values)))
    if isinstance(layer, CONV_TYPES) and normalized.padding_mode != "zeros":
        # In these modes torch ignores `padding`, and uses the amounts that its constructor derived.
        amounts = tuple(get_explicit_padding(normalized)[::-1])
        normalized.padding = amounts[::2] if amounts[::2] == amounts[1::2] else "same"
    return normalized
