"""Addressing shared by the forward and backward kernels.

A program owns a tile of channels and positions and loops over samples, so its coordinates, masks and
per-channel factors are loop invariants. Tensors have three spatial axes. Offsets within a sample are 32-bit.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

# Runtime integers: specializing on them would compile again for each batch and image size.
SIZE_ARGUMENTS = [
    "batch",
    "samples_per_program",
    "channel_vectors",
    "depth",
    "height",
    "width",
    "tile_height",
    "tile_width",
]


@dataclass(frozen=True)
class Filter:
    """A 1-D window with "same" padding. Tap `center` reads the output's own position."""

    axis: int
    taps: int
    dilation: int
    center: int


@dataclass(frozen=True)
class Tiling:
    channels_last: bool
    channels: int
    positions: int
    vector: int  # Divides the channel count, so that channels-last loads are vectorized.
    pool: tuple[int, ...]
    position_axis: int  # Of the tile, whose last axis is the one that is contiguous in memory.


@triton.jit
def get_pooled_size(size: tl.tuple, T: tl.constexpr) -> tl.tuple:
    return tl.cdiv(size[0], T.pool[0]), tl.cdiv(size[1], T.pool[1]), tl.cdiv(size[2], T.pool[2])


@triton.jit
def locate_tile(
    channel_count: tl.tensor, size: tl.tuple, tile_height: tl.tensor, tile_width: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """Return the tile's channels, coordinates and mask, and its index and count in the partial sums."""
    channel_tiles, width_tiles = tl.cdiv(channel_count, T.channels), tl.cdiv(size[2], tile_width)
    tile, tile_count = tl.program_id(0) // channel_tiles, tl.num_programs(0) // channel_tiles
    channel = tl.program_id(0) % channel_tiles * T.channels + tl.arange(0, T.channels)
    channel = tl.expand_dims(channel, T.position_axis)
    position = tl.expand_dims(tl.arange(0, T.positions), 1 - T.position_axis)
    row = tile // width_tiles * tile_height + position // tile_width
    column = tile % width_tiles * tile_width + position % tile_width
    inside = (position < tile_height * tile_width) & (row < size[0] * size[1]) & (column < size[2])
    coordinates = row // size[1], row % size[1], column
    index, count = tl.program_id(1) * tile_count + tile, tl.num_programs(1) * tile_count
    return channel, coordinates, inside & (channel < channel_count), index, count


@triton.jit
def locate_elements(
    sample: tl.tensor,
    channel: tl.tensor,
    coordinates: tl.tuple,
    channel_count: tl.tensor,
    size: tl.tuple,
    T: tl.constexpr,
) -> tl.tuple:
    """Return the offsets of a tile in a dense tensor, and the strides of the spatial axes."""
    plane = size[0] * size[1] * size[2]
    position = (coordinates[0] * size[1] + coordinates[1]) * size[2] + coordinates[2]
    if T.channels_last:
        offsets, stride = position * channel_count + channel, channel_count
    else:
        offsets, stride = channel * plane + position, 1
    start = tl.cast(sample, tl.int64) * (plane * channel_count)
    return start + offsets, (size[1] * size[2] * stride, size[2] * stride, stride)


@triton.jit
def shift_mask(
    mask: tl.tensor, coordinates: tl.tuple, size: tl.tuple, TAPS: tl.constexpr, FILTER: tl.constexpr
) -> tl.tensor:
    """Restrict `mask` to the positions that are inside the tensor after a shift by `TAPS` taps."""
    if TAPS < 0:
        mask &= coordinates[FILTER.axis] + TAPS * FILTER.dilation >= 0
    elif TAPS > 0:
        mask &= coordinates[FILTER.axis] + TAPS * FILTER.dilation < size[FILTER.axis]
    return mask


@triton.jit
def load_window(
    pointers: tl.tensor,
    mask: tl.tensor,
    coordinates: tl.tuple,
    size: tl.tuple,
    strides: tl.tuple,
    BEFORE: tl.constexpr,
    COUNT: tl.constexpr,
    FILTER: tl.constexpr,
) -> tl.tuple:
    """Load `COUNT` zero-padded tiles, one tap apart, starting `BEFORE` taps before `pointers`."""
    window = ()
    for tap in tl.static_range(-BEFORE, COUNT - BEFORE):
        inside = shift_mask(mask, coordinates, size, tap, FILTER)
        window += (
            tl.load(pointers + tap * FILTER.dilation * strides[FILTER.axis], inside, other=0).to(tl.float32),
        )
    return window


@triton.jit
def add_products(total: tl.tensor, taps: tl.tuple, window: tl.tuple, START: tl.constexpr) -> tl.tensor:
    for tap in tl.static_range(len(taps)):
        total += taps[tap] * window[START + tap]
    return total


@triton.jit
def load_taps(
    weight: tl.tensor, channel: tl.tensor, channel_count: tl.tensor, FILTER: tl.constexpr
) -> tl.tuple:
    taps = ()
    for tap in tl.static_range(FILTER.taps):
        taps += (tl.load(weight + tl.minimum(channel, channel_count - 1) * FILTER.taps + tap).to(tl.float32),)
    return taps


@triton.jit
def load_norm(parameters: tl.tuple, channel: tl.tensor, channel_count: tl.tensor, eps: tl.tensor) -> tl.tuple:
    """Return a norm's weight, bias, mean and reciprocal standard deviation.

    `parameters` are the convolution's weight, then the norm's weight, bias, mean and variance.
    """
    channel, values = tl.minimum(channel, channel_count - 1), ()
    for index in tl.static_range(1, 4):
        values += (tl.load(parameters[index] + channel).to(tl.float32),)
    inverse_std = tl.rsqrt(tl.load(parameters[4] + channel).to(tl.float32) + eps)
    values += (inverse_std,)
    return values


@triton.jit
def count_pooled(coordinates: tl.tuple, size: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """Return how many positions the pooling window of the output at `coordinates` averages."""
    count = 1
    for axis in tl.static_range(3):
        if T.pool[axis] > 1:
            count *= tl.maximum(tl.minimum(size[axis] - coordinates[axis] * T.pool[axis], T.pool[axis]), 1)
    return count
