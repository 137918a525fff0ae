"""The backward kernels. They recompute the attention weights, and use no atomics: each row owns its sums."""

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
    locate_line,
    locate_rows,
    store_channel_slice,
    sum_channels,
)


@triton.jit
def _load_query(
    projected: tl.tensor, output_gradients: tl.tuple, log_sums: tl.tensor, index: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """Return the query, the four parts of its outputs' gradients, and its log2 softmax denominator."""
    gradients = ()
    for part in tl.static_range(4):
        gradients += (load_channel_slice(output_gradients[part // 2], index, part % 2, 2, T),)
    return load_channel_slice(projected, index, 0, 4, T), gradients, tl.load(log_sums + index)


@triton.jit
def _recompute_pair(query: tl.tuple, key: tl.tuple, embeddings: tl.tuple, scales: tl.tuple) -> tl.tuple:
    """Return a pair's three terms, its attention weight and the gradient of that weight."""
    terms, gradients = compute_terms(query[0], key[0], embeddings), query[1]
    products = gradients[0] * key[1] + gradients[1] * key[2]
    products = products + gradients[2] * embeddings[2] + gradients[3] * embeddings[3]
    return terms, tl.exp2(compute_logit(terms, scales) - query[2]), sum_channels(products)


@triton.jit
def _load_coefficients(
    norm_weights: tl.tuple,
    statistics: tl.tuple,
    norm_gradients: tl.tensor,
    inverse_count: tl.tensor,
    eps: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """Return (scales, slopes, means): a term's gradient is scale * logit gradient + slope * (term - mean)."""
    scales, means, inverse_stds = load_norms(norm_weights, statistics, eps, T)
    _, head = locate_heads(T)
    slopes = ()
    for term in tl.static_range(3):
        weight_gradient = tl.load(norm_gradients + term * T.heads + head)
        slopes += (-scales[term] * inverse_stds[term] * inverse_count * weight_gradient,)
    return scales, slopes, means


@triton.jit
def _differentiate_pair(
    query: tl.tuple,
    key: tl.tuple,
    embeddings: tl.tuple,
    delta: tl.tensor,
    coefficients: tl.tuple,
    mask: tl.tensor,
) -> tl.tuple:
    """Return a pair's attention weight and the gradients of its terms, or zeros outside `mask`."""
    scales, slopes, means = coefficients
    terms, weight, weight_gradient = _recompute_pair(query, key, embeddings, scales)
    logit_gradient, term_gradients = weight * (weight_gradient - delta), ()
    for term in tl.static_range(3):
        gradient = scales[term] * logit_gradient + slopes[term] * (terms[term] - means[term])
        term_gradients += (tl.where(mask, gradient, 0.0),)
    return tl.where(mask, weight, 0.0), term_gradients


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def differentiate_norms(
    projected: tl.tensor,
    table: tl.tensor,
    norm_weights: tl.tuple,
    statistics: tl.tuple,
    output_gradients: tl.tuple,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    partial_sums: tl.tensor,
    eps: tl.float32,
    line_count: tl.int32,
    length: tl.int32,
    span: tl.int32,
    position_stride: tl.int32,
    T: tl.constexpr,
) -> None:
    """Store each query's delta, the sum of weight * weight gradient, and the norms' partial gradients.

    `partial_sums` has the shape (program, 6, head): the three weights' gradients, then the biases'.
    """
    position, line_index, mask = locate_rows(line_count, length, position_stride, T)
    start, step = get_window_start(position, length, span), position_stride * T.heads
    index = line_index + position * step
    query = _load_query(projected, output_gradients, log_sums, index, T)
    scales, means, inverse_stds = load_norms(norm_weights, statistics, eps, T)
    delta = tl.zeros(mask.shape, tl.float32)
    term_sums, product_sums = (delta, delta, delta), (delta, delta, delta)
    for tap in range(span):
        key = load_key(projected, line_index + (start + tap) * step, T)
        embeddings = load_embeddings(table, position - start - tap, span, T)
        terms, weight, weight_gradient = _recompute_pair(query, key, embeddings, scales)
        delta += weight * weight_gradient
        new_term_sums, new_product_sums = (), ()
        for term in tl.static_range(3):
            weighted = weight * (terms[term] - means[term])
            new_term_sums += (term_sums[term] + weighted,)
            new_product_sums += (product_sums[term] + weighted * weight_gradient,)
        term_sums, product_sums = new_term_sums, new_product_sums
    tl.store(deltas + index, delta, mask)

    head, _ = locate_heads(T)
    pointers = partial_sums + tl.program_id(0) * 6 * T.heads + head
    for term in tl.static_range(3):
        gradient = tl.where(mask, (product_sums[term] - delta * term_sums[term]) * inverse_stds[term], 0.0)
        tl.store(pointers + term * T.heads, tl.sum(gradient, 0, keep_dims=True), head < T.heads)
        # A bias cancels in the softmax, but DDP expects a gradient for every parameter.
        tl.store(pointers + (3 + term) * T.heads, 0.0, head < T.heads)


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def differentiate_projection(
    projected: tl.tensor,
    table: tl.tensor,
    norm_weights: tl.tuple,
    statistics: tl.tuple,
    output_gradients: tl.tuple,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    norm_gradients: tl.tensor,
    projected_gradient: tl.tensor,
    inverse_count: tl.float32,
    eps: tl.float32,
    line_count: tl.int32,
    length: tl.int32,
    span: tl.int32,
    position_stride: tl.int32,
    T: tl.constexpr,
) -> None:
    """Store the gradients of each position's query, key and value.

    `inverse_count` is 1 / (pairs per head), or 0 if the norms' statistics are constants.
    """
    position, line_index, mask = locate_rows(line_count, length, position_stride, T)
    start, step = get_window_start(position, length, span), position_stride * T.heads
    index = line_index + position * step
    coefficients = _load_coefficients(norm_weights, statistics, norm_gradients, inverse_count, eps, T)
    zeros = tl.zeros((T.tile_rows, T.tile_heads, T.tile_width), tl.float32)

    query, delta = _load_query(projected, output_gradients, log_sums, index, T), tl.load(deltas + index)
    query_gradient = zeros
    for tap in range(span):
        key = load_key(projected, line_index + (start + tap) * step, T)
        embeddings = load_embeddings(table, position - start - tap, span, T)
        gradients = _differentiate_pair(query, key, embeddings, delta, coefficients, True)[1]
        query_gradient = query_gradient + gradients[0] * key[0] + gradients[1] * embeddings[0]
    store_channel_slice(projected_gradient, index, query_gradient, mask, 0, 4, T)

    # The queries whose windows contain this position. Windows slide inwards at the ends of a line.
    first = tl.where(position < span, 0, position - (span - 1) // 2)
    last = tl.where(position >= length - span, length - 1, position + span // 2)
    own_key, totals = load_key(projected, index, T), (zeros, zeros, zeros)
    for tap in range(tl.max(last - first) + 1):
        source = tl.minimum(first + tap, last)
        source_index = line_index + source * step
        other = _load_query(projected, output_gradients, log_sums, source_index, T)
        embeddings = load_embeddings(table, source - position, span, T)
        weight, gradients = _differentiate_pair(
            other, own_key, embeddings, tl.load(deltas + source_index), coefficients, first + tap <= last
        )
        totals = (
            totals[0] + gradients[0] * other[0] + gradients[2] * embeddings[1],
            totals[1] + weight * other[1][0],
            totals[2] + weight * other[1][1],
        )
    for part in tl.static_range(3):
        store_channel_slice(projected_gradient, index, totals[part], mask, part + 1, 4, T)


@triton.jit(do_not_specialize=["lines_per_program", *SIZE_ARGUMENTS])
def differentiate_table(
    projected: tl.tensor,
    table: tl.tensor,
    norm_weights: tl.tuple,
    statistics: tl.tuple,
    output_gradients: tl.tuple,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    norm_gradients: tl.tensor,
    partial_sums: tl.tensor,
    lines_per_program: tl.int32,
    inverse_count: tl.float32,
    eps: tl.float32,
    line_count: tl.int32,
    length: tl.int32,
    span: tl.int32,
    position_stride: tl.int32,
    T: tl.constexpr,
) -> None:
    """Store partial gradients of the table, of shape (program, channel, offset). Each row is an offset."""
    offset_count, step = 2 * span - 1, position_stride * T.heads
    offset_tiles = tl.cdiv(offset_count, T.tile_rows)
    split, min_offset = (
        tl.program_id(0) // offset_tiles,
        tl.program_id(0) % offset_tiles * T.tile_rows - span + 1,
    )
    offset = min_offset + tl.arange(0, T.tile_rows)[:, None, None]
    head, clamped_head = locate_heads(T)
    coefficients = _load_coefficients(norm_weights, statistics, norm_gradients, inverse_count, eps, T)
    embeddings = load_embeddings(table, tl.minimum(offset, span - 1), span, T)
    zeros = tl.zeros((T.tile_rows, T.tile_heads, T.tile_width), tl.float32)
    totals = zeros, zeros, zeros, zeros
    for line in range(split * lines_per_program, tl.minimum((split + 1) * lines_per_program, line_count)):
        line_index = locate_line(line, length, position_stride) * T.heads + clamped_head
        line_index = tl.broadcast_to(line_index, (T.tile_rows, T.tile_heads, 1))
        for position in range(
            tl.maximum(min_offset, 0), length + tl.minimum(min_offset + T.tile_rows - 1, 0)
        ):
            start, index = get_window_start(position, length, span), line_index + position * step
            source = tl.minimum(tl.maximum(position - offset, start), start + span - 1)
            query = _load_query(projected, output_gradients, log_sums, index, T)
            key = load_key(projected, line_index + source * step, T)
            weight, gradients = _differentiate_pair(
                query, key, embeddings, tl.load(deltas + index), coefficients, source == position - offset
            )
            totals = (
                totals[0] + gradients[1] * query[0],
                totals[1] + gradients[2] * key[0],
                totals[2] + weight * query[1][2],
                totals[3] + weight * query[1][3],
            )

    channel = tl.arange(0, T.tile_width)[None, None, :]
    first_row = (split * tl.num_programs(1) + tl.program_id(1)) * 4 * T.width
    for part in tl.static_range(4):
        column = span - 1 + (-offset if part == 1 else offset)
        pointers = partial_sums + (first_row + part * T.width + channel) * offset_count + column
        total = tl.sum(tl.where(head < T.heads, totals[part], 0.0), 1, keep_dims=True)
        tl.store(pointers, total, (offset < span) & (channel < T.width))
