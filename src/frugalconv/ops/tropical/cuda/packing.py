"""Copies weights and gains to and from the layout that `tile.py` describes, in one launch each way."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from frugalconv.ops.cuda.launcher import launch_kernel
from frugalconv.ops.tropical.cuda.tile import compute_normalizer
from frugalconv.ops.window import ceil_div

_TILE_ELEMENTS, _MAX_COLUMNS = 2048, 128
_MAX_REGISTERS = 128  # Without a limit, the assembler picks 32 and may spill.


def pack_parameters(parameters: Sequence[Tensor], set_count: int, rows: int) -> Tensor:
    """Output channels fall into `set_count` equal sets, and each is padded to whole tiles of `rows`."""
    out_channels, group_in = parameters[0].shape[:2]
    slots = sum(math.prod(parameter.shape[2:]) for parameter in parameters)
    packed = parameters[0].new_empty(
        set_count * ceil_div(out_channels // set_count, rows), group_in, slots, rows
    )
    _launch_copy(packed, parameters, parameters, set_count, None, unpack=False)
    return packed


def unpack_gradients(
    packed: Tensor,
    set_count: int,
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    abs_max: Tensor | None = None,
) -> None:
    """Fill the dense `gradients`. With `abs_max`, undo the normalization of the output gradient."""
    _launch_copy(packed, parameters, gradients, set_count, abs_max, unpack=True)


def _launch_copy(
    packed: Tensor,
    parameters: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    set_count: int,
    abs_max: Tensor | None,
    unpack: bool,
) -> None:
    tile_count, group_in, slots, rows = packed.shape
    tap_counts = tuple([math.prod(parameter.shape[2:]) for parameter in parameters])
    # Triton 3.6 cannot compile None inside a tuple, so a parameter stands in for its absent gradient.
    is_copied = tuple([tensor is not None for tensor in tensors])
    operands = [
        parameter if tensor is None else tensor for parameter, tensor in zip(parameters, tensors, strict=True)
    ]
    views = tuple([operand.reshape(*operand.shape[:2], -1) for operand in operands])
    strides = tuple([view.stride() for view in views])
    channels = max(1, min(_MAX_COLUMNS, _TILE_ELEMENTS // rows // tap_counts[0]))
    grid, set_rows = (tile_count * ceil_div(group_in, channels),), parameters[0].shape[0] // set_count
    scalars = strides, set_rows, group_in, is_copied, tap_counts, slots, rows, channels, unpack
    launch_kernel(copy_parameters, grid, (packed, views, abs_max), scalars, maxnreg=_MAX_REGISTERS)


@triton.jit
def copy_parameters(
    packed: tl.tensor,
    parameters: tl.tuple,
    abs_max: tl.tensor,
    strides: tl.tuple,
    set_rows: tl.int32,
    group_in: tl.int32,
    IS_COPIED: tl.constexpr,
    TAP_COUNTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNPACK: tl.constexpr,
) -> None:
    """A program copies one tile of rows of `CHANNELS` input channels, for every parameter."""
    channel_blocks, set_tiles = tl.cdiv(group_in, CHANNELS), tl.cdiv(set_rows, ROWS)
    tile, first_channel = tl.program_id(0) // channel_blocks, tl.program_id(0) % channel_blocks * CHANNELS
    lanes = tl.arange(0, ROWS)[None, :]
    rows = tile % set_tiles * ROWS + lanes
    out_channels = (tile // set_tiles * set_rows + rows).to(tl.int64)
    packed += tile.to(tl.int64) * group_in * (SLOTS * ROWS) + lanes
    for index in tl.static_range(len(parameters)):
        if IS_COPIED[index]:
            _copy_parameter(
                packed,
                parameters[index],
                strides[index],
                abs_max,
                (
                    out_channels,
                    rows < set_rows,
                    first_channel,
                    tl.minimum(first_channel + CHANNELS, group_in),
                ),
                TAP_COUNTS[index],
                SLOTS * ROWS,
                CHANNELS,
                UNPACK,
            )
        packed += TAP_COUNTS[index] * ROWS


@triton.constexpr_function
def _count_columns(channels: int, taps: int) -> int:
    return min(triton.next_power_of_2(channels * taps), _MAX_COLUMNS)


@triton.jit
def _copy_parameter(
    packed: tl.tensor,
    parameter: tl.tensor,
    strides: tl.tuple,
    abs_max: tl.tensor,
    region: tl.tuple,
    TAPS: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNPACK: tl.constexpr,
) -> None:
    out_channels, row_exists, first_channel, channel_stop = region
    for first in range(first_channel * TAPS, channel_stop * TAPS, _count_columns(CHANNELS, TAPS)):
        columns = first + tl.arange(0, _count_columns(CHANNELS, TAPS))[:, None]
        channels, taps, exists = (columns // TAPS).to(tl.int64), columns % TAPS, columns < channel_stop * TAPS
        pointers = parameter + out_channels * strides[0] + (channels * strides[1] + taps * strides[2])
        packed_pointers = packed + (channels * CHANNEL_STRIDE + taps * packed.shape[1])
        if UNPACK:
            values = tl.load(packed_pointers, exists)
            if abs_max is not None:
                values /= compute_normalizer(abs_max)
            tl.store(pointers, values, exists & row_exists)
        else:
            tl.store(packed_pointers, tl.load(pointers, exists & row_exists, other=0), exists)
