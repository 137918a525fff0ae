"""Rules for tropical convolutions: min-plus, max-plus, compound and parallel."""

from itertools import product
from typing import Any

from torch import Tensor, nn

from frugalconv.families.common.builders import register_window_conversion
from frugalconv.families.common.folding import (
    append_batch_norm,
    compute_channel_affine,
    copy_with_parameters,
    has_channels_on_axis_1,
)
from frugalconv.families.common.frozen_conv import is_builtin_layer, is_cpu_kernel_operand
from frugalconv.families.registry import register_layer_rules, register_operator_cost_rule
from frugalconv.families.rules import (
    Counts,
    FreezeContext,
    LayerRules,
    OperatorCall,
    QuantizationRule,
    scale_counts,
)
from frugalconv.families.tropical_frozen import FrozenTropicalConv, Int16TropicalConv
from frugalconv.introspection.dense_layers import normalize_layer
from frugalconv.nn.tropical import CompoundConv, MixedConv, TropicalConv
from frugalconv.ops.tropical.form import FORMS
from frugalconv.ops.tropical.quantization import quantize_parameters


def _count_tropical_conv(call: OperatorCall) -> Counts:
    """Apply the formulas of the tropical paper's section 4.1 to every group."""
    _, weight, _, min_gain, max_gain, bias, form_name, *_ = call.args
    form, channels, taps = FORMS[form_name], weight.shape[1], weight[0, 0].numel()
    extremum_count = sum(map(len, form.extremes))
    if form.is_adder:
        additions, comparisons = 2 * channels * taps - 1, channels * taps
    elif form.reduction == "sum":
        additions = len(form.extremes) * channels * taps + extremum_count * channels - 1
        comparisons = extremum_count * channels * (taps - 1)
    else:
        additions, comparisons = channels * taps, channels * taps - 1
    if bias is not None:
        additions += 1
    # Gains of equal magnitude share one multiplication, and gains of ±1 need none.
    magnitudes = {call.get_magnitude(gain) for gain in (min_gain, max_gain) if gain is not None} - {1}
    multiplications = len(magnitudes) * channels
    return scale_counts(
        call.output.numel(), additions=additions, multiplications=multiplications, comparisons=comparisons
    )


def _get_form_name(layer: Any) -> str:
    if isinstance(layer, MixedConv):
        return "compound" if isinstance(layer, CompoundConv) else "parallel"
    return f"{layer.extreme}plus_{layer.reduction}"


def _get_weights_and_gains(layer: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Return the weights, and any gains broadcast to (out_channels, in_channels / groups)."""
    weights = [getattr(layer, name) for name in layer.weight_names]
    if not isinstance(layer, MixedConv):
        return weights, []
    return weights, [weights[0].new_ones(weights[0].shape[:2]) * gain for gain in layer.compute_gains()]


def freeze_without_gains(layer: Any, form_name: str, norm: Any) -> nn.Module:
    """Keep `norm` as a multiply-add: folding a negative scale into the weight would swap min and max."""
    layer = normalize_layer(layer)
    if is_cpu_kernel_operand(layer.weight):
        bias = compute_channel_affine(layer.weight, layer.out_channels, layer.bias, None).shift
        layer = FrozenTropicalConv(layer, form_name, [layer.weight], [], bias)
    return append_batch_norm(layer, norm)


def _freeze_layer(layer: Any, norm: Any, context: FreezeContext) -> nn.Module:
    """Fold `norm` into the gains, if there are any: they absorb a scale of either sign."""
    weights, gains = _get_weights_and_gains(layer)
    if not gains:
        return freeze_without_gains(layer, _get_form_name(layer), norm)
    layer = normalize_layer(layer, weights[0].shape)
    affine = compute_channel_affine(weights[0], layer.out_channels, layer.bias, norm)
    gains = [affine.scale_weight(gain) for gain in gains]
    if is_cpu_kernel_operand(weights[0]):
        return FrozenTropicalConv(layer, _get_form_name(layer), weights, gains, affine.shift)
    min_gain, max_gain = (gain.to(weights[0].dtype) for gain in gains)
    folded = copy_with_parameters(layer, min_gain=min_gain, max_gain=max_gain, bias=affine.shift)
    folded.mix = "free"
    return folded


def _can_quantize_layer(layer: Any) -> bool:
    """Return False for neutral padding and infinite weights, which no integer represents."""
    is_finite = all(parameter.isfinite().all() for parameter in layer.parameters())
    return is_finite and layer.padding_mode != "neutral"


def _quantize_layer(layer: Any, norm: Any, input_abs_max: float) -> nn.Module:
    weights, gains = _get_weights_and_gains(layer)
    layer = normalize_layer(layer, weights[0].shape)
    affine = compute_channel_affine(weights[0], layer.out_channels, layer.bias, norm)
    return Int16TropicalConv(
        layer, _get_form_name(layer), quantize_parameters(weights, gains, *affine, input_abs_max)
    )


for extreme, reduction in product(["Min", "Max"], ["Sum", "Min", "Max"]):
    register_window_conversion(f"{extreme}plus_{reduction}".lower(), f"{extreme}Plus{reduction}")
register_window_conversion("compound", "Compound", ("mix",))
register_window_conversion("parallel", "Parallel", ("mix",))
register_operator_cost_rule(["tropical_conv"], _count_tropical_conv)
register_layer_rules(
    [TropicalConv, MixedConv],
    LayerRules(
        freeze=_freeze_layer,
        can_freeze=is_builtin_layer,
        can_fold_batch_norm=has_channels_on_axis_1,
        quantization={"int16": QuantizationRule(_can_quantize_layer, _quantize_layer)},
        get_additive_weights=lambda layer: [getattr(layer, name) for name in layer.weight_names],
    ),
)
