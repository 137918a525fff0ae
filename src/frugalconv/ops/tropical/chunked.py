"""Runs the reference in chunks of bounded memory, for devices that have no kernels."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from frugalconv.ops.tropical import reference
from frugalconv.ops.tropical.form import TropicalSettings

MAX_TERMS = 2**23  # Input-plus-weight terms per chunk, unless a single output element has more.

Slices = tuple[slice, ...]


def convolve(settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor], output: Tensor) -> None:
    for chunk, input_index, output_index in _iterate_chunks(settings, input, parameters[0], output):
        output[output_index] = _convolve_chunk(
            chunk, input[input_index], *(parameter[output_index[1]] for parameter in parameters)
        )


def differentiate(
    settings: TropicalSettings,
    output_gradient: Tensor,
    input: Tensor,
    parameters: Sequence[Tensor],
    input_gradient: Tensor | None,
    parameter_gradients: Sequence[Tensor | None],
) -> None:
    dtype = parameters[0].dtype
    gradients = input_gradient, *parameter_gradients
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()
    for chunk, input_index, output_index in _iterate_chunks(settings, input, parameters[0], output_gradient):
        indices = [input_index] + [output_index[1:2]] * len(parameters)
        tensors = (
            tensor[index].to(dtype) for tensor, index in zip((input, *parameters), indices, strict=True)
        )
        # Autograd is disabled inside a custom operator, but torch.func works.
        compute_vjp = torch.func.vjp(partial(_convolve_chunk, chunk), *tensors)[1]
        chunk_gradients = compute_vjp(output_gradient[output_index].to(dtype))
        for gradient, index, chunk_gradient in zip(gradients, indices, chunk_gradients, strict=True):
            if gradient is not None:
                gradient[index] += chunk_gradient


def _convolve_chunk(settings: TropicalSettings, input: Tensor, *parameters: Tensor) -> Tensor:
    return reference.tropical_conv(settings, input, parameters)


def _iterate_chunks(
    settings: TropicalSettings, input: Tensor, weight: Tensor, output: Tensor
) -> Iterator[tuple[TropicalSettings, Slices, Slices]]:
    """Yield each chunk's settings, and its indices into `input` and `output`."""
    group_in, group_out = weight.shape[1], weight.shape[0] // settings.groups
    extents = [len(output), settings.groups, *output.shape[2:], group_out]
    # Fill the inner axes first, so that a chunk has either whole groups or part of a single group.
    max_outputs = max(1, MAX_TERMS // math.prod(weight.shape[1:]))
    chunk_shape: list[int] = []
    for extent in reversed(extents):
        chunk_shape.insert(0, min(extent, max_outputs))
        max_outputs = max(1, max_outputs // extent)
    axis_ranges = [
        [range(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(extents, chunk_shape, strict=True)
    ]

    for images, groups, *positions, channels in product(*axis_ranges):
        window, region = settings.window.crop_to_outputs(input.shape[2:], positions)
        batch, *spatial = (slice(indices.start, indices.stop) for indices in (images, *positions))
        in_channels = slice(groups.start * group_in, groups.stop * group_in)
        out_channels = slice(
            groups.start * group_out + channels.start, groups[-1] * group_out + channels.stop
        )
        chunk = settings._replace(window=window, groups=len(groups))
        yield chunk, (batch, in_channels, *region), (batch, out_channels, *spatial)
