"""Partitions a pass into enough programs to occupy a GPU."""

from typing import NamedTuple

from frugalconv.ops.cuda.window import ConvDimensions
from frugalconv.ops.tropical.cuda.tile import KernelConfig
from frugalconv.ops.window import ceil_div

TARGET_PROGRAM_COUNT = 8192  # Several times the warps that the largest GPUs hold at once.
TARGET_TILE_COUNT = 4096
MIN_SPLIT_CHANNELS = 8  # Each split pays for locating and storing a tile.


class Schedule(NamedTuple):
    program_count: int
    buffer_count: int  # Separate buffers for the parameter gradient.
    images_per_step: int
    program_images: int
    program_columns: int
    program_tiles: int


def get_split_k_count(kernel_config: KernelConfig, counts: ConvDimensions, tiles: int) -> int:
    """Return the number of splits of the sum over input channels; above 1 if `tiles` is small."""
    if kernel_config.reduction != "sum":
        return 1
    channels = max(MIN_SPLIT_CHANNELS, ceil_div(counts.group_in, ceil_div(TARGET_TILE_COUNT, tiles)))
    return ceil_div(counts.group_in, channels)


def compute_launch_schedule(
    kernel_config: KernelConfig, counts: ConvDimensions, batch: int, plane: int, max_copies: int
) -> Schedule:
    """Partition a backward pass. `backward.py` describes the fields of the result."""
    images_per_step = min(batch, _count_images_per_period(plane, kernel_config.columns))
    column_tiles, steps = (
        ceil_div(images_per_step * plane, kernel_config.columns),
        ceil_div(batch, images_per_step),
    )
    if kernel_config.deterministic:
        program_steps, program_column_tiles = ceil_div(steps, max_copies), column_tiles
        program_tiles = ceil_div(counts.group_out, kernel_config.rows)
    else:  # Maximize the work per program, since each ends with a reduction over its threads.
        work_per_program = ceil_div(
            counts.tiles * counts.group_in * column_tiles * steps, TARGET_PROGRAM_COUNT
        )
        program_steps, program_column_tiles, program_tiles = (
            min(steps, work_per_program),
            min(column_tiles, ceil_div(work_per_program, steps)),
            1,
        )

    spans = ceil_div(steps, program_steps)
    span_programs = (
        ceil_div(column_tiles, program_column_tiles) * ceil_div(counts.tiles, program_tiles) * counts.group_in
    )
    buffer_count = spans if kernel_config.deterministic else 1
    return Schedule(
        spans * span_programs,
        buffer_count,
        images_per_step,
        program_steps * images_per_step,
        program_column_tiles * kernel_config.columns,
        program_tiles,
    )


def _count_images_per_period(plane: int, columns: int) -> int:
    """Return the smallest image count that leaves at most one idle column per eight positions."""
    return next(count for count in range(1, columns + 1) if 8 * (-count * plane % columns) <= count * plane)
