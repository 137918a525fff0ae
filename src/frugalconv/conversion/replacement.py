"""Building a replacement that keeps the state of the original layer."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from frugalconv.errors import UsageError
from frugalconv.families.rules import ConversionSpec
from frugalconv.introspection.dense_layers import normalize_layer
from frugalconv.ops import layout


def build_replacement(layer: Any, spec: ConversionSpec, options: dict[str, Any]) -> nn.Module:
    """Call the kind's builder, and carry over the device, dtype, `requires_grad` and memory format."""
    replacement, weight = spec.build(normalize_layer(layer), **options), layer.weight
    if not isinstance(replacement, nn.Module):
        raise UsageError(
            f"the kind's build function must return a torch.nn.Module, got {type(replacement).__name__} "
            f"for {layer}: use layer_types or get_incompatibility_reason to skip a layer"
        )
    replacement.to(weight.device, None if weight.dtype == torch.get_default_dtype() else weight.dtype)
    if not weight.requires_grad:
        for parameter in replacement.parameters():
            if parameter is not layer.bias:
                parameter.requires_grad_(False)
    if not weight.is_contiguous() and layout.is_channels_last(weight):
        replacement.to(memory_format=torch.channels_last if weight.dim() == 4 else torch.channels_last_3d)
    return replacement


def add_batch_norm(replacement: nn.Module, layer: Any) -> nn.Module:
    weight = layer.weight
    norm_class = getattr(nn, f"BatchNorm{max(1, weight.dim() - 2)}d")
    norm = norm_class(len(weight), device=weight.device, dtype=weight.dtype)
    return nn.Sequential(OrderedDict(conv=replacement, norm=norm.requires_grad_(weight.requires_grad)))


def tie_parameters(replacement: nn.Module, source: nn.Module, original_bias: Any) -> None:
    """Make `replacement` share the parameters of `source`, as their originals shared a weight."""
    shared = dict(source.named_parameters())
    for name, parameter in list(replacement.named_parameters()):
        if parameter is not original_bias and name in shared and shared[name].shape == parameter.shape:
            owner_path, _, attribute = name.rpartition(".")
            setattr(replacement.get_submodule(owner_path), attribute, shared[name])
