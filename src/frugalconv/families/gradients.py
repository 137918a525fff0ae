"""The training loop's entry point to the families' gradient transforms."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn

from frugalconv.families.registry import get_layer_rules


def build_layer_gradient_transform(model: nn.Module, recipe: Any) -> Callable[[], None]:
    """Return a function to call on every step, after unscaling the gradients and before clipping them."""
    layers_by_transform: dict[Callable[..., None], nn.ModuleList] = defaultdict(nn.ModuleList)
    for layer in model.modules():
        if (transform := get_layer_rules(layer).transform_gradients) is not None:
            layers_by_transform[transform].append(layer)

    def transform_gradients() -> None:
        for transform, layers in layers_by_transform.items():
            transform(layers, recipe)

    return transform_gradients
