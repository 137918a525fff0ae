"""Registration and lookup of rules: by conversion kind, by layer class and by operator name."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from frugalconv._torch_compat import has_hooks
from frugalconv.errors import UsageError, suggest_close_match
from frugalconv.families.rules import ConversionSpec, LayerCostRule, LayerRules, OperatorCostRule
from frugalconv.introspection.dense_layers import DENSE_TYPES

CONVERSIONS: dict[str, ConversionSpec] = {}
LAYER_RULES: dict[type[nn.Module], LayerRules] = {}
LAYER_COST_RULES: dict[type[nn.Module], LayerCostRule] = {}
OPERATOR_COST_RULES: dict[str, OperatorCostRule] = {}

_BUILTIN_KINDS: set[str] = set()
_DEFAULT_RULES = LayerRules()
_RESERVED_OPTIONS = {"model", "kind", "include", "exclude", "check_reads"}


def register_conversion(
    kind: str,
    build: Callable[..., nn.Module] | None = None,
    *,
    layer_types: type[nn.Module] | tuple[type[nn.Module], ...] = DENSE_TYPES,
    options: Iterable[str] | None = None,
    get_incompatibility_reason: Callable[..., str | None] | None = None,
    needs_batch_norm: bool = False,
) -> Any:
    """Register a conversion kind for `fc.convert` and `fc.train(convert=...)`.

    Registering a kind again replaces it. Built-in kinds cannot be replaced.

    Args:
        kind: A name of letters, digits and underscores. Case is ignored.
        build: `build(layer, **options)` returns the module that replaces `layer`, with the same input and
            output shapes. If omitted, this function returns a decorator.
        layer_types: The classes to convert, among `nn.Conv1d`, `nn.Conv2d`, `nn.Conv3d` and `nn.Linear`.
        options: The keywords that `build` accepts. By default, its named parameters after the first.
        get_incompatibility_reason: Takes the arguments of `build`, and returns why `layer` must be
            skipped, or None.
        needs_batch_norm: Add a batch norm after a new layer that is not already followed by one.

    Returns:
        `build`, or a decorator if it is omitted.
    """
    if not isinstance(kind, str) or not re.fullmatch(r"[A-Za-z]\w*", kind, re.ASCII):
        raise UsageError(f"kind must be a name of letters, digits and underscores, got {kind!r}")
    if is_builtin_conversion(kind):
        raise UsageError(f"kind={kind!r} is built in and cannot be replaced: choose another name")
    types = layer_types if isinstance(layer_types, tuple) else (layer_types,)
    if not types or not all(layer_type in DENSE_TYPES for layer_type in types):
        raise UsageError(
            "layer_types must be nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear or a tuple of these, "
            f"got {layer_types!r}"
        )

    def register_builder(build: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        names = _get_option_names(build, options)
        for name, function in {
            "build": build,
            "get_incompatibility_reason": get_incompatibility_reason,
        }.items():
            if function is not None:
                _check_signature(name, function, ["layer"], names)
        spec = ConversionSpec(build, names, types, get_incompatibility_reason, needs_batch_norm)
        CONVERSIONS[kind.lower()] = spec
        return build

    return register_builder if build is None else register_builder(build)


def _get_option_names(build: Any, options: Iterable[str] | None) -> tuple[str, ...]:
    if options is None:
        parameters = list(inspect.signature(build).parameters.values()) if callable(build) else []
        keyword_kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        options = [parameter.name for parameter in parameters[1:] if parameter.kind in keyword_kinds]
    names = (options,) if isinstance(options, str) else tuple(options)
    if reserved := _RESERVED_OPTIONS.intersection(names):
        raise UsageError(f"the option name {min(reserved)!r} is reserved by fc.convert: rename it")
    return names


def _check_signature(name: str, function: Any, positional: list[str], keywords: tuple[str, ...] = ()) -> None:
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        arguments = ", ".join([*positional, *(f"{keyword}=..." for keyword in keywords)])
        raise UsageError(f"{name} must be callable as {name}({arguments}): {error}") from error


def mark_conversions_builtin() -> None:
    """Protect the kinds that are registered so far from replacement."""
    _BUILTIN_KINDS.update(CONVERSIONS)


def is_builtin_conversion(kind: str) -> bool:
    return kind.lower() in _BUILTIN_KINDS


def get_conversion_spec(kind: str) -> ConversionSpec:
    if not isinstance(kind, str) or kind.lower() not in CONVERSIONS:
        raise UsageError(
            f"the conversion kind {kind!r} is not registered.{suggest_close_match(str(kind), CONVERSIONS)} "
            f"Call fc.register_conversion({kind!r}, build) first, or use {', '.join(sorted(CONVERSIONS))}."
        )
    return CONVERSIONS[kind.lower()]


def register_cost_rule(layer_class: type[nn.Module], rule: LayerCostRule | None = None) -> Any:
    """Register the operation counts of a layer class for `fc.profile`.

    The counts replace those of all operators in the layer's `forward`, including its submodules'. The rule
    also applies to subclasses that do not override `forward`. Registering a class again replaces its rule.

    Args:
        layer_class: A subclass of `nn.Module`.
        rule: `rule(layer, inputs, output)` returns a dict of counts for one call, batch included. `inputs`
            is the tuple of arguments, and tensors are usually on the meta device. The keys are any of
            "multiplications", "additions", "comparisons", "exponentials" and "multiply_adds" (the
            multiplications that are part of dot products). If omitted, this function returns a decorator.

    Returns:
        `rule`, or a decorator if it is omitted.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module)):
        raise UsageError(f"layer_class must be a subclass of torch.nn.Module, got {layer_class!r}")
    if rule is None:
        return partial(register_cost_rule, layer_class)
    _check_signature("rule", rule, ["layer", "inputs", "output"])
    LAYER_COST_RULES[layer_class] = rule
    return rule


def get_cost_rule(layer: nn.Module) -> LayerCostRule | None:
    for base in type(layer).__mro__:
        if base in LAYER_COST_RULES:
            is_overridden = "forward" in vars(layer) or type(layer).forward is not base.forward
            return None if is_overridden else LAYER_COST_RULES[base]
    return None


def register_operator_cost_rule(operator_names: Iterable[str], rule: OperatorCostRule) -> None:
    """Register the counts of torch operators, named without their namespace, wherever they are called."""
    OPERATOR_COST_RULES.update(dict.fromkeys(operator_names, rule))


def register_layer_rules(layer_classes: Iterable[type[nn.Module]], rules: LayerRules) -> None:
    LAYER_RULES.update(dict.fromkeys(layer_classes, rules))


def get_layer_rules(layer: nn.Module | None) -> LayerRules:
    """Return the rules of the nearest registered base class of `layer`, or the defaults."""
    return next((LAYER_RULES[base] for base in type(layer).__mro__ if base in LAYER_RULES), _DEFAULT_RULES)


def can_freeze_layer(layer: nn.Module) -> bool:
    rules = get_layer_rules(layer)
    if rules.freeze is None or has_hooks(layer) or "forward" in vars(layer):
        return False
    return type(layer) in LAYER_RULES if rules.can_freeze is None else rules.can_freeze(layer)
