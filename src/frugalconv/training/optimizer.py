"""The optimizer, its learning-rate schedule, and the processing of gradients before a step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv.families.gradients import build_layer_gradient_transform
from frugalconv.families.registry import get_layer_rules
from frugalconv.runs.recipe import Recipe


def build_optimizer(recipe: Recipe, model: nn.Module) -> torch.optim.Optimizer:
    parameters = _group_parameters(recipe, model)
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer != "sgd":
        optimizer_type = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        return optimizer_type(parameters, betas=(float(recipe.momentum), 0.999), **options)
    optimizer = torch.optim.SGD(parameters, momentum=recipe.momentum, **options)
    initialize_sgd_momentum(optimizer)
    return optimizer


def _group_parameters(recipe: Recipe, model: nn.Module) -> list[dict[str, Any]]:
    """With `additive_lr_factor`, additive weights form a second group, with an `lr_factor` and no decay."""
    additive = {
        weight for layer in model.modules() for weight in get_layer_rules(layer).get_additive_weights(layer)
    }
    if recipe.additive_lr_factor is None or not additive:
        return [{"params": list(model.parameters())}]
    return [
        {"params": [parameter for parameter in model.parameters() if parameter not in additive]},
        {
            "params": [parameter for parameter in model.parameters() if parameter in additive],
            "lr_factor": recipe.additive_lr_factor,
            "weight_decay": 0.0,
        },
    ]


def initialize_sgd_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Create missing momentum buffers. Fused SGD does so only in its first step, which fp16 may skip."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group.get("momentum") and parameter.requires_grad and not optimizer.state.get(parameter):
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def get_moment_count(recipe: Recipe) -> int:
    """Return how many parameter-sized tensors the optimizer keeps for each parameter."""
    if recipe.optimizer != "sgd":
        return 2
    return 1 if recipe.momentum else 0


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[int, dict[str, Tensor]]) -> None:
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    # Fused optimizers assume, without checking, that a moment has the memory layout of its parameter.
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():
            if moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter).copy_(moment)


def get_learning_rate(recipe: Recipe, epoch: int, step: int = 0, steps_per_epoch: int = 1) -> float:
    """Return the learning rate at `step` of `epoch`, both counted from 0."""
    milestone_count = sum(epoch / recipe.epochs >= milestone for milestone in recipe.milestones)
    learning_rate = recipe.learning_rate * recipe.epoch_decay**epoch * recipe.milestone_decay**milestone_count
    # The step's midpoint, so that neither the first nor the last step has a learning rate of 0.
    progress = (epoch + (step + 0.5) / steps_per_epoch) / recipe.epochs
    if progress < recipe.warmup:
        return learning_rate * progress / recipe.warmup
    if recipe.cosine:
        return learning_rate * (1 + math.cos(math.pi * (progress - recipe.warmup) / (1 - recipe.warmup))) / 2
    return learning_rate


def build_gradient_transforms(model: nn.Module, recipe: Recipe) -> list[Callable[[], object]]:
    """Return the functions that modify the unscaled gradients in place before each optimizer step."""
    transforms: list[Callable[[], object]] = [build_layer_gradient_transform(model, recipe)]
    if recipe.clip_norm:
        transforms.append(lambda: nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm))
    return transforms
