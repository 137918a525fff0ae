"""The backward kernel for a sum over channels. It recomputes each window's extremum to save memory."""

import triton
import triton.language as tl

from frugalconv.ops.cuda.window import load_rows, locate_columns, locate_rows, locate_tap
from frugalconv.ops.tropical.cuda.tile import (
    add_tap,
    compute_window_extrema,
    get_packed_offset,
    is_selected,
    load_gains,
)


@triton.jit(
    do_not_specialize=[
        "batch",
        "images_per_step",
        "program_images",
        "program_columns",
        "program_tiles",
        "copy_stride",
    ]
)
def backward(
    input: tl.tensor,
    packed: tl.tensor,
    output_gradient: tl.tensor,
    input_gradient: tl.tensor,
    packed_gradient: tl.tensor,
    selection: tl.tuple,
    batch: tl.int32,
    images_per_step: tl.int32,
    program_images: tl.int32,
    program_columns: tl.int32,
    program_tiles: tl.int32,
    copy_stride: tl.int64,
    inputs: tl.tuple,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program handles one input channel, a range of row tiles and columns, and `program_images` images.

    Columns are the positions of `images_per_step` images. They are decoded once and then step through the
    images, while the parameters' gradients accumulate in registers.

    Gradients are added atomically. If `V.deterministic`, no two programs add to one element: each has all
    columns and a whole group's tiles, and each range of images has its own parameter gradient buffer.
    """
    columns = images_per_step * outputs.depth * outputs.height * outputs.width
    tile_sets, column_sets = tl.cdiv(counts.tiles, program_tiles), tl.cdiv(columns, program_columns)
    first_tile, program = tl.program_id(0) % tile_sets * program_tiles, tl.program_id(0) // tile_sets
    in_channel, program = (program % counts.group_in).to(tl.int64), program // counts.group_in
    if not is_selected(selection, first_tile, in_channel, counts, V):
        return
    first_column, span_index = program % column_sets * program_columns, program // column_sets
    column_stop = tl.minimum(first_column + program_columns, columns)
    image_stop = tl.minimum((span_index + 1) * program_images, batch)

    for tile in range(first_tile, tl.minimum(first_tile + program_tiles, counts.tiles)):
        first_channel, count, group_offset = locate_rows(tl.cast(tile, tl.int32), counts, inputs, V)
        parameter_offset = get_packed_offset(tl.cast(tile, tl.int32), in_channel, counts, V)
        parameters, sums = (
            packed + parameter_offset,
            packed_gradient + span_index * copy_stride + parameter_offset,
        )
        for weight in tl.static_range(V.weights):
            first_slot = weight * V.taps * V.rows
            zero = tl.zeros((V.rows, V.columns), packed.dtype.element_ty)
            low_sum, high_sum, tap_sums = zero, zero, (zero,)
            for _ in tl.static_range(1, V.taps if V.unrolled else 1):
                tap_sums = tap_sums + (zero,)  # noqa: RUF005

            for column in range(first_column, column_stop, V.columns):
                exists, image, origin, input_offset, output_offset = locate_columns(
                    column, column_stop, inputs, outputs, V
                )
                input_offset += group_offset + in_channel * inputs.channel_stride
                upstream = output_gradient + output_offset + first_channel * outputs.channel_stride
                for first_image in range(span_index * program_images, image_stop, images_per_step):
                    is_valid = exists & (first_image + image < image_stop)
                    image_index = tl.minimum(first_image + image, image_stop - 1).to(tl.int64)
                    offset = input_offset + image_index * inputs.image_stride
                    windows = (input + offset, origin, parameters + first_slot, counts.taps)
                    low, high, totals = compute_window_extrema(windows, inputs, V)

                    gradient = load_rows(
                        upstream + image_index * outputs.image_stride, count, is_valid, outputs, V
                    ).to(low.dtype)
                    low_gradient, high_gradient = gradient, gradient
                    # A masked column's gradient is zero, but its other factor may be infinite.
                    if V.has_gains:
                        min_gain, max_gain = load_gains(parameters, V)
                        low_gradient = tl.where(is_valid, gradient * min_gain, 0)
                        high_gradient = tl.where(is_valid, gradient * max_gain, 0)
                        low_sum = tl.where(is_valid, low_sum + gradient * low, low_sum)
                        high_sum = tl.where(is_valid, high_sum + gradient * high, high_sum)

                    if V.has_group_per_row:
                        is_valid &= tl.arange(0, V.rows)[:, None] < count
                    state = (low, high, low_gradient, high_gradient)
                    targets = (input_gradient + offset, is_valid, sums + first_slot)
                    tap_sums = _scatter_gradient(state, windows, totals, tap_sums, targets, inputs, V, weight)

            if V.for_weights and V.unrolled:
                for tap in tl.static_range(V.taps):
                    _add_rows(sums + first_slot + tap * V.rows, tap_sums[tap])
            if V.for_gains:
                if V.minima[weight]:
                    _add_rows(sums + (V.slots - 2) * V.rows, low_sum)
                if V.maxima[weight]:
                    _add_rows(sums + (V.slots - 1) * V.rows, high_sum)


@triton.jit
def _scatter_gradient(
    state: tl.tuple,
    windows: tl.tuple,
    totals: tl.tuple,
    tap_sums: tl.tuple,
    targets: tl.tuple,
    inputs: tl.tuple,
    V: tl.constexpr,
    WEIGHT: tl.constexpr,
) -> tl.tuple:
    """Route each gradient to the first tap that equals its extremum. Return the updated `tap_sums`."""
    # Checking for NaN and infinity at every tap would cost 50% more, so check once per window.
    low, high, low_gradient, high_gradient = state
    probe = low * low_gradient if V.minima[WEIGHT] else high * high_gradient
    if V.minima[WEIGHT] and V.maxima[WEIGHT]:
        probe += high * high_gradient
    if tl.sum(probe) * 0 != 0:
        _scatter_in_loop(state, windows, targets, inputs, V, WEIGHT, True)
    elif V.unrolled:
        new_sums = ()
        for tap in tl.static_range(V.taps):
            tap_gradient, state = _scatter_to_tap(
                tap, totals[tap], state, windows, targets, inputs, V, WEIGHT, False
            )
            new_sums = new_sums + (tap_sums[tap] + tap_gradient,)  # noqa: RUF005
        tap_sums = new_sums
    else:
        _scatter_in_loop(state, windows, targets, inputs, V, WEIGHT, False)
    return tap_sums


@triton.jit
def _scatter_in_loop(
    state: tl.tuple,
    windows: tl.tuple,
    targets: tl.tuple,
    inputs: tl.tuple,
    V: tl.constexpr,
    WEIGHT: tl.constexpr,
    NAN_SAFE: tl.constexpr,
) -> None:
    """Recompute each tap's sum and add its gradient to memory, keeping nothing in registers."""
    for tap in range(0, windows[3]):
        total = add_tap(windows, tap, inputs, V)[0]
        tap_gradient, state = _scatter_to_tap(
            tap, total, state, windows, targets, inputs, V, WEIGHT, NAN_SAFE
        )
        if V.for_weights:
            _add_rows(targets[2] + tap * V.rows, tap_gradient)


@triton.jit
def _scatter_to_tap(
    tap: tl.tensor,
    total: tl.tensor,
    state: tl.tuple,
    windows: tl.tuple,
    targets: tl.tuple,
    inputs: tl.tuple,
    V: tl.constexpr,
    WEIGHT: tl.constexpr,
    NAN_SAFE: tl.constexpr,
) -> tl.tuple:
    """Add one tap's gradient to the input gradient. Return it, and the updated state."""
    low, high, low_gradient, high_gradient = state
    offset, inside = locate_tap(tap, windows[1], inputs, V)
    if V.minima[WEIGHT]:
        tap_gradient, low_gradient = _split_gradient(total, low, low_gradient, inside, V, NAN_SAFE)
    if V.maxima[WEIGHT]:
        high_tap_gradient, high_gradient = _split_gradient(total, high, high_gradient, inside, V, NAN_SAFE)
        tap_gradient = tap_gradient + high_tap_gradient if V.minima[WEIGHT] else high_tap_gradient
    if V.for_input:
        for_input = tap_gradient if V.has_group_per_row else tl.sum(tap_gradient, 0, keep_dims=True)
        tl.atomic_add(targets[0] + offset, for_input, inside & targets[1], sem="relaxed")
    if V.deterministic:  # Another thread's next tap may be this element.
        tl.debug_barrier()
    return tap_gradient, (low, high, low_gradient, high_gradient)


@triton.jit
def _split_gradient(
    total: tl.tensor,
    extreme: tl.tensor,
    remaining: tl.tensor,
    inside: tl.tensor,
    V: tl.constexpr,
    NAN_SAFE: tl.constexpr,
) -> tl.tuple:
    """Return the gradient of this tap, and the gradient that remains for later taps."""
    is_extremum = total == extreme
    if NAN_SAFE:
        is_extremum |= total != total
    if V.neutral:
        is_extremum &= inside
    if NAN_SAFE:
        return tl.where(is_extremum, remaining, 0), tl.where(is_extremum, 0, remaining)
    else:  # Exact for finite values, and multiply-adds run at twice the rate of selections.
        tap_gradient = is_extremum.to(remaining.dtype) * remaining
        return tap_gradient, remaining - tap_gradient


@triton.jit
def _add_rows(sums: tl.tensor, tile: tl.tensor) -> None:
    # In one dimension, so that Triton does not lay the whole tile out to suit this addition.
    tl.atomic_add(tl.reshape(sums, tile.shape[0]), tl.sum(tile, 1), sem="relaxed")
