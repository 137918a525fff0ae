"""Launches the CPU kernels, as differentiable functions of float32 or float64 tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops.autograd import forbid_second_derivative
from frugalconv.ops.axial.cpu import kernels, loop_nest
from frugalconv.ops.cpu import threads
from frugalconv.ops.cpu.compiler import KernelEmitter, compile_kernel
from frugalconv.ops.cpu.target import VECTOR_BYTES
from frugalconv.ops.window import ceil_div

_TASK_COUNT = 32  # Independent of the thread count, so that the summation order is too.


def _launch_kernel(
    kernel: KernelEmitter,
    projected: Tensor,
    table: Tensor,
    factors: Tensor | None = None,
    output: Tensor | None = None,
    gradient: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the kernel's sums per head, and the table's gradient, which is empty if `gradient` is None."""
    heads, channels, length, lines = projected.shape
    lanes, span = VECTOR_BYTES // projected.element_size(), (table.shape[1] + 1) // 2
    tasks_per_head = min(ceil_div(lines, lanes), ceil_div(_TASK_COUNT, heads))
    workers = min(threads.get_max_threads(), heads * tasks_per_head)
    shape_arguments = loop_nest.KernelArguments(
        heads, channels // 4, length, lines, span, tasks_per_head, *[0] * 8
    )
    scratch = projected.new_empty(workers * sum(loop_nest.get_scratch_sizes(shape_arguments)) * lanes)
    sums = projected.new_zeros(heads, tasks_per_head, loop_nest.SUM_COUNT, lanes)
    task_gradients = projected.new_zeros(
        heads * tasks_per_head, 0 if gradient is None else table.shape[1], channels, lanes
    )
    factors = None if factors is None else factors.to(projected.dtype).contiguous()
    tensors = scratch, projected, table.T.contiguous(), factors, output, sums, gradient, task_gradients
    arguments = [*shape_arguments[:6], *(0 if tensor is None else tensor.data_ptr() for tensor in tensors)]
    address = compile_kernel(kernel, 8 * projected.element_size(), math.gcd(shape_arguments.width, 4))
    threads.run_kernel(address, workers, [0, 0], arguments)
    return sums.sum((1, 3), dtype=torch.float64), task_gradients.sum(0).sum(2).T


@forbid_second_derivative
def _launch_backward(kernel: KernelEmitter, projected: Tensor, table: Tensor, *operands: Tensor) -> Any:
    gradient = torch.zeros_like(projected)
    return gradient, *_launch_kernel(kernel, projected, table, *operands, gradient=gradient)  # type: ignore[misc]


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(projected, table)
        return _launch_kernel(kernels.emit_moments_kernel, projected, table)[0]

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        gradient, _, table_gradient = _launch_backward(
            kernels.emit_moments_backward_kernel, *ctx.saved_tensors, output_gradient
        )
        return gradient, table_gradient


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, table: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(projected, table, scales)
        heads, channels, *size = projected.shape
        output = projected.new_empty(2, heads, channels // 2, *size)
        _launch_kernel(kernels.emit_attention_kernel, projected, table, scales, output)
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        operands = *ctx.saved_tensors, output_gradient.contiguous()
        gradient, sums, table_gradient = _launch_backward(kernels.emit_attention_backward_kernel, *operands)
        return gradient, table_gradient, sums[:, :3].to(gradient.dtype)


def attend(projected: Tensor, table: Tensor, norms: Sequence[Any]) -> Tensor:
    """Compute `reference.attend`, and update the running statistics of the `norms` that are training."""
    dtype = torch.promote_types(projected.dtype, torch.float32)
    operands = projected.to(dtype).contiguous(), table.to(dtype)
    variances = [norm.running_var for norm in norms]
    if any(norm.training for norm in norms):
        mean, variance, count = _compute_logit_statistics(*operands)
        for term, norm in enumerate(norms):
            if norm.training:
                _update_running_statistics(norm, mean[term], variance[term] * count / (count - 1))
                variances[term] = variance[term]
    # The bias cancels in the softmax, but DDP requires a gradient for every parameter.
    scales = [
        norm.weight * (variance + norm.eps).rsqrt() + 0 * norm.bias
        for norm, variance in zip(norms, variances, strict=True)
    ]
    return _Attention.apply(*operands, torch.stack(scales).T).to(projected.dtype)


def _compute_logit_statistics(projected: Tensor, table: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the means and biased variances, of shape (term, head), and the number of logits per head."""
    count = projected[0, 0].numel() * ((table.shape[1] + 1) // 2)
    moments = _Moments.apply(projected, table) / count
    mean, mean_square = moments.unflatten(1, (3, 2)).permute(2, 1, 0)
    return mean, (mean_square - mean.square()).clamp_min(0), count


@torch.no_grad()
def _update_running_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(value.to(running.dtype), momentum)
