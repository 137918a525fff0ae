"""Running a model on variations of an example input, to find its batch axes and its mutable state."""

import copy
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frugalconv.introspection.model_calls import Inputs, call_model, call_model_copy
from frugalconv.introspection.module_copy import copy_module
from frugalconv.introspection.outputs import collect_tensors, compute_max_relative_error

BatchAxes = tuple[int | None, ...]  # One entry per input; None if that input has no batch axis.

_MAX_AXIS_COMBINATIONS = 64


class VerificationCase(NamedTuple):
    inputs: Inputs
    expected_output: Any


def resize_inputs(inputs: Inputs, batch_axes: BatchAxes, batch_size: int, size_offset: int = 0) -> Inputs:
    """Tile `inputs` to `batch_size`, and add `size_offset` to every spatial size."""

    def resize_tensor(tensor: Tensor, batch_axis: int | None) -> Tensor:
        if batch_axis is None:
            return tensor
        samples = [tensor.select(batch_axis, index % tensor.shape[batch_axis]) for index in range(batch_size)]
        if tensor.dim() > 1:  # Rolling makes repeated samples differ.
            samples = [sample.roll(index, -1) for index, sample in enumerate(samples)]
        tensor = torch.stack(samples, batch_axis)
        if batch_axis == 0:
            for axis in range(2, tensor.dim()):
                indices = torch.arange(tensor.shape[axis] + size_offset, device=tensor.device)
                tensor = tensor.index_select(axis, indices % tensor.shape[axis])
        return tensor.contiguous()

    return tuple(map(resize_tensor, inputs, batch_axes))


def perturb_inputs(inputs: Inputs) -> Inputs:
    """Add noise to the floating-point inputs. All-zero input hides wrong weights and buffer updates."""
    return tuple(input + torch.rand_like(input) if input.is_floating_point() else input for input in inputs)


def try_resized_inputs(
    model: nn.Module, example: Inputs, batch_axes: BatchAxes, batch_size: int, size_offset: int = 0
) -> VerificationCase | None:
    """Return the resized example with the output of `model`, or None if `model` rejects it."""
    try:
        inputs = resize_inputs(example, batch_axes, batch_size, size_offset)
        return VerificationCase(inputs, call_model_copy(model, inputs))
    except Exception:  # Models reject shapes with exceptions of all types.
        return None


def find_batch_axes(model: nn.Module, example: Inputs) -> BatchAxes:
    """Return the batch axis of every input: the first combination with which `model` accepts another size.

    A recurrent layer's hidden state has batch axis 1, and a table of constants has none.
    """
    batch_size = len(example[0]) if example[0].dim() else 0
    candidates: list[list[int | None]] = [[0]]
    for input in example[1:]:
        matching_axes = [axis for axis, length in enumerate(input.shape) if length == batch_size]
        candidates.append(list(dict.fromkeys([*matching_axes, 0, None])) if input.dim() else [None])
    if batch_size:
        for batch_axes in islice(product(*candidates), _MAX_AXIS_COMBINATIONS):
            if try_resized_inputs(model, example, batch_axes, 3 if batch_size == 2 else 2):
                return batch_axes
    return (None,) * len(example)


def find_mutated_state(model: nn.Module, example: Inputs) -> list[str]:
    """Return the names of the buffers that a call changes, and of attributes that change the next call."""
    duplicate, inputs = copy_module(model, share_parameters=True), perturb_inputs(example)
    if not try_resized_inputs(model, inputs, (None,) * len(inputs), 1):
        inputs = example
    first_output = copy.deepcopy(collect_tensors(call_model(duplicate, inputs)))
    old_buffers, new_buffers = dict(model.named_buffers()), dict(duplicate.named_buffers())
    mutated = [name for name, buffer in old_buffers.items() if _has_changed(new_buffers.get(name), buffer)]
    if mutated or compute_max_relative_error(call_model(duplicate, inputs), first_output) == 0:
        return mutated
    originals = dict(model.named_modules())
    return [name for name in new_buffers if name not in old_buffers] + [
        f"{path}.{name}".removeprefix(".")
        for path, module in duplicate.named_modules()
        for name, value in vars(module).items()
        if _has_changed(value, vars(originals.get(path, module)).get(name))
    ]


def _has_changed(value: Any, original: Any) -> bool:
    if isinstance(value, int | float):
        return value != original
    return compute_max_relative_error(value, original) > 0
