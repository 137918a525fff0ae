"""Address tables that map each lane's tile to tensor offsets and staging slots."""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from frugalconv.ops.cpu.structs import TablePool
from frugalconv.ops.cpu.tiling import POSITION_MULTIPLE, ConvShape, Footprint, Tiling, round_up

T = TypeVar("T")

_NO_SLOT = -(2**30)  # Stays negative when any slot is added to it.
_PREFETCH_ELEMENTS = 256


class AxisDescriptor(NamedTuple, Generic[T]):
    size: T  # 0 for the channel axis, whose size is an argument of each gather or scatter.
    stride: T
    slots: T  # Table of int32: the staging slot of each tile-relative coordinate, or negative if unused.
    origins: T  # Table [tile block][lane] of int32: each tile's first coordinate.
    bounds: T  # Table [tile block][2]: the tile-relative range in which any lane is in bounds.


class TensorDescriptor(NamedTuple, Generic[T]):
    axes: T  # Table of four AxisDescriptor, in memory order. The last has stride 1.
    tile_offsets: T  # Table [tile block][lane]: the offset of each tile in the tensor.
    channel_stride: T
    prefetch_distance: T  # In elements.


class _Axis(NamedTuple):
    size: int
    slots: NDArray[np.int64]
    origins: NDArray[np.int64]


def compute_plane_size(footprints: list[Footprint]) -> int:
    """Return the stride of a staged channel in vectors. It is odd, to spread channels over cache sets."""
    slot_count = math.prod(footprint.slot_count for footprint in footprints)
    return (round_up(slot_count, POSITION_MULTIPLE) if slot_count > 2 else slot_count) | 1


def build_tensor_descriptor(
    tables: TablePool,
    shape: ConvShape,
    tiling: Tiling,
    footprints: list[Footprint],
    channels: int,
    chunk_size: int,
) -> int:
    """Return the address of a dense tensor's descriptor, for staging up to `chunk_size` channels."""
    tiles = np.arange(tiling.block_count * shape.lanes).reshape(-1, shape.lanes)
    image, *grid_indices = np.unravel_index(tiles, (tiles.size, *tiling.grid))
    spatial = []
    for dim, (footprint, grid_index) in enumerate(zip(footprints, grid_indices, strict=True)):
        slot_stride = math.prod(inner.slot_count for inner in footprints[dim + 1 :])
        slots = np.where(footprint.slots < 0, _NO_SLOT, footprint.slots * slot_stride)
        spatial.append(_Axis(footprint.size, slots, grid_index * footprint.tile_stride - footprint.padding))

    channel = _Axis(channels, np.arange(chunk_size) * compute_plane_size(footprints), np.zeros_like(tiles))
    batch_axes = [spatial.pop(0)] if shape.batch_is_spatial else []
    if shape.channels_last and channels > 1:
        axes = [*spatial, channel]
    else:
        # Untiled rows are contiguous with each other; merging them lets short rows fill a vector.
        while len(spatial) > 1 and np.ptp(spatial[-1].origins) == 0:
            spatial[-2:] = [_merge_axes(*spatial[-2:])]
        axes = [channel, *spatial] if max(axis.size for axis in spatial) > 1 else [*spatial, channel]
    axes = batch_axes + axes
    axes = [_Axis(1, np.zeros(1, np.int64), np.zeros_like(tiles))] * (4 - len(axes)) + axes

    strides = [math.prod(inner.size for inner in axes[dim + 1 :]) for dim in range(4)]
    offsets = image * strides[0] * axes[0].size
    descriptors = []
    for dim, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        size, slots, origins = axis
        offsets += origins * stride
        bounds = np.stack([-origins.max(1), size - origins.min(1)], axis=1).clip(0, len(slots))
        if dim == 0:  # Mark the lanes after the last tile as out of bounds.
            origins = np.where(image < shape.batch, origins, size)
        slots = np.pad(slots, (0, shape.lanes), constant_values=_NO_SLOT)
        addresses = tables.add(slots, np.int32), tables.add(origins, np.int32), tables.add(bounds)
        descriptors.append(AxisDescriptor(0 if axis is channel else size, stride, *addresses))

    channel_stride = next(descriptor.stride for descriptor in descriptors if descriptor.size == 0)
    prefetch = round_up(_PREFETCH_ELEMENTS, channels if axes[-1] is channel else channel_stride)
    tensor = TensorDescriptor(tables.add(descriptors), tables.add(offsets), channel_stride, prefetch)
    return tables.add(tensor)


def _merge_axes(outer: _Axis, inner: _Axis) -> _Axis:
    """Flatten two axes into one. All tiles must have the same origin on `inner`."""
    padding = -int(inner.origins.flat[0])
    row = np.pad(inner.slots, (0, padding + inner.size), constant_values=_NO_SLOT)
    slots = np.add.outer(outer.slots, row[padding : padding + inner.size]).clip(_NO_SLOT).ravel()
    return _Axis(outer.size * inner.size, slots, outer.origins * inner.size)
