"""Replaying steps from CUDA graphs. A small model's kernels take less time to run than to launch."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frugalconv.ops import backend
from frugalconv.training.memory_budget import MemoryBudget

Step = Callable[[tuple[Tensor, ...]], dict[str, Tensor]]

_WARMUP_CALLS = 2  # For each input shape. They compile kernels, time algorithms and create optimizer state.
_MAX_GRAPHS = 2  # For the full batch and for an epoch's last batch.


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    outputs: dict[str, Tensor]


class GraphRunner:
    """Runs one step function: eagerly at first, then from a graph for each input shape, memory permitting.

    Each call has the effect of exactly one eager call. The step must launch the same kernels for the same
    shapes, and must write everything but its outputs into tensors that exist after the warm-up.
    """

    def __init__(self, budget: MemoryBudget, enabled: bool) -> None:
        self._budget, self._device = budget, budget.device
        # A process can capture only one graph at a time, so concurrent runs in threads stay eager.
        is_main_thread = threading.current_thread() is threading.main_thread()
        is_supported = self._device.type == "cuda" and backend.is_experimental_gpu_enabled()
        self.enabled = enabled and is_supported and is_main_thread
        self.is_capturing = False
        self._call_counts: Counter[tuple[torch.Size, ...]] = Counter()
        self._captured_steps: dict[tuple[torch.Size, ...], _CapturedStep] = {}

    def close(self) -> None:
        """Destroy the graphs now: doing so later would free cuBLAS workspaces that newer graphs use."""
        for captured in self._captured_steps.values():
            captured.graph.reset()
        self._captured_steps.clear()

    def run(self, step: Step, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        if not self.enabled:
            return step(inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captured_steps:
            self._call_counts[shapes] += 1
            is_due = (
                self._call_counts[shapes] == _WARMUP_CALLS + 1 and len(self._captured_steps) < _MAX_GRAPHS
            )
            if not (is_due and self._budget.measure_spare_bytes() > 0):
                with _use_capture_stream(self._device):  # Per-stream workspaces must precede the capture.
                    return step(inputs)
            self._captured_steps[shapes] = self._capture_step(step, inputs)
        captured = self._captured_steps[shapes]
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        captured.graph.replay()
        return {name: tensor.clone() for name, tensor in captured.outputs.items()}

    def _capture_step(self, step: Step, inputs: tuple[Tensor, ...]) -> _CapturedStep:
        """Record the step's kernels without running them."""
        graph, static_inputs = torch.cuda.CUDAGraph(), tuple(map(torch.empty_like, inputs))
        # The graphs can share memory: they never run concurrently, and their outputs are cloned at once.
        pool = next((captured.graph.pool() for captured in self._captured_steps.values()), None)
        self.is_capturing = True
        # "thread_local" lets the caller's other threads go on using the GPU.
        with (
            _use_capture_stream(self._device) as stream,
            torch.cuda.graph(graph, pool, stream, "thread_local"),
        ):
            outputs = step(static_inputs)
        self.is_capturing = False
        return _CapturedStep(graph, static_inputs, outputs)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Run a block on the capture stream, in order with the work on the caller's stream."""
    stream, caller_stream = _get_capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(caller_stream)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            yield stream
    finally:
        caller_stream.wait_stream(stream)


@cache  # cuBLAS keeps a workspace for each stream that it has seen.
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def reset_gradient_accumulators(model: nn.Module) -> None:
    """Detach the parameters from AccumulateGrad nodes that an earlier output of the model keeps alive.

    Such a node is bound to the stream of that forward pass, and would invalidate a capture on another.
    """
    for parameter in model.parameters():
        data = parameter.data
        parameter.data = data.new_empty(0, dtype=torch.complex128)  # A change of dtype drops the node.
        parameter.data = data
