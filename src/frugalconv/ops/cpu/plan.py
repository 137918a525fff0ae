"""The execution plan of a convolution shape: channel blocking, address tables and the split-K schedule."""

import functools
import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from frugalconv.ops.cpu import staging
from frugalconv.ops.cpu.addressing import build_tensor_descriptor, compute_plane_size
from frugalconv.ops.cpu.compiler import compile_kernel
from frugalconv.ops.cpu.structs import TablePool
from frugalconv.ops.cpu.tiling import (
    INPUT_BUDGET,
    OUTPUT_BUDGET,
    POSITION_MULTIPLE,
    ConvShape,
    Tiling,
    round_up,
)
from frugalconv.ops.window import ceil_div

T = TypeVar("T")

MAX_UNROLLED_TAPS = 25
OUT_CHANNEL_MULTIPLE = 8  # Register tiles cover 1, 2, 4 or 8 output channels.


class PlanDescriptor(NamedTuple, Generic[T]):
    """The fields of a `Plan` that kernels load. Sizes in scratch memory are in vectors."""

    in_channels: T
    out_channels: T
    in_per_group: T
    out_per_group: T
    in_chunk_size: T  # The number of channels staged at once.
    out_chunk_size: T
    in_plane_size: T  # The stride of a staged channel.
    out_plane_size: T
    input_descriptor: T  # The address of a TensorDescriptor.
    output_descriptor: T
    position_count: T
    position_offsets: T
    tap_count: T
    tap_offsets: T  # In bytes, which saves a shift in the innermost loop.
    tile_block_count: T
    split_count: T
    color_count: T
    gather_kernel: T
    scatter_kernel: T


class TapConfig(NamedTuple):
    """The properties of the window that are compile-time constants."""

    unroll_count: int  # The number of taps, or 0 if the window is too large to unroll.
    run_length: int  # The number of consecutive taps that are contiguous in the staging buffer.


class Plan:
    """In the backward pass, each *split* of the tile blocks accumulates private parameter gradients.

    Neighbouring splits may add to the same input gradients, so they get different *colors*, and one color
    runs at a time. Splits and colors are independent of the thread count, and therefore so are the results.
    """

    def __init__(self, shape: ConvShape) -> None:
        self.shape, self._tables = shape, TablePool()
        tables, tiling = self._tables, Tiling(shape)
        in_channels, out_channels, lanes = shape.in_channels, shape.out_channels, shape.lanes
        in_per_group, out_per_group = in_channels // shape.groups, out_channels // shape.groups
        in_plane_size, out_plane_size = compute_plane_size(tiling.input), compute_plane_size(tiling.output)
        block_count, tap_count = tiling.block_count, len(tiling.tap_offsets)

        in_chunk_size = min(in_channels, _round_down_nonzero(min(INPUT_BUDGET // in_plane_size, 16), lanes))
        # With groups, stage no more output channels than depend on the staged input channels.
        dependent_channels = ceil_div(in_chunk_size, in_per_group) * out_per_group
        out_chunk_size = min(dependent_channels, _round_down_nonzero(OUTPUT_BUDGET // out_plane_size, 16))
        out_chunk_size = min(round_up(out_chunk_size, OUT_CHANNEL_MULTIPLE), out_channels)

        positions = tiling.position_offsets
        if len(positions) > 2:  # Padding positions repeat the first window; their outputs are discarded.
            positions = np.pad(positions, (0, -len(positions) % POSITION_MULTIPLE))

        weight_count = out_channels * in_per_group * tap_count
        activation_count = shape.batch * sum(
            channels * math.prod(footprint.size for footprint in footprints)
            for channels, footprints in ((in_channels, tiling.input), (out_channels, tiling.output))
        )
        max_split_count = min(ceil_div(1024, max(in_channels, 16)), activation_count // (4 * weight_count))
        split_count = max(1, min(block_count, max_split_count))
        first_tiles = np.arange(split_count) * block_count // split_count * lanes
        image_grid = tiling.grid[1:] if shape.batch_is_spatial else tiling.grid
        color_count = 1
        if (first_tiles % math.prod(image_grid)).any():  # A split starts inside an image.
            color_count += ceil_div(tiling.max_overlap_distance, block_count // split_count * lanes)

        describe_tensor = functools.partial(build_tensor_descriptor, tables, shape, tiling)
        self.descriptor = PlanDescriptor(
            in_channels=in_channels,
            out_channels=out_channels,
            in_per_group=in_per_group,
            out_per_group=out_per_group,
            in_chunk_size=in_chunk_size,
            out_chunk_size=out_chunk_size,
            in_plane_size=in_plane_size,
            out_plane_size=out_plane_size,
            input_descriptor=describe_tensor(tiling.input, in_channels, in_chunk_size),
            output_descriptor=describe_tensor(tiling.output, out_channels, out_chunk_size),
            position_count=len(positions),
            position_offsets=tables.add(positions),
            tap_count=tap_count,
            tap_offsets=tables.add(tiling.tap_offsets * lanes * shape.bits // 8),
            tile_block_count=block_count,
            split_count=split_count,
            color_count=min(color_count, split_count),
            gather_kernel=compile_kernel(staging.emit_gather_kernel, shape.bits),
            scatter_kernel=compile_kernel(staging.emit_scatter_kernel, shape.bits, False),
        )
        row_slots = tiling.input[-1].tap_slots
        run_length = len(row_slots) if row_slots[-1] == len(row_slots) - 1 else 1
        self.taps = TapConfig(tap_count, run_length) if tap_count <= MAX_UNROLLED_TAPS else TapConfig(0, 1)
        self.address = tables.add(self.descriptor)
        self.operation_count = block_count * (len(positions) * weight_count + 8 * in_channels * in_plane_size)


def _round_down_nonzero(count: int, multiple: int) -> int:
    """Round `count` down to a multiple, unless that is 0. The result is at least 1."""
    return count // multiple * multiple or max(count, 1)


build_plan_cached = functools.lru_cache(maxsize=256)(Plan)
