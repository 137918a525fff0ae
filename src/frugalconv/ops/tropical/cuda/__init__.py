"""The exact tropical convolution on CUDA tensors: converts them to and from the kernels' layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frugalconv.ops import layout
from frugalconv.ops.cuda.window import get_layout
from frugalconv.ops.tropical.cuda import adder, config, packing
from frugalconv.ops.tropical.cuda.exact import KernelArguments
from frugalconv.ops.tropical.form import TropicalSettings


def convolve(settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor], output: Tensor) -> None:
    arguments = _prepare_call("forward", settings, input, parameters[:-1], output, config.GradientMask())
    _fill_output(arguments, parameters[-1].contiguous(), output)


def differentiate(
    settings: TropicalSettings,
    output_gradient: Tensor,
    input: Tensor,
    parameters: Sequence[Tensor],
    input_gradient: Tensor | None,
    parameter_gradients: Sequence[Tensor | None],
) -> None:
    *gradients, bias_gradient = parameter_gradients
    if bias_gradient is not None:
        axes = [0, *range(2, output_gradient.dim())]
        torch.sum(output_gradient, axes, dtype=bias_gradient.dtype, out=bias_gradient)
    if settings.form.is_adder:
        assert input_gradient is not None  # The other gradients need no kernel.
        _gather_adder_gradient(settings, output_gradient, input, parameters[0], input_gradient)
    else:
        _scatter_gradients(settings, output_gradient, input, parameters[:-1], input_gradient, gradients)


def _prepare_call(
    kernel: config.KernelName,
    settings: TropicalSettings,
    input: Tensor,
    parameters: Sequence[Tensor],
    output: Tensor,
    mask: config.GradientMask,
) -> KernelArguments:
    # Depthwise layers are bound by memory, and read either format in place. For others a copy is cheap.
    channels_last = settings.channels_last and input.shape[1] == output.shape[1] == settings.groups > 1
    settings, input = (
        settings._replace(channels_last=channels_last),
        layout.make_contiguous(input, channels_last, input.dtype),
    )
    layouts = get_layout(input, channels_last), get_layout(output, channels_last)
    return KernelArguments(kernel, settings, input, parameters, len(input), *layouts, mask)


def _get_kernel_buffer(arguments: KernelArguments, result: Tensor) -> Tensor:
    """Return `result` itself if it has the kernel's memory format, or else an empty tensor that has."""
    if arguments.kernel_config.has_group_per_row or result.is_contiguous():
        return result
    return layout.allocate_tensor(result.shape, result, channels_last=False)


def _fill_output(arguments: KernelArguments, bias_or_input: Tensor, output: Tensor) -> None:
    if (split_count := arguments.count_splits()) > 1:
        partial_sums = arguments.packed.new_empty(split_count, *output.shape)
        arguments.launch_forward(bias_or_input, partial_sums)
        output.copy_(partial_sums.sum(0))
    else:
        result = _get_kernel_buffer(arguments, output)
        arguments.launch_forward(bias_or_input, result[None])
        output.copy_(result)


def _gather_adder_gradient(
    settings: TropicalSettings, gradient: Tensor, input: Tensor, weight: Tensor, input_gradient: Tensor
) -> None:
    window, dilated_gradient, transposed_weight = adder.transpose_convolution(
        settings.window, settings.groups, gradient, weight, input.shape[2:]
    )
    mask = config.GradientMask(for_input=True)
    arguments = _prepare_call(
        "arg_extremum", settings._replace(window=window), dilated_gradient, [transposed_weight], input, mask
    )
    _fill_output(
        arguments,
        layout.make_contiguous(input, arguments.kernel_config.has_group_per_row, input.dtype),
        input_gradient,
    )


def _scatter_gradients(
    settings: TropicalSettings,
    output_gradient: Tensor,
    input: Tensor,
    parameters: Sequence[Tensor],
    input_gradient: Tensor | None,
    parameter_gradients: Sequence[Tensor | None],
) -> None:
    mask = config.get_gradient_mask(settings.form, input_gradient, parameter_gradients)
    if not any(mask):
        return
    mask = mask._replace(deterministic=torch.are_deterministic_algorithms_enabled())
    kernel: config.KernelName = "backward" if settings.form.reduction == "sum" else "arg_extremum"
    arguments = _prepare_call(kernel, settings, input, parameters, output_gradient, mask)
    gradient = layout.make_contiguous(
        output_gradient, arguments.kernel_config.has_group_per_row, output_gradient.dtype
    )
    # The packed parameters are a placeholder for a gradient that the kernel does not write.
    result = (
        arguments.packed if input_gradient is None else _get_kernel_buffer(arguments, input_gradient).zero_()
    )
    packed_gradient = arguments.launch_backward(gradient, result)
    if input_gradient is not None:
        input_gradient.copy_(result)
    if mask.for_weights or mask.for_gains:
        packing.unpack_gradients(packed_gradient, arguments.set_count, parameters, parameter_gradients)
