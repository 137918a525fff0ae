"""Building a layer with the arguments of the `nn.Conv` or `nn.Linear` that it replaces."""

from functools import partial
from typing import Any

from torch import nn

import frugalconv.nn
from frugalconv.families.registry import register_conversion
from frugalconv.introspection.dense_layers import CONV_TYPES

_LINEAR_ARGUMENTS = "in_features", "out_features"
_CONV_ARGUMENTS = (
    *("in_channels", "out_channels", "kernel_size"),
    *("stride", "padding", "dilation", "groups", "padding_mode"),
)


def get_factory_kwargs(layer: Any) -> dict[str, Any]:
    return {"device": layer.weight.device, "dtype": layer.weight.dtype}


def build_matching_layer(class_prefix: str, layer: Any, **options: Any) -> Any:
    """Return the `fc.nn` layer whose name starts with `class_prefix`, with the shape and bias of `layer`."""
    is_linear = isinstance(layer, nn.Linear)
    class_name = f"{class_prefix}Linear" if is_linear else f"{class_prefix}Conv{len(layer.kernel_size)}d"
    arguments = {name: getattr(layer, name) for name in (_LINEAR_ARGUMENTS if is_linear else _CONV_ARGUMENTS)}
    arguments |= {"bias": layer.bias is not None} | options | get_factory_kwargs(layer)
    replacement = getattr(frugalconv.nn, class_name)(**arguments)
    if replacement.bias is not None and layer.bias is not None:
        replacement.bias = layer.bias
    return replacement


def get_1x1_skip_reason(conv: Any, **options: Any) -> str | None:
    """Return why `conv` is skipped by a kind that needs a spatial window, or None."""
    return f"its kernel_size is {conv.kernel_size}" if max(conv.kernel_size) == 1 else None


def register_window_conversion(
    kind: str, class_prefix: str, extra_options: tuple[str, ...] = (), needs_batch_norm: bool = False
) -> None:
    """Register a kind that replaces convolutions larger than 1×1 with newly initialized `fc.nn` layers."""
    register_conversion(
        kind,
        partial(build_matching_layer, class_prefix),
        layer_types=CONV_TYPES,
        options=("bias", "padding_mode", *extra_options),
        get_incompatibility_reason=get_1x1_skip_reason,
        needs_batch_norm=needs_batch_norm,
    )
