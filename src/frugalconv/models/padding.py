"""Padding that lets a hypercomplex model take channel and class counts that are not multiples of n."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.nn import PHMLinear
from frugalconv.nn.checks import check_input


class PadChannels(nn.Module):
    """Prepends zero channels up to a `multiple`, so that RGB becomes the pure quaternion (0, R, G, B)."""

    def __init__(self, channels: int, multiple: int) -> None:
        super().__init__()
        self.channels, self.added = channels, -channels % multiple

    def forward(self, input: Tensor) -> Tensor:
        return _pad_channels(input, self.channels, self.added)

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.channels + self.added}"


def _pad_channels(input: Tensor, channels: int, padding: int) -> Tensor:
    check_input(input, 2, channels)
    return F.pad(input, (0, 0, 0, 0, padding, 0))


torch.fx.wrap("_pad_channels")  # Symbolic tracing cannot follow the check.


class PHMHead(nn.Module):
    """A PHM linear layer that zero-pads its input to a multiple of `n` and drops the surplus logits."""

    def __init__(self, in_features: int, num_classes: int, n: int) -> None:
        super().__init__()
        self.added, self.classes = -in_features % n, num_classes
        self.linear = PHMLinear(in_features + self.added, num_classes + -num_classes % n, n=n)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(F.pad(features, (0, self.added)))[..., : self.classes].contiguous()
