"""The state of batch norms that a fused kernel applies without calling the modules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.ops import backend


class NormSettings(NamedTuple):
    training: bool
    eps: float
    momentum: float | None


class RunningStatistics(NamedTuple):
    mean: Tensor
    variance: Tensor
    batch_counter: Tensor


class NormState(NamedTuple):
    """Batch norms with equal settings. `weights`, `biases` and `running` have one element per norm."""

    settings: NormSettings
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    running: Sequence[RunningStatistics]


def read_norm_state(
    modules: Sequence[Any], norm_type: type, channels: int, device: torch.device
) -> NormState | None:
    """Return None unless `modules` are `norm_type`s with parameters, statistics and equal settings."""
    settings, weights, biases, running = set(), [], [], []
    for module in modules:
        norm: Any = module
        if type(module) is not norm_type or not norm.track_running_stats or norm.num_features != channels:
            return None
        weight, bias = norm.weight, norm.bias
        statistics = RunningStatistics(norm.running_mean, norm.running_var, norm.num_batches_tracked)
        if statistics.batch_counter is None or not backend.are_kernel_operands(
            (weight, bias, *statistics[:2]), device
        ):
            return None
        settings.add((norm.training, norm.eps, norm.momentum))
        weights.append(weight)
        biases.append(bias)
        running.append(statistics)
    return NormState(NormSettings(*settings.pop()), weights, biases, running) if len(settings) == 1 else None


def apply_norm(
    settings: NormSettings, running: RunningStatistics, weight: Tensor, bias: Tensor, input: Tensor
) -> Tensor:
    """Normalize float32 `input` as the module would, without updating `running`."""
    mean, variance = (None, None) if settings.training else (running.mean.float(), running.variance.float())
    return F.batch_norm(
        input, mean, variance, weight.float(), bias.float(), settings.training, 0.0, settings.eps
    )
