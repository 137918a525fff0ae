"""Normalization of decoded samples, and their transfer to the device."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frugalconv.data.lazy_array import Array, Samples, iterate_chunks, select_samples

_MAX_STATISTICS_VALUES = 2**28  # Larger splits are subsampled to compute the mean and standard deviation.


class Preprocessing(NamedTuple):
    """`(sample / divisor - mean) / std`, with optional per-channel statistics. Fields are config keys."""

    divisor: float
    mean: list[float] | None = None
    std: list[float] | None = None

    def fit_statistics(self, samples: Samples) -> "Preprocessing":
        """Return a copy with the `mean` and `std` of `samples`. A constant channel gets a `std` of 1."""
        if (step := math.ceil(math.prod(samples.shape) / _MAX_STATISTICS_VALUES)) > 1:
            samples = select_samples(samples, np.arange(0, len(samples), step))
        # Subtracting the first sample's mean avoids catastrophic cancellation in the variance.
        origin = samples[np.arange(1)].reshape(samples.shape[1], -1).mean(1, np.float64)
        sums = np.zeros((2, len(origin)))
        for chunk in iterate_chunks(samples):
            offsets = chunk.reshape(*chunk.shape[:2], -1) - origin[:, None]
            sums += offsets.sum((0, 2)), np.einsum("ncl,ncl->c", offsets, offsets)
        mean_offset, mean_square = sums / (math.prod(samples.shape) / len(origin))
        mean, std = origin + mean_offset, np.sqrt(np.maximum(mean_square - mean_offset**2, 0))
        std = np.where(std > 1e-7 * abs(mean), std, self.divisor)
        # Round, so that a run resumed on another machine computes the same values.
        rounded = [[float(f"{value:.7g}") for value in values / self.divisor] for values in (mean, std)]
        return Preprocessing(self.divisor, *rounded)

    def __call__(self, samples: Array, device: torch.device) -> Tensor:
        return self.normalize_batch(copy_to_device(samples, device, torch.float32))

    def normalize_batch(self, samples: Tensor) -> Tensor:
        """Return a normalized copy of float32 `samples`."""
        batch = samples / self.divisor
        if self.mean is not None:
            statistics = _get_statistics(tuple(self.mean), tuple(self.std or ()), batch.device)
            mean, std = statistics.view(2, -1, *[1] * (batch.dim() - 2))
            batch.sub_(mean).div_(std)
        return batch


@cache  # A CUDA graph cannot capture the copy, and reads this tensor's address on every replay.
def _get_statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array([mean, std])).to(device, torch.float32)


def copy_to_device(array: Array, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy `array` to `device`. A CUDA copy uses pinned memory, so that it does not block the host."""
    tensor, is_cuda = torch.from_numpy(array), device.type == "cuda"
    return (tensor.pin_memory() if is_cuda else tensor).to(device, dtype, non_blocking=is_cuda)
