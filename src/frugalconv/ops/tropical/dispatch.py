"""Registers the tropical convolution with torch, and selects its back end."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import grad

from frugalconv._torch_compat import is_func_transform_active
from frugalconv.ops import autograd, backend, layout
from frugalconv.ops.tropical import onnx_lowering, reference, tensor_cores
from frugalconv.ops.tropical.form import FORMS, TropicalSettings
from frugalconv.ops.tropical.schema import (
    OPTION_ARGUMENTS,
    TENSOR_ARGUMENTS,
    allocate_gradient,
    allocate_output,
    unpack_settings,
)
from frugalconv.ops.window import Window, check_addressable

_library = torch.library.Library("frugalconv", "FRAGMENT")
_library.define(f"tropical_conv({TENSOR_ARGUMENTS}, {OPTION_ARGUMENTS}) -> Tensor")
# Returns a gradient per tensor argument, empty where the mask is false. Saved exports fix these schemas.
_library.define(
    f"tropical_conv_backward(Tensor output_gradient, bool[] wanted, {TENSOR_ARGUMENTS}, "
    f"{OPTION_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_forward_op = torch.ops.frugalconv.tropical_conv.default
_backward_op = torch.ops.frugalconv.tropical_conv_backward.default


def tropical_conv(
    form: str,
    input: Tensor,
    weights: Sequence[Tensor],
    gains: Sequence[Tensor],
    bias: Tensor | None,
    window: Window,
    groups: int,
    neutral: bool,
    channels_last: bool,
    training: bool = False,
) -> Tensor:
    """Apply `FORMS[form]` to a batch. Compute in the parameters' dtype, and return the input's dtype.

    If `training`, a half-precision batch on a GPU may be approximated on tensor cores.
    """
    settings = TropicalSettings(FORMS[form], window, groups, neutral, channels_last)
    if (is_onnx := backend.is_exporting_onnx()) or backend.needs_reference():
        convolve = onnx_lowering.tropical_conv if is_onnx else reference.tropical_conv
        output = convolve(settings, input, _collect_parameters([*weights, *gains, bias]))
        return layout.make_contiguous(output, channels_last, input.dtype)
    parameters = (*weights, None)[:2] + (*gains, None, None)[:2]
    arguments = input, *parameters, bias, form, *window[1:], groups, neutral, channels_last
    if training and tensor_cores.is_applicable(settings, input, weights[0]):
        return tensor_cores.forward_op(*arguments)[0]
    # torch.func cannot use the operator's registered derivative, and in eager mode a Function is faster.
    is_eager_autograd = torch.is_grad_enabled() and not backend.is_compiling_or_jit_tracing()
    apply = _Convolution.apply if is_eager_autograd or is_func_transform_active() else _forward_op
    return apply(*arguments)


@functools.cache
def _import_backend(device: str) -> ModuleType:
    """Return a module with `convolve` and `differentiate`. Lazy, as Numba and Triton are slow to import."""
    return importlib.import_module(f"frugalconv.ops.tropical.{backend.select_backend(device)}")


def _collect_parameters(parameters: Sequence[Any]) -> list[Tensor]:
    """Return the weights and gains that are not None, then the bias, which defaults to zeros."""
    weight, *optional, bias = parameters
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    return [weight, *(tensor for tensor in optional if tensor is not None), bias]


def _allocate_forward_output(input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return allocate_output(unpack_settings(weight, *arguments[4:]), input, weight)


def _run_forward(input: Tensor, *arguments: Any) -> Tensor:
    parameters = _collect_parameters(arguments[:5])
    settings = unpack_settings(parameters[0], *arguments[5:])
    check_addressable(settings.window, input.shape[2:])
    channels = parameters[0].shape[1] * settings.groups
    if input.shape[1] != channels:  # A traced graph omits the layer's validation.
        raise ValueError(f"input must have {channels} channels, got {input.shape[1]}")
    output = allocate_output(settings, input, parameters[0])
    if output.numel():
        _import_backend(input.device.type).convolve(settings, input, parameters, output)
    return output


def _allocate_gradients(_: Tensor, output_mask: list[bool], input: Tensor, *arguments: Any) -> Any:
    channels_last, parameters = arguments[-1], zip(arguments[:5], output_mask[1:], strict=True)
    return (
        layout.allocate_tensor(input.shape, input, channels_last) if output_mask[0] else input.new_empty(0),
        *(
            allocate_gradient(parameter) if required else input.new_empty(0)
            for parameter, required in parameters
        ),
    )


def _fill_adder_gradients(
    settings: TropicalSettings,
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    weight_gradient: Tensor | None,
    bias_gradient: Tensor | None,
) -> None:
    """Compute sum(gradient * (input - weight)) as nn.Conv's weight gradient - weight * sum(gradient)."""
    window, gradient, input = settings.window, gradient.to(weight.dtype), input.to(weight.dtype)
    channel_sums = gradient.sum([0, *range(2, gradient.dim())])
    if bias_gradient is not None:
        bias_gradient.copy_(channel_sums)
    if weight_gradient is not None:
        if window.before != window.after:
            input, window = window.pad_input(input), window.drop_padding()
        correlate = getattr(grad, f"conv{len(window.kernel)}d_weight")
        with torch.autocast(input.device.type, enabled=False):
            conv_gradient = correlate(
                input, weight.shape, gradient, window.stride, window.before, window.dilation, settings.groups
            )
        torch.addcmul(
            conv_gradient,
            weight,
            channel_sums.view(-1, *[1] * (weight.dim() - 1)),
            value=-1,
            out=weight_gradient,
        )


def _run_backward(gradient: Tensor, output_mask: list[bool], input: Tensor, *arguments: Any) -> Any:
    results = _allocate_gradients(gradient, output_mask, input, *arguments)
    if not gradient.numel():
        return tuple(result.zero_() for result in results)
    parameters = _collect_parameters(arguments[:5])
    settings = unpack_settings(parameters[0], *arguments[5:])
    indices = [index for index in range(1, 5) if arguments[index - 1] is not None]
    parameter_gradients = [results[index] if output_mask[index] else None for index in (*indices, 5)]
    # Half-precision gradients accumulate in float32.
    input_gradient = results[0].to(parameters[0].dtype) if output_mask[0] else None
    if settings.form.is_adder:
        _fill_adder_gradients(settings, gradient, input, parameters[0], *parameter_gradients)
        parameter_gradients = [None, None]
    if output_mask[0] or not settings.form.is_adder:
        _import_backend(input.device.type).differentiate(
            settings, gradient, input, parameters, input_gradient, parameter_gradients
        )
    if input_gradient is not None and input_gradient is not results[0]:
        results[0].copy_(input_gradient)
    return results


class _Convolution(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return _forward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:6])
        ctx.options = inputs[6:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        output_mask = ctx.needs_input_grad
        apply = autograd.forbid_second_derivative(_backward_op) if torch.is_grad_enabled() else _backward_op
        results = apply(gradient, list(output_mask[:6]), *ctx.saved_tensors, *ctx.options)
        return tuple(results[index] if required else None for index, required in enumerate(output_mask))


_library.impl("tropical_conv", _run_forward, "CompositeExplicitAutograd")
_library.impl("tropical_conv_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake(_forward_op, _allocate_forward_output, lib=_library)
torch.library.register_fake(_backward_op, _allocate_gradients, lib=_library)
for _op in (_forward_op, _backward_op):
    torch.library.register_vmap(_op, autograd.make_looping_vmap_rule(_op), lib=_library)
torch.library.register_autograd(
    _forward_op, _Convolution.backward, setup_context=_Convolution.setup_context, lib=_library
)
