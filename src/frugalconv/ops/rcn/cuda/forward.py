"""The forward kernel: one or two axes in one pass over memory."""

import triton
import triton.language as tl

from frugalconv.ops.cuda.batch_norm import store_moments
from frugalconv.ops.rcn.cuda.tile import (
    SIZE_ARGUMENTS,
    add_products,
    count_pooled,
    get_pooled_size,
    load_norm,
    load_taps,
    load_window,
    locate_elements,
    locate_tile,
    shift_mask,
)


@triton.jit
def _fold_norm(
    parameters: tl.tuple, channel: tl.tensor, channel_count: tl.tensor, eps: tl.tensor, FILTER: tl.constexpr
) -> tl.tuple:
    """Return the taps and the bias of one filter that equals convolution, norm and residual."""
    taps = load_taps(parameters[0], channel, channel_count, FILTER)
    weight, bias, mean, inverse_std = load_norm(parameters, channel, channel_count, eps)
    folded = ()
    for tap in tl.static_range(FILTER.taps):
        folded += (taps[tap] * (weight * inverse_std) + (1.0 if tap == FILTER.center else 0.0),)
    return folded, bias - mean * weight * inverse_std


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def compute_filter_output(
    input: tl.tensor,
    intermediate: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    previous_parameters: tl.tuple,
    parameters: tl.tuple,
    eps: tl.float32,
    batch: tl.int32,
    samples_per_program: tl.int32,
    channel_vectors: tl.int32,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    tile_height: tl.int32,
    tile_width: tl.int32,
    PREVIOUS: tl.constexpr,
    FILTER: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Apply axis `FILTER` and pool into `output`; or without `output`, sum the moments of its convolution.

    Axis `PREVIOUS`, if given, is applied first: it is recomputed at each tap, and stored in `intermediate`
    if that is given.
    """
    size, channel_count = (depth, height, width), channel_vectors * T.vector
    pooled_size = get_pooled_size(size, T)
    channel, pooled, tile_mask, index, count = locate_tile(
        channel_count, pooled_size, tile_height, tile_width, T
    )
    zeros = tl.zeros(tile_mask.shape, tl.float32)
    if PREVIOUS is not None:
        previous_taps, previous_bias = _fold_norm(previous_parameters, channel, channel_count, eps, PREVIOUS)
    if output is None:
        taps, bias = load_taps(parameters[0], channel, channel_count, FILTER), zeros
    else:
        taps, bias = _fold_norm(parameters, channel, channel_count, eps, FILTER)

    sums, squares = zeros, zeros
    first_sample = tl.program_id(1) * samples_per_program
    for sample in range(first_sample, tl.minimum(first_sample + samples_per_program, batch)):
        total = zeros
        for element in tl.static_range(T.pool[0] * T.pool[1] * T.pool[2]):
            coordinates = (
                pooled[0] * T.pool[0] + element // (T.pool[1] * T.pool[2]),
                pooled[1] * T.pool[1] + element // T.pool[2] % T.pool[1],
                pooled[2] * T.pool[2] + element % T.pool[2],
            )
            mask = tile_mask
            if element > 0:
                mask &= (coordinates[0] < depth) & (coordinates[1] < height) & (coordinates[2] < width)
            offsets, strides = locate_elements(sample, channel, coordinates, channel_count, size, T)
            if PREVIOUS is None:
                window = load_window(
                    input + offsets, mask, coordinates, size, strides, FILTER.center, FILTER.taps, FILTER
                )
            else:
                window = ()
                for tap in tl.static_range(-FILTER.center, FILTER.taps - FILTER.center):
                    inside = shift_mask(mask, coordinates, size, tap, FILTER)
                    pointers = input + offsets + tap * FILTER.dilation * strides[FILTER.axis]
                    line = load_window(
                        pointers, inside, coordinates, size, strides, PREVIOUS.center, PREVIOUS.taps, PREVIOUS
                    )
                    window += (add_products(tl.where(inside, previous_bias, 0.0), previous_taps, line, 0),)
                if intermediate is not None:
                    tl.store(intermediate + offsets, window[FILTER.center], mask)
            total = add_products(total, taps, window, 0)

        if output is None:
            sums += total
            squares += total * total
        else:
            offsets, strides = locate_elements(sample, channel, pooled, channel_count, pooled_size, T)
            tl.store(output + offsets, total * (1.0 / count_pooled(pooled, size, T)) + bias, tile_mask)
    if output is None:
        store_moments(partial_sums, sums, squares, channel, channel_count, index, count, T.position_axis)
