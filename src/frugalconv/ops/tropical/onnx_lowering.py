"""Lowers the tropical convolution to standard ONNX operators, in a layout tuned for ONNX Runtime.

The windows are laid out once as (group, channel, tap, position). Each block of output channels is then an
addition, a reduction over taps and a matrix-vector product, on a tensor that stays in cache.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from frugalconv._torch_compat import run_scan
from frugalconv.ops.tropical.form import TropicalSettings
from frugalconv.ops.window import Window

# Up to this many positions per sample, the batch is merged into the innermost axis, to lengthen it.
_MAX_BATCHED_POSITIONS = 64
_MAX_CHANNELS_LAST_POSITIONS = 16  # Up to this many, channels are the innermost axis if there are more.
_BLOCK_TERMS = 2**17  # Terms per block and sample. With fewer, operator launch overhead dominates.
_REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {"min": torch.amin, "max": torch.amax}
_REDUCTION_IDENTITY = {"min": math.inf, "max": -math.inf}


def tropical_conv(settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    size = settings.window.get_output_size(input.shape[2:])
    *tensors, bias = (parameter.detach() for parameter in parameters)
    groups, channels = settings.groups, tensors[0].shape[1]
    positions = math.prod(size) if all(isinstance(length, int) for length in size) else None
    channel_axis = 3 if positions is not None and positions <= _MAX_CHANNELS_LAST_POSITIONS < channels else 1
    group_out = int(bias.shape[0]) // groups
    term_count = (positions or _BLOCK_TERMS) * groups * int(tensors[0][0].numel())
    max_block_size = max(1, _BLOCK_TERMS // term_count)
    block_size = max(count for count in range(1, max_block_size + 1) if group_out % count == 0)
    # Shape (blocks, block_size, ...), where the remaining axes broadcast against the windows.
    reshaped = (tensor.reshape(groups, group_out, channels, -1, 1).transpose(0, 1) for tensor in tensors)
    blocks = [
        tensor.transpose(2, channel_axis + 1).unflatten(0, (-1, block_size)).contiguous()
        for tensor in reshaped
    ]
    input, convolve = input.detach().to(bias.dtype), partial(_convolve_blocks, settings, channel_axis)
    if (positions or 0) > _MAX_BATCHED_POSITIONS and torch.compiler.is_exporting():
        output = _map_rows(lambda sample, *tensors: convolve(sample[:, None], tensors), [input], blocks)
        output = output.reshape(-1, bias.shape[0], *size)
    else:
        output = convolve(input.transpose(0, 1), blocks).reshape(bias.shape[0], -1, *size).transpose(0, 1)
    return output + bias.view(-1, *[1] * len(size))


def _convolve_blocks(
    settings: TropicalSettings, channel_axis: int, input: Tensor, blocks: Sequence[Tensor]
) -> Tensor:
    """Map `input` of shape (channel, sample, *size) to (group, output channel, position)."""
    form, groups, taps = settings.form, settings.groups, math.prod(settings.window.kernel)
    channels, reduction_axis = blocks[0].shape[channel_axis + 2], -2 if channel_axis == 1 else -1
    kinds: list[str] = ["sum"] if form.is_adder else [kind for kinds in form.extremes for kind in kinds]
    pad_values = {kind: _REDUCTION_IDENTITY[kind] if settings.neutral else 0.0 for kind in kinds}
    unique_pad_values = list(dict.fromkeys(pad_values.values()))
    unfolded = [
        _extract_windows(settings.window, input, value).reshape(groups, channels, taps, -1)
        for value in unique_pad_values
    ]

    def sum_channels(extremes: Tensor, gains: Tensor) -> Tensor:
        row = gains.reshape(-1, groups, 1, channels)
        if channels == 1:
            return (row * extremes).squeeze(-2)
        product = row @ extremes if reduction_axis == -2 else extremes @ row.transpose(2, 3)
        return product.squeeze(reduction_axis)

    def compute_block(*tensors: Tensor) -> Tensor:
        weights, gains = tensors[: len(form.extremes)], tensors[len(form.extremes) : len(blocks)]
        windows, extremes = dict(zip(unique_pad_values, tensors[len(blocks) :], strict=True)), []
        for weight, weight_kinds in zip(weights, form.extremes, strict=True):
            values = dict.fromkeys(pad_values[kind] for kind in weight_kinds)
            terms = {value: windows[value] + weight for value in values}
            extremes += [_REDUCTIONS[kind](terms[pad_values[kind]], -2) for kind in weight_kinds]
        if gains:
            return sum_channels(extremes[0], gains[0]) + sum_channels(extremes[1], gains[1])
        if form.reduction != "sum":
            return _REDUCTIONS[form.reduction](extremes[0], reduction_axis)
        ones = weights[0].new_ones(groups, channels)  # MatMul is faster than ReduceSum.
        if form.is_adder:
            return sum_channels((windows[0.0] - weights[0]).abs().sum(-2), -ones)
        return sum_channels(extremes[0], ones)

    shared = [windows.transpose(1, channel_axis).contiguous() for windows in unfolded]
    return _map_rows(compute_block, blocks, shared).flatten(0, 1).transpose(0, 1)


def _extract_windows(window: Window, input: Tensor, pad_value: float) -> Tensor:
    """Return shape (channel, *kernel, sample, *output size), by slicing one axis at a time."""
    size, dims = window.get_output_size(input.shape[2:]), len(window.kernel)
    windows = window.pad_input(input, value=pad_value)
    for axis, (kernel, stride, dilation) in enumerate(zip(*window[:3], strict=True)):
        starts, extent = range(0, kernel * dilation, dilation), (size[axis] - 1) * stride + 1
        taps = [torch.ops.aten.slice(windows, axis - dims, start, start + extent, stride) for start in starts]
        windows = torch.stack(taps, 1 + axis)
    return windows


def _map_rows(function: Callable[..., Tensor], tensors: Sequence[Tensor], shared: Sequence[Tensor]) -> Tensor:
    """Stack `function(*row, *shared)` over axis 0 of `tensors`: one Scan, or unrolled by the JIT tracer."""
    row_count = tensors[0].shape[0]
    if not torch.compiler.is_exporting() or (isinstance(row_count, int) and row_count == 1):
        return torch.stack(
            [function(*row, *shared) for row in zip(*(tensor.unbind() for tensor in tensors), strict=True)]
        )

    def run_step(carry: Tensor, *operands: Tensor) -> list[Tensor]:
        return [carry.clone(), function(*operands).contiguous()]

    return run_scan(run_step, [tensors[0].new_zeros(())], list(tensors), tuple(shared))[1]
