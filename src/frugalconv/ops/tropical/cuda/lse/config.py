"""Chooses each tensor-core kernel's tile and grid. No tile depends on the batch or the image size."""

import functools
import math
from typing import Any, NamedTuple

from frugalconv.ops.cuda.launcher import launch_kernel
from frugalconv.ops.cuda.window import ConvDimensions
from frugalconv.ops.tropical.cuda.lse.backward import compute_input_gradient, compute_parameter_gradients
from frugalconv.ops.tropical.cuda.lse.forward import CHANNEL_BLOCK, compute_output
from frugalconv.ops.tropical.cuda.lse.prepare import prepare_weight_factors
from frugalconv.ops.tropical.cuda.lse.tile import KernelConfig
from frugalconv.ops.tropical.form import TropicalSettings
from frugalconv.ops.tropical.tensor_cores import POSITION_MULTIPLE, ROW_MULTIPLE, count_padded_taps
from frugalconv.ops.window import ceil_div


class _Tuning(NamedTuple):
    max_row_blocks: int
    num_stages: int
    maxnreg: int
    program_count: int  # Sums are split until there are about this many programs.


# A program is four warps, with one thread for each column.
_TUNINGS = {
    prepare_weight_factors: _Tuning(1, 2, 255, 0),
    compute_output: _Tuning(1, 3, 168, 1024),
    compute_input_gradient: _Tuning(2, 3, 255, 1024),
    compute_parameter_gradients: _Tuning(1, 3, 255, 1056),
}


class KernelPlan(NamedTuple):
    kernel: Any
    config: KernelConfig
    counts: ConvDimensions
    tuning: _Tuning

    def split_channels(self, pitch: int) -> tuple[tuple[int, int], int]:
        """Return a grid over tiles and input channels, and the number of channels in a split."""
        tile_count, block = self.counts.tiles * (pitch // POSITION_MULTIPLE), CHANNEL_BLOCK.value
        split_count = max(1, self.tuning.program_count // tile_count)
        channels = block * ceil_div(self.counts.group_in, block * split_count)
        return (tile_count, ceil_div(self.counts.group_in, channels)), channels

    def split_columns(self, pitch: int) -> tuple[tuple[int, int], int]:
        """Return a grid over rows, input channels and columns, and the number of column tiles in a split."""
        program_count, column_tiles = self.counts.tiles * self.counts.group_in, pitch // POSITION_MULTIPLE
        split_tiles = ceil_div(column_tiles, max(1, self.tuning.program_count // program_count))
        return (program_count, ceil_div(column_tiles, split_tiles)), split_tiles

    def launch(self, grid: tuple[int, ...], operands: tuple[Any, ...], *sizes: Any) -> None:
        scalars, tuning = (*sizes, self.counts, self.config), self.tuning
        launch_kernel(
            self.kernel, grid, operands, scalars, num_stages=tuning.num_stages, maxnreg=tuning.maxnreg
        )


@functools.lru_cache(maxsize=256)
def plan_kernel(
    kernel: Any,
    settings: TropicalSettings,
    group_out: int,
    group_in: int,
    packed_rows: int,
    for_gains: bool = False,
) -> KernelPlan:
    tuning, form, taps = _TUNINGS[kernel], settings.form, math.prod(settings.window.kernel)
    extremes = [(weight, kind) for weight, kinds in enumerate(form.extremes) for kind in kinds]
    padded_taps, block_count = count_padded_taps(taps), ceil_div(group_out, ROW_MULTIPLE)
    if padded_taps > 16:  # A larger window needs all registers for one block.
        tuning = tuning._replace(max_row_blocks=1, num_stages=2, maxnreg=255)
    row_blocks = math.gcd(tuning.max_row_blocks, block_count)
    config = KernelConfig(
        *settings.window.to_3d(),
        taps=taps,
        rows=ROW_MULTIPLE,
        columns=POSITION_MULTIPLE,
        has_group_per_row=False,
        has_partial_tile=False,
        padded_taps=padded_taps,
        row_blocks=row_blocks,
        extremum_count=len(extremes),
        signs=tuple(1 if kind == "max" else -1 for _, kind in extremes),
        first_slots=tuple(weight * taps for weight, _ in extremes),
        slots=form.count_slots(taps),
        packed_rows=packed_rows,
        has_gains=form.has_gains,
        neutral=settings.neutral,
        for_gains=for_gains,
    )
    counts = ConvDimensions(
        settings.groups, group_in, group_out, settings.groups * block_count // row_blocks, taps
    )
    return KernelPlan(kernel, config, counts, tuning)
