"""Finds, from bytecode, how a model's `forward` methods access its layers on every branch."""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from frugalconv._torch_compat import PARAMETERS_ATTRIBUTE
from frugalconv.introspection.references import is_library_code, walk_code

_ENTRY_POINTS = "forward", "encode", "decode"
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_PARAMETER_METHODS = {"parameters", "named_parameters", "get_parameter", "state_dict", PARAMETERS_ATTRIBUTE}
# The attributes of nn.Conv and nn.Linear that a replacement may lack.
_LAYER_ATTRIBUTES = {
    *("weight", "bias", "in_features", "out_features", "in_channels", "out_channels"),
    *("kernel_size", "stride", "padding", "dilation", "groups"),
}


@dataclass
class AttributeAccesses:
    """The attribute names in a module's `forward`, and in the methods and functions that it names."""

    chains: set[tuple[str, str]] = field(default_factory=set)  # `.first.second`, or `.first[i].second`.
    called: set[str] = field(default_factory=set)  # `self.name(...)`
    loaded: set[str] = field(default_factory=set)  # `self.name` in any other expression.
    on_other_objects: set[str] = field(default_factory=set)  # `other.name`, whether called or not.
    from_expressions: set[str] = field(default_factory=set)  # `variable.name` or `f().name`, not called.
    stored: set[str] = field(default_factory=set)  # `anything.name = ...`

    @property
    def is_stateful(self) -> bool:
        """Whether a call may take another branch because of an earlier one."""
        return bool(self.stored & self.loaded)


def get_attribute_accesses(module: nn.Module) -> AttributeAccesses:
    if "forward" in vars(module):
        return _scan_functions(type(module), list(_unwrap_functions(module.forward)))
    return _scan_class(type(module))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _scan_class(module_type: type) -> AttributeAccesses:
    return _scan_functions(module_type, [])


def _unwrap_functions(value: Any) -> Iterator[FunctionType]:
    """Yield the functions behind a property, a method, a partial or a decorator."""
    if isinstance(value, property):
        yield from _unwrap_functions(value.fget)
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield from _unwrap_functions(value.__func__)
    elif isinstance(value, functools.partial):
        yield from _unwrap_functions(value.func)
    elif isinstance(value, FunctionType):
        yield value
        yield from _unwrap_functions(getattr(value, "__wrapped__", None))


def _scan_functions(module_type: type, functions: list[FunctionType]) -> AttributeAccesses:
    def find_methods(name: str) -> list[FunctionType]:
        definitions = [vars(base)[name] for base in module_type.__mro__ if name in vars(base)]
        return [function for definition in definitions for function in _unwrap_functions(definition)]

    for name in dir(module_type):
        if name.startswith(_ENTRY_POINTS):
            functions += find_methods(name)
    accesses, visited = AttributeAccesses(), set()
    while functions:
        if (function := functions.pop()) in visited or function.__module__ == nn.Module.__module__:
            continue
        visited.add(function)
        for code in walk_code(function.__code__):
            _scan_code(code, accesses)
            for name in code.co_names:
                helpers = _unwrap_functions(function.__globals__.get(name))
                functions += find_methods(name) + [
                    helper for helper in helpers if not is_library_code(helper)
                ]
    return accesses


def _scan_code(code: CodeType, accesses: AttributeAccesses) -> None:
    receiver: str | None = None  # The attribute that was loaded last.
    is_self = is_index = False
    for instruction in dis.get_instructions(code):
        name, opname = instruction.argval, instruction.opname
        if opname == "LOAD_ATTR":
            is_call = bool((instruction.arg or 0) & 1)
            if not is_self:
                accesses.on_other_objects.add(name)
            elif is_call:
                accesses.called.add(name)
            else:
                accesses.loaded.add(name)
            if receiver and not is_index:
                accesses.chains.add((receiver, name))
            elif not is_self and (not is_call or name in _PARAMETER_METHODS):
                accesses.from_expressions.add(name)
            receiver, is_self, is_index = name, False, False
        elif receiver and (opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"):
            receiver, is_self, is_index = f"{receiver}[]", False, False
        elif "LOAD_FAST" in opname or opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF"):
            is_variable = opname not in ("LOAD_CONST", "LOAD_SMALL_INT")
            is_self = is_variable and (name[-1] if isinstance(name, tuple) else name) == "self"
            is_index = True
            if not is_variable and isinstance(name, str):  # As in `getattr(layer, "weight")`.
                accesses.on_other_objects.add(name)
                if name == "weight":
                    accesses.from_expressions.add(name)
        elif opname not in ("EXTENDED_ARG", "COPY"):
            if opname == "STORE_ATTR":
                accesses.stored.add(name)
            receiver, is_self = None, False


def _is_plain_container(module: nn.Module) -> bool:
    bases = [base for base in _CONTAINERS if isinstance(module, base)]
    return any(type(module).forward is base.forward for base in bases) and "forward" not in vars(module)


def _get_ancestors(model: nn.Module, path: str) -> list[nn.Module]:
    """Return the modules from `model` down to the parent of `path`."""
    parts = path.split(".") if path else []
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


def _may_be_used_as_value(model: nn.Module, path: str) -> bool:
    """Return whether any `forward` may use the module at `path` as a value, instead of only calling it."""
    ancestors, parts = _get_ancestors(model, path), path.split(".")
    owners = [depth for depth, ancestor in enumerate(ancestors) if not _is_plain_container(ancestor)]
    if not owners:
        return False
    name, accesses = parts[owners[-1]], get_attribute_accesses(ancestors[owners[-1]])
    is_named_outside = any(
        name in get_attribute_accesses(ancestors[depth]).on_other_objects for depth in owners[:-1]
    )
    return name in accesses.loaded or name not in accesses.called or is_named_outside


def find_attribute_reads(model: nn.Module) -> dict[str, set[str]]:
    """Return, by path, the attributes of every leaf module that the rest of the model may read.

    A read such as `layer.weight`, through a variable, counts against every layer that may be in a variable.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    from_expressions = {
        name for module in modules.values() for name in get_attribute_accesses(module).from_expressions
    }
    if from_expressions & _PARAMETER_METHODS:
        from_expressions.add("weight")
    from_expressions &= _LAYER_ATTRIBUTES
    reads = {}
    for path, module in modules.items():
        parts = path.split(".")
        names = {parts[-1], *(f"{parent}[]" for parent in parts[-2:-1])}
        ancestors = _get_ancestors(model, path)
        chains = [chain for ancestor in ancestors for chain in get_attribute_accesses(ancestor).chains]
        direct = {second for first, second in chains if first in names}
        reads[path] = {"weight" if name in _PARAMETER_METHODS else name for name in direct}
        if from_expressions and _may_be_used_as_value(model, path):
            reads[path] |= {name for name in from_expressions if hasattr(module, name)}
    return reads


def is_reachable_from_ancestor(model: nn.Module, traced_path: str, path: str) -> bool:
    """Return whether an ancestor of the module at `traced_path` may call the layer at `path` inside it."""
    if not traced_path:
        return False
    ancestors, parts = _get_ancestors(model, path), path.split(".")
    outer_count = len(traced_path.split("."))
    owners = [ancestor for ancestor in ancestors[:outer_count] if not _is_plain_container(ancestor)]
    if any(parts[outer_count] in get_attribute_accesses(owner).on_other_objects for owner in owners):
        return True
    # A container's children are also reachable by indexing or iteration, which use no attribute name.
    return isinstance(ancestors[outer_count], _CONTAINERS) and _may_be_used_as_value(model, traced_path)
