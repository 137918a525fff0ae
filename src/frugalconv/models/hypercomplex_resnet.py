"""The 120-wide ResNets of *Deep Axial Hypercomplex Networks*: real, quaternion, vectormap and axial."""

import math
from functools import partial
from typing import NamedTuple

from torch import nn

from frugalconv.models.classifier import Classifier
from frugalconv.models.layers import (
    REAL_CONV,
    ConvFactory,
    build_average_pool,
    build_conv_norm,
    build_resnet_stem,
    build_sequential,
)
from frugalconv.models.options import check_choice, check_width, get_image_channels, scale_channels
from frugalconv.models.registry import register_builtin_model
from frugalconv.models.resnet import (
    BOTTLENECK_DEPTHS,
    WIDTHS_120,
    build_bottleneck,
    build_conv3x3_norm,
    build_resnet,
)
from frugalconv.models.spec import AXIAL_HYPERCOMPLEX_PAPER, ModelSpec
from frugalconv.nn import QuaternionConv2d, VectormapConv2d


class _ResNetConfig(NamedTuple):
    algebra: str
    phm_head: bool
    axial: bool = False  # Whether a pair of 1-D vectormap convolutions replaces each 3×3.


def _build_axial_pair(conv: ConvFactory, channels: int, stride: int) -> nn.Module:
    return build_sequential(
        height=build_conv_norm(conv, channels, channels, (3, 1)),
        width=build_conv_norm(conv, channels, channels, (1, 3)),
        pool=build_average_pool(stride),
    )


def build_hypercomplex_resnet(
    config: _ResNetConfig,
    depth: int,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    expansion: int = 4,
    stem: str = "small",
    learn_signs: bool = True,
    head_n: int = 5,
) -> Classifier:
    check_width(width)
    check_choice("head_n", head_n, range(1, 33))
    check_choice("expansion", expansion, range(1, 9))
    check_choice("learn_signs", learn_signs, (True, False))
    vectormap = ConvFactory(partial(VectormapConv2d, n=3, learn_signs=learn_signs), 3)
    conv = {"real": REAL_CONV, "quaternion": ConvFactory(QuaternionConv2d, 4), "vectormap": vectormap}[
        config.algebra
    ]
    build_middle, middle_conv = (_build_axial_pair, vectormap) if config.axial else (build_conv3x3_norm, conv)
    widths = [scale_channels(channels, width, math.lcm(conv.n, middle_conv.n)) for channels in WIDTHS_120]
    stem_layers = build_resnet_stem(stem, conv, get_image_channels(in_shape), widths[0])
    build_block = partial(build_bottleneck, conv, partial(build_middle, middle_conv))
    phm_n = head_n if config.phm_head else None
    return build_resnet(
        stem_layers, build_block, BOTTLENECK_DEPTHS[depth], widths, expansion, num_classes, phm_n
    )


def _register_resnet(name: str, config: _ResNetConfig, depth: int) -> None:
    # The paper's table gives SHNN an expansion of 4, but its parameter counts imply 2.
    build = partial(build_hypercomplex_resnet, config, depth, expansion=2 if config.axial else 4)
    summary = config.algebra
    if config.axial:
        summary += ", axial vectormap"
    if config.phm_head:
        summary += "; PHM head"
    register_builtin_model(name, ModelSpec(build, (3, 32, 32), "cifar", summary, AXIAL_HYPERCOMPLEX_PAPER))


_CONFIG_BY_PREFIX = {
    "rphm": _ResNetConfig("real", phm_head=True),
    "qcnn": _ResNetConfig("quaternion", phm_head=False),
    "vcnn": _ResNetConfig("vectormap", phm_head=False),
    "qphm": _ResNetConfig("quaternion", phm_head=True),
    "vphm": _ResNetConfig("vectormap", phm_head=True),
    "shnn": _ResNetConfig("quaternion", phm_head=True, axial=True),
}

for _depth in BOTTLENECK_DEPTHS:
    _register_resnet(f"resnet{_depth}_w120", _ResNetConfig("real", phm_head=False), _depth)
for _prefix, _config in _CONFIG_BY_PREFIX.items():
    for _depth in (26, 35, 50):
        _register_resnet(f"{_prefix}{_depth}", _config, _depth)
