"""Selects the fastest of several equivalent algorithms on a GPU by timing each once."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_REQUIRED_SPEEDUP = 1.1  # Over the default, so that timing noise does not select another algorithm.
_ROUNDS, _CALLS_PER_ROUND = 3, 3
_MAX_CACHE_SIZE = 4096

_selections: dict[Hashable, str] = {}


def select_algorithm(
    key: Hashable, algorithms: Sequence[str], compute: Callable[..., Tensor], operands: Sequence[Any]
) -> str:
    """Return the algorithm for which `compute(algorithm, *operands)` and its backward pass are fastest.

    Args:
        key: Identifies the problem, apart from the gradients required and torch's precision settings.
        algorithms: The candidates. The first is the default, which is returned in deterministic mode, and
            during CUDA graph capture if the problem has not been measured.
        compute: Must have no side effects. It is given detached operands.
        operands: CUDA tensors, or None after the first.
    """
    backends: Any = torch.backends
    if torch.are_deterministic_algorithms_enabled() or backends.cudnn.deterministic:
        return algorithms[0]
    grad_enabled = torch.is_grad_enabled()
    gradient_mask = tuple(
        [grad_enabled and tensor is not None and tensor.requires_grad for tensor in operands]
    )
    key = key, gradient_mask, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
    if selected := _selections.get(key):
        return selected
    with torch.cuda.device_of(operands[0]):
        if torch.cuda.is_current_stream_capturing():
            return algorithms[0]
        seconds = {name: _time_algorithm(name, compute, operands, gradient_mask) for name in algorithms}
    seconds[algorithms[0]] /= _REQUIRED_SPEEDUP
    if len(_selections) >= _MAX_CACHE_SIZE:
        _selections.clear()
    _selections[key] = selected = min(seconds, key=seconds.__getitem__)
    return selected


def _time_algorithm(
    algorithm: str, compute: Callable[..., Tensor], operands: Sequence[Any], gradient_mask: Sequence[bool]
) -> float:
    # Detached operands have no hooks and no .grad, so the caller's graph and gradients are untouched.
    detached = [
        None if tensor is None else tensor.detach().requires_grad_(requires_grad)
        for tensor, requires_grad in zip(operands, gradient_mask, strict=True)
    ]
    leaves = [tensor for tensor in detached if tensor is not None and tensor.requires_grad]

    def run_step() -> None:
        output = compute(algorithm, *detached)
        if leaves:
            torch.autograd.grad(output, leaves, output.detach())

    try:
        if not leaves:
            return _measure_seconds(run_step)
        # Masks the caller's hooks: activation checkpointing counts the tensors that a forward pass saves.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return _measure_seconds(run_step)
    except torch.OutOfMemoryError:
        return math.inf


def _measure_seconds(task: Callable[[], None]) -> float:
    """Return the time of back-to-back calls, which is the larger of the host's and the GPU's."""
    task()  # Compiles kernels and selects cuDNN's algorithms.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    torch.cuda.current_stream().synchronize()  # Queued work would hide the host's time.
    events[0].record()
    for event in events[1:]:
        for _ in range(_CALLS_PER_ROUND):
            task()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) / (1000 * _CALLS_PER_ROUND)
