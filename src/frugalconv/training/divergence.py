"""Detects a loss or weights that have become NaN or infinite."""

import math

import torch
from torch import Tensor, nn

from frugalconv.errors import DivergenceError


class DivergenceMonitor:
    """Tells all ranks at the same step that the loss is not finite, without draining a GPU's queue."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def has_diverged(self, loss_sum: Tensor) -> bool:
        """On a GPU the answer is for the previous call's `loss_sum`, which is copied in the meantime."""
        total = loss_sum.clone()
        if self._world_size > 1:
            torch.distributed.all_reduce(total)
        if total.is_cuda:
            previous = self._pending
            self._pending = (
                total.to("cpu", non_blocking=True),
                torch.cuda.current_stream(total.device).record_event(),
            )
            if previous is None:
                return False
            total, copy_event = previous
            copy_event.synchronize()
        return not total.isfinite()


def check_finite(loss: float, model: nn.Module, epoch: int) -> None:
    advice = f"in epoch {epoch}: lower learning_rate, or scale the data"
    if not math.isfinite(loss):
        raise DivergenceError(f"the loss became {loss} {advice}")
    if not torch.stack([parameter.isfinite().all() for parameter in model.parameters()]).all():
        raise DivergenceError(f"the weights became NaN or infinite {advice}")
