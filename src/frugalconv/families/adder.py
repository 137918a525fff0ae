"""Rules for adder convolutions. They run the tropical operator, whose cost rule counts them."""

from typing import Any

from torch import nn

from frugalconv.families.common.builders import register_window_conversion
from frugalconv.families.common.folding import has_channels_on_axis_1
from frugalconv.families.common.frozen_conv import is_builtin_layer
from frugalconv.families.registry import register_layer_rules
from frugalconv.families.rules import FreezeContext, LayerRules
from frugalconv.families.tropical import freeze_without_gains
from frugalconv.nn.adder import AdderConv, scale_adder_gradients


def _freeze_layer(layer: Any, norm: Any, context: FreezeContext) -> nn.Module:
    return freeze_without_gains(layer, "adder", norm)


def _scale_gradients(layers: nn.ModuleList, recipe: Any) -> None:
    scale_adder_gradients(layers, recipe.adder_eta)


register_window_conversion("adder", "Adder", needs_batch_norm=True)
register_layer_rules(
    [AdderConv],
    LayerRules(
        freeze=_freeze_layer,
        can_freeze=is_builtin_layer,
        can_fold_batch_norm=has_channels_on_axis_1,
        transform_gradients=_scale_gradients,
        get_additive_weights=lambda layer: [layer.weight],
    ),
)
