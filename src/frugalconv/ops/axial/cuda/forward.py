"""The forward kernels. Each row is a query, and the loop runs over its keys."""

import triton
import triton.language as tl

from frugalconv.ops.axial.cuda.tile import (
    SIZE_ARGUMENTS,
    compute_logit,
    compute_terms,
    get_window_start,
    load_channel_slice,
    load_embeddings,
    load_key,
    load_norms,
    locate_heads,
    locate_rows,
    store_channel_slice,
)
from frugalconv.ops.cuda.batch_norm import store_moments


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def sum_logit_moments(
    projected: tl.tensor,
    table: tl.tensor,
    partial_sums: tl.tensor,
    line_count: tl.int32,
    length: tl.int32,
    span: tl.int32,
    position_stride: tl.int32,
    T: tl.constexpr,
) -> None:
    """Sum each of the three terms of the logits, and its square."""
    position, line_index, mask = locate_rows(line_count, length, position_stride, T)
    start, step = get_window_start(position, length, span), position_stride * T.heads
    query = load_channel_slice(projected, line_index + position * step, 0, 4, T)
    zeros = tl.zeros(mask.shape, tl.float32)
    sums, squares = (zeros, zeros, zeros), (zeros, zeros, zeros)
    for tap in range(span):
        key = load_channel_slice(projected, line_index + (start + tap) * step, 1, 4, T)
        terms = compute_terms(query, key, load_embeddings(table, position - start - tap, span, T))
        sums = sums[0] + terms[0], sums[1] + terms[1], sums[2] + terms[2]
        squares = (
            squares[0] + terms[0] * terms[0],
            squares[1] + terms[1] * terms[1],
            squares[2] + terms[2] * terms[2],
        )
    head, _ = locate_heads(T)
    column, column_count = tl.program_id(0), tl.num_programs(0)
    for term in tl.static_range(3):
        pointer = partial_sums + 2 * term * T.heads * column_count
        moments = tl.where(mask, sums[term], 0.0), tl.where(mask, squares[term], 0.0)
        store_moments(pointer, moments[0], moments[1], head, T.heads, column, column_count, 0)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def attend(
    projected: tl.tensor,
    table: tl.tensor,
    norm_weights: tl.tuple,
    statistics: tl.tuple,
    outputs: tl.tuple,
    log_sums: tl.tensor,
    eps: tl.float32,
    line_count: tl.int32,
    length: tl.int32,
    span: tl.int32,
    position_stride: tl.int32,
    T: tl.constexpr,
) -> None:
    """Store the attended values and value embeddings, and the log2 of each softmax's denominator."""
    position, line_index, mask = locate_rows(line_count, length, position_stride, T)
    start, step = get_window_start(position, length, span), position_stride * T.heads
    index = line_index + position * step
    query = load_channel_slice(projected, index, 0, 4, T)
    scales = load_norms(norm_weights, statistics, eps, T)[0]
    zeros = tl.zeros(query.shape, tl.float32)
    totals = zeros, zeros, zeros, zeros
    maximum, denominator = tl.full(mask.shape, float("-inf"), tl.float32), tl.zeros(mask.shape, tl.float32)
    for tap in range(span):
        key = load_key(projected, line_index + (start + tap) * step, T)
        embeddings = load_embeddings(table, position - start - tap, span, T)
        logit = compute_logit(compute_terms(query, key[0], embeddings), scales)
        new_maximum = tl.maximum(maximum, logit)
        decay, weight = tl.exp2(maximum - new_maximum), tl.exp2(logit - new_maximum)
        maximum, denominator = new_maximum, denominator * decay + weight
        totals = (
            totals[0] * decay + weight * key[1],
            totals[1] * decay + weight * key[2],
            totals[2] * decay + weight * embeddings[2],
            totals[3] * decay + weight * embeddings[3],
        )
    for part in tl.static_range(4):
        store_channel_slice(outputs[part // 2], index, totals[part] * (1 / denominator), mask, part % 2, 2, T)
    tl.store(log_sums + index, maximum + tl.log2(denominator), mask)
