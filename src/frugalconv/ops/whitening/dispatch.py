"""Selects the back end, and differentiates the CPU kernels.

The gradient of either pass consists of the two passes, so derivatives of every order exist.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.ops import backend, layout
from frugalconv.ops.whitening import reference


def compute_moments(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a constant `center` near the mean, `mean - center`, and the biased covariance."""
    passes, count = _select_passes(input), input.numel() // input.shape[1]
    center = passes.compute_mean(input.detach()) if count else input.new_zeros(input.shape[1] // 4, 4)
    mean_squares, mean_offset = (passes.sum_products(input, center, None, None) / max(count, 1)).split(4, 2)
    return center, mean_offset, mean_squares - mean_offset * mean_offset.mT


def transform_input(input: Tensor, center: Tensor, factors: Tensor, shift: Tensor) -> Tensor:
    """Return `factors @ (input - center) + shift` for each quaternion."""
    matrix = torch.cat([factors, shift], 2)
    return _select_passes(input, matrix).apply_affine(input, center, matrix)


class _Passes(NamedTuple):
    compute_mean: Callable[..., Tensor]
    sum_products: Callable[..., Tensor]
    apply_affine: Callable[..., Tensor]


def _select_passes(input: Tensor, *other_operands: Tensor) -> _Passes:
    """Backward passes select again: a gradient may be batched although the input was not."""
    if all(map(backend.is_eager_cpu_tensor, (input, *other_operands))) and input.numel():
        return _CPU_PASSES
    return _REFERENCE_PASSES


def _compute_mean_on_cpu(input: Tensor) -> Tensor:
    zeros = input.new_zeros(input.shape[1] // 4, 4)
    return _Products.apply(input, zeros, None, None)[..., 4] * (input.shape[1] / input.numel())


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, center: Tensor, matrix: Tensor) -> Tensor:
        from frugalconv.ops.whitening import cpu  # Numba is slow to import.

        ctx.save_for_backward(input, center, matrix)
        return cpu.apply_affine(input, center, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, center, matrix = ctx.saved_tensors
        passes, zeros = _select_passes(gradient), torch.zeros_like(center)
        if passes is _CPU_PASSES:
            gradient = layout.make_contiguous(gradient, layout.is_channels_last(input), input.dtype)
        input_gradient = matrix_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = passes.apply_affine(gradient, zeros, _transpose_linear_part(matrix))
        if ctx.needs_input_grad[2]:
            matrix_gradient = passes.sum_products(gradient, zeros, input, center)
        return input_gradient, None, matrix_gradient


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, center: Tensor, other: Any, other_center: Any) -> Tensor:
        from frugalconv.ops.whitening import cpu

        ctx.save_for_backward(input, center, other, other_center)
        return cpu.sum_products(input, center, other, other_center)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, center, other, other_center = ctx.saved_tensors
        passes, transposed = _select_passes(input, gradient), _transpose_linear_part(gradient)
        if other is None:
            return passes.apply_affine(input, center, gradient + transposed), None, None, None
        input_gradient = passes.apply_affine(other, other_center, gradient)
        return input_gradient, None, passes.apply_affine(input, center, transposed), None


def _transpose_linear_part(matrix: Tensor) -> Tensor:
    """Transpose the first four columns of `matrix`, and set the shift column to zero."""
    return F.pad(matrix[..., :4].mT, (0, 1))


_REFERENCE_PASSES = _Passes(reference.compute_mean, reference.sum_products, reference.apply_affine)
_CPU_PASSES = _Passes(_compute_mean_on_cpu, _Products.apply, _Affine.apply)
