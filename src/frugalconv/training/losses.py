"""The training loss: the task's, with optional class weights, or a user's `loss_fn`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frugalconv.data import Split, iterate_chunks
from frugalconv.errors import UsageError, suggest_close_match, summarize_error
from frugalconv.runs.config import LossConfig
from frugalconv.runs.recipe import Recipe
from frugalconv.tasks import Task
from frugalconv.tasks.base import LossFunction
from frugalconv.training.random_state import preserve_random_state, seed_generators

TrainingLoss = Callable[[Any, Tensor], Tensor]  # Takes the model's whole output and the task's targets.


def build_training_loss(
    loss_fn: LossFunction | None, task: Task, train_split: Split, device: torch.device
) -> TrainingLoss:
    if loss_fn is not None:
        return partial(task.apply_loss_fn, loss_fn)
    if task.recipe.class_weights is None:
        return task.compute_loss
    return partial(task.compute_loss, class_weights=compute_class_weights(task, train_split).to(device))


def compute_class_weights(task: Task, train_split: Split) -> Tensor:
    """Return one weight per class, scaled to a mean of 1 over the training samples or pixels."""
    setting, classes = task.recipe.class_weights, task.classes
    counts = np.zeros(len(classes))
    for chunk in iterate_chunks(train_split.targets):
        counts += np.bincount(chunk.ravel(), minlength=len(classes))[
            : len(classes)
        ]  # Without ignored pixels.
    if isinstance(setting, dict):
        for name in setting:
            if name not in classes:
                raise UsageError(
                    f"class_weights names {name!r}, which is not a class.{suggest_close_match(name, classes)}"
                    f" The first classes are {classes[:10]}."
                )
        weights = np.array([setting.get(name, 1) for name in classes], float)
    elif isinstance(setting, tuple):
        if len(setting) != len(classes):
            raise UsageError(
                f"class_weights has {len(setting)} values, but the data has {len(classes)} classes"
            )
        weights = np.array(setting, float)
    else:
        weights = np.divide(1, counts, out=np.zeros_like(counts), where=counts > 0)
    if not weights @ counts:
        raise UsageError(f"class_weights={setting!r} is 0 for every class of the training split")
    return torch.from_numpy(weights * counts.sum() / (weights @ counts)).float()


def check_loss_settings(recipe: Recipe, explicit_keys: Collection[str]) -> None:
    """Raise `UsageError` for a setting of the task's loss that `loss_fn` would silently discard."""
    for key in ("class_weights", "label_smoothing", "dice_weight"):
        value = getattr(recipe, key)
        if value and (key in explicit_keys or key == "class_weights"):
            raise UsageError(f"loss_fn replaces the loss that {key}={value!r} applies to: set it in loss_fn")


def build_loss_config(
    loss_fn: LossFunction, task: Task, model: nn.Module, device: torch.device
) -> LossConfig:
    """Move `loss_fn` to `device`, validate it, and identify it by its value and gradient on a fixed batch.

    A name cannot tell two lambdas apart, nor one function with different hyperparameters.
    """
    if isinstance(loss_fn, nn.Module):
        _check_no_trainable_parameters(loss_fn, model)
        loss_fn.to(device)
    with preserve_random_state(device), _use_constant_parameters(model):
        seed_generators(0, device)
        output, targets = (tensor.to(device) for tensor in task.generate_probe_batch())
        try:
            loss: object = task.apply_loss_fn(loss_fn, output.requires_grad_(), targets)
        except Exception as error:
            raise UsageError(
                f"loss_fn(output, targets) failed on output of shape {tuple(output.shape)} "
                f"({summarize_error(error)})"
            ) from error
        if not isinstance(loss, Tensor) or loss.dim() > 0:
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(f"loss_fn must return the batch mean as a scalar tensor, got {actual}")
        gradient = torch.autograd.grad(loss, output, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None:
        raise UsageError(
            "the result of loss_fn has no gradient for output: do not use detach(), item() or argmax()"
        )
    probe_values = [value.nan_to_num().item() for value in (loss, gradient.cpu().double().norm())]
    function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    return LossConfig(name=getattr(function, "__name__", type(function).__name__), probe_values=probe_values)


def _check_no_trainable_parameters(loss_module: nn.Module, model: nn.Module) -> None:
    model_parameters = set(model.parameters())
    for name, parameter in loss_module.named_parameters():
        if parameter.requires_grad and parameter not in model_parameters:
            raise UsageError(
                f"loss_fn has the parameter {name!r}, which would not be trained or saved: move it into the "
                "model, or call loss_fn.requires_grad_(False)"
            )


@contextmanager
def _use_constant_parameters(model: nn.Module) -> Iterator[None]:
    """Temporarily fix all parameters, so that a weight penalty has the same probe value after resuming."""
    originals = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        for parameter, data in originals:
            parameter.data = torch.full_like(data, 0.01)
        yield
    finally:
        for parameter, data in originals:
            parameter.data = data
