"""Registers the tensor-core approximation of the tropical convolution, and says which calls may use it."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frugalconv._torch_compat import is_func_transform_active
from frugalconv.ops import backend, layout
from frugalconv.ops.autograd import forbid_second_derivative
from frugalconv.ops.tropical import schema
from frugalconv.ops.tropical.form import TropicalSettings
from frugalconv.ops.window import ceil_div

SWITCH = "FRUGALCONV_TENSOR_CORES"
POSITION_MULTIPLE, ROW_MULTIPLE = 128, 64  # Whole tiles of every kernel.
# With fewer taps or output channels, most of a tile is padding. Taps are bits of a 32-bit mask.
MIN_TAPS, MAX_TAPS, MIN_GROUP_OUT = 4, 31, 32
_MAX_POSITIONS = 2**30  # Of one channel over the whole batch, which kernels count in 32 bits.


class Workspace(NamedTuple):
    """What the forward pass computes for the backward pass."""

    input: Tensor  # In the staged layout, with a spare channel for the kernels to prefetch.
    scales: Tensor
    statistics: Tensor  # The number of exact channels; and from index 4, each channel's largest magnitude.
    factors: Tensor
    scaled_factors: Tensor
    window_table: Tensor


def is_applicable(settings: TropicalSettings, input: Tensor, weight: Tensor) -> bool:
    """Return whether a training call may use tensor cores. The kernels then check the error bound."""
    if input.dtype not in (torch.bfloat16, torch.float16) or not is_cuda_backend_selected(input):
        return False
    if os.environ.get(SWITCH) != "1" or torch.are_deterministic_algorithms_enabled():
        return False
    if not torch.is_grad_enabled() or backend.is_exporting_or_jit_tracing() or is_func_transform_active():
        return False
    sizes = input.shape[2:], settings.window.get_output_size(input.shape[2:])
    return (
        settings.form.reduction == "sum"
        and not settings.form.is_adder
        and MIN_TAPS <= math.prod(settings.window.kernel) <= MAX_TAPS
        and weight.shape[0] // settings.groups >= MIN_GROUP_OUT
        and all(0 < input.shape[0] * math.prod(size) < _MAX_POSITIONS for size in sizes)
    )


def is_cuda_backend_selected(tensor: Tensor) -> bool:
    return backend.select_backend(tensor.device.type) == "cuda"


def count_padded_taps(taps: int) -> int:
    return 16 if taps <= 16 else 32


def get_staged_shape(shape: Sequence[int]) -> tuple[int, int]:
    return shape[1], ceil_div(shape[0] * math.prod(shape[2:]), POSITION_MULTIPLE) * POSITION_MULTIPLE


def _allocate_results(input: Tensor, weight: Tensor, *arguments: Any) -> Any:
    settings, channels = schema.unpack_settings(weight, *arguments[4:]), input.shape[1]
    output = schema.allocate_output(settings, input, weight)
    factor_shape = (
        channels,
        1 + settings.form.has_gains,
        ceil_div(weight.shape[0] // settings.groups, ROW_MULTIPLE) * ROW_MULTIPLE,
        count_padded_taps(math.prod(settings.window.kernel)),
    )
    return output, *Workspace(
        input=input.new_empty(channels + 1, get_staged_shape(input.shape)[1]),
        scales=weight.new_empty(channels),
        statistics=input.new_empty(4 + channels, dtype=torch.int32),
        factors=input.new_empty(factor_shape, dtype=torch.bfloat16),
        scaled_factors=input.new_empty(factor_shape if settings.form.has_gains else 0, dtype=torch.bfloat16),
        window_table=input.new_empty(2, get_staged_shape(output.shape)[1], dtype=torch.int32),
    )


def _run_forward(input: Tensor, *arguments: Any) -> Any:
    from frugalconv.ops.tropical.cuda import lse  # Triton is slow to import.

    output, *workspace = results = _allocate_results(input, *arguments)
    settings = schema.unpack_settings(arguments[0], *arguments[5:])._replace(channels_last=False)
    parameters = [parameter for parameter in arguments[:4] if parameter is not None]
    bias = None if arguments[4] is None else arguments[4].contiguous()
    lse.convolve(settings, input, parameters, bias, output, Workspace(*workspace))
    return results


def _allocate_gradients(
    gradient: Tensor,
    output_mask: list[bool],
    input_shape: list[int],
    workspace: list[Tensor],
    *arguments: Any,
) -> Any:
    input_gradient = (
        layout.allocate_tensor(input_shape, gradient, arguments[-1])
        if output_mask[0]
        else gradient.new_empty(0)
    )
    return input_gradient, *(
        schema.allocate_gradient(parameter, layout.is_channels_last(parameter))
        if required
        else gradient.new_empty(0)
        for parameter, required in zip(arguments[:4], output_mask[1:], strict=True)
    )


def _run_backward(
    gradient: Tensor,
    output_mask: list[bool],
    input_shape: list[int],
    workspace: list[Tensor],
    *arguments: Any,
) -> Any:
    from frugalconv.ops.tropical.cuda import lse

    results = _allocate_gradients(gradient, output_mask, input_shape, workspace, *arguments)
    settings = schema.unpack_settings(arguments[0], *arguments[4:])._replace(channels_last=False)
    input_gradient, *gradients = (
        result if required else None for result, required in zip(results, output_mask, strict=True)
    )
    present = [index for index in range(4) if arguments[index] is not None]
    parameters, gradients = [arguments[index] for index in present], [gradients[index] for index in present]
    lse.differentiate(
        settings, gradient, input_shape, parameters, Workspace(*workspace), input_gradient, gradients
    )
    return results


def _save_context(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[1:5], *output[1:])
    ctx.input_shape, ctx.options = inputs[0].shape, inputs[6:]


def _differentiate(ctx: Any, gradient: Tensor | None, *_: Any) -> Any:
    required, saved = ctx.needs_input_grad, ctx.saved_tensors
    results: list[Tensor | None] = [None] * len(required)
    if gradient is not None and any(required[:5]):
        apply = forbid_second_derivative(_backward_op) if torch.is_grad_enabled() else _backward_op
        results[:5] = apply(
            gradient, list(required[:5]), ctx.input_shape, list(saved[4:]), *saved[:4], *ctx.options
        )
    if gradient is not None and required[5]:
        results[5] = gradient.sum([0, *range(2, gradient.dim())], dtype=torch.float32)
    return tuple(
        result if is_required else None for result, is_required in zip(results, required, strict=True)
    )


_library = torch.library.Library("frugalconv", "FRAGMENT")
_library.define(
    f"tropical_conv_lse({schema.TENSOR_ARGUMENTS}, {schema.OPTION_ARGUMENTS}) "
    f"-> ({', '.join(['Tensor'] * 7)})"
)
_library.define(
    "tropical_conv_lse_backward(Tensor output_gradient, bool[] output_mask, SymInt[] input_shape, "
    "Tensor[] workspace, Tensor weight, Tensor? max_weight, Tensor? min_gain, Tensor? max_gain, "
    f"{schema.OPTION_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
forward_op = torch.ops.frugalconv.tropical_conv_lse.default
_backward_op = torch.ops.frugalconv.tropical_conv_lse_backward.default
_library.impl("tropical_conv_lse", _run_forward, "CompositeExplicitAutograd")
_library.impl("tropical_conv_lse_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake(forward_op, _allocate_results, lib=_library)
torch.library.register_fake(_backward_op, _allocate_gradients, lib=_library)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_save_context, lib=_library)
