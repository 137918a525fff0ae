"""Autograd and vmap support that the operators share."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops import backend


def forbid_second_derivative(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `backward` so that differentiating its results raises.

    With `once_differentiable`, `torch.autograd.grad` would silently treat the second derivative as zero.
    """
    return partial(_FirstDerivative.apply, backward)


class _FirstDerivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(backward: Callable[..., Any], *arguments: Any) -> Any:
        return backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(
            "this layer's kernels have no second derivative: run the forward pass inside "
            "`with frugalconv.reference_backend():`"
        )


def make_looping_vmap_rule(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Return a vmap rule that calls `operator` on one sample at a time."""

    def apply_rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
        def select_sample(index: int) -> Iterator[Any]:
            for argument, axis in zip(arguments, axes, strict=True):
                yield argument.select(axis, index) if isinstance(axis, int) else argument

        results = [operator(*select_sample(index)) for index in range(info.batch_size)]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
        return torch.stack(results), 0

    return apply_rule


def needs_reference_gradients(output_gradient: Tensor) -> bool:
    """Return whether this backward pass is itself differentiated, batched or traced."""
    return torch.is_grad_enabled() or not backend.can_use_triton(output_gradient)


def compute_reference_gradients(
    reference: Callable[..., Any], inputs: Sequence[Tensor], output_gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """Recompute `reference(*inputs)` and return the gradient of each input that requires one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # Aliases keep the derivatives partial if one input was computed from another, or appears twice.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        leaves = [alias for alias in aliases if alias.requires_grad]
        outputs = reference(*aliases)
        gradients = iter(torch.autograd.grad(outputs, leaves, output_gradients, create_graph=create_graph))
    return [next(gradients) if alias.requires_grad else None for alias in aliases]
