"""Decides which input channels run on tensor cores, and computes their weight factors."""

import triton
import triton.language as tl

from frugalconv.ops.tropical.cuda.lse.tile import (
    EXPONENT_BIAS,
    EXPONENT_RANGE,
    load_parameters,
    locate_coefficients,
    locate_factors,
)

_TOLERANCE = tl.constexpr(2 * 2.0**-8)  # Twice bfloat16's unit roundoff.
_GAIN_ERROR = tl.constexpr(2.0**-10)  # The gain of a window's extreme input is truncated to TF32.
_LOGARITHM_ERROR = tl.constexpr(0.125)  # Bounds the bit-pattern log2's error plus factor rounding.
_LOGARITHM_OFFSET = tl.constexpr(127 - 0.043)  # float32's exponent bias, minus that log2's mean error.
# Magnitudes further from 1 than this factor could overflow or underflow in the backward pass.
_MAX_MAGNITUDE = tl.constexpr(2.0**16)
# Exponents are differences of `scale * input`, in float32. This limits their rounding error to 2^-8.
_MAX_SCALED_INPUT = tl.constexpr(2.0**16)


@triton.jit
def prepare_weight_factors(
    packed: tl.tensor,
    input_abs_max: tl.tensor,
    scales: tl.tensor,
    exact_count: tl.tensor,
    factors: tl.tensor,
    scaled_factors: tl.tensor,
    coefficients: tl.tensor,
    padded_rows: tl.int32,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program takes one input channel. A scale of 0 assigns that channel to the exact kernels."""
    channel = tl.program_id(0).to(tl.int64)
    weight_range = tl.zeros((V.rows,), tl.float32)
    weight_abs_max, gain_abs_max = weight_range, weight_range
    for first_row in range(0, counts.group_out, V.rows):
        for extreme in tl.static_range(V.extremum_count):
            weights, gains = load_parameters(packed, channel, extreme, first_row, counts, V)
            weights, gains = _replace_nan(weights), _replace_nan(gains)
            high, low = _find_extreme(weights, 1, V), _find_extreme(weights, -1, V)
            weight_range = tl.maximum(weight_range, high - low)
            weight_abs_max = tl.maximum(weight_abs_max, tl.maximum(high, -low))
            gain_abs_max = tl.maximum(gain_abs_max, tl.abs(gains))

    largest_input = tl.load(input_abs_max + channel).to(tl.float32, bitcast=True)
    magnitude = largest_input + tl.max(weight_abs_max)
    scale = EXPONENT_RANGE / tl.maximum(
        tl.max(weight_range), magnitude * (EXPONENT_RANGE / _MAX_SCALED_INPUT)
    )
    error_bound = (tl.log2(V.taps * 1.0) + _LOGARITHM_ERROR) / scale + _GAIN_ERROR * largest_input
    is_accurate = error_bound <= _TOLERANCE * magnitude
    is_accurate &= _is_in_range(magnitude) & _is_in_range(tl.max(gain_abs_max))
    tl.store(scales + channel, tl.where(is_accurate, scale, 0))
    if not is_accurate:
        tl.atomic_add(exact_count, 1, sem="relaxed")
    scale = tl.where(is_accurate, scale, 1)

    for first_row in range(0, padded_rows, V.rows):
        rows, constant = first_row + tl.arange(0, V.rows), tl.zeros((V.rows,), tl.float32)
        for extreme in tl.static_range(V.extremum_count):
            weights, gains = load_parameters(packed, channel, extreme, first_row, counts, V)
            weights, gains = tl.where(is_accurate, weights, 0), tl.where(is_accurate, gains, 0)
            kernel_extreme, slope = _find_extreme(weights, V.signs[extreme], V), V.signs[extreme] * scale
            values = tl.exp2(slope * (weights - kernel_extreme[:, None]) + EXPONENT_BIAS)
            values = tl.where(tl.arange(0, V.padded_taps)[None, :] < V.taps, values, 0).to(tl.bfloat16)
            offsets = locate_factors(channel, extreme, first_row, padded_rows, V)
            tl.store(factors + offsets, values)
            if V.has_gains:
                tl.store(scaled_factors + offsets, values.to(tl.float32) * gains[:, None])
            first = locate_coefficients(channel, extreme, padded_rows, V)
            tl.store(coefficients + first + rows, gains / slope * 2.0**-23)
            tl.store(coefficients + first + V.extremum_count * padded_rows + rows, gains)
            constant += gains * (kernel_extreme - (_LOGARITHM_OFFSET + 2 * EXPONENT_BIAS) / slope)
        first = locate_coefficients(channel, 2 * V.extremum_count, padded_rows, V)
        tl.store(coefficients + first + rows, constant)


@triton.jit
def _find_extreme(weights: tl.tensor, sign: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    is_tap = tl.arange(0, V.padded_taps)[None, :] < V.taps
    return sign * tl.max(tl.where(is_tap, sign * weights, float("-inf")), 1)


@triton.jit
def _replace_nan(values: tl.tensor) -> tl.tensor:
    """With infinity, since `tl.max` ignores NaN."""
    return tl.where(values == values, values, float("inf"))


@triton.jit
def _is_in_range(magnitude: tl.tensor) -> tl.tensor:
    return (magnitude >= 1 / _MAX_MAGNITUDE) & (magnitude <= _MAX_MAGNITUDE)
