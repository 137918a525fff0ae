"""The trial forward pass and the memory estimate that come before a run directory exists."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from frugalconv.errors import UsageError
from frugalconv.introspection import call_model, collect_tensors, copy_for_inference
from frugalconv.runs.recipe import Recipe
from frugalconv.tasks.base import get_model_device, get_output_heads
from frugalconv.training.distributed import DistributedContext
from frugalconv.training.optimizer import get_moment_count
from frugalconv.utils.memory import check_memory, get_memory_limit

_MAX_PROBE_FRACTION = 0.25  # The memory that the activations of a non-meta forward pass may use.


class ProbeResult(NamedTuple):
    output: Any
    activation_bytes: int  # Saved for the backward pass, per sample.


def check_meta_model(
    meta_model: nn.Module, in_shape: tuple[int, ...], check_step: Callable[[nn.Module, int], None]
) -> ProbeResult | None:
    """Check a model on the meta device, before it takes memory. None means that it needs a real trial."""
    check_step(meta_model, 0)
    try:
        probe = run_probe_forward(meta_model, in_shape)
    except UsageError:  # Meta tensors have no values. The non-meta pass reports other errors.
        return None
    try:
        check_step(meta_model, probe.activation_bytes)
    except UsageError:
        # Kernels may save less than the plain PyTorch that runs on meta, as attention's do.
        if probe.activation_bytes < _MAX_PROBE_FRACTION * get_memory_limit("cpu"):
            return None
        raise
    return probe


def run_probe_forward(model: nn.Module, in_shape: tuple[int, ...]) -> ProbeResult:
    """Run a copy of `model` on one sample, on its own device, which may be meta."""
    input = torch.full((1, *in_shape), 0.5, device=get_model_device(model))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        if any(map(nn.parameter.is_lazy, model.parameters())):
            model.eval()
            call_model(model, (input,))  # Lazy layers must get their shapes in the model that is trained.
        model_copy = copy_for_inference(model, share_parameters=True)
        # Use the lower bound 0 if parameters are frozen or the input is not differentiable.
        if all(parameter.requires_grad for parameter in model.parameters()):
            with suppress(UsageError):
                return _count_saved_bytes(model_copy, input)
        return ProbeResult(call_model(model_copy, (input,)), 0)


@torch.enable_grad()
def _count_saved_bytes(frozen_model: nn.Module, input: Tensor) -> ProbeResult:
    """Saved tensors are counted and dropped, so this needs only the memory of inference."""
    storages, sizes = WeakIdKeyDictionary(), []

    def count_tensor(tensor: Tensor) -> None:
        # With the weights frozen, only the tensors that depend on the input require a gradient.
        if tensor.requires_grad and (storage := tensor.untyped_storage()) not in storages:
            storages[storage] = None
            sizes.append(storage.nbytes())

    with torch.autograd.graph.saved_tensors_hooks(count_tensor, lambda dropped: dropped):
        return ProbeResult(call_model(frozen_model, (input.detach().requires_grad_(),)), sum(sizes))


def check_output_shape(output: Any, expected_shape: tuple[int, ...]) -> None:
    is_supported = isinstance(output, Tensor | Mapping | tuple | list) and collect_tensors(output)
    if not is_supported or not isinstance(main_head := get_output_heads(output)[0], Tensor):
        raise UsageError(
            f"the module must return a tensor, or a tuple or dict that starts with one; "
            f"got {type(output).__name__}"
        )
    if main_head.shape != expected_shape:
        raise UsageError(
            f"the module has output of shape {tuple(main_head.shape)} where this data needs {expected_shape}"
        )


def check_step_memory(
    model: nn.Module, activation_bytes: int, recipe: Recipe, context: DistributedContext, sample_count: int
) -> None:
    """Raise `UsageError`, with settings that would fit, if a lower bound on a step's memory is too large."""
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    trainable_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    # Activations are freed as gradients are computed, so the gradients are not part of the bound.
    state_bytes = weight_bytes + get_moment_count(recipe) * trainable_bytes
    sample_bytes = activation_bytes if recipe.precision == "fp32" else activation_bytes // 2
    rank_batch_size = math.ceil(min(recipe.batch_size, sample_count) / context.world_size)
    micro_batch_size = math.ceil(rank_batch_size / recipe.micro_batches)

    # The advice allows for what the bound omits: gradients, the best weights and temporaries.
    spare_bytes = get_memory_limit(str(context.device)) - 2 * state_bytes
    max_batch_size = min(micro_batch_size, spare_bytes / max(1, 1.5 * sample_bytes)) // 1
    advice = "use a smaller size, width or model"
    if max_batch_size >= 2:
        advice = (
            f"set micro_batches={math.ceil(rank_batch_size / max_batch_size)}, or "
            f"batch_size={int(max_batch_size) * context.world_size * recipe.micro_batches}, or {advice}"
        )
    # A checkpoint copies the state and the best weights twice: as tensors, then as bytes.
    copy_count = 3 if context.device.type == "cpu" else 2
    check_memory(
        "saving a checkpoint",
        copy_count * (state_bytes + weight_bytes),
        "cpu",
        "use a smaller size, width or model",
    )
    subject = f"a training step on {micro_batch_size} sample(s) at a time"
    check_memory(subject, state_bytes + micro_batch_size * sample_bytes, str(context.device), advice)
