"""Copies activations to and from the staged layout: `[channel][position in the whole batch]`.

Each channel is padded to a multiple of `POSITION_MULTIPLE`, so tiles are aligned whatever the image size.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from frugalconv.ops import layout
from frugalconv.ops.cuda.launcher import launch_kernel
from frugalconv.ops.cuda.window import Layout, get_layout
from frugalconv.ops.tropical.cuda.tile import ChannelSelection, compute_normalizer
from frugalconv.ops.tropical.tensor_cores import POSITION_MULTIPLE, get_staged_shape
from frugalconv.ops.window import ceil_div

_CHANNELS, _COLUMNS = tl.constexpr(32), tl.constexpr(POSITION_MULTIPLE)


def get_staged_layout(shape: Sequence[int]) -> Layout:
    depth, height, width = [1] * (5 - len(shape)) + list(shape[2:])
    return Layout(depth, height, width, 1, get_staged_shape(shape)[1], depth * height * width)


def stage_tensor(
    tensor: Tensor, staged: Tensor, channel_abs_max: Tensor | None = None, abs_max: Tensor | None = None
) -> None:
    """Copy `tensor` to `staged`, padded with zeros.

    Args:
        tensor: `(batch, channels, *size)`, with any strides.
        staged: The destination, of `get_staged_shape`.
        channel_abs_max: `(channels,)` zeros that receive the bits of each channel's largest magnitude.
        abs_max: The largest magnitude in `tensor`, by which the copy is then normalized.
    """
    tensor = layout.make_contiguous(tensor, layout.is_channels_last(tensor), tensor.dtype)
    grid, sizes = _plan_launch(tensor)
    launch_kernel(copy_to_staged, grid, (tensor, staged, channel_abs_max, abs_max), sizes)


def unstage_sum(
    partial_sums: Tensor,
    tensor: Tensor,
    bias: Tensor | None = None,
    abs_max: Tensor | None = None,
    selection: ChannelSelection | None = None,
    first_exact: int = 0,
) -> None:
    """Fill the dense `tensor` with the sum of staged `partial_sums` over their first axis, plus `bias`.

    With a `selection`, those from index `first_exact` are the exact kernel's, and the others the tensor-core
    kernel's. A kernel that has no input channel to compute leaves its partial sums unwritten.
    """
    grid, sizes = _plan_launch(tensor)
    in_channels = 0 if selection is None else len(selection.scales)
    exact_count = None if selection is None else selection.exact_count
    operands = partial_sums, tensor, bias, abs_max, exact_count
    launch_kernel(sum_from_staged, grid, operands, (in_channels, first_exact, len(partial_sums), *sizes))


def _plan_launch(tensor: Tensor) -> tuple[tuple[int], tuple[int, int, int, Layout]]:
    channels, pitch = get_staged_shape(tensor.shape)
    grid = (ceil_div(channels, _CHANNELS.value) * (pitch // POSITION_MULTIPLE),)
    return grid, (len(tensor), channels, pitch, get_layout(tensor, layout.is_channels_last(tensor)))


@triton.jit
def _locate_tile(batch: tl.tensor, channel_count: tl.tensor, pitch: tl.tensor, dense: tl.tuple) -> tl.tuple:
    """Return a program's channels, its offsets in the dense and the staged tensor, and which are dense."""
    channel_tiles, plane = tl.cdiv(channel_count, _CHANNELS), dense.depth * dense.height * dense.width
    # Where it sees no contiguous axis, Triton spreads threads along the first.
    channels = tl.program_id(0) % channel_tiles * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    columns = tl.program_id(0) // channel_tiles * _COLUMNS + tl.arange(0, _COLUMNS)[:, None]
    images = columns // plane
    offsets = (
        images.to(tl.int64) * dense.image_stride + (columns % plane).to(tl.int64) * dense.position_stride
    )
    offsets += channels.to(tl.int64) * dense.channel_stride
    exists = (channels < channel_count) & (images < batch)
    return channels, offsets, channels.to(tl.int64) * pitch + columns, exists


@triton.jit(do_not_specialize=["batch"])
def copy_to_staged(
    tensor: tl.tensor,
    staged: tl.tensor,
    channel_abs_max: tl.tensor,
    abs_max: tl.tensor,
    batch: tl.int32,
    channel_count: tl.int32,
    pitch: tl.int32,
    dense: tl.tuple,
) -> None:
    channels, offsets, staged_offsets, exists = _locate_tile(batch, channel_count, pitch, dense)
    values = tl.load(tensor + offsets, exists, other=0).to(tl.float32)
    if abs_max is not None:
        values *= compute_normalizer(abs_max)
    tl.store(staged + staged_offsets, values, channels < channel_count)
    if channel_abs_max is not None:  # Compared as integers, so that NaN is the largest.
        bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0, keep_dims=True)
        # Most tiles cannot raise the maximum, and their atomic operations would serialize.
        is_larger = bits > tl.load(channel_abs_max + channels, channels < channel_count, other=0x7FFFFFFF)
        tl.atomic_max(channel_abs_max + channels, bits, is_larger, sem="relaxed")


@triton.jit(do_not_specialize=["in_channels", "first_exact", "split_count", "batch"])
def sum_from_staged(
    partial_sums: tl.tensor,
    tensor: tl.tensor,
    bias: tl.tensor,
    abs_max: tl.tensor,
    exact_count: tl.tensor,
    in_channels: tl.int32,
    first_exact: tl.int32,
    split_count: tl.int32,
    batch: tl.int32,
    channel_count: tl.int32,
    pitch: tl.int32,
    dense: tl.tuple,
) -> None:
    channels, offsets, staged_offsets, exists = _locate_tile(batch, channel_count, pitch, dense)
    first_split, split_stop = 0, split_count
    if exact_count is not None:
        first_split = tl.where(tl.load(exact_count) == in_channels, first_exact, 0)
        split_stop = tl.where(tl.load(exact_count) == 0, first_exact, split_count)
    total = tl.zeros((_COLUMNS, _CHANNELS), tl.float32)
    for split in range(first_split, split_stop):
        first = tl.cast(split, tl.int64) * channel_count * pitch
        total += tl.load(partial_sums + first + staged_offsets, channels < channel_count)
    if bias is not None:
        total += tl.load(bias + channels, channels < channel_count)
    if abs_max is not None:
        total /= compute_normalizer(abs_max)
    tl.store(tensor + offsets, total, exists)
