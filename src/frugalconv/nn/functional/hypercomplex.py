"""Hypercomplex products, with the weight on the left."""

import torch
from torch import Tensor

from frugalconv.nn.checks import (
    check_cayley_dickson,
    check_channels,
    check_dtype,
    check_input,
    check_shape_and_device,
    check_tensor,
)
from frugalconv.nn.docstrings import expand_docstring
from frugalconv.ops import hypercomplex, layout
from frugalconv.ops.window import (
    LINEAR_PADDING_MODES,
    NO_WINDOW,
    Size,
    check_padding_mode,
    make_validated_window,
)


@expand_docstring
def hypercomplex_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    *,
    rule: Tensor | None = None,
    signs: Tensor | None = None,
) -> Tensor:
    """Apply a hypercomplex convolution.

    The channels are n equal blocks, one per component. For components `a`, `b` and `m`::

        output[a] = bias[a] + sum(rule[m, a, b] * conv(input[b], weight[m]) for m, b)

    Args:
        {input_arg}
        weight: Shape `(n, out_channels / n, in_channels / (n * groups), *kernel_size)`.
        {bias_arg}
        {geometry_args}
        {padding_mode_arg}
        {rule_args}

    {conv_returns}
    """
    return _convolve(input, weight, bias, stride, padding, dilation, groups, padding_mode, rule, signs)


@expand_docstring
def hypercomplex_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    rule: Tensor | None = None,
    signs: Tensor | None = None,
) -> Tensor:
    """Apply a hypercomplex linear map.

    The features are n equal blocks, one per component. For components `a`, `b` and `m`::

        output[a] = bias[a] + sum(rule[m, a, b] * (weight[m] @ input[b]) for m, b)

    Args:
        input: Shape `(*, in_features)`, with any number of leading axes.
        weight: Shape `(n, out_features / n, in_features / n)`.
        bias: Shape `(out_features,)`, or None.
        {rule_args}

    Returns:
        Shape `(*, out_features)`.
    """
    return _apply_linear(input, weight, bias, rule, signs)


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    padding_mode: str,
    rule: Tensor | None,
    signs: Tensor | None,
) -> Tensor:
    n, out_per_component, in_per_component, *kernel = _validate_weight_shape(
        weight, (4, 5, 6), "(n, out / n, in / (n * groups), *kernel) in 1-D to 3-D"
    )
    dims = len(kernel)
    check_channels("out_channels / n", out_per_component, groups)
    check_input(input, dims, n * in_per_component * groups)
    check_padding_mode(padding_mode, LINEAR_PADDING_MODES)
    window = make_validated_window(
        tuple(kernel), stride, padding, dilation, padding_mode, input.shape[-dims:]
    )
    _check_parameters(input, weight, bias, rule, signs)

    batched = input.dim() == dims + 2
    batch = input if batched else input.unsqueeze(0)
    channels_last = batched and (
        layout.is_channels_last(input) or layout.is_channels_last(weight, batch_axis=1)
    )
    if padding_mode != "zeros":
        batch, window = window.pad_input(batch, padding_mode), window.drop_padding()
    output = hypercomplex.hypercomplex_conv(batch, weight, rule, signs, bias, window, groups, channels_last)
    return output if batched else output.squeeze(0)


def _apply_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, rule: Tensor | None, signs: Tensor | None
) -> Tensor:
    n, out_per_component, in_per_component = _validate_weight_shape(weight, (3,), "(n, out / n, in / n)")
    check_tensor("input", input)
    if input.shape[-1:] != (n * in_per_component,):
        raise ValueError(
            f"input must have {n * in_per_component} features on its last axis, got {tuple(input.shape)}"
        )
    check_dtype("input", input.dtype)
    _check_parameters(input, weight, bias, rule, signs)
    rows = input.reshape(-1, n * in_per_component)
    output = hypercomplex.hypercomplex_conv(rows, weight, rule, signs, bias, NO_WINDOW, 1, False)
    return output if input.dim() == 2 else output.view(*input.shape[:-1], n * out_per_component)


def _validate_weight_shape(weight: Tensor, ranks: tuple[int, ...], expected_shape: str) -> tuple[int, ...]:
    check_tensor("weight", weight)
    shape = tuple(map(int, weight.shape))
    if len(shape) not in ranks or 0 in shape:
        raise ValueError(f"weight must have shape {expected_shape}, got {shape}")
    return shape


def _check_parameters(
    input: Tensor, weight: Tensor, bias: Tensor | None, rule: Tensor | None, signs: Tensor | None
) -> None:
    n, out_per_component = int(weight.shape[0]), int(weight.shape[1])
    if rule is None and signs is None:
        check_cayley_dickson("weight.shape[0]", n)
    elif rule is not None and signs is not None:
        raise ValueError("rule and signs are mutually exclusive: pass signs only for a vectormap")
    expected_shapes = (
        ("weight", weight, weight.shape),
        ("bias", bias, (n * out_per_component,)),
        ("rule", rule, (n, n, n)),
        ("signs", signs, (n, n)),
    )
    for name, parameter, shape in expected_shapes:
        if parameter is not None:
            check_shape_and_device(name, parameter, shape, input)
            if parameter.dtype != input.dtype and not _can_autocast_both(input, parameter):
                raise TypeError(
                    f"input is {input.dtype} but {name} is {parameter.dtype}: convert one with .to()"
                )


def _can_autocast_both(input: Tensor, parameter: Tensor) -> bool:
    castable = parameter.is_floating_point() and torch.float64 not in (input.dtype, parameter.dtype)
    return castable and not input.is_meta and torch.is_autocast_enabled(input.device.type)


# Symbolic tracing cannot follow the checks.
torch.fx.wrap("_convolve")
torch.fx.wrap("_apply_linear")
