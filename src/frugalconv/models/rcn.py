"""ResNets of residual 1-D blocks, and the wide ResNet that the review compares them with."""

from functools import partial

from torch import Tensor, nn

from frugalconv.models.classifier import Classifier
from frugalconv.models.options import (
    check_choice,
    check_kernel_size,
    check_width,
    dropout_or,
    image_channels,
    scaled,
)
from frugalconv.models.parts import HE_NORMAL, REAL, make_stem, named, normed, stem_stride
from frugalconv.models.resnet import (
    BASIC_BLOCKS,
    BOTTLENECKS,
    WIDE,
    Residual,
    bottleneck,
    make_stages,
    resnet,
)
from frugalconv.models.spec import REVIEW, ModelSpec
from frugalconv.nn import RCNBlock


def _basic_block(kernel_size: int, ins: int, inner: int, outs: int, stride: int) -> nn.Module:
    """An RCN block keeps its channels, so a 1×1 changes them."""
    branch = named(
        first=RCNBlock(ins, kernel_size, stride),
        widen=normed(REAL, ins, outs, 1) if ins != outs else None,
        act=nn.ReLU(inplace=True),
        second=RCNBlock(outs, kernel_size),
    )
    return Residual(branch, REAL, ins, outs, stride)


def basic_rcn(
    depth: int,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    stem: str = "small",
    kernel_size: int = 3,
) -> Classifier:
    first, widths = _start(in_shape, width, stem, kernel_size)
    return resnet(first, partial(_basic_block, kernel_size), BASIC_BLOCKS[depth], widths, 1, num_classes)


def bottleneck_rcn(
    depth: int,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    expansion: int = 2,
    stem: str = "small",
    kernel_size: int = 3,
) -> Classifier:
    check_choice("expansion", expansion, range(1, 9))
    first, widths = _start(in_shape, width, stem, kernel_size)
    block = partial(bottleneck, REAL, lambda channels, stride: RCNBlock(channels, kernel_size, stride))
    return resnet(first, block, BOTTLENECKS[depth], widths, expansion, num_classes)


def _start(
    in_shape: tuple[int, ...], width: float, stem: str, kernel_size: int
) -> tuple[nn.Sequential, list[int]]:
    check_width(width)
    check_kernel_size(kernel_size)
    widths = [scaled(channels, width) for channels in WIDE]
    return make_stem(stem, REAL, image_channels(in_shape), widths[0]), widths


class PreActivationBlock(nn.Module):
    """A shortcut that changes the shape starts after the first activation."""

    def __init__(self, dropout: float, ins: int, inner: int, outs: int, stride: int) -> None:
        super().__init__()
        self.prepare = _activation(ins)
        self.branch = named(
            first=normed(HE_NORMAL, ins, inner, 3, stride, relu=True),
            dropout=nn.Dropout(dropout) if dropout else None,
            second=HE_NORMAL(inner, outs, 3),
        )
        self.shortcut = None if (ins, stride) == (outs, 1) else HE_NORMAL(ins, outs, 1, stride)

    def forward(self, input: Tensor) -> Tensor:
        prepared = self.prepare(input)
        return self.branch(prepared) + (input if self.shortcut is None else self.shortcut(prepared))


def _activation(channels: int) -> nn.Module:
    return named(norm=nn.BatchNorm2d(channels), act=nn.ReLU(inplace=True))


def wide_resnet(
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    stem: str = "small",
    dropout: float | None = None,
) -> Classifier:
    check_width(width)
    channels, *widths = (scaled(count, width) for count in (16, 160, 320, 640))
    first = named(conv=HE_NORMAL(image_channels(in_shape), channels, 3, stem_stride(stem)))
    stages = make_stages(partial(PreActivationBlock, dropout_or(dropout, 0)), channels, (4, 4, 4), widths)
    return Classifier(first, stages, nn.Linear(widths[-1], num_classes), _activation(widths[-1]))


_entry = partial(ModelSpec, in_shape=(3, 32, 32), recipe="cifar", paper=REVIEW)

VARIANTS = {
    **{f"rcn{d}": _entry(partial(basic_rcn, d), summary="RCN basic blocks") for d in BASIC_BLOCKS},
    **{f"rcn{d}": _entry(partial(bottleneck_rcn, d), summary="RCN bottlenecks") for d in BOTTLENECKS},
    "wrn28_10": _entry(wide_resnet, summary="ordinary"),
}
