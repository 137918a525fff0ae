"""Runs a Cayley-Dickson scheme on a GPU, as one grouped convolution between linear combinations."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops import backend, layout
from frugalconv.ops.hypercomplex.algebra import get_cayley_dickson_scheme
from frugalconv.ops.window import Window

Matrix = tuple[tuple[float, ...], ...]

_MAX_COMPONENTS = 16
_MAX_ELEMENTS = 2**31 - 2**10  # The kernel's offsets are 32-bit.


def is_supported(
    input_shape: torch.Size, weight_shape: torch.Size, window: Window, dtype: torch.dtype
) -> bool:
    """Return whether `convolve` can compute a Cayley-Dickson layer of these shapes in `dtype`."""
    n, out_channels = weight_shape[:2]
    # In float16 a sum of components, or a product that cancels later, can overflow where the result does not.
    if not 1 < n <= _MAX_COMPONENTS or dtype == torch.float16:
        return False
    output_count = input_shape[0] * n * out_channels * math.prod(window.get_output_size(input_shape[2:]))
    largest_count = max(math.prod(input_shape), math.prod(weight_shape), output_count)
    return largest_count // n * len(get_cayley_dickson_scheme(n).scales) <= _MAX_ELEMENTS


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    channels_last: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Compute the layer, with one group of a real convolution in `dtype` for each product of the scheme."""
    input_matrix, weight_matrix, output_matrix = _get_matrices(len(weight))
    groups, dims = len(input_matrix), len(window.kernel)
    inputs = _combine_blocks(input, input_matrix, 1, channels_last, dtype)
    weights = _combine_blocks(weight.flatten(0, 1), weight_matrix, 0, channels_last, dtype)
    if dims == 0:  # A 1×1 convolution would follow cuDNN's TF32 setting, which nn.Linear does not.
        rows = inputs.unflatten(1, (groups, -1)).transpose(0, 1)
        products = rows.bmm(weights.unflatten(0, (groups, -1)).mT).transpose(0, 1).flatten(1)
    else:
        padding = window.before
        if window.before != window.after:
            inputs, padding = window.pad_input(inputs), (0,) * dims
        geometry = window.stride, padding, window.dilation, False, (0,) * dims, groups
        products = torch.convolution(inputs, weights, None, *geometry)
    output = _combine_blocks(products, output_matrix, 1, channels_last, dtype)
    return output if bias is None else output.add_(bias.view(-1, *[1] * dims))


@functools.cache
def _get_matrices(n: int) -> tuple[Matrix, Matrix, Matrix]:
    """Return the combinations of the input's components, of the weight's, and of the products."""
    scheme = get_cayley_dickson_scheme(n)
    scaled = (
        tuple(scale * sign for sign in form)
        for scale, form in zip(scheme.scales, scheme.outputs, strict=True)
    )
    return scheme.inputs, scheme.weights, _transpose_matrix(tuple(scaled))


def _transpose_matrix(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _combine_blocks(
    tensor: Tensor, matrix: Matrix, axis: int, channels_last: bool, dtype: torch.dtype
) -> Tensor:
    """Multiply the equal blocks of `axis`, which is 0 or 1, by `matrix`."""
    if backend.can_use_triton(tensor):
        return _Combination.apply(tensor, matrix, axis, channels_last, dtype)
    # A backward pass under vmap or a dispatch mode.
    coefficients = torch.tensor(matrix, dtype=tensor.dtype, device=tensor.device)
    blocks = tensor.reshape(math.prod(tensor.shape[:axis]), len(matrix[0]), -1)
    return (coefficients @ blocks).reshape(*tensor.shape[:axis], -1, *tensor.shape[axis + 1 :]).to(dtype)


class _Combination(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, matrix: Matrix, axis: int, channels_last: bool, dtype: torch.dtype
    ) -> Tensor:
        from frugalconv.ops.hypercomplex import cuda  # Triton is slow to import.

        ctx.matrix, ctx.options = matrix, (axis, channels_last, tensor.dtype)
        shape = list(tensor.shape)
        block_size = shape[axis] // len(matrix[0])
        shape[axis] = block_size * len(matrix)
        run_length = block_size * (1 if channels_last and axis == 1 else math.prod(shape[axis + 1 :]))
        like = tensor if tensor.dtype == dtype else tensor.new_empty(0, dtype=dtype)
        output = layout.allocate_tensor(shape, like, channels_last)
        cuda.combine_into(
            output, layout.make_contiguous(tensor, channels_last, tensor.dtype), matrix, run_length
        )
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _combine_blocks(gradient, _transpose_matrix(ctx.matrix), *ctx.options), None, None, None, None
