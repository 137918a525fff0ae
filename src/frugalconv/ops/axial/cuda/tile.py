"""Addressing and arithmetic shared by the forward and backward kernels.

Tensors are channels-last. A tile has the axes (row, head, channel), and each loop iteration handles one
(query, key) pair for every row, so no attention map is stored. A *part* is a run of channels as wide as a
query: a head has the parts query, key and two of values. The table is transposed to (offset, channel).
"""

from dataclasses import dataclass

import triton
import triton.language as tl

# Runtime integers: specializing on them would compile again for each batch and image size.
SIZE_ARGUMENTS = ["line_count", "length", "span", "position_stride"]
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Tiling:
    heads: int
    width: int  # Query channels per head.
    tile_rows: int
    tile_heads: int
    tile_width: int


@triton.jit
def locate_heads(T: tl.constexpr) -> tl.tuple:
    """Return the tile's heads, and the same clamped to the last head so that loads need no mask."""
    head = tl.program_id(1) * T.tile_heads + tl.arange(0, T.tile_heads)[None, :, None]
    return head, tl.minimum(head, T.heads - 1)


@triton.jit
def locate_line(line: tl.tensor, length: tl.tensor, position_stride: tl.tensor) -> tl.tensor:
    """Return the pixel index of position 0 of `line`. `position_stride` is in pixels."""
    return line // position_stride * length * position_stride + line % position_stride


@triton.jit
def locate_rows(
    line_count: tl.tensor, length: tl.tensor, position_stride: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """Assign one position to each row, clamping rows past the end.

    Returns the positions, the (pixel, head) index of position 0 of their lines, and the mask of real rows.
    """
    row = tl.program_id(0) * T.tile_rows + tl.arange(0, T.tile_rows)[:, None, None]
    head, clamped_head = locate_heads(T)
    mask = (row < line_count * length) & (head < T.heads)
    row = tl.minimum(row, line_count * length - 1)
    return row % length, locate_line(row // length, length, position_stride) * T.heads + clamped_head, mask


@triton.jit
def get_window_start(position: tl.tensor, length: tl.tensor, span: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position - span // 2, 0), length - span)


@triton.jit
def load_channel_slice(
    tensor: tl.tensor, index: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Load part `PART` of the rows `index` of a tensor of shape (rows, PARTS, width), as float32."""
    channel = tl.arange(0, T.tile_width)[None, None, :]
    # A full-size tile gets the same register layout as every other, so the loop needs no shared memory.
    index = tl.broadcast_to(index, (T.tile_rows, T.tile_heads, 1))
    pointers = tensor + index * (PARTS * T.width) + channel + PART * T.width
    values = tl.load(pointers) if T.width == T.tile_width else tl.load(pointers, channel < T.width, other=0)
    return values.to(tl.float32)


@triton.jit
def store_channel_slice(
    tensor: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    channel = tl.arange(0, T.tile_width)[None, None, :]
    tl.store(
        tensor + index * (PARTS * T.width) + channel + PART * T.width, values, mask & (channel < T.width)
    )


@triton.jit
def load_key(projected: tl.tensor, index: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Return the key and the two value parts at the (pixel, head) `index`."""
    return (
        load_channel_slice(projected, index, 1, 4, T),
        load_channel_slice(projected, index, 2, 4, T),
        load_channel_slice(projected, index, 3, 4, T),
    )


@triton.jit
def load_embeddings(table: tl.tensor, offset: tl.tensor, span: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Return the table's four parts for `offset` = query position - key position."""
    return (
        load_channel_slice(table, span - 1 + offset, 0, 4, T),
        load_channel_slice(table, span - 1 - offset, 1, 4, T),
        load_channel_slice(table, span - 1 + offset, 2, 4, T),
        load_channel_slice(table, span - 1 + offset, 3, 4, T),
    )


@triton.jit
def sum_channels(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 2, keep_dims=True)


@triton.jit
def compute_terms(query: tl.tensor, key: tl.tensor, embeddings: tl.tuple) -> tl.tuple:
    return sum_channels(query * key), sum_channels(query * embeddings[0]), sum_channels(key * embeddings[1])


@triton.jit
def load_norms(weights: tl.tuple, statistics: tl.tuple, eps: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Return each term's scale, mean and reciprocal standard deviation, for the tile's heads."""
    _, head = locate_heads(T)
    scales, means, inverse_stds = (), (), ()
    for term in tl.static_range(3):
        inverse_std = tl.rsqrt(tl.load(statistics[2 * term + 1] + head).to(tl.float32) + eps)
        scales += (tl.load(weights[term] + head).to(tl.float32) * inverse_std,)
        means += (tl.load(statistics[2 * term] + head).to(tl.float32),)
        inverse_stds += (inverse_std,)
    return scales, means, inverse_stds


@triton.jit
def compute_logit(terms: tl.tuple, scales: tl.tuple) -> tl.tensor:
    """Return the logit in base 2. The norms' means and biases cancel in the softmax."""
    return (terms[0] * scales[0] + terms[1] * scales[1] + terms[2] * scales[2]) * LOG2_E
