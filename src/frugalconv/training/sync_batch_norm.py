"""Batch norm over the samples of all ranks.

`nn.SyncBatchNorm` runs only on GPUs, and converting to it discards a subclass's forward pass, such as the
activation of timm's `BatchNormAct2d`. Intercepting `F.batch_norm` leaves the model's modules as they are.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from frugalconv._torch_compat import BatchNormBase
from frugalconv.errors import UsageError
from frugalconv.nn.quaternion_norm import QuaternionBatchNorm


def check_synchronizable(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, QuaternionBatchNorm):
            raise UsageError(f"sync_batch_norm=true does not support {name!r}, a QuaternionBatchNorm")


def synchronize_batch_norms(model: nn.Module) -> ExitStack:
    """Make the batch norms use all ranks' statistics in training, until the returned stack is closed."""
    hooks, active_mode = ExitStack(), ExitStack()

    def enter_mode(*_: object) -> None:
        active_mode.enter_context(_SyncBatchNormMode())

    # Hooks on each layer also cover a forward pass that activation checkpointing repeats during backward.
    for layer in model.modules():
        if isinstance(layer, BatchNormBase):
            hooks.enter_context(layer.register_forward_pre_hook(enter_mode))
            hooks.enter_context(layer.register_forward_hook(lambda *_: active_mode.close(), always_call=True))
    return hooks


class _SyncBatchNormMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_compute_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        total = input.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


def _compute_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    # The moments are combined in float64, where subtracting the squared mean does not cancel the variance.
    variance, mean = map(Tensor.double, torch.var_mean(values, [0, *range(2, input.dim())], correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, square_total = _SumOverRanks.apply(moments * (input.numel() // input.shape[1]))
    mean = total / count
    variance = (square_total / count - mean.square()).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)

    def broadcast_channels(vector: Tensor) -> Tensor:
        return vector.to(values).view(-1, *[1] * (input.dim() - 2))

    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    output = (values - broadcast_channels(mean)) * broadcast_channels(scale)
    return (output if bias is None else output + broadcast_channels(bias)).to(input.dtype)
