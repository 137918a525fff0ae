"""Axial attention on CUDA tensors, with the logits' batch norms, as one differentiable function."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops import autograd, layout
from frugalconv.ops.axial import reference
from frugalconv.ops.axial.cuda.schedule import Problem, Schedule, get_schedule
from frugalconv.ops.norm_state import NormState, RunningStatistics, apply_norm


def attend(projected: Tensor, table: Tensor, axis: int, norms: NormState) -> tuple[Tensor, Tensor]:
    """Attend along `axis` of images. In training, update the running statistics of `norms`.

    Args:
        projected: Shape (batch, heads * table rows, height, width).
        table: Shape (query + key + value channels of a head, 2 * span - 1).
        axis: 2 or 3.
        norms: The batch norms of query·key, query·table and key·table.

    Returns:
        The attended values and the attended value embeddings, as channels-last images.
    """
    projected = layout.make_contiguous(projected, True, projected.dtype)
    heads, span = projected.shape[1] // table.shape[0], (table.shape[1] + 1) // 2
    schedule = get_schedule(Problem(projected.shape, axis, heads, span, norms.settings, projected.device))
    return _Attention.apply(schedule, norms.running, projected, table, *norms.weights, *norms.biases)


class _Attention(torch.autograd.Function):
    """`parameters` are the three norms' weights, then their biases."""

    @staticmethod
    def forward(
        ctx: Any,
        schedule: Schedule,
        running: Sequence[RunningStatistics],
        projected: Tensor,
        table: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        transposed = table.t().contiguous()
        if schedule.problem.settings.training:
            partial_sums = projected.new_empty(schedule.reducer.shape, dtype=torch.float32)
            schedule.sum_logit_moments(projected, transposed, partial_sums)
            statistics = schedule.reducer(partial_sums, running)
        else:
            statistics = tuple(tensor for state in running for tensor in state[:2])
        shape = schedule.output_shape
        outputs = (
            layout.allocate_tensor(shape, projected, True),
            layout.allocate_tensor(shape, projected, True),
        )
        log_sums = projected.new_empty(schedule.log_sums_shape, dtype=torch.float32)
        schedule.attend(projected, transposed, parameters[:3], statistics, outputs, log_sums)
        ctx.schedule, ctx.running, ctx.statistics = schedule, running, statistics
        ctx.save_for_backward(log_sums, transposed, projected, table, *parameters)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        schedule, (log_sums, transposed, *inputs) = ctx.schedule, ctx.saved_tensors
        if any(map(autograd.needs_reference_gradients, gradients)):
            recompute = partial(_attend_by_reference, schedule.problem, ctx.running)
            return None, None, *autograd.compute_reference_gradients(recompute, inputs, gradients)

        projected, deltas = inputs[0], torch.empty_like(log_sums)
        gradients = tuple(layout.make_contiguous(gradient, True, gradient.dtype) for gradient in gradients)
        operands = projected, transposed, tuple(inputs[2:5]), ctx.statistics, gradients, log_sums, deltas
        partial_sums = log_sums.new_empty(schedule.norm_sums_shape)
        schedule.differentiate_norms(*operands, partial_sums)
        norm_gradients = partial_sums.sum(0)
        projected_gradient = table_gradient = None
        if ctx.needs_input_grad[2]:
            projected_gradient = torch.empty_like(projected)
            schedule.differentiate_projection(*operands, norm_gradients, projected_gradient)
        if ctx.needs_input_grad[3]:
            partial_sums = log_sums.new_empty(schedule.table_sums_shape)
            schedule.differentiate_table(*operands, norm_gradients, partial_sums)
            table_gradient = partial_sums.sum(0)
        return None, None, projected_gradient, table_gradient, *norm_gradients.unbind()


def _attend_by_reference(
    problem: Problem,
    running: Sequence[RunningStatistics],
    projected: Tensor,
    table: Tensor,
    *parameters: Tensor,
) -> tuple[Tensor, ...]:
    lines = projected.float().movedim((problem.axis, 0), (1, 2))
    norms = [partial(apply_norm, problem.settings, running[term], *parameters[term::3]) for term in range(3)]
    results = reference.attend(lines.flatten(2).unflatten(0, (problem.heads, -1)), table.float(), norms)
    images = results.reshape(2, -1, *lines.shape[1:]).movedim((2, 3), (problem.axis + 1, 1))
    return images.to(projected.dtype).unbind()
