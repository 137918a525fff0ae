"""The launches for one layer and input shape."""

import functools
from typing import NamedTuple

import torch
import triton

from frugalconv.ops.axial.cuda import backward, forward
from frugalconv.ops.axial.cuda.tile import Tiling
from frugalconv.ops.cuda.batch_norm import StatisticsReducer
from frugalconv.ops.cuda.launcher import Launcher
from frugalconv.ops.norm_state import NormSettings
from frugalconv.ops.window import ceil_div

_THREADS = 128
_CHANNELS_PER_THREAD = 4  # One vector load. Wider parts are split over threads, which bounds the registers.
_MAX_TILE_HEADS = 8
_TARGET_TABLE_PROGRAMS = 4096  # Independent of the GPU, so that the order of summation is too.
_MIN_TABLE_ITERATIONS = 32  # Amortizes a program's setup and reductions.


class Problem(NamedTuple):
    shape: tuple[int, ...]  # Of the projected images.
    axis: int
    heads: int
    span: int
    settings: NormSettings
    device: torch.device


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        (batch, channels, height, width), axis, heads, span, settings, _ = problem
        tiling = _choose_tiling(heads, channels // (4 * heads))
        pixel_count, length = batch * height * width, problem.shape[axis]
        line_count = pixel_count // length
        sizes = line_count, length, span, width if axis == 2 else 1, tiling
        grid = row_tiles, head_tiles = (
            ceil_div(pixel_count, tiling.tile_rows),
            ceil_div(heads, tiling.tile_heads),
        )
        eps, inverse_count = float(settings.eps), 1 / (pixel_count * span) if settings.training else 0.0

        self.output_shape = batch, channels // 2, height, width
        self.log_sums_shape = pixel_count, heads
        self.norm_sums_shape = row_tiles, 6, heads
        self.reducer = StatisticsReducer(3, heads, row_tiles, pixel_count * span, settings)
        self.sum_logit_moments = Launcher(forward.sum_logit_moments, grid, *sizes)
        self.attend = Launcher(forward.attend, grid, eps, *sizes)
        self.differentiate_norms = Launcher(backward.differentiate_norms, grid, eps, *sizes)
        self.differentiate_projection = Launcher(
            backward.differentiate_projection, grid, inverse_count, eps, *sizes
        )

        offset_tiles = ceil_div(2 * span - 1, tiling.tile_rows)
        max_splits = ceil_div(_TARGET_TABLE_PROGRAMS, offset_tiles * head_tiles)
        lines_per_program = max(ceil_div(line_count, max_splits), ceil_div(_MIN_TABLE_ITERATIONS, length))
        splits = ceil_div(line_count, lines_per_program)
        self.table_sums_shape = splits * head_tiles, channels // heads, 2 * span - 1
        self.differentiate_table = Launcher(
            backward.differentiate_table,
            (splits * offset_tiles, head_tiles),
            *(lines_per_program, inverse_count, eps, *sizes),
        )


def _choose_tiling(heads: int, width: int) -> Tiling:
    tile_width = triton.next_power_of_2(width)
    slots = _THREADS // ceil_div(tile_width, _CHANNELS_PER_THREAD)
    tile_heads = min(triton.next_power_of_2(heads), _MAX_TILE_HEADS, slots)
    return Tiling(heads, width, slots // tile_heads, tile_heads, tile_width)


get_schedule = functools.lru_cache(maxsize=1024)(Schedule)
