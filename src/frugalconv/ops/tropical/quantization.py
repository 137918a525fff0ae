"""Quantizes a tropical layer's parameters to int16, at scales that rule out overflow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_INT16_MAX, _INT32_MAX = 2**15 - 1, 2**31 - 1


class QuantizedParameters(NamedTuple):
    """The layer's input is `round(clip(input * input_factor, ±input_limit))`; `output_scale` dequantizes."""

    weights: list[Tensor]
    gains: list[Tensor]
    input_factor: float
    input_limit: int
    output_scale: Tensor
    bias: Tensor


def quantize_parameters(
    weights: Sequence[Tensor], gains: Sequence[Tensor], scale: Tensor, bias: Tensor, input_abs_max: float
) -> QuantizedParameters:
    """Quantize for input within ±`input_abs_max`, and output that is multiplied by `scale` before `bias`."""
    channels = weights[0].shape[1]
    # The bound on quantized input plus weight. With gains, term and gain split the accumulator's 31 bits.
    max_term = min(_INT16_MAX, math.isqrt(2**33 // channels) if gains else _INT32_MAX // channels)
    term_abs_max = input_abs_max + max(weight.abs().max().item() for weight in weights)
    # `max_term - 1` reserves one unit for rounding.
    factor = torch.tensor((max_term - 1) / max(term_abs_max, 1e-20), dtype=torch.float32).item()
    output_scale, int16_gains = scale.double() / factor, []
    if gains:
        magnitudes = torch.cat(list(gains), 1).double().abs()
        max_gain_sum = _INT32_MAX // max_term - channels
        gain_scale = torch.maximum(magnitudes.amax(1) / _INT16_MAX, magnitudes.sum(1) / max_gain_sum)
        gain_scale = gain_scale.clamp_min(1e-300)
        int16_gains = [(gain / gain_scale[:, None]).round().short() for gain in gains]
        output_scale = output_scale * gain_scale
    int16_weights = [(weight.double() * factor).round().short() for weight in weights]
    return QuantizedParameters(
        int16_weights, int16_gains, factor, round(input_abs_max * factor), output_scale.float(), bias.float()
    )
