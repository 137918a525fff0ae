"""The arithmetic of a tile of windows, which the Triton kernels share.

Parameters arrive packed as `[tile of rows][input channel][slot][row]`, padded with zeros, so that a thread
reads them in vectors at constant offsets. The slots are each weight's taps, then any gains.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from frugalconv.ops.cuda.window import Tiling, locate_columns, locate_rows, locate_tap


@dataclass(frozen=True, eq=False)
class KernelConfig(Tiling):
    weights: int
    minima: tuple[bool, ...]  # For each weight, whether its windows' minimum is taken.
    maxima: tuple[bool, ...]
    has_gains: bool
    is_adder: bool
    slots: int
    reduction: str
    neutral: bool
    unrolled: bool
    # Backward only.
    for_input: bool
    for_weights: bool
    for_gains: bool
    deterministic: bool  # Bitwise reproducible sums.


class ChannelSelection(NamedTuple):
    """Divides input channels between the exact kernels and the tensor-core kernels."""

    scales: Tensor  # For each input channel; 0 if the exact kernels compute it.
    exact_count: Tensor


@triton.jit
def get_packed_offset(tile: tl.tensor, in_channel: tl.tensor, counts: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Return the offset of each row's first slot."""
    return (tile.to(tl.int64) * counts.group_in + in_channel) * (V.slots * V.rows) + tl.arange(0, V.rows)[
        :, None
    ]


@triton.jit
def is_selected(
    selection: tl.tuple, tile: tl.tensor, in_channel: tl.tensor, counts: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Return whether the exact kernels compute this input channel of the tile's group."""
    if selection is None:
        return True
    else:
        group = tile // tl.cdiv(counts.group_out, V.rows)
        return tl.load(selection.scales + group * counts.group_in + in_channel) == 0


@triton.jit
def load_slot(parameters: tl.tensor, slot: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if (
        V.has_group_per_row
    ):  # A column as tall as a warp would be loaded in its own layout, and then shuffled.
        parameters = tl.broadcast_to(parameters, (V.rows, V.columns))
    return tl.load(parameters + slot * V.rows)


@triton.jit
def load_gains(parameters: tl.tensor, V: tl.constexpr) -> tl.tuple:
    return load_slot(parameters, V.slots - 2, V), load_slot(parameters, V.slots - 1, V)


@triton.jit
def add_tap(windows: tl.tuple, tap: tl.tensor, inputs: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Return input plus weight at `tap`, and the in-bounds mask.

    `windows` holds the input pointers and coordinates of the origins, weight pointers and the tap count.
    """
    input, origin, weights, _taps = windows
    offset, inside = locate_tap(tap, origin, inputs, V)
    weight = load_slot(weights, tap, V)
    return tl.load(input + offset, inside, other=0).to(weight.dtype) + weight, inside


@triton.jit
def compute_window_extrema(windows: tl.tuple, inputs: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Return each window's minimum, maximum and, if unrolled, tap sums. Unused results are dead code."""
    total, inside = add_tap(windows, 0, inputs, V)
    low, high = _mask_padding(total, inside, V)
    totals = (total,)
    if V.unrolled:
        for tap in tl.static_range(1, V.taps):
            total, inside = add_tap(windows, tap, inputs, V)
            low, high = _update_extrema(low, high, total, inside, V)
            totals = totals + (total,)  # noqa: RUF005
    else:
        for tap in range(1, windows[3]):
            total, inside = add_tap(windows, tap, inputs, V)
            low, high = _update_extrema(low, high, total, inside, V)
    return low, high, totals


@triton.jit
def _update_extrema(
    low: tl.tensor, high: tl.tensor, total: tl.tensor, inside: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    low_candidate, high_candidate = _mask_padding(total, inside, V)
    return tl.minimum(low, low_candidate, tl.PropagateNan.ALL), tl.maximum(
        high, high_candidate, tl.PropagateNan.ALL
    )


@triton.jit
def _mask_padding(total: tl.tensor, inside: tl.tensor, V: tl.constexpr) -> tl.tuple:
    if V.neutral:
        return tl.where(inside, total, float("inf")), tl.where(inside, total, float("-inf"))
    else:
        return total, total


@triton.jit
def locate_tile(
    positions: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, counts: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """Return a one-tile program's input offsets, origins, parameter and output offsets, channels and mask."""
    tile, first = tl.program_id(0) % counts.tiles, tl.program_id(0) // counts.tiles
    first_channel, count, group_offset = locate_rows(tile, counts, inputs, V)
    is_valid, image, origin, input_offset, output_offset = locate_columns(
        first.to(tl.int64) * V.columns, positions, inputs, outputs, V
    )
    rows = tl.arange(0, V.rows)[:, None]
    input_offset += image * inputs.image_stride + group_offset
    output_offset += image * outputs.image_stride + (first_channel + rows) * outputs.channel_stride
    channel = first_channel + tl.minimum(rows, count - 1)
    return (
        input_offset,
        origin,
        get_packed_offset(tile, 0, counts, V),
        output_offset,
        channel,
        is_valid & (rows < count),
    )


@triton.jit
def compute_normalizer(abs_max: tl.tensor) -> tl.tensor:
    """Return the power of 2 that scales the value at `abs_max` to about 1; or 1, if it is not finite."""
    exponent = tl.load(abs_max).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    exponent = tl.where(exponent == 255, 127, tl.minimum(tl.maximum(exponent, 1), 253))
    return (254 - exponent << 23).to(tl.float32, bitcast=True)
