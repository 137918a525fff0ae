"""The RCN block on CUDA tensors, as one differentiable function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops import autograd, layout
from frugalconv.ops.norm_state import NormState, RunningStatistics
from frugalconv.ops.rcn import reference
from frugalconv.ops.rcn.cuda.schedule import Problem, Schedule, get_schedule


def apply_axis_convolutions(
    input: Tensor,
    weights: Sequence[Tensor],
    kernel: tuple[int, ...],
    dilation: tuple[int, ...],
    pool: tuple[int, ...],
    norms: NormState,
) -> Tensor:
    """Apply every axis and the average pool. In training, update the running statistics of `norms`."""
    channels_last = layout.is_channels_last(input)
    input = layout.make_contiguous(input, channels_last, input.dtype)
    problem = Problem(input.shape, channels_last, kernel, dilation, pool, norms.settings, input.device)
    schedule, parameters = get_schedule(problem), (*weights, *norms.weights, *norms.biases)
    if torch.is_grad_enabled():
        return _Block.apply(schedule, norms.running, input, *parameters)
    return _run_forward(schedule, norms.running, input, parameters, saves_features=False)[0][-1]


def _run_forward(
    schedule: Schedule,
    running: Sequence[RunningStatistics],
    input: Tensor,
    parameters: tuple[Tensor, ...],
    saves_features: bool,
) -> tuple[list[Any], list[tuple[Tensor, ...]]]:
    """Return each axis's input followed by the output, and the mean and variance that each norm used."""
    dims = len(running)
    features: list[Any] = [input] + [None] * dims
    statistics: list[tuple[Tensor, ...]] = [state[:2] for state in running]
    for axis, applies_previous, launch, reducer in schedule.forward_passes:
        source, previous, intermediate = features[axis - applies_previous], None, None
        if applies_previous:
            previous = parameters[axis - 1 :: dims] + statistics[axis - 1]
            if saves_features or reducer:
                intermediate = features[axis] = torch.empty_like(input)
        if reducer:
            partial_sums = input.new_empty(reducer.shape, dtype=torch.float64)
            launch(source, intermediate, None, partial_sums, previous, (parameters[axis],))
            statistics[axis] = reducer(partial_sums, [running[axis]])
        else:
            shape = schedule.output_shape if axis == dims - 1 else input.shape
            output = features[axis + 1] = layout.allocate_tensor(shape, input, schedule.problem.channels_last)
            launch(source, intermediate, output, None, previous, parameters[axis::dims] + statistics[axis])
    return features, statistics


class _Block(torch.autograd.Function):
    """`parameters` are the convolutions' weights, then the norms' weights, then the norms' biases."""

    @staticmethod
    def forward(
        ctx: Any, schedule: Schedule, running: Sequence[RunningStatistics], input: Tensor, *parameters: Tensor
    ) -> Tensor:
        features, ctx.statistics = _run_forward(
            schedule, running, input, parameters, any(ctx.needs_input_grad)
        )
        ctx.schedule, ctx.running = schedule, running
        ctx.save_for_backward(*features[:-1], *parameters)
        return features[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        saved, dims, problem = ctx.saved_tensors, len(ctx.running), ctx.schedule.problem
        features, parameters = saved[:dims], saved[dims:]
        if autograd.needs_reference_gradients(gradient):

            def recompute(input: Tensor, *tensors: Tensor) -> Tensor:
                norms = NormState(problem.settings, tensors[dims:-dims], tensors[-dims:], ctx.running)
                filtered = reference.apply_axis_convolutions(input, tensors[:dims], problem.dilation, norms)
                return reference.average_pool(filtered, problem.pool)

            return (
                None,
                None,
                *autograd.compute_reference_gradients(recompute, [features[0], *parameters], [gradient]),
            )

        gradient = layout.make_contiguous(gradient, problem.channels_last, gradient.dtype)
        operands = {
            axis: (features[axis], parameters[axis::dims] + ctx.statistics[axis]) for axis in range(dims)
        }
        gradients: list[Any] = [None] * len(parameters)
        input_gradient = norm_gradients = None
        for axis, launch, row_count, sections in ctx.schedule.backward_passes:
            stores_gradient = axis < dims and (axis > 0 or ctx.needs_input_grad[2])
            input_gradient = torch.empty_like(features[0]) if stores_gradient else None
            partial_sums = gradient.new_empty((row_count, sum(sections)), dtype=torch.float32)
            previous, current = operands.get(axis - 1, (None, None)), operands.get(axis, (None, None))
            launch(gradient, input_gradient, partial_sums, *previous, *current, norm_gradients)
            totals = partial_sums.sum(0).split_with_sizes(sections)
            if axis < dims:
                weight = parameters[axis]
                gradients[axis] = totals[-1].as_strided(weight.shape, weight.stride())  # As DDP expects.
            if axis > 0:
                norm_gradients = gradients[dims + axis - 1 :: dims] = totals[:2]
            gradient = gradient if input_gradient is None else input_gradient
        return None, None, input_gradient, *gradients
