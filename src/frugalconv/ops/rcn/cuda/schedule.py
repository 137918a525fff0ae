"""The sequence of launches for one block and input shape."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton

from frugalconv.ops.cuda.batch_norm import StatisticsReducer
from frugalconv.ops.cuda.launcher import Launcher
from frugalconv.ops.norm_state import NormSettings
from frugalconv.ops.rcn.cuda.backward import compute_filter_gradients
from frugalconv.ops.rcn.cuda.forward import compute_filter_output
from frugalconv.ops.rcn.cuda.tile import Filter, Tiling
from frugalconv.ops.window import ceil_div

# Tuning constants. None depends on the GPU, so neither does the order of summation.
_WARPS = 8
_TARGET_PROGRAMS = 1024
_MIN_SAMPLES_PER_PROGRAM = 4  # Amortizes a program's setup and reductions.
_TILE_POSITIONS = {True: (16, 32), False: (16, 64, 256)}  # By channels_last; the first that covers a plane.
_CONTIGUOUS_TILE_WIDTH, _TWO_AXIS_TILE_WIDTH = 32, 8
_MAX_LOADS = 20  # For each element; with more, a thread takes half as many elements.
_MAX_FUSED_TAPS = 25  # Fusing two axes costs the product of their tap counts in loads per element.
_MAX_POOLED_TAPS = 36  # The same, times the pooling window.
_BACKWARD_REGISTERS = 128  # For up to 3 taps: two programs then fit on a multiprocessor.

_NO_POOL = (1, 1, 1)


class Problem(NamedTuple):
    shape: tuple[int, ...]
    channels_last: bool
    kernel: tuple[int, ...]
    dilation: tuple[int, ...]
    pool: tuple[int, ...]
    settings: NormSettings
    device: torch.device


class ForwardPass(NamedTuple):
    axis: int
    applies_previous: bool
    launch: Launcher
    reducer: StatisticsReducer | None  # Given if the pass computes the statistics of `axis`.


class BackwardPass(NamedTuple):
    axis: int  # Equals the axis count in the first pass, which only reduces the output gradient.
    launch: Launcher
    row_count: int
    sections: tuple[int, ...]  # The sizes of the gradients in a row of partial sums.


class _Tiles(NamedTuple):
    grid: tuple[int, int]
    partial_count: int  # Partial sums for each channel.
    scalars: tuple[Any, ...]  # The trailing arguments of both kernels.


class Schedule:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._batch, self._channels, *size = problem.shape
        padding = (1,) * (3 - len(size))
        self._size, self._pool = (*padding, *size), (*padding, *problem.pool)
        self._sample_count = self._batch * math.prod(size)
        self._filters = {
            axis: Filter(len(padding) + axis, taps, dilation, (taps - 1) // 2)
            for axis, (taps, dilation) in enumerate(zip(problem.kernel, problem.dilation, strict=True))
        }
        self.output_shape = self._batch, self._channels, *map(ceil_div, size, problem.pool)

    @functools.cached_property
    def forward_passes(self) -> list[ForwardPass]:
        kernel, last = self.problem.kernel, len(self._filters) - 1
        fusable = [
            axis > 0 and kernel[axis - 1] * kernel[axis] <= _MAX_FUSED_TAPS for axis in range(last + 1)
        ]
        if not self.problem.settings.training:
            fuses = fusable[last] and math.prod((*kernel[-2:], *self._pool)) <= _MAX_POOLED_TAPS
            passes = [self._plan_forward(axis) for axis in range(last - fuses)]
            return [*passes, self._plan_forward(last, fuses)]
        passes = []
        for axis in range(last + 1):
            if axis > 0 and not fusable[axis]:
                passes.append(self._plan_forward(axis - 1))
            passes.append(self._plan_forward(axis, fusable[axis], computes_statistics=True))
        return [*passes, self._plan_forward(last)]

    @functools.cached_property
    def backward_passes(self) -> list[BackwardPass]:
        return [self._plan_backward(axis) for axis in range(len(self._filters), -1, -1)]

    def _plan_forward(
        self, axis: int, applies_previous: bool = False, computes_statistics: bool = False
    ) -> ForwardPass:
        pool = self._pool if axis == len(self._filters) - 1 and not computes_statistics else _NO_POOL
        filters = self._filters[axis - 1] if applies_previous else None, self._filters[axis]
        load_count = math.prod(pool) * math.prod(filter.taps for filter in filters if filter)
        tiles = self._plan_tiles(tuple(map(ceil_div, self._size, pool)), filters, pool, load_count)
        launch = Launcher(compute_filter_output, tiles.grid, *tiles.scalars, num_warps=_WARPS)
        if not computes_statistics:
            return ForwardPass(axis, applies_previous, launch, None)
        counts = self._channels, tiles.partial_count, self._sample_count
        return ForwardPass(
            axis, applies_previous, launch, StatisticsReducer(1, *counts, self.problem.settings)
        )

    def _plan_backward(self, axis: int) -> BackwardPass:
        previous, current = filters = self._filters.get(axis - 1), self._filters.get(axis)
        pool = self._pool if axis >= len(self._filters) - 1 else _NO_POOL
        load_count = (previous.taps if previous else 0) + (3 * current.taps if current else 1)
        tiles = self._plan_tiles(self._size, filters, pool, load_count)
        inverse_count = 1 / self._sample_count if self.problem.settings.training else 0.0
        sections = [self._channels] * 2 if previous else []
        sections += [self._channels * current.taps] if current else []
        options = {
            "num_warps": _WARPS,
            "maxnreg": _BACKWARD_REGISTERS if max(self.problem.kernel) <= 3 else 255,
        }
        launch = Launcher(compute_filter_gradients, tiles.grid, inverse_count, *tiles.scalars, **options)
        return BackwardPass(axis, launch, tiles.partial_count, tuple(sections))

    def _plan_tiles(
        self,
        size: tuple[int, ...],
        filters: tuple[Filter | None, ...],
        pool: tuple[int, ...],
        load_count: int,
    ) -> _Tiles:
        """Cover `size` with tiles, for a kernel that loads `load_count` values for each element."""
        rows, width, channels_last = size[0] * size[1], size[2], self.problem.channels_last
        choices = _TILE_POSITIONS[channels_last]
        positions = next((count for count in choices if count >= rows * width), choices[-1])
        max_width = _CONTIGUOUS_TILE_WIDTH
        if channels_last:
            # A tile extends along the filtered axes, so that neighbouring taps hit the L1 cache.
            axes = {filter.axis for filter in filters if filter}
            max_width = positions if axes == {2} else _TWO_AXIS_TILE_WIDTH if 2 in axes else 1
        max_width = min(positions, max(max_width, positions // triton.next_power_of_2(rows)))
        tile_width = ceil_div(width, ceil_div(width, max_width))
        tile_height = positions // tile_width
        vector = math.gcd(self._channels, 4) if channels_last else 1
        # Registers hold each element's loads, and a pointer for each unless the elements are a vector.
        if vector == 4:
            thread_elements = 4 if load_count <= _MAX_LOADS else 2
        else:
            thread_elements = 2 if load_count <= _MAX_LOADS else 1
        elements = 32 * _WARPS * thread_elements
        tiling = Tiling(
            channels_last,
            elements // positions,
            positions,
            vector,
            pool,
            int(not channels_last),
        )

        position_tiles = ceil_div(rows, tile_height) * ceil_div(width, tile_width)
        tile_count = position_tiles * ceil_div(self._channels, tiling.channels)
        max_splits = ceil_div(_TARGET_PROGRAMS, tile_count)
        samples = max(_MIN_SAMPLES_PER_PROGRAM, ceil_div(self._batch, max_splits))
        splits = ceil_div(self._batch, samples)
        sizes = self._batch, samples, self._channels // vector, *self._size, tile_height, tile_width
        scalars = float(self.problem.settings.eps), *sizes, *filters, tiling
        return _Tiles((tile_count, splits), position_tiles * splits, scalars)


get_schedule = functools.lru_cache(maxsize=1024)(Schedule)
