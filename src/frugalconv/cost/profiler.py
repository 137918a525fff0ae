"""`fc.profile` and its result."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv.cost.counter import OperationCounterMode
from frugalconv.cost.latency import measure_median_seconds
from frugalconv.errors import UsageError
from frugalconv.families.rules import COUNT_NAMES, Counts
from frugalconv.introspection.model_calls import Inputs, wrap_forward_errors
from frugalconv.introspection.module_copy import copy_for_inference, unwrap_module
from frugalconv.ops.window import is_integer
from frugalconv.utils.memory import check_memory

_ADDITIVE_FIELDS = "parameters", "bytes", *COUNT_NAMES, "scheme_multiplications"


@dataclass(frozen=True)
class LayerCost:
    """The inference cost of one module, without its submodules'.

    Attributes:
        name: The module's path in `named_modules()`.
        kind: Its class name.
        parameters: The number of parameter elements.
        bytes: The size of its parameters and buffers.
        multiplications: Multiplications and divisions.
        additions: Additions and subtractions.
        comparisons: Comparisons, including those of minima, maxima and ReLU.
        exponentials: Elements that pass through an exponential, root or logarithm. Not part of `unified`.
        multiply_adds: The multiplications in convolutions, linear layers and attention.
        scheme_multiplications: Fewer than `multiplications` where a CPU kernel runs a scheme with fewer
            products.
        peak_activation_bytes: The largest total size of live activations while it runs.
    """

    name: str
    kind: str
    parameters: int
    bytes: int
    multiplications: int
    additions: int
    comparisons: int
    exponentials: int
    multiply_adds: int
    scheme_multiplications: int
    peak_activation_bytes: int

    def unified(self, theta: float = 10) -> float:
        """Compute the tropical paper's unified cost Ω.

        Args:
            theta: The cost of one multiplication, in additions.

        Returns:
            `theta * multiplications + additions + comparisons`.
        """
        return theta * self.multiplications + self.additions + self.comparisons


@dataclass(frozen=True)
class Cost(LayerCost):
    """The inference cost of a model: the totals of the `LayerCost` fields, and these.

    Attributes:
        layers: The cost of every module that has one, in the order of first call.
        uncounted: The call count of every operator that has no formula.
        latency: The median seconds of a forward pass, or None if it was not measured.
    """

    layers: list[LayerCost] = field(repr=False)
    uncounted: dict[str, int]
    latency: float | None

    def as_dict(self, theta: float = 10) -> dict[str, Any]:
        """Convert to JSON-compatible values.

        Args:
            theta: The argument of `unified`.

        Returns:
            All fields, with "theta", and "unified" for the model and every layer.
        """
        rows = [asdict(layer) | {"unified": layer.unified(theta)} for layer in self.layers]
        return asdict(self) | {"unified": self.unified(theta), "theta": theta, "layers": rows}


def profile(
    model: nn.Module, input: Sequence[int] | Tensor | Sequence[Tensor], latency: bool = False
) -> Cost:
    """Count the parameters, operations and memory of a model's inference.

    Args:
        model: Any module. A copy runs, on the meta device where possible.
        input: The shape of one sample, such as (C, H, W), or example tensors of shape (N, ...), which are
            counted with their batch.
        latency: Also time the forward pass on the model's device.

    Returns:
        The `Cost` of the model and of its layers.
    """
    model, seconds = unwrap_module(model), None
    with torch.random.fork_rng(devices=[]):
        inputs = _make_example_inputs(model, input)
        try:
            duplicate, counter = _count_operations(model, inputs, "meta")
        except Exception:  # The control flow needs values, or an operator has no meta kernel.
            duplicate, counter = _count_operations(model, inputs, "cpu")
        peak_bytes = max(counter.peak_bytes.values())
        if latency:
            parameter_bytes = sum(parameter.nbytes for parameter in duplicate.parameters())
            check_latency_memory(2 * parameter_bytes + peak_bytes, str(inputs[0].device))
            seconds = _measure_latency(model, inputs)

    layers = _collect_layer_costs(duplicate, counter)
    totals = {name: sum(getattr(layer, name) for layer in layers) for name in _ADDITIVE_FIELDS}
    return Cost(
        name="total",
        kind=type(model).__name__,
        **totals,
        peak_activation_bytes=peak_bytes,
        layers=layers,
        uncounted=dict(counter.uncounted),
        latency=seconds,
    )


def check_latency_memory(required_bytes: int, device: str) -> None:
    check_memory("measuring latency", required_bytes, device, "use a smaller input or model, or omit latency")


def _make_example_inputs(model: nn.Module, input: Any) -> Inputs:
    if isinstance(input, Tensor):
        return (input,)
    if isinstance(input, Sequence) and input and all(isinstance(item, Tensor) for item in input):
        return tuple(input)
    if not (isinstance(input, Sequence) and all(is_integer(length) and length > 0 for length in input)):
        raise UsageError(
            f"input must be a shape without the batch, such as (3, 32, 32), or tensors; got {input!r}"
        )
    tensors = chain(model.parameters(), model.buffers())
    prototype = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    # An expanded scalar, so that a huge shape takes no memory unless it is timed.
    return (torch.full((), 0.5, dtype=prototype.dtype, device=prototype.device).expand(1, *input),)


def _count_operations(
    model: nn.Module, inputs: Inputs, device: str
) -> tuple[nn.Module, OperationCounterMode]:
    duplicate, counter = copy_for_inference(model, device), OperationCounterMode()
    with wrap_forward_errors(duplicate, inputs):
        clones = (input.detach().to(device).clone(memory_format=torch.contiguous_format) for input in inputs)
        counter.run_model(duplicate, tuple(clones))
    return duplicate, counter


def _count_module_parameters(model: nn.Module) -> dict[str, Counts]:
    """Return parameters and bytes by module path. A shared tensor counts for the first module that has it."""
    sizes: dict[str, Counts] = defaultdict(Counter)
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if not nn.parameter.is_lazy(tensor):
            parameter_count = tensor.numel() if isinstance(tensor, nn.Parameter) else 0
            sizes[name.rpartition(".")[0]].update(parameters=parameter_count, bytes=tensor.nbytes)
    return sizes


def _collect_layer_costs(model: nn.Module, counter: OperationCounterMode) -> list[LayerCost]:
    modules, sizes = dict(model.named_modules()), _count_module_parameters(model)
    layers = []
    for path in dict.fromkeys(chain(counter.counts, modules)):
        if counts := counter.counts[path] + sizes[path]:
            counts["scheme_multiplications"] = counts["multiplications"] - counts["saved_multiplications"]
            fields = {name: counts[name] for name in _ADDITIVE_FIELDS}
            fields["peak_activation_bytes"] = counter.peak_bytes[path]
            layers.append(LayerCost(path, type(modules[path]).__name__, **fields))
    return layers


@torch.no_grad()
def _measure_latency(model: nn.Module, inputs: Inputs) -> float:
    duplicate = copy_for_inference(model)
    dense_inputs = [torch.rand_like(input) if 0 in input.stride() else input.clone() for input in inputs]
    if dense_inputs[0].is_meta:
        raise UsageError("latency cannot be measured on the meta device")

    def run_forward() -> None:
        duplicate(*dense_inputs)
        if not dense_inputs[0].is_cpu:
            torch.accelerator.synchronize(dense_inputs[0].device)

    with wrap_forward_errors(duplicate, inputs):
        return measure_median_seconds([run_forward])[0]
