"""The backward kernel for a minimum or maximum over channels, where each output depends on one tap."""

import triton
import triton.language as tl

from frugalconv.ops.cuda.window import locate_tap
from frugalconv.ops.tropical.cuda.tile import add_tap, locate_tile


@triton.jit(do_not_specialize=["positions"])
def scatter_to_arg_extremum(
    input: tl.tensor,
    packed: tl.tensor,
    output_gradient: tl.tensor,
    input_target: tl.tensor,
    packed_target: tl.tensor,
    positions: tl.int64,
    inputs: tl.tuple,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program finds one tile's argmin or argmax taps, and adds the gradient at their offsets.

    If `V.deterministic`, the targets are laid out like the output, and receive the offsets, or -1 in padding.
    """
    input_offset, origin, parameter_offset, output_offset, _channel, store_mask = locate_tile(
        positions, inputs, outputs, counts, V
    )
    input += input_offset
    best = tl.zeros((V.rows, V.columns), packed.dtype.element_ty)
    best_index = tl.zeros(best.shape, tl.int32)  # Counted over input channels and taps.
    for first in range(0, counts.group_in * V.taps, V.taps):
        windows = (input, origin, packed + parameter_offset + first * V.rows, counts.taps)
        extreme, has_valid_tap = add_tap(windows, 0, inputs, V)
        tap_index = tl.full(best.shape, first, tl.int32)
        for tap in range(1, counts.taps):
            total, inside = add_tap(windows, tap, inputs, V)
            is_extremum = _is_better(total, extreme, V.minima[0])
            if V.neutral:
                is_extremum, has_valid_tap = inside & (is_extremum | ~has_valid_tap), has_valid_tap | inside
            extreme, tap_index = (
                tl.where(is_extremum, total, extreme),
                tl.where(is_extremum, first + tap, tap_index),
            )
        better = _is_better(extreme, best, V.reduction == "min") | (first == 0)
        best, best_index = tl.where(better, extreme, best), tl.where(better, tap_index, best_index)
        input += inputs.channel_stride

    tap_offset, is_input = locate_tap(best_index % V.taps, origin, inputs, V)
    input_offset += (best_index // V.taps).to(tl.int64) * inputs.channel_stride + tap_offset
    parameter_offset += best_index * V.rows
    if V.deterministic:
        if V.for_input:
            tl.store(input_target + output_offset, tl.where(is_input, input_offset, -1), store_mask)
        if V.for_weights:
            tl.store(packed_target + output_offset, parameter_offset, store_mask)
    else:
        gradient = tl.load(output_gradient + output_offset, store_mask, other=0).to(best.dtype)
        if V.for_input:
            tl.atomic_add(input_target + input_offset, gradient, store_mask & is_input, sem="relaxed")
        if V.for_weights:
            tl.atomic_add(packed_target + parameter_offset, gradient, store_mask, sem="relaxed")


@triton.jit
def _is_better(candidate: tl.tensor, current: tl.tensor, LOWER: tl.constexpr) -> tl.tensor:
    """Compare strictly, so that the first of equal values is kept. NaN replaces any number."""
    is_worse_or_equal = candidate >= current if LOWER else candidate <= current
    return ~is_worse_or_equal & (current == current)
