"""The three logit terms of one query position, their softmax and their gradients.

The terms are query·key, query·embedding and key·embedding. Each has a scratch row in `LoopNest.terms`.
"""

from frugalconv.ops.axial.cpu.loop_nest import KEY, QUERY, LoopNest
from frugalconv.ops.cpu.exponential import emit_exp
from frugalconv.ops.cpu.simd import Pointer, Value, Variable, fma, select


def add_product(total: Variable | Pointer, left: Value, right: Value) -> None:
    if isinstance(total, Pointer):
        total[0] = fma(left, right, total[0])
    else:
        total.value = fma(left, right, total.value)


def emit_terms(nest: LoopNest) -> None:
    for channels in nest.emit_channel_loop(width_multiple=1):
        queries = [nest.get_query_slot(nest.input, QUERY, channel)[0] for channel in channels]
        for tap in nest.emit_window_loop():
            terms = [select(channels[0] > 0, row[tap], 0) for row in nest.terms]
            for channel, query in zip(channels, queries, strict=True):
                key = nest.get_window_slot(nest.input, KEY, channel, tap)[0]
                pairs = (
                    (query, key),
                    (query, nest.load_embedding(QUERY, channel, tap)),
                    (key, nest.load_embedding(KEY, channel, tap)),
                )
                terms = [fma(*pair, term) for pair, term in zip(pairs, terms, strict=True)]
            for row, term in zip(nest.terms, terms, strict=True):
                row[tap] = term


def emit_softmax(nest: LoopNest) -> Value:
    """Store the softmax numerators in `nest.weights`, and return the reciprocal of their sum.

    The batch norms' shifts cancel in the softmax, so only their scales are applied.
    """
    scales, max_logit, total = nest.load_factors(3), Variable(nest.zero - float("inf")), Variable(nest.zero)
    for tap in nest.emit_window_loop():
        logit = nest.terms[0][tap] * scales[0]
        for row, scale in zip(nest.terms[1:], scales[1:], strict=True):
            logit = fma(row[tap], scale, logit)
        nest.weights[tap], max_logit.value = logit, select(logit > max_logit.value, logit, max_logit.value)
    for tap in nest.emit_window_loop():
        nest.weights[tap] = emit_exp(nest.weights[tap] - max_logit.value)
        total.value += nest.weights[tap]
    return (nest.zero + 1) / total.value


def emit_terms_backward(nest: LoopNest) -> None:
    """Propagate the gradients in `nest.terms` to the query, the keys and the embedding table."""
    for channels in nest.emit_channel_loop(width_multiple=1):
        queries = [nest.get_query_slot(nest.input, QUERY, channel)[0] for channel in channels]
        totals = nest.make_accumulators(nest.unroll_count)
        for tap in nest.emit_window_loop():
            qk_gradient, qe_gradient, ke_gradient = (row[tap] for row in nest.terms)
            for channel, query, total in zip(channels, queries, totals, strict=True):
                key = nest.get_window_slot(nest.input, KEY, channel, tap)[0]
                total.value += fma(qk_gradient, key, qe_gradient * nest.load_embedding(QUERY, channel, tap))
                key_gradient = fma(qk_gradient, query, ke_gradient * nest.load_embedding(KEY, channel, tap))
                nest.get_window_slot(nest.gradient, KEY, channel, tap)[0] += key_gradient
                add_product(nest.get_embedding_gradient_slot(QUERY, channel, tap), qe_gradient, query)
                add_product(nest.get_embedding_gradient_slot(KEY, channel, tap), ke_gradient, key)
        for channel, total in zip(channels, totals, strict=True):
            nest.get_query_slot(nest.gradient, QUERY, channel)[0] = total.value
