"""Convolution factories, stems and other layers that several model families use."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from frugalconv.models.options import check_choice
from frugalconv.models.padding import PadChannels
from frugalconv.nn import RCNBlock, init
from frugalconv.nn.pointwise import SubsamplingConv2d, is_unsafe_in_channels_last

_STEMS = {"small": (3, 1), "imagenet": (7, 2), "strided": (3, 2)}  # Kernel size and stride.


class ConvFactory(NamedTuple):
    """Builds convolutions padded by `kernel_size // 2` by default. Channel counts are multiples of `n`."""

    layer: Callable[..., nn.Module] = nn.Conv2d
    n: int = 1
    bias: bool = False
    dims: int = 2

    def __call__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        stride: int = 1,
        padding: int | tuple[int, ...] | None = None,
        **options: Any,
    ) -> nn.Module:
        if padding is None and isinstance(kernel_size, int):
            padding = kernel_size // 2
        elif padding is None and isinstance(kernel_size, tuple):
            padding = tuple(length // 2 for length in kernel_size)
        layer = self.layer(in_channels, out_channels, kernel_size, stride, padding, bias=self.bias, **options)
        if is_unsafe_in_channels_last(layer):
            layer.__class__ = SubsamplingConv2d
        return layer


def _build_he_normal_conv(*arguments: Any, **options: Any) -> nn.Conv2d:
    conv = nn.Conv2d(*arguments, **options)
    init.normal_(conv.weight, math.sqrt(2 / conv.weight[:, 0].numel()))
    return conv


def scale_gains(layer: Any) -> nn.Module:
    """Scale a compound or parallel layer's gains to variance 1 / in_channels, which trains faster than 1."""
    for gain in (layer.min_gain, layer.max_gain):
        gain.data.mul_(layer.in_channels**-0.5)
    return layer


REAL_CONV = ConvFactory()
BIASED_CONV = ConvFactory(bias=True)
HE_NORMAL_CONV = ConvFactory(_build_he_normal_conv)  # As in torchvision's ResNets.


def build_sequential(**layers: nn.Module | None) -> nn.Sequential:
    """Return an `nn.Sequential` of named layers, omitting those that are None."""
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


def build_conv_norm(
    conv: ConvFactory,
    in_channels: int,
    out_channels: int,
    kernel_size: int | tuple[int, ...],
    stride: int = 1,
    relu: bool = False,
    **options: Any,
) -> nn.Sequential:
    activation = nn.ReLU(inplace=True) if relu else None
    return build_sequential(
        conv=conv(in_channels, out_channels, kernel_size, stride, **options),
        norm=getattr(nn, f"BatchNorm{conv.dims}d")(out_channels),
        act=activation,
    )


def build_rcn_relu(channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    return build_sequential(rcn=RCNBlock(channels, kernel_size, stride), act=nn.ReLU(inplace=True))


def build_average_pool(stride: int) -> nn.Module | None:
    """Return None for stride 1. Odd sizes round up, to match the output of a strided shortcut."""
    return nn.AvgPool2d(stride, ceil_mode=True) if stride > 1 else None


def build_resnet_stem(stem: str, conv: ConvFactory, in_channels: int, out_channels: int) -> nn.Sequential:
    check_choice("stem", stem, _STEMS)
    kernel_size, stride = _STEMS[stem]
    pad = PadChannels(in_channels, conv.n)
    return build_sequential(
        pad=pad if pad.added else None,
        **dict(
            build_conv_norm(
                conv, in_channels + pad.added, out_channels, kernel_size, stride, relu=True
            ).named_children()
        ),
        pool=nn.MaxPool2d(3, 2, 1) if stride > 1 else None,
    )


def get_stem_stride(stem: str) -> int:
    """Return the stride for families whose stem is always a 3×3 convolution without pooling."""
    check_choice("stem", stem, ("small", "imagenet"))
    return _STEMS[stem][1]
