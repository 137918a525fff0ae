"""Counts the operations and activation memory of a forward pass, by layer."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from frugalconv._torch_compat import TorchDispatchMode, tree_leaves
from frugalconv.cost.operator_costs import FORMULAS, FREE_OPERATORS
from frugalconv.errors import UsageError, summarize_error
from frugalconv.families.registry import OPERATOR_COST_RULES, get_cost_rule, get_layer_rules
from frugalconv.families.rules import COUNT_NAMES, Counts, LayerCostRule, OperatorCall
from frugalconv.introspection.outputs import collect_tensors
from frugalconv.ops import backend
from frugalconv.ops.window import is_integer


class OperationCounterMode(TorchDispatchMode):
    """Counts only operators that depend on the input. Work on weights alone can be precomputed."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[str, Counts] = defaultdict(Counter)  # By layer path, in the order of first call.
        self.peak_bytes: Counts = Counter()  # By layer path.
        self.uncounted: Counts = Counter()  # By operator name.
        self._layer_stack: list[tuple[str, nn.Module | None]] = [("", None)]
        self._cost_rule_depth = 0  # The number of running layers that have a cost rule.
        self._activations = WeakIdKeyDictionary()  # The storages that depend on the input.
        self._magnitudes = WeakIdKeyDictionary()  # See `OperatorCall.get_magnitude`.
        self._activation_bytes = 0

    def run_model(self, model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Count one forward pass. This adds hooks to `model` permanently."""
        for path, layer in model.named_modules():
            if isinstance(layer, torch.jit.ScriptModule):
                continue
            layer.register_forward_pre_hook(partial(self._push_layer, path), prepend=True)
            layer.register_forward_hook(self._pop_layer)
            if (rule := get_cost_rule(layer)) is not None:
                # These run inside any hooks of the user, whose operators the rule does not cover.
                layer.register_forward_pre_hook(self._suspend_counting)
                layer.register_forward_hook(
                    partial(self._apply_cost_rule, rule), prepend=True, with_kwargs=True
                )
        self._track_activations(inputs)
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            backend.enable_counting(),
            sdpa_kernel(SDPBackend.MATH),
            _UnfusedMode(),
            self,
        ):
            model(*inputs)

    def _push_layer(self, path: str, layer: nn.Module, _: Any) -> None:
        self._layer_stack.append((path, layer))
        self.counts.setdefault(path, Counter())

    def _pop_layer(self, *_: Any) -> None:
        self._layer_stack.pop()

    def _suspend_counting(self, *_: Any) -> None:
        self._cost_rule_depth += 1

    def _apply_cost_rule(self, rule: LayerCostRule, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        inputs, counts = (*args, *kwargs.values()), {}
        if self._has_activation(collect_tensors(inputs)):
            # The layer may compute its output outside torch, where no operator would track it.
            self._track_activations(collect_tensors(output))
            counts = _evaluate_cost_rule(rule, layer, inputs, output)
        self._cost_rule_depth -= 1
        self._add_counts(counts)

    def _add_counts(self, counts: Mapping[str, int]) -> None:
        if not self._cost_rule_depth:
            self.counts[self._layer_stack[-1][0]].update(counts)

    def _has_activation(self, tensors: Iterable[Tensor]) -> bool:
        return any(tensor.untyped_storage() in self._activations for tensor in tensors)

    def _track_activations(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._activations:
                self._activations[storage] = None
                self._activation_bytes += storage.nbytes()
                weakref.finalize(storage, self._release_bytes, storage.nbytes())
        path = self._layer_stack[-1][0]
        self.peak_bytes[path] = max(self.peak_bytes[path], self._activation_bytes)

    def _release_bytes(self, byte_count: int) -> None:
        self._activation_bytes -= byte_count

    def _get_magnitude(self, constant: Tensor) -> Hashable:
        return self._magnitudes.get(constant, ("tensor", id(constant)))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__.removesuffix("_")
        if not self._has_activation(_flatten_tensors((args, kwargs))):
            result = operator(*args, **kwargs)
            if name == "new_full":
                self._magnitudes[result] = abs(args[2])
            elif name in ("neg", "_to_copy", "expand"):
                self._magnitudes[result] = self._get_magnitude(args[0])
            return result

        has_formula = name in OPERATOR_COST_RULES or name in FORMULAS
        is_unknown = not (has_formula or operator.is_view or name in FREE_OPERATORS)
        if is_unknown:
            with self:  # A composite operator is counted by its decomposition.
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = operator(*args, **kwargs)
        outputs = _flatten_tensors(result)
        # The further outputs of these operators are indices or statistics for the backward pass.
        self._track_activations(outputs[:1] if has_formula else outputs)
        if name in OPERATOR_COST_RULES:
            self._apply_operator_rule(OperatorCall(name, args, outputs[0], self._get_magnitude))
        elif name in FORMULAS:
            self._add_counts(FORMULAS[name](outputs[0], *args, **kwargs))
        elif is_unknown and not self._cost_rule_depth:
            self.uncounted[str(operator.overloadpacket)] += 1
        return result

    def _apply_operator_rule(self, call: OperatorCall) -> None:
        counts, layer = OPERATOR_COST_RULES[call.name](call), self._layer_stack[-1][1]
        if counts["multiply_adds"]:
            fraction = get_layer_rules(layer).get_product_fraction(layer, call)
            counts["saved_multiplications"] = round(counts["multiply_adds"] * (1 - fraction))
        self._add_counts(counts)


def _flatten_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _evaluate_cost_rule(rule: LayerCostRule, layer: nn.Module, inputs: Any, output: Any) -> dict[str, int]:
    subject = f"the cost rule of {type(layer).__name__}"
    try:
        counts = rule(layer, inputs, output)
    except Exception as error:  # Otherwise it would be reported as a failure of the model.
        raise UsageError(f"{subject} raised {summarize_error(error)}") from error
    if not isinstance(counts, Mapping) or not all(
        name in COUNT_NAMES and is_integer(count) and count >= 0 for name, count in counts.items()
    ):
        raise UsageError(
            f"{subject} must return a dict of non-negative integers with keys among "
            f"{', '.join(COUNT_NAMES)}; got {counts!r}"
        )
    return {name: int(count) for name, count in counts.items()}


class _UnfusedMode(TorchFunctionMode):
    """Disables the fused fast path of torch's transformer layers, as any active function mode does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **kwargs or {})
