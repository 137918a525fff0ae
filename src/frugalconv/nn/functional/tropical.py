"""Tropical and adder convolutions."""

import torch
from torch import Tensor

from frugalconv.nn.checks import check_channels, check_input, check_tensor, validate_and_cast_parameter
from frugalconv.nn.docstrings import expand_docstring
from frugalconv.ops import layout, tropical
from frugalconv.ops.window import LINEAR_PADDING_MODES, Size, check_padding_mode, make_validated_window


@expand_docstring
def tropical_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    *,
    extreme: str = "min",
    reduction: str = "sum",
    training: bool = False,
) -> Tensor:
    """Apply a min-plus or max-plus convolution.

    For output channel `o`, input channels `c` and window taps `t`::

        output[o] = bias[o] + reduction(extreme(input[c, t] + weight[o, c, t] for t) for c)

    Args:
        {input_arg}
        weight: Shape `(out_channels, in_channels / groups, *kernel_size)`.
        {bias_arg}
        {geometry_args}
        {tropical_padding_mode_arg}
        extreme: The reduction over a window: `"min"` or `"max"`.
        reduction: The reduction over input channels: `"sum"`, `"min"` or `"max"`.
        {training_arg}

    {conv_returns}
    """
    if extreme not in ("min", "max"):
        raise ValueError(f"extreme must be 'min' or 'max', got {extreme!r}")
    if reduction not in ("sum", "min", "max"):
        raise ValueError(f"reduction must be 'sum', 'min' or 'max', got {reduction!r}")
    form = f"{extreme}plus_{reduction}"
    return _convolve(
        form, input, {"weight": weight}, {}, bias, stride, padding, dilation, groups, padding_mode, training
    )


@expand_docstring
def compound_conv(
    input: Tensor,
    weight: Tensor,
    min_gain: Tensor | float,
    max_gain: Tensor | float,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    *,
    training: bool = False,
) -> Tensor:
    """Apply a tropical convolution that combines the minimum and the maximum of one weight.

    For output channel `o`, input channels `c` and window taps `t`::

        low[o, c] = min(input[c, t] + weight[o, c, t] for t)
        high[o, c] = max(input[c, t] + weight[o, c, t] for t)
        output[o] = bias[o] + sum(min_gain[o, c] * low[o, c] + max_gain[o, c] * high[o, c] for c)

    Args:
        {input_arg}
        weight: Shape `(out_channels, in_channels / groups, *kernel_size)`.
        {gain_args}
        {bias_arg}
        {geometry_args}
        {tropical_padding_mode_arg}
        {training_arg}

    {conv_returns}
    """
    weights, gains = {"weight": weight}, {"min_gain": min_gain, "max_gain": max_gain}
    return _convolve(
        "compound", input, weights, gains, bias, stride, padding, dilation, groups, padding_mode, training
    )


@expand_docstring
def parallel_conv(
    input: Tensor,
    min_weight: Tensor,
    max_weight: Tensor,
    min_gain: Tensor | float,
    max_gain: Tensor | float,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    *,
    training: bool = False,
) -> Tensor:
    """Apply a tropical convolution that combines a minimum and a maximum with separate weights.

    For output channel `o`, input channels `c` and window taps `t`::

        low[o, c] = min(input[c, t] + min_weight[o, c, t] for t)
        high[o, c] = max(input[c, t] + max_weight[o, c, t] for t)
        output[o] = bias[o] + sum(min_gain[o, c] * low[o, c] + max_gain[o, c] * high[o, c] for c)

    Args:
        {input_arg}
        min_weight: Shape `(out_channels, in_channels / groups, *kernel_size)`.
        max_weight: The same shape as `min_weight`.
        {gain_args}
        {bias_arg}
        {geometry_args}
        {tropical_padding_mode_arg}
        {training_arg}

    {conv_returns}
    """
    weights = {"min_weight": min_weight, "max_weight": max_weight}
    gains = {"min_gain": min_gain, "max_gain": max_gain}
    return _convolve(
        "parallel", input, weights, gains, bias, stride, padding, dilation, groups, padding_mode, training
    )


@expand_docstring
def adder_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """Apply an adder convolution: the negative L1 distance between each window and the weight.

    For output channel `o`, input channels `c` and window taps `t`::

        output[o] = bias[o] - sum(abs(input[c, t] - weight[o, c, t]) for c, t)

    The gradients are AdderNet's surrogates: `input - weight` for the weight, and
    `clip(weight - input, -1, 1)` for the input.

    Args:
        {input_arg}
        weight: Shape `(out_channels, in_channels / groups, *kernel_size)`.
        {bias_arg}
        {geometry_args}
        {padding_mode_arg}

    {conv_returns}
    """
    check_padding_mode(padding_mode, LINEAR_PADDING_MODES)
    return _convolve(
        "adder", input, {"weight": weight}, {}, bias, stride, padding, dilation, groups, padding_mode
    )


def _convolve(
    form: str,
    input: Tensor,
    weights: dict[str, Tensor],
    gains: dict[str, Tensor | float],
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    padding_mode: str,
    training: bool = False,
) -> Tensor:
    name, weight = next(iter(weights.items()))
    check_tensor(name, weight)
    shape, dims = tuple(map(int, weight.shape)), weight.dim() - 2
    if not 1 <= dims <= 3 or weight.numel() == 0:
        raise ValueError(f"{name} must have shape (out, in / groups, *kernel) in 1-D to 3-D, got {shape}")
    check_channels("out_channels", shape[0], groups)
    check_input(input, dims, shape[1] * groups)
    window = make_validated_window(shape[2:], stride, padding, dilation, padding_mode, input.shape[-dims:])

    # As in nn.Conv, activations take the autocast dtype. Parameters keep their precision.
    if input.dtype != torch.float64 and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.get_autocast_dtype(input.device.type))
    weight_tensors = [
        validate_and_cast_parameter(name, tensor, shape, input) for name, tensor in weights.items()
    ]
    gain_tensors = [
        validate_and_cast_parameter(name, gain if gain.dim() else gain.expand(shape[:2]), shape[:2], input)
        if isinstance(gain, Tensor)
        else weight_tensors[0].new_full(shape[:2], float(gain))
        for name, gain in gains.items()
    ]
    if bias is not None:
        bias = validate_and_cast_parameter("bias", bias, shape[:1], input)

    batched = input.dim() == dims + 2
    batch = input if batched else input.unsqueeze(0)
    channels_last = batched and (layout.is_channels_last(input) or layout.is_channels_last(weight))
    if padding_mode not in ("zeros", "neutral"):
        batch, window = window.pad_input(batch, padding_mode), window.drop_padding()
    neutral = padding_mode == "neutral" and max(window.after) > 0
    output = tropical.tropical_conv(
        form, batch, weight_tensors, gain_tensors, bias, window, groups, neutral, channels_last, training
    )
    return output if batched else output.squeeze(0)


torch.fx.wrap("_convolve")  # Symbolic tracing cannot follow the checks.
