"""The backward kernel: one axis's gradients, and the preceding axis's norm gradients, in one pass."""

import triton
import triton.language as tl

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
def _load_gradient(
    gradient: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    coordinates: tl.tuple,
    mask: tl.tensor,
    channel_count: tl.tensor,
    size: tl.tuple,
    SHIFT: tl.constexpr,
    AXIS: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Load the gradient of the features before pooling, `SHIFT` positions along `AXIS`."""
    pooled = ()
    for axis in tl.static_range(3):
        pooled += ((coordinates[axis] + (SHIFT if axis == AXIS else 0)) // T.pool[axis],)
    offsets, _ = locate_elements(sample, channel, pooled, channel_count, get_pooled_size(size, T), T)
    return tl.load(gradient + offsets, mask, other=0).to(tl.float32) * (1.0 / count_pooled(pooled, size, T))


@triton.jit
def _store_sum(pointers: tl.tensor, tile: tl.tensor, mask: tl.tensor, T: tl.constexpr) -> None:
    tl.store(pointers, tl.sum(tile, T.position_axis, keep_dims=True), mask)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def compute_filter_gradients(
    output_gradient: tl.tensor,
    input_gradient: tl.tensor,
    partial_sums: tl.tensor,
    previous_input: tl.tensor,
    previous_parameters: tl.tuple,
    input: tl.tensor,
    parameters: tl.tuple,
    norm_gradients: tl.tuple,
    inverse_count: tl.float32,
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
    """Propagate the gradient through axis `FILTER`, then reduce it for the norm of axis `PREVIOUS`.

    Either axis may be None. A row of `partial_sums` holds the gradients of the weight and the bias of the
    norm of `PREVIOUS`, then that of the convolution weight of `FILTER`. `norm_gradients` are the totals for
    the norm of `FILTER`. `inverse_count` is 1 / (values per channel), or 0 if the statistics are constants.
    """
    size, channel_count = (depth, height, width), channel_vectors * T.vector
    channel, coordinates, mask, index, _ = locate_tile(channel_count, size, tile_height, tile_width, T)
    channel_mask, zeros = channel < channel_count, tl.zeros(mask.shape, tl.float32)
    weight_sums, bias_sums, tap_sums = zeros, zeros, ()
    if PREVIOUS is not None:
        previous_taps = load_taps(previous_parameters[0], channel, channel_count, PREVIOUS)
        previous_norm = load_norm(previous_parameters, channel, channel_count, eps)
    if FILTER is not None:
        taps = load_taps(parameters[0], channel, channel_count, FILTER)
        norm = load_norm(parameters, channel, channel_count, eps)
        # The convolution's gradient is scale * gradient + slope * convolution + intercept.
        scale, clamped = norm[0] * norm[3], tl.minimum(channel, channel_count - 1)
        slope = -scale * norm[3] * inverse_count * tl.load(norm_gradients[0] + clamped)
        intercept = -scale * inverse_count * tl.load(norm_gradients[1] + clamped) - slope * norm[2]
        for _tap in tl.static_range(FILTER.taps):
            tap_sums += (zeros,)

    first_sample = tl.program_id(1) * samples_per_program
    for sample in range(first_sample, tl.minimum(first_sample + samples_per_program, batch)):
        offsets, strides = locate_elements(sample, channel, coordinates, channel_count, size, T)
        if PREVIOUS is not None:
            pointers = previous_input + offsets
            line = load_window(
                pointers, mask, coordinates, size, strides, PREVIOUS.center, PREVIOUS.taps, PREVIOUS
            )
        if FILTER is None:
            total = _load_gradient(
                output_gradient, sample, channel, coordinates, mask, channel_count, size, 0, 0, T
            )
        else:
            window = load_window(
                input + offsets,
                mask,
                coordinates,
                size,
                strides,
                FILTER.taps - 1,
                2 * FILTER.taps - 1,
                FILTER,
            )
            total, updated_sums = zeros, ()
            for tap in tl.static_range(
                FILTER.taps
            ):  # Visit the output that reads this position with this tap.
                inside = shift_mask(mask, coordinates, size, FILTER.center - tap, FILTER)
                gradient = _load_gradient(
                    output_gradient,
                    sample,
                    channel,
                    coordinates,
                    inside,
                    channel_count,
                    size,
                    (FILTER.center - tap) * FILTER.dilation,
                    FILTER.axis,
                    T,
                )
                if tap == FILTER.center:
                    total += gradient
                convolution = add_products(zeros, taps, window, FILTER.taps - 1 - tap)
                gradient = tl.where(inside, scale * gradient + (slope * convolution + intercept), 0.0)
                total += taps[tap] * gradient
                updated_sums += (tap_sums[tap] + gradient * window[FILTER.taps - 1],)
            tap_sums = updated_sums
            if input_gradient is not None:
                tl.store(input_gradient + offsets, total, mask)
        if PREVIOUS is not None:
            weight_sums += total * add_products(zeros - previous_norm[2], previous_taps, line, 0)
            bias_sums += total

    NORM_ROWS: tl.constexpr = 0 if PREVIOUS is None else 2
    row = partial_sums + index * (NORM_ROWS + len(tap_sums)) * channel_count
    if PREVIOUS is not None:
        _store_sum(row + channel, weight_sums * previous_norm[3], channel_mask, T)
        _store_sum(row + channel_count + channel, bias_sums, channel_mask, T)
    for tap in tl.static_range(len(tap_sums)):
        _store_sum(
            row + NORM_ROWS * channel_count + channel * FILTER.taps + tap, tap_sums[tap], channel_mask, T
        )
