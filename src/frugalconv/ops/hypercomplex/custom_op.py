"""Registers the CPU kernel with torch.

The sum of `output * convolution(input, weight)` is linear in each of the three tensors. The operator takes
two and returns the derivative with respect to the third. That covers the convolution and its gradients of
every order.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops import backend
from frugalconv.ops.hypercomplex.problem import CHANNEL_AXES, INPUT, WEIGHT, HypercomplexProblem
from frugalconv.ops.window import Window

_library = torch.library.Library("frugalconv", "FRAGMENT")
_library.define(
    "hypercomplex_conv(Tensor? input, Tensor? weight, Tensor? output, Tensor? bias, Tensor? signs, int n, "
    "SymInt[] size, int[] kernel, int[] stride, int[] dilation, int[] before, int[] after) -> Tensor"
)
_operator = torch.ops.frugalconv.hypercomplex_conv.default


def convolve(
    input: Tensor, weight: Tensor, signs: Tensor | None, bias: Tensor | None, window: Window
) -> Tensor:
    """Compute a Cayley-Dickson layer, or a vectormap if `signs` is given. `signs` gets no gradient."""
    tensors = _make_channels_innermost(input, INPUT), _make_channels_innermost(weight, WEIGHT), None
    return _call_operator(*tensors, bias, signs, weight.shape[0], input.shape[2:], *window)


def _make_channels_innermost(tensor: Tensor, role: int) -> Tensor:
    moved = tensor.movedim(CHANNEL_AXES[role], -1)
    return tensor if moved.is_contiguous() else moved.contiguous().movedim(-1, CHANNEL_AXES[role])


def _call_operator(*arguments: Any) -> Tensor:
    if (
        torch.is_grad_enabled() and not backend.is_compiling_or_jit_tracing()
    ):  # Faster than the registered derivative.
        return _Convolution.apply(*arguments)
    return _operator(*arguments)


@functools.cache
def _import_kernels() -> ModuleType:
    """Import lazily: Numba is slow to import."""
    return importlib.import_module("frugalconv.ops.hypercomplex.cpu.passes")


def _parse_arguments(
    input: Any, weight: Any, output: Any, bias: Any, signs: Any, n: int, size: list[int], *window: list[int]
) -> tuple[HypercomplexProblem, int]:
    """Return the problem, and the role of the tensor that is None and has to be computed."""
    batch = (output if input is None else input).shape[0]
    in_channels = input.shape[1] // n if weight is None else weight.shape[2]
    out_channels = output.shape[1] // n if weight is None else weight.shape[1]
    problem = HypercomplexProblem(
        n, signs is not None, batch, in_channels, out_channels, tuple(size), Window(*map(tuple, window))
    )
    return problem, [tensor is None for tensor in (input, weight, output)].index(True)


def _allocate_result(problem: HypercomplexProblem, role: int, arguments: tuple[Any, ...]) -> Tensor:
    shape, channels, like = problem.get_shape(role), CHANNEL_AXES[role], arguments[(role + 1) % 3]
    order = [*range(channels), *range(channels + 1, len(shape)), channels]
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _run_fake(*arguments: Any) -> Tensor:
    return _allocate_result(*_parse_arguments(*arguments), arguments)


def _run_kernel(*arguments: Any) -> Tensor:
    problem, result_role = _parse_arguments(*arguments)
    result = _allocate_result(problem, result_role, arguments)
    tensors: list[Any] = [
        result if role == result_role else _make_channels_innermost(arguments[role], role)
        for role in range(3)
    ]
    tensors += [tensor if tensor is None else tensor.contiguous() for tensor in arguments[3:5]]
    shapes = [*map(problem.get_shape, range(3)), (problem.n * problem.out_channels,), (problem.n, problem.n)]
    for tensor, shape in zip(tensors, shapes, strict=True):  # The kernel does not check its operands.
        if tensor is not None and (tensor.shape != shape or tensor.dtype != result.dtype):
            raise ValueError(
                f"hypercomplex_conv expected an operand in {result.dtype} of shape {shape}, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
    _import_kernels().run_pass(problem, result_role, tensors[:3], *tensors[3:])
    return result


def _save_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[4])
    ctx.options = inputs[5:]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        result = _operator(*arguments)
        _save_context(ctx, arguments, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *saved, signs = ctx.saved_tensors
        # Convert once, for the gradients of both other tensors.
        gradient = _make_channels_innermost(gradient, [tensor is None for tensor in saved].index(True))
        output_mask = ctx.needs_input_grad
        tensors = [gradient if tensor is None else tensor for tensor in saved]
        results: list[Tensor | None] = [None] * len(output_mask)
        for role in range(3):
            if output_mask[role]:
                results[role] = _call_operator(
                    *tensors[:role], None, *tensors[role + 1 :], None, signs, *ctx.options
                )
        if output_mask[3]:
            results[3] = gradient.sum([0, *range(2, gradient.dim())])
        return tuple(results)


_library.impl("hypercomplex_conv", _run_kernel, "CPU")
torch.library.register_fake(_operator, _run_fake, lib=_library)
torch.library.register_autograd(_operator, _Convolution.backward, setup_context=_save_context, lib=_library)
