"""SqueezeNext, with and without RCN blocks."""

from functools import partial

from torch import nn

from frugalconv.models.classifier import Classifier
from frugalconv.models.layers import (
    BIASED_CONV,
    build_conv_norm,
    build_rcn_relu,
    build_sequential,
    get_stem_stride,
)
from frugalconv.models.options import check_width, get_image_channels, scale_channels
from frugalconv.models.rcn_variants import register_with_rcn_variant
from frugalconv.models.resnet import Residual, build_stages

_build_conv_norm_relu = partial(build_conv_norm, BIASED_CONV, relu=True)


def _build_block(
    rcn_kernel_size: int | None, in_channels: int, _: int, out_channels: int, stride: int
) -> nn.Module:
    if stride > 1:
        mid_channels = in_channels
    else:
        mid_channels = max(1, in_channels // (4 if out_channels < in_channels else 2))
    reduce = _build_conv_norm_relu(in_channels, mid_channels, 1, stride)
    if rcn_kernel_size:
        middle = build_rcn_relu(mid_channels, rcn_kernel_size)
    else:
        squeezed_channels = max(1, mid_channels // 2)
        middle = build_sequential(
            reduce=_build_conv_norm_relu(mid_channels, squeezed_channels, 1),
            width=_build_conv_norm_relu(squeezed_channels, mid_channels, (1, 3)),
            height=_build_conv_norm_relu(mid_channels, mid_channels, (3, 1)),
        )
    expand = _build_conv_norm_relu(mid_channels, out_channels, 1)
    branch = build_sequential(reduce=reduce, middle=middle, expand=expand)
    block = Residual(branch, BIASED_CONV, in_channels, out_channels, stride)
    if isinstance(block.shortcut, nn.Sequential):
        block.shortcut.add_module("act", nn.ReLU(inplace=True))
    return block


def build_squeezenext(
    rcn_kernel_size: int | None, num_classes: int, in_shape: tuple[int, ...], width: float, stem: str
) -> Classifier:
    check_width(width)
    channels, *widths, features = (scale_channels(count, width) for count in (64, 32, 64, 128, 256, 128))
    stem_layers = _build_conv_norm_relu(get_image_channels(in_shape), channels, 3, get_stem_stride(stem))
    stages = build_stages(partial(_build_block, rcn_kernel_size), channels, (6, 6, 8, 1), widths)
    head = nn.Linear(features, num_classes)
    return Classifier(stem_layers, stages, head, neck=_build_conv_norm_relu(widths[-1], features, 1))


register_with_rcn_variant("squeezenext", build_squeezenext, "small", "separable")
