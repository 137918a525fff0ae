"""Choosing the layers to freeze, and replacing them by their families' rules."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from frugalconv.deploy.batch_norm_folding import FusedLinearBatchNorm, find_foldable_batch_norms
from frugalconv.families.registry import can_freeze_layer, get_layer_rules
from frugalconv.families.rules import FreezeContext
from frugalconv.families.structure import find_composite_submodules
from frugalconv.introspection.attribute_access import find_attribute_reads
from frugalconv.introspection.model_calls import Inputs, call_model, observe_inputs
from frugalconv.introspection.module_copy import copy_module
from frugalconv.introspection.references import find_aliased_modules

_MAX_SIZE_RATIO = 2.4  # The bytes of the model with expanded layers, relative to the original.


class FreezePlan(NamedTuple):
    input_shapes: dict[str, torch.Size]  # By path, for every layer to freeze.
    batch_norm_paths: dict[str, str]  # From a layer's path to that of the batch norm to fold into it.
    expanded_paths: set[str]


def build_freeze_plan(model: nn.Module, inputs: Inputs) -> tuple[FreezePlan, Any]:
    """Run a copy of `model` on `inputs`. Return the plan for the layers that ran, and the output."""
    attribute_reads, duplicate = find_attribute_reads(model), copy_module(model, share_parameters=True)
    input_shapes: dict[str, torch.Size] = {}
    layers = _find_freezable_layers(duplicate, attribute_reads)
    with observe_inputs(layers, lambda path, input: input_shapes.update({path: input.shape})):
        output = call_model(duplicate, inputs)
    norm_paths = find_foldable_batch_norms(model, input_shapes, attribute_reads)
    return FreezePlan(input_shapes, norm_paths, _select_expanded_layers(model, input_shapes)), output


def _find_freezable_layers(model: nn.Module, attribute_reads: dict[str, set[str]]) -> dict[str, nn.Module]:
    """Omit a layer that has an alias, is part of a composite layer, or whose attributes the model reads."""
    reference_counts = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    reference_counts.update(find_aliased_modules(model))
    in_composite = find_composite_submodules(model)
    return {
        path: layer
        for path, layer in model.named_modules()
        if reference_counts[layer] == 1
        and path not in in_composite
        and not attribute_reads[path]
        and can_freeze_layer(layer)
    }


def _select_expanded_layers(model: nn.Module, input_shapes: dict[str, torch.Size]) -> set[str]:
    """Return the layers that may trade memory for speed: the smallest first, within `_MAX_SIZE_RATIO`."""
    extra_bytes = {}
    for path, input_shape in input_shapes.items():
        layer = model.get_submodule(path)
        if (byte_count := get_layer_rules(layer).get_expansion_bytes(layer, input_shape)) is not None:
            extra_bytes[path] = byte_count
    model_bytes = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    remaining_bytes, selected = (_MAX_SIZE_RATIO - 1) * model_bytes, set()
    for path in sorted(extra_bytes, key=extra_bytes.__getitem__):
        remaining_bytes -= extra_bytes[path]
        if remaining_bytes >= 0:
            selected.add(path)
    return selected


def apply_freeze_plan(
    source: nn.Module,
    plan: FreezePlan,
    channels_last: bool,
    overrides: Mapping[str, Callable[[nn.Module, Any], nn.Module]] | None = None,
) -> nn.Module:
    """Return a frozen copy of `source`. `overrides[path](layer, norm)` replaces that layer's freeze rule."""
    model = copy_module(source, share_parameters=True)
    for path, input_shape in plan.input_shapes.items():
        layer, norm = model.get_submodule(path), None
        if path in plan.batch_norm_paths:
            norm = model.get_submodule(plan.batch_norm_paths[path])
            model.set_submodule(plan.batch_norm_paths[path], nn.Identity())
        if overrides and path in overrides:
            frozen = overrides[path](layer, norm)
        else:
            freeze = get_layer_rules(layer).freeze
            assert freeze is not None
            frozen = freeze(
                layer, norm, FreezeContext(input_shape, channels_last, path in plan.expanded_paths)
            )
        if norm is not None and len(input_shape) == 2:
            frozen = FusedLinearBatchNorm(frozen)
        if not path:
            return frozen
        model.set_submodule(path, frozen)
    return model
