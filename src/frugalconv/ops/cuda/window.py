"""Index arithmetic for windowed Triton kernels: the offsets of channels, positions and taps.

A tile's rows are output channels and its columns positions. Offsets in tensors are 64-bit throughout.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tiling:
    """Compile-time constants, independent of the batch and image size. Windows have three axes."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    taps: int
    rows: int
    columns: int
    has_group_per_row: bool  # Each row is a group of its own, and reads its own input.
    has_partial_tile: bool  # The last tile of such rows is not full.


class Layout(NamedTuple):
    """Spatial sizes and element strides of a contiguous or channels-last tensor."""

    depth: int
    height: int
    width: int
    position_stride: int
    channel_stride: int
    image_stride: int


class ConvDimensions(NamedTuple):
    groups: int
    group_in: int
    group_out: int
    tiles: int  # Row tiles. Unless `has_group_per_row`, a tile lies within one group.
    taps: int  # To bound loops: LLVM would unroll them if this were a constant, and spill.


def get_layout(tensor: Tensor, channels_last: bool) -> Layout:
    channels, *size = tensor.shape[1:]
    depth, height, width = [1] * (3 - len(size)) + size
    plane = math.prod(size)
    return Layout(depth, height, width, *((channels, 1) if channels_last else (1, plane)), channels * plane)


@triton.jit
def locate_rows(tile: tl.tensor, counts: tl.tuple, inputs: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Return a tile's first output channel, the count of remaining channels, and its input offset."""
    if T.has_group_per_row:
        first, count = tile * T.rows, counts.groups - tile * T.rows
        group = first + tl.arange(0, T.rows)[:, None]
        if T.has_partial_tile:  # Otherwise Triton can see that they are adjacent, and loads them as vectors.
            group = tl.minimum(group, counts.groups - 1)
    else:
        group_tiles = tl.cdiv(counts.group_out, T.rows)
        group, within = tile // group_tiles, tile % group_tiles * T.rows
        first, count = group * counts.group_out + within, counts.group_out - within
    return first.to(tl.int64), count, group.to(tl.int64) * counts.group_in * inputs.channel_stride


@triton.jit
def locate_columns(
    first: tl.tensor, stop: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, T: tl.constexpr
) -> tl.tuple:
    """Decode output positions, counted over the whole batch from `first`.

    Returns the mask of positions before `stop`, their image indices, their window origins, and their input
    and output offsets within an image. Positions past `stop` are clamped, so that they are safe to read.
    """
    plane = outputs.depth * outputs.height * outputs.width
    columns = tl.arange(0, T.columns)[None, :]
    last = tl.minimum(stop - first - 1, T.columns).to(tl.int32)
    local = (first % plane).to(tl.int32) + tl.minimum(columns, last)  # Only scalars are divided in 64 bits.
    image, position = first // plane + local // plane, local % plane
    line = position // outputs.width
    origin = (
        line // outputs.height * T.stride[0] - T.before[0],
        line % outputs.height * T.stride[1] - T.before[1],
        position % outputs.width * T.stride[2] - T.before[2],
    )
    output_offset = position.to(tl.int64) * outputs.position_stride
    return columns <= last, image, origin, _compute_offset(origin, inputs), output_offset


@triton.jit
def locate_tap(tap: tl.tensor, origin: tl.tuple, inputs: tl.tuple, T: tl.constexpr) -> tl.tuple:
    """Return a tap's offset from the window origin, and the mask of columns where it is in bounds."""
    steps = _decode_tap(tap, T)
    inside = tl.full((1, T.columns), 1, tl.int1)
    for axis in tl.static_range(3):
        if T.before[axis] + T.after[axis] > 0:  # As unsigned numbers, negative coordinates are huge.
            inside &= (origin[axis] + steps[axis]).to(tl.uint32) < tl.cast(inputs[axis], tl.uint32)
    return _compute_offset(steps, inputs), inside


@triton.jit
def get_tap_offset(tap: tl.tensor, inputs: tl.tuple, T: tl.constexpr) -> tl.tensor:
    return _compute_offset(_decode_tap(tap, T), inputs)


@triton.jit
def _decode_tap(tap: tl.tensor, T: tl.constexpr) -> tl.tuple:
    return (
        tap // (T.kernel[1] * T.kernel[2]) * T.dilation[0],
        tap // T.kernel[2] % T.kernel[1] * T.dilation[1],
        tap % T.kernel[2] * T.dilation[2],
    )


@triton.jit
def _compute_offset(coordinates: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    line = tl.cast((coordinates[0] * inputs.height + coordinates[1]) * inputs.width, tl.int64)
    return (line + coordinates[2]) * inputs.position_stride


@triton.jit
def load_rows(
    first: tl.tensor, count: tl.tensor, columns: tl.tensor, outputs: tl.tuple, T: tl.constexpr
) -> tl.tensor:
    """Load a tile from its first row's pointers, with zeros past `count` rows or the `columns` mask."""
    rows = tl.arange(0, T.rows)[:, None]
    if T.has_group_per_row:
        return tl.load(first + rows.to(tl.int64) * outputs.channel_stride, columns & (rows < count), other=0)
    else:
        # Row by row: loaded whole, the tile is spread over threads by rows before Triton 3.8.
        tile = tl.zeros((T.rows, T.columns), first.dtype.element_ty)
        for row in tl.static_range(T.rows):
            tile = tl.where(rows == row, tl.load(first, row < tl.where(columns, count, 0), other=0), tile)
            first += outputs.channel_stride
        return tile
