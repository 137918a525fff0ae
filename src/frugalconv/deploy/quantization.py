"""The quantizer: calibrates input ranges, applies the families' rules, and measures saturation."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv.deploy.freeze_plan import FreezePlan, apply_freeze_plan
from frugalconv.errors import UsageError
from frugalconv.families.registry import LAYER_RULES, get_layer_rules
from frugalconv.families.rules import QuantizedLayer
from frugalconv.introspection.model_calls import Inputs, call_model, observe_inputs, parse_inputs
from frugalconv.introspection.module_copy import copy_module

_HEADROOM = 4  # The input range over the largest calibrated magnitude. It costs two bits.


def quantize_model(
    model: nn.Module, plan: FreezePlan, channels_last: bool, precision: str, batches: Iterable[Inputs]
) -> nn.Module:
    """Return a frozen copy of `model` in which the layers with a rule for `precision` run on integers."""
    duplicate = copy_module(model, share_parameters=True)
    ranges = _calibrate_input_ranges(duplicate, _find_quantizable_layers(duplicate, plan, precision), batches)

    def make_override(path: str) -> Callable[[nn.Module, Any], nn.Module]:
        rule = get_layer_rules(model.get_submodule(path)).quantization[precision]
        return lambda layer, norm: rule.quantize(layer, norm, ranges[path])

    return apply_freeze_plan(model, plan, channels_last, {path: make_override(path) for path in ranges})


def parse_calibration_batches(calibration: Iterable[Any], input_count: int) -> Iterator[Inputs]:
    """Yield the model's inputs from every batch, without any labels that follow them."""
    for batch in [calibration] if isinstance(calibration, Tensor) else calibration:
        yield parse_inputs(
            batch[:input_count] if isinstance(batch, Sequence) else batch, "a calibration batch"
        )


def _find_quantizable_layers(model: nn.Module, plan: FreezePlan, precision: str) -> dict[str, nn.Module]:
    layers = {}
    for path in plan.input_shapes:
        layer = model.get_submodule(path)
        rule = get_layer_rules(layer).quantization.get(precision)
        if rule is not None and rule.can_quantize(layer):
            layers[path] = layer
    if not layers:
        class_names = [
            base.__name__ for base, rules in LAYER_RULES.items() if precision in rules.quantization
        ]
        raise UsageError(
            f"precision={precision!r} applies to subclasses of {' and '.join(class_names)}, and the model "
            "has none that can be quantized"
        )
    for parameter in chain.from_iterable(layer.parameters() for layer in layers.values()):
        if not parameter.is_cpu or parameter.dtype != torch.float32:
            raise UsageError(
                f"precision={precision!r} needs a float32 model on the CPU, got {parameter.dtype} on "
                f"{parameter.device}"
            )
    return layers


def _calibrate_input_ranges(
    model: nn.Module, layers: dict[str, nn.Module], batches: Iterable[Inputs]
) -> dict[str, float]:
    abs_maxima: dict[str, float] = {}

    def record_abs_max(path: str, input: Tensor) -> None:
        abs_max = input.abs().max().item() if input.numel() else 0
        if not math.isfinite(abs_max):
            raise UsageError(f"in calibration, the input of {path or 'the model'} has NaN or infinite values")
        abs_maxima[path] = max(abs_maxima.get(path, 0), abs_max)

    with observe_inputs(layers, record_abs_max):
        for inputs in batches:
            if any(input.any() for input in inputs):
                call_model(model, inputs)
    if not abs_maxima:
        raise UsageError("calibration has no batches, or only zeros: pass representative input")
    if uncalibrated := [path for path in layers if not abs_maxima.get(path)]:
        raise UsageError(
            f"in calibration, {uncalibrated[0] or 'the model'} gets no nonzero input, so its range is "
            "unknown: pass calibration batches that give it representative input"
        )
    return {path: _HEADROOM * abs_max for path, abs_max in abs_maxima.items()}


def find_quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}


@contextmanager
def measure_saturation(model: nn.Module) -> Iterator[Callable[[], float]]:
    """Yield a function that returns the fraction of the quantized layers' input values clipped so far."""
    layers = find_quantized_layers(model)
    counts = Counter[str]()

    def count_saturated(path: str, input: Tensor) -> None:
        factor, limit = layers[path].get_input_range()
        counts.update(saturated=int(((input * factor).round().abs() > limit).sum()), total=input.numel())

    with observe_inputs(layers, count_saturated):
        yield lambda: counts["saturated"] / max(1, counts["total"])
