"""Strided 1×1 convolutions that avoid a buffer overflow in oneDNN.

In channels-last, with fewer input channels than a vector has lanes, oneDNN's weight gradient writes past its
workspace: the process crashes, or the gradient is incorrect. With stride 1 on subsampled input it is correct.
See https://github.com/uxlfoundation/oneDNN/issues/6035.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_MAX_LANE_COUNT = 16  # float32 in AVX-512.


def needs_subsampling(in_channels: int, kernel_size: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution with `in_channels` per group can overflow oneDNN's workspace."""
    return max(kernel_size) == 1 and max(stride) > 1 and in_channels < _MAX_LANE_COUNT


def subsample_input(input: Tensor, stride: Sequence[int]) -> Tensor:
    """Return the positions that an unpadded 1×1 kernel with this `stride` reads."""
    index: list[Any] = [..., *(slice(None, None, step) for step in stride)]
    return input[tuple(index)]
