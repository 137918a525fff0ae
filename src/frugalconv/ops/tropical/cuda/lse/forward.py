"""The tensor-core forward kernel."""

import triton
import triton.language as tl

from frugalconv.ops.cuda.window import locate_columns, locate_tap
from frugalconv.ops.tropical.cuda.lse.tile import (
    compute_input_factors,
    insert_scheduling_barrier,
    load_window,
    locate_coefficients,
    locate_factors,
    locate_row_tile,
    multiply_matrices,
    stack_taps,
)

CHANNEL_BLOCK = tl.constexpr(16)


@triton.jit(do_not_specialize=["positions", "split_channels"])
def compute_output(
    input: tl.tensor,
    scales: tl.tensor,
    exact_count: tl.tensor,
    factors: tl.tensor,
    coefficients: tl.tensor,
    window_table: tl.tensor,
    extreme_inputs: tl.tensor,
    partial_sums: tl.tensor,
    positions: tl.int32,
    split_channels: tl.int32,
    padded_rows: tl.int32,
    inputs: tl.tuple,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program sums one tile over `split_channels` input channels. Each split has its own partial sums.

    It also fills `window_table` for the backward kernels: each position's offset in an input channel, and
    then each one's bit mask of the taps inside the input. `extreme_inputs` is scratch memory, as
    `[input channel][extreme][position]`.
    """
    if tl.load(exact_count) == counts.groups * counts.group_in:
        return
    tile, first_column = tl.program_id(0) % counts.tiles, tl.program_id(0) // counts.tiles * V.columns
    group, first_row = locate_row_tile(tile, counts, V)
    rows, columns = first_row + tl.arange(0, V.rows), first_column + tl.arange(0, V.columns)
    split, pitch = tl.program_id(1), outputs.channel_stride
    first_channel = group * counts.group_in + split * split_channels
    channel_stop = tl.minimum(first_channel + split_channels, (group + 1) * counts.group_in)
    offsets, tap_masks = _locate_windows(first_column, positions, inputs, outputs, V)
    if tile + split == 0:
        tl.store(window_table + columns, offsets)
        tl.store(window_table + pitch + columns, tap_masks)

    total = tl.zeros((V.rows, V.columns), tl.float32)
    input += first_channel * inputs.channel_stride + offsets
    factors += locate_factors(first_channel, 0, first_row, padded_rows, V)
    first_slope = coefficients + locate_coefficients(first_channel, 0, padded_rows, V)
    first_extreme = extreme_inputs + first_channel * V.extremum_count * pitch
    window = load_window(input, tap_masks, inputs, V)
    for index in range((channel_stop - first_channel).to(tl.int32)):
        scale, operands = tl.load(scales + first_channel + index), ()
        for extreme in tl.static_range(V.extremum_count):
            vectors, extreme_input = compute_input_factors(window, scale, V.signs[extreme], V)
            operands += ((stack_taps(vectors, V).T, tl.where(scale != 0, extreme_input, 0)),)
        for extreme in tl.static_range(V.extremum_count):
            slopes = tl.load(first_slope + rows)[:, None]
            sums = multiply_matrices(tl.load(factors), operands[extreme][0])
            if extreme == V.extremum_count - 1:  # A product's memory fence would wait for earlier loads.
                input += inputs.channel_stride
                window = load_window(input, tap_masks, inputs, V)
            # As an integer, a float's bit pattern is a piecewise linear approximation of its logarithm.
            total = insert_scheduling_barrier(total + slopes * sums.to(tl.int32, bitcast=True).to(tl.float32))
            factors += padded_rows * V.padded_taps
            first_slope += padded_rows
        for extreme in tl.static_range(V.extremum_count):
            tl.store(first_extreme + columns, operands[extreme][1])
            first_extreme += pitch
        first_slope += (V.extremum_count + 1) * padded_rows

    # Gains times extreme inputs are one more matrix product. Every tile of rows stored the same values.
    tl.debug_barrier()
    for first in tl.range(first_channel, channel_stop, CHANNEL_BLOCK, num_stages=1):
        channels = first + tl.arange(0, CHANNEL_BLOCK)
        exists = channels < channel_stop
        for extreme in tl.static_range(V.extremum_count):
            pointers = extreme_inputs + (channels * V.extremum_count + extreme)[:, None] * pitch
            extremes = tl.load(pointers + columns[None, :], exists[:, None], other=0).to(tl.float32)
            gains = _load_coefficients(
                coefficients, channels, exists, V.extremum_count + extreme, rows, padded_rows, V
            )
            total = tl.dot(gains, extremes, total, input_precision="tf32")
        constants = _load_coefficients(
            coefficients, channels, exists, 2 * V.extremum_count, rows, padded_rows, V
        )
        total += tl.sum(constants, 1, keep_dims=True)

    partial_sums += ((split * counts.groups + group) * counts.group_out + rows[:, None]) * pitch
    tl.store(partial_sums + columns[None, :], total, rows[:, None] < counts.group_out)


@triton.jit
def _load_coefficients(
    coefficients: tl.tensor,
    channels: tl.tensor,
    exists: tl.tensor,
    index: tl.constexpr,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Return a matrix of (row, input channel)."""
    offsets = locate_coefficients(channels, index, padded_rows, V)[None, :] + rows[:, None]
    return tl.load(coefficients + offsets, exists[None, :], other=0)


@triton.jit
def _locate_windows(
    first_column: tl.tensor, positions: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    _exists, image, corner, offsets, _output_offsets = locate_columns(
        first_column, positions, inputs, outputs, V
    )
    tap_masks = tl.zeros((1, V.columns), tl.int32)
    for tap in tl.static_range(V.taps):
        tap_masks |= locate_tap(tap, corner, inputs, V)[1].to(tl.int32) << tap
    offsets = (offsets + image * inputs.image_stride).to(tl.int32)
    return offsets.reshape(V.columns), tap_masks.reshape(V.columns)
