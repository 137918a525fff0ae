"""The types of the rules that a layer family registers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

COUNT_NAMES = "multiplications", "additions", "comparisons", "exponentials", "multiply_adds"
Counts = Counter[str]  # Keyed by COUNT_NAMES.


def scale_counts(element_count: int, **counts_per_element: int) -> Counts:
    return Counter({name: element_count * count for name, count in counts_per_element.items()})


class OperatorCall(NamedTuple):
    """One call of a torch operator, as `fc.profile` observes it."""

    name: str
    args: tuple[Any, ...]
    output: Tensor
    # For an argument that does not depend on the input: its magnitude if it is filled with one number,
    # otherwise a key that is equal for copies and negations of one tensor.
    get_magnitude: Callable[[Tensor], Hashable]


OperatorCostRule = Callable[[OperatorCall], Counts]
LayerCostRule = Callable[[Any, tuple[Any, ...], Any], Mapping[str, int]]  # (layer, inputs, output)


class ConversionSpec(NamedTuple):
    """A kind of `fc.convert`. `register_conversion` describes the fields."""

    build: Callable[..., nn.Module]
    options: tuple[str, ...]
    layer_types: tuple[type[nn.Module], ...]
    get_incompatibility_reason: Callable[..., str | None] | None
    needs_batch_norm: bool


class FreezeContext(NamedTuple):
    """How `fc.optimize` will run one layer."""

    input_shape: torch.Size  # On the example input.
    channels_last: bool
    can_expand: bool  # The memory budget covers the layer's `get_expansion_bytes`.


class QuantizedLayer(ABC):
    """Mixin for a module that takes and returns floats, and computes on integers."""

    @abstractmethod
    def get_input_range(self) -> tuple[float, int]:
        """Return the factor that scales the input, and the magnitude at which the result is clipped."""

    @abstractmethod
    def export_integers(self, test_input: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the layer's JSON description and its tensors, with test vectors for `test_input`."""


class QuantizationRule(NamedTuple):
    can_quantize: Callable[[Any], bool]
    # (layer, batch_norm or None, input_abs_max) to a module that is a `QuantizedLayer`.
    quantize: Callable[[Any, Any, float], nn.Module]


@dataclass(frozen=True, kw_only=True)
class LayerRules:
    """The rules of a layer class. Every rule is optional, and takes the layer first.

    Attributes:
        is_composite: The layer's submodules are never converted, frozen or traced separately.
        freeze: `(layer, batch_norm, context)` to an equivalent module for inference. It must not modify
            `layer`. `batch_norm` is None, or the following batch norm, which the result must include.
        can_freeze: Whether `freeze` applies. By default it applies to the registered classes but not to
            their subclasses. A layer with hooks or an instance `forward` is never frozen.
        can_fold_batch_norm: `(layer, input_shape)` to whether `freeze` accepts a batch norm, which
            requires the output channels to be on axis 1.
        get_expansion_bytes: `(layer, input_shape)` to the extra bytes of a faster frozen form, or None.
        prefers_channels_last: The layer is faster on channels-last images.
        supports_channels_last: If false for one layer, the whole model keeps its input's memory format.
        quantization: The rule for each precision, such as "int16". It replaces `freeze`.
        get_product_fraction: `(layer, operator_call)` to the fraction of that call's multiply-adds that
            the layer's kernel performs, for `Cost.scheme_multiplications`.
        transform_gradients: `(layers, recipe)`, called with a `ModuleList` of all the model's layers that
            have this rule, before gradient clipping and the optimizer step. It works in place.
        get_additive_weights: The parameters that are added to the input, and so have its scale. The
            recipe's `additive_lr_factor` applies to them.
    """

    is_composite: bool = False
    freeze: Callable[[Any, Any, FreezeContext], nn.Module] | None = None
    can_freeze: Callable[[Any], bool] | None = None
    can_fold_batch_norm: Callable[[Any, torch.Size], bool] = lambda layer, input_shape: False
    get_expansion_bytes: Callable[[Any, torch.Size], int | None] = lambda layer, input_shape: None
    prefers_channels_last: bool = False
    supports_channels_last: Callable[[Any], bool] = lambda layer: True
    quantization: Mapping[str, QuantizationRule] = field(default_factory=dict)
    get_product_fraction: Callable[[Any, OperatorCall], float] = lambda layer, call: 1
    transform_gradients: Callable[[nn.ModuleList, Any], None] | None = None
    get_additive_weights: Callable[[Any], list[nn.Parameter]] = lambda layer: []
