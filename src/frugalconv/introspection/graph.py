"""Finding which layers consume a layer's output, by symbolic tracing."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import fx, nn

from frugalconv.introspection.attribute_access import get_attribute_accesses, is_reachable_from_ancestor
from frugalconv.introspection.module_copy import copy_module
from frugalconv.introspection.references import find_aliased_modules

LeafPredicate = Callable[[nn.Module], bool]  # True for a module that is recorded as one call, not traced.


class _LeafTracer(fx.Tracer):
    def __init__(self, is_leaf: LeafPredicate) -> None:
        super().__init__()
        self._is_leaf = is_leaf

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return self._is_leaf(module)


class _LayerCall(NamedTuple):
    path: str
    consumers: list[str | None]  # Paths of the layers that receive the output; None for any other use.
    traced_path: str  # The module whose trace contains this call.


def _has_static_control_flow(model: nn.Module) -> bool:
    """Return whether a successful trace contains every possible call.

    The tracer ignores a `forward` assigned to the instance, and follows one side of a branch on an optional
    argument or on the module's state.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    return (
        "forward" not in vars(model)
        and all(parameter.default is parameter.empty for parameter in parameters)
        and not any(get_attribute_accesses(module).is_stateful for module in model.modules())
    )


def _trace_layer_calls(
    model: nn.Module, is_leaf: LeafPredicate, require_static: bool
) -> Iterator[_LayerCall]:
    """Yield every call of a layer, from the largest submodules of `model` that can be traced."""
    if not any(model.children()):
        return
    nodes = None
    if not require_static or _has_static_control_flow(model):
        with suppress(Exception):  # `forward` may raise any exception on a proxy.
            # Tracing may set attributes on a module, so it runs on a copy.
            graph = _LeafTracer(is_leaf).trace(copy_module(model, share_parameters=True))
            nodes = graph.find_nodes(op="call_module")
    if nodes is None:
        for name, child in model.named_children():
            for path, consumers, traced_path in _trace_layer_calls(child, is_leaf, require_static):
                consumers = [None if consumer is None else f"{name}.{consumer}" for consumer in consumers]
                yield _LayerCall(f"{name}.{path}", consumers, f"{name}.{traced_path}".removesuffix("."))
        return

    def is_identity(node: fx.Node) -> bool:
        return node.op == "call_module" and type(model.get_submodule(str(node.target))) is nn.Identity

    def find_consumers(node: fx.Node) -> Iterator[str | None]:
        for user in node.users:
            if is_identity(user):
                yield from find_consumers(user)
            else:
                yield str(user.target) if user.op == "call_module" else None

    for node in nodes:
        if not is_identity(node):
            yield _LayerCall(str(node.target), list(find_consumers(node)), "")


def find_layers_before_batch_norm(model: nn.Module, is_leaf: LeafPredicate) -> set[str]:
    """Return the paths of the layers whose output goes only to batch norms, including frozen ones."""

    def is_batch_norm(path: str | None) -> bool:
        if path is None:
            return False
        return any("BatchNorm" in base.__name__ for base in type(model.get_submodule(path)).__mro__)

    calls = list(_trace_layer_calls(model, is_leaf, require_static=False))
    unnormalized = {call.path for call in calls if not all(map(is_batch_norm, call.consumers))}
    return {call.path for call in calls} - unnormalized


def find_single_consumers(model: nn.Module, is_leaf: LeafPredicate) -> dict[str, str]:
    """Map a layer's path to that of the only layer that receives its output, if both run exactly once."""
    calls = list(_trace_layer_calls(model, is_leaf, require_static=True))
    aliased = find_aliased_modules(model)
    call_counts = Counter(model.get_submodule(call.path) for call in calls)
    path_counts = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))

    def is_called_once(path: str | None, traced_path: str) -> bool:
        if path is None or (layer := model.get_submodule(path)) in aliased:
            return False
        is_unique = call_counts[layer] == path_counts[layer] == 1
        return is_unique and not is_reachable_from_ancestor(model, traced_path, path)

    return {
        path: str(consumers[0])
        for path, consumers, traced_path in calls
        if len(consumers) == 1
        and is_called_once(path, traced_path)
        and is_called_once(consumers[0], traced_path)
    }
