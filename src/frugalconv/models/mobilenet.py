"""MobileNet (V1), with and without RCN blocks."""

from torch import nn

from frugalconv.models.classifier import Classifier, group_by_resolution
from frugalconv.models.layers import (
    REAL_CONV,
    build_conv_norm,
    build_rcn_relu,
    build_sequential,
    get_stem_stride,
)
from frugalconv.models.options import check_width, get_image_channels, scale_channels
from frugalconv.models.rcn_variants import register_with_rcn_variant

_BLOCK_CHANNELS = (64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024)
_BLOCK_STRIDES = (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1)


def build_mobilenet(
    rcn_kernel_size: int | None, num_classes: int, in_shape: tuple[int, ...], width: float, stem: str
) -> Classifier:
    check_width(width)
    channels = scale_channels(32, width)
    stem_layers = build_conv_norm(
        REAL_CONV, get_image_channels(in_shape), channels, 3, get_stem_stride(stem), relu=True
    )
    blocks = []
    for base_channels, stride in zip(_BLOCK_CHANNELS, _BLOCK_STRIDES, strict=True):
        out_channels = scale_channels(base_channels, width)
        if rcn_kernel_size:
            spatial = build_rcn_relu(channels, rcn_kernel_size, stride)
        else:
            spatial = build_conv_norm(REAL_CONV, channels, channels, 3, stride, relu=True, groups=channels)
        pointwise = build_conv_norm(REAL_CONV, channels, out_channels, 1, relu=True)
        blocks.append(build_sequential(spatial=spatial, pointwise=pointwise))
        channels = out_channels
    return Classifier(
        stem_layers, group_by_resolution(blocks, _BLOCK_STRIDES), nn.Linear(channels, num_classes)
    )


register_with_rcn_variant("mobilenet", build_mobilenet, "imagenet", "depthwise separable")
