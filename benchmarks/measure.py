"""Tasks to time, and peak memory."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn

Task = Callable[[], object]


def make_forward_task(layer: nn.Module, input: Tensor) -> Task:
    return torch.no_grad()(lambda: layer(input))


def make_backward_task(layer: nn.Module, input: Tensor) -> Task:
    """Return a task that runs forward, then backward to the input and every parameter."""
    input = input.detach().requires_grad_()
    leaves, upstream = [input, *layer.parameters()], torch.randn_like(make_forward_task(layer, input)())
    return lambda: torch.autograd.grad(layer(input), leaves, upstream)


def measure_peak_bytes(task: Task) -> int:
    """Return the peak growth of torch's allocator during `task`, which includes kernel scratch memory."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        task()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
