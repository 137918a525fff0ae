"""Two algorithms in plain PyTorch, for any rule, device and dtype.

A weight has shape (n, out / n, in / (n * groups), *kernel). With no kernel axes the layer is linear.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.ops.pointwise import needs_subsampling, subsample_input
from frugalconv.ops.window import Window


def expand_weight(weight: Tensor, rule: Tensor, groups: int = 1, channels_last: bool = False) -> Tensor:
    """Return the equivalent real weight, with channels ordered by group and then by component."""
    n, out_channels, in_channels, *kernel = weight.shape
    rows = (weight.movedim(2, -1) if channels_last else weight).reshape(n, out_channels, -1).transpose(0, 1)
    # One small product per row: BLAS is up to twice as slow on a single tall, narrow product.
    blocks = rule.flatten(1).t().expand(out_channels, -1, -1).bmm(rows)
    # Axes: group, output channel, output component, input component, taps, contiguous remainder.
    blocks = blocks.view(groups, out_channels // groups, n, n, math.prod(kernel) if channels_last else 1, -1)
    dense = blocks.permute(0, 2, 1, 4, 3, 5)
    if channels_last:
        return dense.reshape(n * out_channels, *kernel, n * in_channels).movedim(-1, 1)
    return dense.reshape(n * out_channels, n * in_channels, *kernel)


def _convolve_real(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    if not window.kernel:
        return F.linear(input, weight, bias)
    is_symmetric = window.before == window.after
    convolve: Any = (F.conv1d, F.conv2d, F.conv3d)[len(window.kernel) - 1]
    padded, padding = (input, window.before) if is_symmetric else (window.pad_input(input), 0)
    stride = window.stride
    if input.is_cpu and not any(window.after) and needs_subsampling(weight.shape[1], window.kernel, stride):
        padded, stride = subsample_input(padded, stride), (1,) * len(stride)
    return convolve(padded, weight, bias, stride, padding, window.dilation, groups)


def _transpose_channels(
    tensor: Tensor, axis: int, major: int, minor: int, channels_last: bool = False
) -> Tensor:
    """Reorder the channels on `axis` from (major, minor, rest) to (minor, major, rest)."""
    if channels_last:
        return _transpose_channels(tensor.movedim(axis, -1), tensor.dim() - 1, major, minor).movedim(-1, axis)
    return tensor.unflatten(axis, (major, minor, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)


def convolve_expanded(
    input: Tensor,
    weight: Tensor,
    rule: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    channels_last: bool,
) -> Tensor:
    """Run one real convolution with the expanded weight, which has n times as many elements."""
    # Inductor gives stride 0 to the size-1 axes of a view. On a channels-last weight, oneDNN then reads the
    # elements in the wrong order. A contiguous one is unambiguous, and Inductor selects layouts itself.
    dense = expand_weight(weight, rule, groups, channels_last and not torch.compiler.is_compiling())
    if groups == 1:
        return _convolve_real(input, dense, bias, window, 1)
    n = weight.shape[0]
    if bias is not None and torch.compiler.is_compiling():  # torch 2.11's Inductor rejects a view as a bias.
        bias = bias[_transpose_channels(torch.arange(len(bias), device=bias.device), 0, n, groups)]
    elif bias is not None:
        bias = _transpose_channels(bias, 0, n, groups)
    output = _convolve_real(
        _transpose_channels(input, 1, n, groups, channels_last), dense, bias, window, groups
    )
    return _transpose_channels(output, 1, groups, n, channels_last)


def convolve_pairwise(
    input: Tensor, weight: Tensor, rule: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """Apply `rule` to the products of all pairs of components. This is faster for few output positions."""
    n, out_channels = weight.shape[:2]
    windows = window.unfold_input(input).movedim(1, -2) if window.kernel else input
    products = F.linear(
        windows.reshape(-1, math.prod(weight.shape[2:])), weight.reshape(n * out_channels, -1)
    )
    output = rule.permute(1, 2, 0).reshape(n, n * n) @ products.view(-1, n * n, out_channels)
    output = output.view(input.shape[0], *window.get_output_size(input.shape[2:]), n * out_channels)
    output = output if bias is None else output + bias.to(output.dtype)
    return output.movedim(-1, 1).clone()  # Autograd restricts in-place operations on a view.
