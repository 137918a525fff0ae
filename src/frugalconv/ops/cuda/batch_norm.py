# mypy: disable-error-code="untyped-decorator"
"""Batch-norm statistics for kernels that never store the normalized tensor.

Each program of such a kernel writes one column of `partial_sums`, of shape (norm, 2, channel, column): its
sum and its sum of squares. One more launch adds the columns in a fixed order, in float64.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from frugalconv.ops.cuda.launcher import Launcher
from frugalconv.ops.norm_state import NormSettings, RunningStatistics

_COLUMN_BLOCK = 512


@triton.jit
def store_moments(
    partial_sums: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    channel: tl.tensor,
    channel_count: tl.tensor,
    column: tl.tensor,
    column_count: tl.tensor,
    AXIS: tl.constexpr,
) -> None:
    """Reduce two tiles over `AXIS`, in the dtype of `partial_sums`, and store them for one norm."""
    pointers = partial_sums + channel * column_count + column
    moments = sums, squares
    for index in tl.static_range(2):
        total = tl.sum(moments[index].to(partial_sums.dtype.element_ty), AXIS, keep_dims=True)
        tl.store(pointers + index * channel_count * column_count, total, channel < channel_count)


@triton.jit
def _update_running_average(pointer: tl.tensor, value: tl.tensor, fraction: tl.tensor) -> None:
    blended = tl.load(pointer).to(tl.float32) * (1 - fraction) + value.to(tl.float32) * fraction
    tl.store(pointer, blended)


@triton.jit(do_not_specialize=["column_count", "sample_count"])
def finalize_statistics(
    partial_sums: tl.tensor,
    statistics: tl.tensor,
    running_means: tl.tuple,
    running_variances: tl.tuple,
    batch_counters: tl.tuple,
    column_count: tl.int32,
    sample_count: tl.int64,
    momentum: tl.float32,
    CUMULATIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute one channel's mean and biased variance, and update its running statistics."""
    channel, channel_count, norm = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    row = 2 * norm * channel_count + channel
    sums, squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for start in range(0, column_count, BLOCK):
        column = start + tl.arange(0, BLOCK)
        pointers = partial_sums + row * column_count + column
        sums += tl.load(pointers, column < column_count, other=0)
        squares += tl.load(pointers + channel_count * column_count, column < column_count, other=0)
    count = sample_count.to(tl.float64)
    mean = tl.sum(sums) / count
    variance = tl.sum(squares) / count - mean * mean
    variance = tl.where(variance < 0, 0, variance)  # Unlike tl.maximum, this propagates NaN.
    tl.store(statistics + row, mean)
    tl.store(statistics + row + channel_count, variance)

    for index in tl.static_range(len(running_means)):
        if norm == index:
            fraction = momentum
            if CUMULATIVE:
                fraction = 1 / tl.load(batch_counters[index]).to(tl.float32)
            elif channel == 0:
                tl.atomic_add(batch_counters[index], 1, sem="relaxed")
            _update_running_average(running_means[index] + channel, mean, fraction)
            _update_running_average(
                running_variances[index] + channel, variance * count / (count - 1), fraction
            )


class StatisticsReducer:
    """Allocates the partial sums of `norm_count` batch norms, and reduces them to statistics."""

    def __init__(
        self, norm_count: int, channels: int, column_count: int, sample_count: int, settings: NormSettings
    ) -> None:
        self.shape = norm_count, 2, channels, column_count
        self._is_cumulative = settings.momentum is None
        scalars = column_count, sample_count, float(settings.momentum or 0), self._is_cumulative
        self._launch = Launcher(finalize_statistics, (channels, norm_count), *scalars, _COLUMN_BLOCK)

    def __call__(self, partial_sums: Tensor, running: Sequence[RunningStatistics]) -> tuple[Tensor, ...]:
        """Update `running`, and return each norm's batch mean followed by its biased variance."""
        means, variances, counters = zip(*running, strict=True)
        if self._is_cumulative:  # Every program reads the counter, so none may increment it.
            for counter in counters:
                counter.add_(1)
        statistics = partial_sums.new_empty((2 * self.shape[0], self.shape[2]), dtype=torch.float32)
        self._launch(partial_sums, statistics, means, variances, counters)
        return statistics.unbind()
