"""Finding and rewriting the references that a module holds in containers, closures and hooks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from frugalconv._torch_compat import MEMBER_ATTRIBUTES

# The objects that a value refers to, and a function that rebuilds the value from replacements for them.
_Decomposition = tuple[list[Any], Callable[[list[Any]], Any]]


def get_plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of `module` that are not submodules, parameters or buffers."""
    return {name: value for name, value in vars(module).items() if name not in MEMBER_ATTRIBUTES}


def find_aliased_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that a plain list or a function refers to. `set_submodule` would miss that alias."""
    aliased = set()

    def record_module(target: Any) -> Any:
        if isinstance(target, nn.Module):
            aliased.add(target)
        return target

    for module in model.modules():
        for value in get_plain_attributes(module).values():
            map_references(value, record_module, set())
    return aliased


def map_references(value: Any, replace: Callable[[Any], Any], ancestor_ids: set[int]) -> Any:
    """Apply `replace` to every object that `value` refers to, through functions and containers.

    Dictionaries and lists that are attributes of a module are modified in place, so that aliases survive.
    Objects that a function refers to may belong to the user, and are rebuilt instead.
    """
    replacement = replace(value)
    if replacement is not value or id(value) in ancestor_ids:
        return replacement
    if isinstance(value, dict | list) and not ancestor_ids:
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            item = map_references(value[key], replace, {id(value)})
            if item is not value[key]:
                value[key] = item
        return value
    parts, rebuild = _decompose_value(value)
    new_parts = [map_references(part, replace, ancestor_ids | {id(value)}) for part in parts]
    if all(new is old for new, old in zip(new_parts, parts, strict=True)):
        return value
    return rebuild(new_parts)


def _decompose_value(value: Any) -> _Decomposition:
    if type(value) in (list, tuple):
        return list(value), type(value)
    if type(value) is dict:
        return list(value.values()), lambda parts: dict(zip(value, parts, strict=True))
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__], lambda parts: MethodType(*parts)
    if isinstance(value, functools.partial):
        members = [value.func, value.args, value.keywords]
        return members, lambda parts: functools.partial(parts[0], *parts[1], **parts[2])
    if isinstance(value, FunctionType) and not is_library_code(value):
        return _decompose_function(value)
    return [], lambda _: value


def _decompose_function(function: FunctionType) -> _Decomposition:
    cells, cell_values = list(function.__closure__ or ()), {}
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # The cell's variable is not assigned yet.
            cell_values[index] = cell.cell_contents
    names = {name for code in walk_code(function.__code__) for name in code.co_names}
    global_values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}

    def rebuild_function(parts: list[Any]) -> FunctionType:
        new_cell_values, new_globals, defaults, keyword_defaults = parts
        for index, content in new_cell_values.items():
            if content is not cell_values[index]:
                cells[index] = CellType(content)
        namespace = function.__globals__
        if new_globals is not global_values:
            namespace = namespace | new_globals
        rebuilt = FunctionType(function.__code__, namespace, function.__name__, defaults, tuple(cells))
        rebuilt.__kwdefaults__ = keyword_defaults
        return rebuilt

    return [cell_values, global_values, function.__defaults__, function.__kwdefaults__], rebuild_function


def is_library_code(function: FunctionType) -> bool:
    """Return whether `function` is torch's or frugalconv's, and so cannot name a user's modules."""
    return function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "frugalconv")


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of the functions and generators nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)
