"""`fc.convert`."""

import logging
from typing import Any, NamedTuple

from torch import nn

from frugalconv._torch_compat import ConvBase
from frugalconv.conversion.replacement import add_batch_norm, build_replacement, tie_parameters
from frugalconv.conversion.selection import (
    Patterns,
    get_attribute_read_reason,
    get_skip_reason,
    group_by_shared_weight,
    match_module_paths,
)
from frugalconv.errors import UsageError
from frugalconv.families.registry import get_conversion_spec
from frugalconv.families.rules import ConversionSpec
from frugalconv.families.structure import find_composite_submodules, is_leaf_module
from frugalconv.introspection.attribute_access import find_attribute_reads
from frugalconv.introspection.graph import find_layers_before_batch_norm
from frugalconv.introspection.module_copy import check_is_module, copy_module
from frugalconv.introspection.references import find_aliased_modules

_MAX_REPORTED_REASONS = 3

_logger = logging.getLogger("frugalconv")


class ConversionResult(NamedTuple):
    model: nn.Module
    converted: dict[str, str]  # From path to the class names of the replacement.
    skipped: dict[str, str]  # From path to the reason.

    def log_layers(self) -> None:
        for path, class_names in self.converted.items():
            _logger.info("converted %s to %s", path or "the model", class_names)
        for path, reason in self.skipped.items():
            _logger.info("skipped %s: %s", path, reason)


def convert(
    model: nn.Module, kind: str, include: Patterns = None, exclude: Patterns = None, **layer_options: Any
) -> nn.Module:
    """Return a copy of a model with its convolutions and linear layers replaced. The copy needs training.

    The logger "frugalconv" reports every converted and skipped layer at level INFO.

    Args:
        model: Any module. It is not modified.
        kind: A built-in kind, such as "quaternion" or "adder", or one from `register_conversion`.
        include: Names from `named_modules()`, or shell-style patterns. A name covers its submodules.
            By default, all layers.
        exclude: Names or patterns of modules to leave unchanged.
        **layer_options: Options of the kind, such as `n=4` for "phm".

    Returns:
        The converted copy, with the input and output shapes of `model`.
    """
    result = convert_layers(model, kind, include, exclude, True, **layer_options)
    result.log_layers()
    return result.model


def convert_layers(
    model: nn.Module,
    kind: str,
    /,
    include: Patterns = None,
    exclude: Patterns = None,
    check_reads: bool = True,
    **options: Any,
) -> ConversionResult:
    """Convert a copy. `check_reads=False` omits the static analysis, to reproduce a stored conversion."""
    spec = get_conversion_spec(kind)
    check_is_module(model)
    if unknown := options.keys() - spec.options:
        known = ", ".join(spec.options) or "none"
        raise UsageError(f"kind={kind!r} has no option {min(unknown)!r}; its options are: {known}")
    model = copy_module(model)
    try:
        result = _replace_layers(model, spec, options, include, exclude, check_reads)
    except (ValueError, TypeError) as error:  # Layer constructors raise these for invalid options.
        raise UsageError(str(error)) from error
    if not result.converted:
        reasons = [f"{path or 'the model'}: {reason}" for path, reason in result.skipped.items()]
        if len(reasons) > _MAX_REPORTED_REASONS:
            reasons[_MAX_REPORTED_REASONS:] = ["..."]
        summary = "; ".join(reasons) or "it has no nn.Conv or nn.Linear"
        raise UsageError(f"no layer of the model can be converted to {kind} ({summary})")
    return result


def _replace_layers(
    model: nn.Module,
    spec: ConversionSpec,
    options: dict[str, Any],
    include: Patterns,
    exclude: Patterns,
    check_reads: bool,
) -> ConversionResult:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {path: module for path, module in modules.items() if isinstance(module, ConvBase | nn.Linear)}
    included = set(modules) if include is None else match_module_paths("include", include, modules)
    excluded = match_module_paths("exclude", exclude or [], modules)
    in_composite = find_composite_submodules(model)
    before_norm = find_layers_before_batch_norm(model, is_leaf_module) if spec.needs_batch_norm else set()
    reads = find_attribute_reads(model) if check_reads else {}
    aliased = find_aliased_modules(model) if check_reads else set()

    # Both are keyed by the original layer. A replacement is its new layer with any added batch norm.
    new_layers: dict[nn.Module, nn.Module] = {}
    replacements: dict[nn.Module, nn.Module] = {}

    def try_build_replacement(path: str, layer: nn.Module) -> str | None:
        """Return the reason to skip `layer`, or None once its replacement is built."""
        if path in excluded:
            return "it is excluded"
        if path not in included:
            return "it is not included"
        if path in in_composite:
            return "it is part of a composite layer"
        if layer in aliased:
            return "a function or a plain container also refers to it"
        if reason := get_skip_reason(layer, spec, options):
            return reason
        if layer not in replacements:
            replacements[layer] = new_layers[layer] = build_replacement(layer, spec, options)
            if spec.needs_batch_norm and path not in before_norm:
                replacements[layer] = add_batch_norm(new_layers[layer], layer)
        return get_attribute_read_reason(layer, replacements[layer], reads.get(path, ()))

    converted, skipped = {}, {}
    for path, layer in layers.items():
        if reason := try_build_replacement(path, layer):
            skipped[path] = reason
    for paths in group_by_shared_weight(modules, [path for path in layers if path not in skipped]):
        if unchanged := [path for path in paths if path in skipped or path not in layers]:
            reason = f"it shares its weight with {unchanged[0]}"
            skipped |= {path: reason for path in paths if path not in unchanged}
            continue
        for path in paths:
            layer = layers[path]
            tie_parameters(new_layers[layer], new_layers[layers[paths[0]]], layer.bias)
            replacement = replacements[layer]
            replacement.train(layer.training)
            parts = replacement if isinstance(replacement, nn.Sequential) else [replacement]
            converted[path] = " and ".join(type(part).__name__ for part in parts)
            if path:
                model.set_submodule(path, replacement)
            else:
                model = replacement
    return ConversionResult(model, converted, skipped)
