"""CMT-Ti, a transformer with convolutions, plain and with RCN blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.models.classifier import Classifier
from frugalconv.models.options import check_width, image_channels, scaled
from frugalconv.models.parts import Conv, named, normed, stem_stride
from frugalconv.models.spec import rcn_pair
from frugalconv.nn import RCNBlock
from frugalconv.ops.window import ceil_div

# Channels, blocks, heads, and the factor by which keys and values are fewer along each axis.
_STAGES = [(46, 2, 1, 8), (92, 2, 2, 4), (184, 10, 4, 2), (368, 2, 8, 1)]
_MULTIPLE = 2 ** len(_STAGES)  # Of the size after the stem.
_CONV = Conv(bias=True)


class PadToMultiple(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, (0, -input.shape[3] % _MULTIPLE, 0, -input.shape[2] % _MULTIPLE))


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class ResidualDepthwise(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = _CONV(channels, channels, 3, groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        return input + self.conv(input)


def _local(channels: int, rcn_kernel: int | None) -> nn.Module:
    return RCNBlock(channels, rcn_kernel) if rcn_kernel else ResidualDepthwise(channels)


def _activated(layer: nn.Module, channels: int) -> nn.Module:
    return named(conv=layer, act=nn.GELU(), norm=nn.BatchNorm2d(channels))


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(channels, channels) for _ in range(4))
        self.reduce: nn.Module = nn.Identity()
        if reduction > 1:
            conv = nn.Conv2d(channels, channels, reduction, reduction, groups=channels)
            self.reduce = named(conv=conv, norm=nn.BatchNorm2d(channels))

    def forward(self, input: Tensor, logit_bias: Tensor) -> Tensor:
        pixels, sources = input.movedim(1, -1), self.reduce(input).movedim(1, -1)
        projected = self.query(pixels), self.key(sources), self.value(sources)
        query, key, value = (
            each.flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projected
        )
        attended = F.scaled_dot_product_attention(query, key, value, logit_bias.to(query.dtype))
        return self.output(attended.transpose(1, 2).reshape(pixels.shape)).movedim(-1, 1)


class Block(nn.Module):
    def __init__(self, channels: int, heads: int, reduction: int, rcn_kernel: int | None) -> None:
        super().__init__()
        hidden = int(3.6 * channels)
        self.local, self.norm = _local(channels, rcn_kernel), ChannelNorm(channels)
        self.attention = Attention(channels, heads, reduction)
        self.feed_forward = named(
            norm=ChannelNorm(channels),
            expand=_activated(_CONV(channels, hidden, 1), hidden),
            local=_activated(_local(hidden, rcn_kernel), hidden),
            reduce=normed(_CONV, hidden, channels, 1),
        )

    def forward(self, input: Tensor, logit_bias: Tensor) -> Tensor:
        local = self.local(input)
        attended = local + self.attention(self.norm(local), logit_bias)
        return attended + self.feed_forward(attended)


class Stage(nn.Module):
    """Its blocks share one logit bias, by head, query position and key position."""

    def __init__(
        self, ins: int, channels: int, blocks: list[Block], heads: int, reduction: int, size: list[int]
    ) -> None:
        super().__init__()
        self.embed = named(conv=nn.Conv2d(ins, channels, 2, 2), norm=ChannelNorm(channels))
        self.blocks, self.reduction = nn.ModuleList(blocks), reduction
        self.grids = *size, *(length // reduction for length in size)  # Of the queries, then of the keys.
        self.logit_bias = nn.Parameter(torch.zeros(heads, math.prod(size), math.prod(self.grids[2:])))

    def forward(self, input: Tensor) -> Tensor:
        features = self.embed(input)
        by_position = self.logit_bias.view(-1, *self.grids)
        logit_bias = _resized(by_position, features, self.reduction)
        for block in self.blocks:
            features = block(features, logit_bias)
        return features


def _resized(bias: Tensor, features: Tensor, reduction: int) -> Tensor:
    """To another image size: the keys' grid first, then the queries'."""
    queries = features.shape[2:]
    if bias.shape[1:3] != queries:
        for size in ([length // reduction for length in queries], queries):
            grids = F.interpolate(bias.flatten(1, 2), size, mode="bilinear")
            bias = grids.unflatten(1, bias.shape[1:3]).permute(0, 3, 4, 1, 2)
    return bias.reshape(len(bias), math.prod(queries), -1)


torch.fx.wrap("_resized")  # Symbolic tracing cannot follow the sizes.


def cmt(
    rcn_kernel: int | None, num_classes: int, in_shape: tuple[int, ...], width: float, stem: str
) -> Classifier:
    check_width(width)
    ins, stride = scaled(16, width), stem_stride(stem)
    first = named(
        first=_activated(_CONV(image_channels(in_shape), ins, 3, stride), ins),
        second=_activated(_CONV(ins, ins, 3), ins),
        third=_activated(_CONV(ins, ins, 3), ins),
        pad=PadToMultiple(),
    )
    size, stages = [ceil_div(length, stride * _MULTIPLE) * _MULTIPLE for length in in_shape[1:]], []
    for count, depth, heads, reduction in _STAGES:
        channels, size = scaled(count, width, heads), [length // 2 for length in size]
        blocks = [Block(channels, heads, reduction, rcn_kernel) for _ in range(depth)]
        stages.append(Stage(ins, channels, blocks, heads, reduction, size))
        ins = channels
    features = scaled(1280, width)
    neck = normed(_CONV, ins, features, 1)
    neck.add_module("act", nn.SiLU())
    return Classifier(first, stages, nn.Linear(features, num_classes), neck)


VARIANTS = rcn_pair("cmt", cmt, "imagenet", "attention and depthwise")
