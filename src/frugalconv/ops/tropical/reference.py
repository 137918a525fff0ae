"""The tropical convolution in plain PyTorch, for any device and derivatives of any order."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frugalconv.ops.tropical.form import Extreme, TropicalSettings


def tropical_conv(settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    form, window, groups = settings.form, settings.window, settings.groups
    weights, gains, bias = form.split_parameters(parameters)
    size = window.get_output_size(input.shape[2:])
    # Axes: batch, group, output channel, input channel, position, tap.
    windows = window.unfold_input(input.to(weights[0].dtype)).flatten(2, -2).unflatten(1, (groups, 1, -1))
    is_input = None
    if settings.neutral:
        is_input = window.unfold_input(input.new_ones(input.shape[2:])).flatten(0, -2) > 0

    extremes = []
    for weight, kinds in zip(weights, form.extremes, strict=True):
        taps = weight.flatten(2).unflatten(0, (groups, -1)).unsqueeze(-2)
        if form.is_adder:
            extremes.append(_compute_negative_distances(windows, taps).sum(-1))
        else:
            terms = windows + taps
            extremes += [_reduce_extreme(terms, kind, is_input) for kind in kinds]
    if gains:
        min_gain, max_gain = (gain.unflatten(0, (groups, -1)).unsqueeze(-1) for gain in gains)
        extremes = [min_gain * extremes[0] + max_gain * extremes[1]]

    channel_terms = extremes[0].transpose(-1, -2)
    output = (
        channel_terms.sum(-1) if form.reduction == "sum" else _reduce_extreme(channel_terms, form.reduction)
    )
    return (output.flatten(1, 2) + bias.unsqueeze(-1)).unflatten(2, size)


def _compute_negative_distances(input: Tensor, weight: Tensor) -> Tensor:
    """Return -|input - weight| with AdderNet's surrogate gradients.

    They come from zero-valued terms, not from a custom backward, so every `torch.func` transform works.
    """
    difference = (input - weight).detach()
    slope = difference.nan_to_num(0, 0, 0)
    input_zero, weight_zero = ((tensor - tensor.detach()).nan_to_num(0) for tensor in (input, weight))
    return slope * weight_zero - difference.nan_to_num(0).clamp(-1, 1) * input_zero - difference.abs()


def _reduce_extreme(values: Tensor, kind: Extreme, mask: Tensor | None = None) -> Tensor:
    """Reduce the last axis where `mask` is true. On a tie, only the first index gets a gradient."""
    if mask is None:
        return (values.min(-1) if kind == "min" else values.max(-1)).values
    extremum = _reduce_extreme(values.detach().where(mask, math.inf if kind == "min" else -math.inf), kind)
    is_extremum = mask & ((values == extremum.unsqueeze(-1)) | values.isnan())
    return values.gather(-1, is_extremum.to(torch.uint8).argmax(-1, keepdim=True)).squeeze(-1)
