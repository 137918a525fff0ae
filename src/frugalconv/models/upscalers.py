"""Super-resolution networks. Each sharpens luminance that has been enlarged bicubically."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from frugalconv.errors import UsageError
from frugalconv.models.options import check_width, image_channels, scaled
from frugalconv.models.parts import HE_NORMAL, REAL, Conv
from frugalconv.models.spec import REVIEW, ModelSpec
from frugalconv.nn import RCNBlock

_BIASED, _BIASED_HE = REAL._replace(bias=True), HE_NORMAL._replace(bias=True)


class Upscaler(nn.Module):
    """An output pixel depends on the input within `reach` of it, so a picture can be done in tiles."""

    def __init__(self, body: nn.Module, reach: int, adds_input: bool = True) -> None:
        super().__init__()
        self.body, self.reach, self.adds_input = body, reach, adds_input

    def forward(self, input: Tensor) -> Tensor:
        return input + self.body(input) if self.adds_input else self.body(input)


class RecursiveBlock(nn.Module):
    """DRRN's: one unit is applied again and again, and the block's first features are added each time."""

    def __init__(self, entry: nn.Module, unit: nn.Module, repeats: int) -> None:
        super().__init__()
        self.entry, self.unit, self.repeats = entry, unit, repeats

    def forward(self, input: Tensor) -> Tensor:
        features = first = self.entry(input)
        for _ in range(self.repeats):
            features = first + self.unit(features)
        return features


class RecursiveEnsemble(nn.Module):
    """DRCN's: a learned average of what is reconstructed after each application of one layer."""

    def __init__(self, colours: int, channels: int, repeats: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(
            *_rectified(_BIASED_HE, colours, channels), *_rectified(_BIASED_HE, channels, channels)
        )
        self.recursion = nn.Sequential(*_rectified(_BIASED_HE, channels, channels))
        self.reconstruction = nn.Sequential(
            *_rectified(_BIASED_HE, channels, channels), _silent(_BIASED(channels, colours, 3))
        )
        self.shares = nn.Parameter(torch.full((repeats,), 1 / repeats))
        self.repeats = repeats

    def forward(self, input: Tensor) -> Tensor:
        features, average = self.embedding(input), torch.zeros_like(input)
        for index in range(self.repeats):
            features = self.recursion(features)
            average = average + self.shares[index] * self.reconstruction(features)
        return average


def _rectified(conv: Conv, ins: int, outs: int, kernel: int = 3) -> list[nn.Module]:
    return [conv(ins, outs, kernel), nn.ReLU(inplace=True)]


def _silent(last: nn.Module) -> nn.Module:
    """Training then starts from the bicubic picture."""
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return last


def _channels(in_shape: tuple[int, ...], published: int, width: float) -> tuple[int, int]:
    check_width(width)
    return image_channels(in_shape), scaled(published, width)


def srcnn(_: int, in_shape: tuple[int, ...], *, width: float = 1.0) -> Upscaler:
    (colours, first), second = _channels(in_shape, 64, width), scaled(32, width)
    layers = (
        *_rectified(_BIASED, colours, first, 9),
        *_rectified(_BIASED, first, second, 5),
        _BIASED(second, colours, 5),
    )
    return Upscaler(nn.Sequential(*layers), 8, adds_input=False)


def vdsr(_: int, in_shape: tuple[int, ...], *, width: float = 1.0) -> Upscaler:
    colours, channels = _channels(in_shape, 64, width)
    hidden = [layer for ins in [colours, *[channels] * 18] for layer in _rectified(HE_NORMAL, ins, channels)]
    return Upscaler(nn.Sequential(*hidden, _silent(REAL(channels, colours, 3))), 20)


def drcn(_: int, in_shape: tuple[int, ...], *, width: float = 1.0) -> Upscaler:
    return Upscaler(RecursiveEnsemble(*_channels(in_shape, 256, width), 16), 20)


def _drrn_block(ins: int, channels: int, units: int) -> nn.Module:
    unit = nn.Sequential(nn.ReLU(), *_rectified(REAL, channels, channels), REAL(channels, channels, 3))
    return RecursiveBlock(nn.Sequential(nn.ReLU(), HE_NORMAL(ins, channels, 3)), unit, units)


def _rcrn_block(ins: int, channels: int, units: int) -> nn.Module:
    rcn = partial(RCNBlock, norm=False)
    unit = nn.Sequential(nn.ReLU(), rcn(channels), *_rectified(REAL, channels, channels, 1), rcn(channels))
    return RecursiveBlock(nn.Sequential(nn.ReLU(), rcn(ins), HE_NORMAL(ins, channels, 1)), unit, units)


def recursive(
    block: Callable[[int, int, int], nn.Module],
    last_kernel: int,
    _: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    units: int = 9,
    blocks: int = 1,
) -> Upscaler:
    if not all(type(count) is int and count > 0 for count in (units, blocks)) or units * blocks > 256:
        raise UsageError(
            f"units and blocks must be positive integers, with a product up to 256; got {units!r}, {blocks!r}"
        )
    colours, channels = _channels(in_shape, 128, width)
    body = [block(ins, channels, units) for ins in [colours, *[channels] * (blocks - 1)]]
    last = _silent(REAL(channels, colours, last_kernel))
    return Upscaler(nn.Sequential(*body, nn.ReLU(), last), blocks * (2 * units + 1) + last_kernel // 2)


_BUILDERS: dict[str, tuple[Callable[..., nn.Module], str]] = {
    "srcnn": (srcnn, "ordinary"),
    "vdsr": (vdsr, "ordinary"),
    "drcn": (drcn, "recursive"),
    "drrn": (partial(recursive, _drrn_block, 3), "recursive residual"),
    "rcrn": (partial(recursive, _rcrn_block, 1), "recursive RCN blocks"),
}
VARIANTS = {
    name: ModelSpec(build, (1, 31, 31), "super_resolution", f"super-resolution, {summary}", REVIEW, "upscale")
    for name, (build, summary) in _BUILDERS.items()
}
