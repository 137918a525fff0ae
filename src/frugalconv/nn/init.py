"""Weight initialization.

Meta tensors are skipped: they hold no values, and torch takes a second to import its meta implementations.
"""

import math

import torch
from torch import Tensor


def normal_(weight: Tensor, std: float = 1.0) -> None:
    if not weight.is_meta:
        torch.nn.init.normal_(weight, std=std)


@torch.no_grad()
def polar_(weight: Tensor, variance: float) -> None:
    """Fill `weight`, of shape (n, ...), with chi-distributed moduli and uniform angles.

    The variance, averaged over the n components, is `variance`.
    """
    if weight.is_meta:
        return
    buffer = torch.empty_like(
        weight, dtype=torch.promote_types(weight.dtype, torch.float32), memory_format=torch.contiguous_format
    )
    normal = torch.randn_like(buffer) * math.sqrt(variance)
    if len(weight) == 1:  # A real number has no imaginary direction.
        weight.copy_(normal)
        return
    modulus, angle = normal.square().sum(0).sqrt(), buffer[0].uniform_(-math.pi, math.pi)
    direction = buffer[1:].uniform_(-1, 1)
    direction_norm = direction.square().sum(0).sqrt().clamp_min(torch.finfo(buffer.dtype).tiny)
    weight[0], weight[1:] = modulus * angle.cos(), modulus * angle.sin() * (direction / direction_norm)
