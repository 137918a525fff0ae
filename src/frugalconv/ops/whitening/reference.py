"""Whitening in plain PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor


def compute_mean(input: Tensor) -> Tensor:
    return input.mean([0, *range(2, input.dim())]).view(4, -1).T


def sum_products(input: Tensor, center: Tensor, other: Any, other_center: Any) -> Tensor:
    """Multiply `input` by `other`, or by itself if `other` is None."""
    left = _subtract_center(input, center)
    right = left if other is None else _subtract_center(other, other_center)
    return torch.cat([left @ right.mT, left.sum(2, keepdim=True)], 2)


def apply_affine(input: Tensor, center: Tensor, matrix: Tensor) -> Tensor:
    output = torch.baddbmm(matrix[..., 4:], matrix[..., :4], _subtract_center(input, center))
    output = output.view(center.shape[0], 4, input.shape[0], math.prod(input.shape[2:]))
    return output.permute(2, 1, 0, 3).reshape(input.shape)


def _subtract_center(input: Tensor, center: Tensor) -> Tensor:
    """Return a contiguous (quaternions, 4, samples) tensor: torch.bmm is slow on strided samples."""
    batch, quaternions, positions = input.shape[0], center.shape[0], math.prod(input.shape[2:])
    samples = input.reshape(batch, 4, quaternions, positions).permute(2, 1, 0, 3).contiguous()
    return samples.view(quaternions, 4, batch * positions) - center[..., None]


def compute_inverse_cholesky(covariance: Tensor, eps: float) -> Tensor:
    """Return the inverse Cholesky factor of `covariance + eps * I`, by Gaussian elimination.

    Unlike `torch.linalg.cholesky`, it does not fail on linearly dependent components.
    """
    identity = torch.eye(4, dtype=covariance.dtype, device=covariance.device).expand_as(covariance)
    # If `eps` were below the rounding error of a large variance, whitening would amplify that error.
    floor = (covariance.detach().diagonal(0, 1, 2) * (16 * torch.finfo(covariance.dtype).eps)).clamp_min(eps)
    matrix, rows = torch.cat([covariance + identity * floor[..., None], identity], 2), []
    for index in range(4):
        pivot = matrix[:, index, index].clamp_min(floor[:, index] / 2)
        rows.append(matrix[:, index] * pivot.rsqrt()[:, None])
        matrix = matrix - rows[-1][:, :4, None] * rows[-1][:, None]
    return torch.stack(rows, 1)[..., 4:]
