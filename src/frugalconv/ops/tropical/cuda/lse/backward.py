"""The tensor-core backward kernels. A tap's share of a gradient is its term over the window's sum.

Each kernel computes the sums again, in the orientation that keeps the quotients in registers.
"""

import triton
import triton.language as tl

from frugalconv.ops.cuda.window import get_tap_offset
from frugalconv.ops.tropical.cuda.lse.tile import (
    compute_input_factors,
    divide_packed,
    extract_tap,
    is_inside,
    join_taps,
    load_parameters,
    load_window,
    locate_factors,
    locate_parameters,
    locate_row_tile,
    multiply_matrices,
    stack_taps,
)


@triton.jit(do_not_specialize=["split_channels"])
def compute_input_gradient(
    input: tl.tensor,
    scales: tl.tensor,
    exact_count: tl.tensor,
    factors: tl.tensor,
    scaled_factors: tl.tensor,
    window_table: tl.tensor,
    output_gradient: tl.tensor,
    input_gradient: tl.tensor,
    split_channels: tl.int32,
    padded_rows: tl.int32,
    inputs: tl.tuple,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program holds one tile of the output gradient, and steps through `split_channels` input channels."""
    if tl.load(exact_count) == counts.groups * counts.group_in:
        return
    tile, first_column = tl.program_id(0) % counts.tiles, tl.program_id(0) // counts.tiles * V.columns
    group, first_row = locate_row_tile(tile, counts, V)
    first_channel = group * counts.group_in + tl.program_id(1) * split_channels
    channel_stop = tl.minimum(first_channel + split_channels, (group + 1) * counts.group_in)
    offsets, tap_masks = _load_window_table(window_table, first_column, outputs, V)
    gradients = ()
    for block in tl.static_range(V.row_blocks):
        row = first_row + block * V.rows
        gradients += (_load_gradient(output_gradient, group, row, first_column, outputs, counts, V).T,)

    offsets = first_channel * inputs.channel_stride + offsets
    input, input_gradient = input + offsets, input_gradient + offsets
    factor_offsets = locate_factors(first_channel, 0, first_row, padded_rows, V)
    factors, scaled_factors = factors + factor_offsets, scaled_factors + factor_offsets
    window = load_window(input, tap_masks, inputs, V)
    for index in range((channel_stop - first_channel).to(tl.int32)):
        input += inputs.channel_stride
        next_window = load_window(input, tap_masks, inputs, V)
        scale, terms = tl.load(scales + first_channel + index), ()
        for extreme in tl.static_range(V.extremum_count):
            vectors = compute_input_factors(window, scale, V.signs[extreme], V)[0]
            input_factors = stack_taps(vectors, V)
            total = tl.zeros((V.columns, V.padded_taps), tl.float32)
            for block in tl.static_range(V.row_blocks):
                sums = multiply_matrices(input_factors, tl.load(factors + block * V.rows * V.padded_taps).T)
                gained = tl.load(scaled_factors + block * V.rows * V.padded_taps)
                total = multiply_matrices(divide_packed(gradients[block], sums), gained, total)
            terms += ((total.to(tl.bfloat16), vectors),)  # Halves the traffic of the change of layout.
            factors += padded_rows * V.padded_taps
            scaled_factors += padded_rows * V.padded_taps
        active_masks = tl.where(scale != 0, tap_masks, 0)
        for tap in tl.static_range(V.taps):
            share = extract_tap(terms[0][0], tap).to(tl.float32) * terms[0][1][tap]
            if V.extremum_count == 2:
                share += extract_tap(terms[1][0], tap).to(tl.float32) * terms[1][1][tap]
            pointers = input_gradient + get_tap_offset(tap, inputs, V)
            tl.atomic_add(pointers, share, is_inside(active_masks, tap), sem="relaxed")
        input_gradient += inputs.channel_stride
        window = next_window


@triton.jit(do_not_specialize=["split_tiles"])
def compute_parameter_gradients(
    input: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    packed: tl.tensor,
    window_table: tl.tensor,
    output_gradient: tl.tensor,
    packed_gradient: tl.tensor,
    split_tiles: tl.int32,
    padded_rows: tl.int32,
    inputs: tl.tuple,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program takes one tile of rows and one input channel, through `split_tiles` tiles of columns.

    A gain's gradient takes each extreme as the mean of input plus weight under the taps' shares. For that,
    each tap has a second matrix column, which holds its input factor times its input.
    """
    group, first_row = locate_row_tile(tl.program_id(0) % counts.tiles, counts, V)
    channel = group * counts.group_in + tl.program_id(0) // counts.tiles
    scale = tl.load(scales + channel)
    if scale == 0:
        return
    first_column = tl.program_id(1) * split_tiles * V.columns
    column_stop = tl.minimum(first_column + split_tiles * V.columns, outputs.channel_stride)
    weight_factors, totals = (), ()
    for extreme in tl.static_range(V.extremum_count):
        matrix = tl.load(factors + locate_factors(channel, extreme, first_row, padded_rows, V))
        if V.for_gains:
            matrix = _interleave(matrix.to(tl.float32), tl.zeros(matrix.shape, tl.float32))
        weight_factors += (matrix,)
        totals += (tl.zeros(matrix.shape, tl.float32),)

    input += channel * inputs.channel_stride
    offsets, tap_masks = _load_window_table(window_table, first_column, outputs, V)
    window = load_window(input + offsets, tap_masks, inputs, V)
    for column in range(first_column, column_stop, V.columns):
        column = tl.multiple_of(column, V.columns)
        next_column = tl.minimum(column + V.columns, column_stop - V.columns)
        offsets, tap_masks = _load_window_table(window_table, next_column, outputs, V)
        gradient = _load_gradient(output_gradient, group, first_row, column, outputs, counts, V)
        updated = ()
        for extreme in tl.static_range(V.extremum_count):
            vectors = compute_input_factors(window, scale, V.signs[extreme], V)[0]
            if V.for_gains:
                input_factors = _interleave(
                    join_taps(vectors, V), join_taps(_multiply_taps(vectors, window, V), V)
                )
            else:
                input_factors = stack_taps(vectors, V)
            quotients = divide_packed(gradient, multiply_matrices(weight_factors[extreme], input_factors.T))
            updated += (multiply_matrices(quotients, input_factors, totals[extreme]),)
        totals, window = updated, load_window(input + offsets, tap_masks, inputs, V)

    for extreme in tl.static_range(V.extremum_count):
        if V.for_gains:
            matrix = _deinterleave(weight_factors[extreme].to(tl.float32))[0]
            share_sums, input_sums = _deinterleave(totals[extreme])
        else:
            matrix, share_sums = weight_factors[extreme].to(tl.float32), totals[extreme]
        weights, gains = load_parameters(packed, channel, extreme, first_row, counts, V)
        weight_offsets, is_tap, gain_offsets, exists = locate_parameters(
            channel, extreme, first_row, counts, V
        )
        tl.atomic_add(
            packed_gradient + weight_offsets, gains[:, None] * matrix * share_sums, is_tap, sem="relaxed"
        )
        if V.for_gains:
            gain_gradients = tl.sum(weights * (matrix * share_sums) + matrix * input_sums, 1)
            tl.atomic_add(packed_gradient + gain_offsets, gain_gradients, exists, sem="relaxed")


@triton.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    # Cast last: Triton 3.6 crashes on a reshaped join that is directly the operand of a product.
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1]).to(tl.bfloat16)


@triton.jit
def _deinterleave(matrix: tl.tensor) -> tl.tuple:
    return tl.split(matrix.reshape(matrix.shape[0], matrix.shape[1] // 2, 2))


@triton.jit
def _multiply_taps(factors: tl.tuple, window: tl.tuple, V: tl.constexpr) -> tl.tuple:
    products = ()
    for tap in tl.static_range(V.taps):
        product = factors[tap] * window[tap].to(tl.float32)
        products += (tl.where(product == product, product, 0) if V.neutral else product,)
    return products


@triton.jit
def _load_window_table(
    table: tl.tensor, first_column: tl.tensor, outputs: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    table += first_column + tl.arange(0, V.columns)
    return tl.load(table), tl.load(table + outputs.channel_stride)


@triton.jit
def _load_gradient(
    gradient: tl.tensor,
    group: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    rows, columns = first_row + tl.arange(0, V.rows)[:, None], first_column + tl.arange(0, V.columns)[None, :]
    gradient += (group * counts.group_out + rows) * outputs.channel_stride
    return tl.load(gradient + columns, rows < counts.group_out, other=0).to(tl.bfloat16)
