"""The RCN block in plain PyTorch, for the derivatives that the kernels do not provide."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.ops.norm_state import NormState, apply_norm


def apply_axis_convolutions(
    input: Tensor, weights: Sequence[Tensor], dilations: Sequence[int], norms: NormState
) -> Tensor:
    """Apply every axis in float32, without updating the running statistics."""
    features, convolve = input.float(), getattr(F, f"conv{len(weights)}d")
    for axis, (weight, dilation) in enumerate(zip(weights, dilations, strict=True)):
        filtered = convolve(features, weight.float(), None, 1, "same", dilation, len(weight))
        parameters = norms.running[axis], norms.weights[axis], norms.biases[axis]
        features = features + apply_norm(norms.settings, *parameters, filtered)
    return features.to(input.dtype)


def average_pool(features: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Average non-overlapping windows of size `stride`, including partial ones at the end of an axis."""
    if max(stride) == 1:
        return features
    if len(stride) < 3:
        return getattr(F, f"avg_pool{len(stride)}d")(features, stride, ceil_mode=True)
    # avg_pool3d accepts neither half types nor a window larger than the input.
    window = [min(step, length) for step, length in zip(stride, features.shape[2:], strict=True)]
    promoted = features.to(torch.promote_types(features.dtype, torch.float32))
    return F.avg_pool3d(promoted, window, stride, ceil_mode=True).to(features.dtype)
