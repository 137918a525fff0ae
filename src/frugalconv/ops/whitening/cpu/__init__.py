"""Launches the CPU kernels on contiguous or channels-last tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.ops import layout
from frugalconv.ops.cpu import threads
from frugalconv.ops.cpu.compiler import KernelEmitter, compile_kernel
from frugalconv.ops.cpu.target import VECTOR_BYTES
from frugalconv.ops.whitening.cpu import kernels
from frugalconv.ops.window import ceil_div

# The task count is independent of the thread count, so that the summation order is too.
_MAX_TASKS, _TASK_ELEMENTS = 32, 2**16


def apply_affine(input: Tensor, center: Tensor, matrix: Tensor) -> Tensor:
    output = torch.empty_like(input)
    _launch_kernel(kernels.emit_affine_kernel, input, output, torch.cat([center[..., None], matrix], 2))
    return output


def sum_products(input: Tensor, center: Tensor, other: Any, other_center: Any) -> Tensor:
    if other is None:
        other, other_center = input, center
    return _launch_kernel(kernels.emit_products_kernel, input, other, torch.stack([center, other_center], 2))


def _launch_kernel(kernel: KernelEmitter, input: Tensor, other: Tensor, coefficients: Tensor) -> Any:
    """Return the kernel's sums, of shape (quaternions, 4, 5), or None if it computes none."""
    lanes, quaternions, samples = VECTOR_BYTES // input.element_size(), len(coefficients), input[:, 0].numel()
    channels_last = samples == len(input) or layout.is_channels_last(input)
    if channels_last:
        table = F.pad(coefficients.flatten(1), (0, 0, 0, -quaternions % lanes)).unflatten(0, (-1, lanes)).mT
        positions, blocks = samples, ceil_div(samples, kernels.BLOCK_STEPS)
    else:
        table, positions = coefficients.flatten(1)[..., None].expand(-1, -1, lanes), samples // len(input)
        blocks = len(input) * ceil_div(positions, kernels.BLOCK_STEPS * lanes)
    table, tasks = table.contiguous(), min(blocks, _MAX_TASKS, ceil_div(input.numel(), _TASK_ELEMENTS))
    sums = input.new_zeros(tasks if kernel is kernels.emit_products_kernel else 0, len(table), 4, 5, lanes)
    addresses = (tensor.data_ptr() for tensor in (input, other, table, sums))
    arguments = kernels.KernelArguments(quaternions, positions, len(table), blocks, tasks, *addresses)
    address = compile_kernel(kernel, 8 * input.element_size(), channels_last)
    threads.run_kernel(address, min(threads.get_max_threads(), tasks), [0], arguments)
    if not len(sums):
        return None
    return sums.sum(0).movedim(3, 1).flatten(0, 1)[:quaternions] if channels_last else sums.sum(0).sum(3)
