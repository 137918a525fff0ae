"""The kernels for the logit moments and for attention. The backward kernels recompute the logits."""

from frugalconv.ops.axial.cpu.logits import add_product, emit_softmax, emit_terms, emit_terms_backward
from frugalconv.ops.axial.cpu.loop_nest import SUM_COUNT, VALUE, LoopNest
from frugalconv.ops.cpu.simd import Value, fma

# Offsets of the attended values and embeddings in the staged output, in units of the query width.
_OUT_VALUES, _OUT_EMBEDDINGS = 0, 2


def emit_moments_kernel(bits: int, unroll_count: int, counters: Value, arguments: Value) -> None:
    """Accumulate the sum and the sum of squares of each logit term."""
    nest = LoopNest(bits, unroll_count, counters, arguments)
    for _ in nest.emit_query_loop(uses_values=False, backward=False):
        emit_terms(nest)
        sums = nest.make_accumulators(SUM_COUNT)
        for tap in nest.emit_window_loop():
            for index, row in enumerate(nest.terms):
                sums[2 * index].value += row[tap]
                add_product(sums[2 * index + 1], row[tap], row[tap])
        nest.add_to_sums(sums)


def emit_moments_backward_kernel(bits: int, unroll_count: int, counters: Value, arguments: Value) -> None:
    nest = LoopNest(bits, unroll_count, counters, arguments)
    for _ in nest.emit_query_loop(uses_values=False, backward=True):
        emit_terms(nest)
        sum_gradients = nest.load_factors(SUM_COUNT)
        for tap in nest.emit_window_loop():
            for index, row in enumerate(nest.terms):
                row[tap] = fma(row[tap], sum_gradients[2 * index + 1] * 2, sum_gradients[2 * index])
        emit_terms_backward(nest)


def emit_attention_kernel(bits: int, unroll_count: int, counters: Value, arguments: Value) -> None:
    nest = LoopNest(bits, unroll_count, counters, arguments)
    for _ in nest.emit_query_loop(uses_values=True, backward=False):
        emit_terms(nest)
        normalizer = emit_softmax(nest)
        for channels in nest.emit_channel_loop(width_multiple=2):
            values, embeddings = nest.make_accumulators(unroll_count), nest.make_accumulators(unroll_count)
            for tap in nest.emit_window_loop():
                for channel, value, embedding in zip(channels, values, embeddings, strict=True):
                    add_product(
                        value, nest.weights[tap], nest.get_window_slot(nest.input, VALUE, channel, tap)[0]
                    )
                    add_product(embedding, nest.weights[tap], nest.load_embedding(VALUE, channel, tap))
            for channel, value, embedding in zip(channels, values, embeddings, strict=True):
                nest.get_query_slot(nest.output, _OUT_VALUES, channel)[0] = value.value * normalizer
                nest.get_query_slot(nest.output, _OUT_EMBEDDINGS, channel)[0] = embedding.value * normalizer


def emit_attention_backward_kernel(bits: int, unroll_count: int, counters: Value, arguments: Value) -> None:
    """The gradients of the three scales are accumulated in `sums`."""
    nest = LoopNest(bits, unroll_count, counters, arguments)
    weights, weight_gradients = nest.weights, nest.weight_gradients
    for _ in nest.emit_query_loop(uses_values=True, backward=True):
        emit_terms(nest)
        normalizer = emit_softmax(nest)
        for tap in nest.emit_window_loop():
            weights[tap], weight_gradients[tap] = weights[tap] * normalizer, 0
        _emit_values_backward(nest)

        mean_gradient, *scale_gradients = nest.make_accumulators(4)
        for tap in nest.emit_window_loop():
            add_product(mean_gradient, weights[tap], weight_gradients[tap])
        scales = nest.load_factors(3)
        for tap in nest.emit_window_loop():
            logit_gradient = weights[tap] * (weight_gradients[tap] - mean_gradient.value)
            for row, scale_gradient, scale in zip(nest.terms, scale_gradients, scales, strict=True):
                add_product(scale_gradient, logit_gradient, row[tap])
                row[tap] = logit_gradient * scale
        nest.add_to_sums(scale_gradients)
        emit_terms_backward(nest)


def _emit_values_backward(nest: LoopNest) -> None:
    """Propagate the output gradient to the values, the value embeddings and the attention weights."""
    parts = _OUT_VALUES, _OUT_EMBEDDINGS
    for channels in nest.emit_channel_loop(width_multiple=2):
        upstream = [
            [nest.get_query_slot(nest.output, part, channel)[0] for part in parts] for channel in channels
        ]
        for tap in nest.emit_window_loop():
            weight, total = nest.weights[tap], nest.weight_gradients[tap]
            for channel, (value_gradient, embedding_gradient) in zip(channels, upstream, strict=True):
                value = nest.get_window_slot(nest.input, VALUE, channel, tap)[0]
                total += fma(
                    value_gradient, value, embedding_gradient * nest.load_embedding(VALUE, channel, tap)
                )
                add_product(nest.get_window_slot(nest.gradient, VALUE, channel, tap), weight, value_gradient)
                add_product(nest.get_embedding_gradient_slot(VALUE, channel, tap), weight, embedding_gradient)
            nest.weight_gradients[tap] = total
