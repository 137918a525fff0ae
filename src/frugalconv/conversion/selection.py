"""Which layers a conversion must skip, and why."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from frugalconv.errors import UsageError, suggest_close_match
from frugalconv.families.rules import ConversionSpec
from frugalconv.introspection.dense_layers import get_unsupported_reason, normalize_layer

Patterns = str | Iterable[str] | None


def match_module_paths(argument_name: str, patterns: str | Iterable[str], paths: Collection[str]) -> set[str]:
    """Return the `paths` that match a pattern, or lie inside a module that does."""
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    matched: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f"{argument_name} takes module names or patterns as strings, got {pattern!r}")
        matches = {path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")}
        if not matches:
            top_level = ", ".join([path for path in paths if path and "." not in path][:20]) or "none"
            raise UsageError(
                f"{argument_name}={pattern!r} matches no module of the model."
                f"{suggest_close_match(pattern, paths)} Top-level modules: {top_level}."
            )
        matched |= matches
    return matched


def get_skip_reason(layer: nn.Module, spec: ConversionSpec, options: dict[str, Any]) -> str | None:
    """Return why `layer` itself cannot be converted by `spec`, or None."""
    if reason := get_unsupported_reason(layer):
        return reason
    if not isinstance(layer, spec.layer_types):
        return f"the kind converts only {', '.join(layer_type.__name__ for layer_type in spec.layer_types)}"
    if spec.get_incompatibility_reason is None:
        return None
    return spec.get_incompatibility_reason(normalize_layer(layer), **options)


def get_attribute_read_reason(layer: nn.Module, replacement: nn.Module, reads: Iterable[str]) -> str | None:
    """Return why the model's `reads` of attributes of `layer` would fail on `replacement`, or None."""
    for name in sorted(reads):
        if name == "weight" or (hasattr(layer, name) and not hasattr(replacement, name)):
            return f"the model reads its {name} directly"
    return None


def group_by_shared_weight(modules: dict[str, nn.Module], paths: list[str]) -> list[list[str]]:
    """Return, for every distinct weight of the layers at `paths`, the paths of all modules that hold it."""
    owners: dict[object, list[str]] = defaultdict(list)
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(path)
    return [owners[weight] for weight in dict.fromkeys(modules[path].weight for path in paths)]
