"""Chooses each kernel's tile. Nothing here depends on the batch, so a new one compiles nothing.

A program is one warp, so that it never waits at a barrier, and a thread holds all rows of its columns.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from frugalconv.ops.tropical.cuda.tile import KernelConfig
from frugalconv.ops.tropical.form import TropicalForm, TropicalSettings

_WARP = 32
_MAX_UNROLLED_TAPS = 9

KernelName = Literal["forward", "backward", "arg_extremum"]

# Rows and columns for each thread, by kernel and whether it is unrolled. They fit without spills.
_THREAD_TILES = {
    ("forward", True): (8, 4),
    ("forward", False): (8, 4),
    ("backward", True): (8, 1),
    ("backward", False): (4, 4),
    ("arg_extremum", True): (8, 2),
    ("arg_extremum", False): (8, 2),
}


class GradientMask(NamedTuple):
    for_input: bool = False
    for_weights: bool = False
    for_gains: bool = False
    deterministic: bool = False


def get_gradient_mask(
    form: TropicalForm, input_gradient: Tensor | None, parameter_gradients: Sequence[Tensor | None]
) -> GradientMask:
    """`parameter_gradients` are those of the weights and the gains."""
    required, weight_count = [gradient is not None for gradient in parameter_gradients], len(form.extremes)
    return GradientMask(
        input_gradient is not None, any(required[:weight_count]), any(required[weight_count:])
    )


@functools.lru_cache(maxsize=256)
def select_config(
    kernel: KernelName, settings: TropicalSettings, group_out: int, is_float64: bool, mask: GradientMask
) -> KernelConfig:
    """`settings.channels_last` is set only for a depthwise layer."""
    form, taps, has_group_per_row = settings.form, math.prod(settings.window.kernel), settings.channels_last
    unrolled = taps <= _MAX_UNROLLED_TAPS and not is_float64
    has_partial_tile = has_group_per_row and settings.groups % _WARP > 0
    if has_group_per_row:  # Threads run along the rows, four to a load unless the last tile is partial.
        rows, columns = (
            _WARP,
            (2 if kernel != "forward" else 4 if has_partial_tile else 16) // (1 + is_float64),
        )
    else:
        rows, columns = _THREAD_TILES[kernel, unrolled]
        is_register_heavy = (
            settings.neutral or len(form.extremes[0]) == 2 or settings.window.to_3d().kernel[0] > 1
        )
        if is_float64:
            rows, columns = rows // 2, columns // 2
        elif kernel == "backward" and is_register_heavy:
            rows, columns = (rows // 2, columns) if unrolled else (rows, columns // 2)
        rows, columns = min(rows, 1 << (group_out - 1).bit_length()), columns * _WARP
    return KernelConfig(
        *settings.window.to_3d(),
        taps=taps,
        rows=rows,
        columns=columns,
        has_group_per_row=has_group_per_row,
        has_partial_tile=has_partial_tile,
        minima=tuple("min" in kinds for kinds in form.extremes),
        maxima=tuple("max" in kinds for kinds in form.extremes),
        weights=len(form.extremes),
        has_gains=form.has_gains,
        is_adder=form.is_adder,
        slots=form.count_slots(taps),
        reduction=form.reduction,
        neutral=settings.neutral,
        unrolled=unrolled,
        **mask._asdict(),
    )
