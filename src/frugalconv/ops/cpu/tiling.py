"""Partitions a convolution's output into equal tiles, one for each vector lane.

Lanes hold different tiles, of one image or of several, so a tap has the same offset in all lanes for any
batch size, stride and dilation. The tiles of one vector are a *tile block*.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frugalconv.ops.cpu.target import VECTOR_BYTES
from frugalconv.ops.window import Window, ceil_div

# Staging buffer sizes per thread, in vectors. Input, input gradient and output together fit a 1 MB L2 cache.
INPUT_BUDGET = 160 * 1024 // VECTOR_BYTES
OUTPUT_BUDGET = 288 * 1024 // VECTOR_BYTES
POSITION_MULTIPLE = 4  # Register tiles cover 1, 2 or 4 positions.
_NOMINAL_THREAD_COUNT = 8  # A constant, so that results do not depend on the actual thread count.


class ConvShape(NamedTuple):
    """A convolution's shape, always with three spatial axes."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    size: tuple[int, ...]
    window: Window
    channels_last: bool
    bits: int
    batch_is_spatial: bool  # The first spatial axis is the batch, so a tile can span several small images.

    @property
    def lanes(self) -> int:
        return 8 * VECTOR_BYTES // self.bits


class Footprint:
    """The coordinates that `tile_size` windows access along one axis, and their staging slots."""

    def __init__(
        self, size: int, tile_size: int, kernel: int = 1, stride: int = 1, dilation: int = 1, padding: int = 0
    ) -> None:
        self.size, self.padding, self.tile_stride = size, padding, tile_size * stride
        slot_layout = _compute_slot_layout(tile_size, kernel, stride, dilation)
        position_stride, tap_stride, self.slot_count = map(int, slot_layout)
        self.position_slots = np.arange(tile_size) * position_stride
        self.tap_slots = np.arange(kernel) * tap_stride
        coordinates = np.add.outer(np.arange(tile_size) * stride, np.arange(kernel) * dilation)
        self.slots = np.full(coordinates.max() + 1, -1)  # Indexed by coordinate; -1 if no tap reads it.
        self.slots[coordinates] = np.add.outer(self.position_slots, self.tap_slots)


def _compute_slot_layout(tile_size: Any, kernel: int, stride: int, dilation: int) -> tuple[Any, Any, Any]:
    """Return the position stride, tap stride and slot count. Gaps that no tap reads get no slots."""
    divisor = math.gcd(stride, dilation)
    windows_overlap = (tile_size > dilation // divisor) & (kernel > stride // divisor)
    position_stride = np.where(windows_overlap, stride // divisor, 1)
    tap_stride = np.where(windows_overlap, dilation // divisor, tile_size)
    return position_stride, tap_stride, (tile_size - 1) * position_stride + (kernel - 1) * tap_stride + 1


class Tiling:
    def __init__(self, shape: ConvShape) -> None:
        output_size, tile_size = shape.window.get_output_size(shape.size), _select_tile_size(shape)
        self.grid = tuple(map(ceil_div, output_size, tile_size))
        self.block_count = ceil_div(shape.batch * math.prod(self.grid), shape.lanes)
        self.input = list(map(Footprint, shape.size, tile_size, *shape.window[:4]))
        self.output = list(map(Footprint, output_size, tile_size))

        # Offsets in a staged input channel: of each position's window, and of each tap within a window.
        plane_shape = [footprint.slot_count for footprint in self.input]
        position_slots = np.ix_(*(footprint.position_slots for footprint in self.input))
        tap_slots = np.ix_(*(footprint.tap_slots for footprint in self.input))
        self.position_offsets = np.ravel_multi_index(position_slots, plane_shape).ravel()
        self.tap_offsets = np.ravel_multi_index(tap_slots, plane_shape).ravel()

    @property
    def max_overlap_distance(self) -> int:
        """The largest difference between the indices of two tiles that read a common input element."""
        distance = 0
        for tile_count, axis in zip(self.grid, self.input, strict=True):
            distance = distance * tile_count + min(tile_count - 1, (len(axis.slots) - 1) // axis.tile_stride)
        return distance


def _select_tile_size(shape: ConvShape) -> tuple[int, ...]:
    """Return the tile size with the lowest estimated cycle count, among all even partitions of each axis."""
    batch, in_channels, out_channels, groups, size, window, channels_last, _, batch_is_spatial = shape
    lanes, output_size = shape.lanes, window.get_output_size(size)
    tile = np.ix_(*map(_list_tile_sizes, output_size))
    staged_size = [_compute_slot_layout(*axis)[2] for axis in zip(tile, *window[:3], strict=True)]
    position_count, slot_count = math.prod(tile), math.prod(staged_size)
    block_count = ceil_div(batch * math.prod(map(ceil_div, output_size, tile)), lanes)

    def count_transposes(extent: Any, channels: int, width: Any) -> Any:
        if channels_last or (batch_is_spatial and max(size[1:] + output_size[1:]) == 1):
            return math.prod(extent) * ceil_div(channels, lanes)
        planes, rows = channels, extent[0] * extent[1]
        if batch_is_spatial:
            planes, rows = channels * extent[0], extent[1]
        rows_merge = tile[2] == output_size[2]
        return planes * np.where(rows_merge, ceil_div(rows * width, lanes), rows * ceil_div(width, lanes))

    row_width = np.minimum(
        np.minimum((tile[2] - 1) * window.stride[2] + window.get_span()[2], size[2]),
        window.kernel[2] * round_up(tile[2] * window.stride[2], lanes),
    )
    transpose_count = count_transposes(staged_size, in_channels, row_width)
    transpose_count = transpose_count + count_transposes(tile, out_channels, tile[2])
    padded_count = np.where(position_count > 2, round_up(position_count, POSITION_MULTIPLE), position_count)
    weight_count = out_channels * in_channels // groups * math.prod(window.kernel)
    staging_cycles = 3 * lanes * transpose_count + in_channels * (slot_count + 20)
    block_cycles = weight_count * (padded_count + 1) + staging_cycles + 500
    range_count = max(1, min(in_channels, out_channels) // 2)  # Threads can also partition the channels.
    task_count = np.maximum(round_up(block_count * range_count, 2), _NOMINAL_THREAD_COUNT)
    cycles = block_cycles / range_count * task_count

    # Exceeding a budget is penalised quadratically, so only the smallest such tile can be selected.
    min_chunk_size = lanes if channels_last else 8
    budget_ratio = np.maximum(
        slot_count * min(in_channels, min_chunk_size) / INPUT_BUDGET,
        position_count * min(out_channels, 64, min_chunk_size * out_channels // groups) / OUTPUT_BUDGET,
    )
    best = np.unravel_index(np.argmin(cycles * np.maximum(budget_ratio, 1) ** 2), cycles.shape)
    return tuple(int(sizes.ravel()[index]) for sizes, index in zip(tile, best, strict=True))


def _list_tile_sizes(length: int) -> NDArray[np.int64]:
    """Return the distinct values of `ceil(length / tile_count)` that fit the output budget."""
    small_counts = np.arange(1, min(math.isqrt(length) + 1, length) + 1)
    sizes = np.union1d(ceil_div(length, small_counts), ceil_div(length, ceil_div(length, small_counts)))
    return sizes[sizes <= OUTPUT_BUDGET]


def round_up(value: Any, multiple: Any) -> Any:
    return ceil_div(value, multiple) * multiple
