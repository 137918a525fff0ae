"""Implicit-GEMM addressing: a channels-last tensor as one matrix per tap, with the channels as columns."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from frugalconv.ops.cpu.simd import INDEX, Pointer, Value
from frugalconv.ops.cpu.structs import TablePool

T = TypeVar("T", int, Value)


class AxisAccess(NamedTuple):
    """Each tap accesses `length` positions, `stride` apart, from its start. Outside `size` is padding."""

    size: int
    length: int
    stride: int = 1
    starts: Sequence[int] = (0,)


class MatrixLayout(NamedTuple, Generic[T]):
    """Consecutive rows run along one tensor axis, a *line*; a table locates each line. Units are elements."""

    line_offsets: T  # Table [tap][line]; negative for padding.
    line_count: T
    starts: T  # Table [tap]. This and the next three fields are the `AxisAccess` of a line.
    size: T
    length: T
    stride: T
    position_stride: T
    component_stride: T


def build_activation_layout(
    tables: TablePool, axes: Sequence[AxisAccess], line_axis: int, n: int, channels: int, tap_count: int
) -> MatrixLayout[int]:
    """`axes` starts with the batch. If they have a single tap, it is repeated `tap_count` times."""
    strides = [n * channels * math.prod(axis.size for axis in axes[dim + 1 :]) for dim in range(len(axes))]
    offsets, line = np.zeros((1, 1), np.int64), axes[line_axis]
    for dim, axis in enumerate(axes):
        positions = np.add.outer(axis.starts, np.arange(axis.length) * axis.stride)[None, :, None, :]
        if dim == line_axis:
            positions = np.zeros_like(positions[..., :1])
        outer = offsets[:, None, :, None]
        in_bounds = (outer >= 0) & (positions >= 0) & (positions < axis.size)
        offsets = np.where(in_bounds, outer + positions * strides[dim], -1)
        offsets = offsets.reshape(len(outer) * len(axis.starts), -1)
    return MatrixLayout(
        tables.add(np.broadcast_to(offsets, (tap_count, offsets.shape[1]))),
        offsets.shape[1],
        tables.add(np.resize(line.starts, tap_count)),
        *line[:3],
        strides[line_axis],
        channels,
    )


def build_weight_layout(
    tables: TablePool, shape: Sequence[int], taps: Sequence[Sequence[int]]
) -> MatrixLayout[int]:
    """`shape` is (n, out / n, *kernel, in / n), and `taps` lists the taps to use along each axis."""
    _, rows, *kernel, channels = shape
    offsets = [np.ravel_multi_index(tap, kernel) * channels for tap in product(*taps)]
    stride, starts = math.prod(kernel) * channels, tables.add([0] * len(offsets))
    return MatrixLayout(tables.add(offsets), 1, starts, rows, rows, 1, stride, rows * stride)


def build_packed_weight_layout(
    tables: TablePool, tap_count: int, rows: int, channels: int
) -> MatrixLayout[int]:
    """The weight has shape (n, *kernel, rows, channels), which is (n, *kernel, in / n, out / n)."""
    offsets, starts = tables.add(np.arange(tap_count) * rows * channels), tables.add([0] * tap_count)
    return MatrixLayout(offsets, 1, starts, rows, rows, 1, channels, tap_count * rows * channels)


class RowLocation(NamedTuple):
    offset: Value
    in_bounds: Value


def make_row_locator(layout: MatrixLayout[Value], row: Value) -> Callable[[Value], RowLocation]:
    """Emit the tap-independent part of the address of `row`, and return an emitter of the remainder."""
    line_offsets = Pointer(layout.line_offsets, INDEX) + row // layout.length
    base_position = row % layout.length * layout.stride

    def locate_row(tap: Value) -> RowLocation:
        line_offset = line_offsets[tap * layout.line_count]
        position = base_position + Pointer(layout.starts, INDEX)[tap]
        offset = line_offset + position * layout.position_stride
        return RowLocation(offset, (line_offset >= 0) & (position >= 0) & (position < layout.size))

    return locate_row
