"""The axial attention networks of the review's Table 3, and its baseline ResNets."""

from functools import partial
from typing import NamedTuple

from torch import nn

from frugalconv.errors import UsageError
from frugalconv.models.classifier import Classifier
from frugalconv.models.layers import (
    HE_NORMAL_CONV,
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
    STANDARD_WIDTHS,
    build_bottleneck,
    build_conv3x3_norm,
    build_resnet,
)
from frugalconv.models.spec import REVIEW_PAPER, ModelSpec
from frugalconv.nn import AxialAttention, QuaternionConv2d
from frugalconv.ops.window import ceil_div

_QUATERNION_CONV = ConvFactory(QuaternionConv2d, 4)
_CHANNEL_MULTIPLE = 16  # Eight heads, each with a query and a key of half its channels.


class _AxialConfig(NamedTuple):
    summary: str
    stem_channels: int = 64
    conv: ConvFactory = HE_NORMAL_CONV
    inserts_quaternion: bool = False
    head_n: int | None = None


def build_axial_resnet(
    config: _AxialConfig,
    depth: int,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    stem: str = "imagenet",
    span: int | None = None,
) -> Classifier:
    check_width(width)
    if span is not None and (type(span) is not int or not 1 <= span <= 1024):
        raise UsageError(f"span must be an integer from 1 to 1024, got {span!r}")
    stem_layers = build_resnet_stem(
        stem,
        config.conv,
        get_image_channels(in_shape),
        scale_channels(config.stem_channels, width, config.conv.n),
    )
    size = [ceil_div(length, 1 if stem == "small" else 4) for length in in_shape[1:]]

    def build_attention(channels: int, stride: int) -> nn.Module:
        layers = build_sequential(
            quaternion=build_conv_norm(_QUATERNION_CONV, channels, channels, 1)
            if config.inserts_quaternion
            else None,
            height=AxialAttention(channels, size[0], "height", span=span),
            width=AxialAttention(channels, size[1], "width", span=span),
            pool=build_average_pool(stride),
        )
        size[:] = (ceil_div(length, stride) for length in size)  # The next block's input size.
        return layers

    def build_block(*block_args: int) -> nn.Module:
        residual = build_bottleneck(config.conv, build_attention, *block_args)
        nn.init.zeros_(residual.get_parameter("branch.expand.norm.weight"))
        return residual

    widths = [scale_channels(channels, width, _CHANNEL_MULTIPLE) for channels in STANDARD_WIDTHS]
    return build_resnet(
        stem_layers, build_block, BOTTLENECK_DEPTHS[depth], widths, 2, num_classes, config.head_n
    )


def build_bottleneck_resnet(
    depth: int,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    expansion: int = 4,
    stem: str = "imagenet",
) -> Classifier:
    check_width(width)
    check_choice("expansion", expansion, range(1, 9))
    widths = [scale_channels(channels, width) for channels in STANDARD_WIDTHS]
    stem_layers = build_resnet_stem(stem, HE_NORMAL_CONV, get_image_channels(in_shape), widths[0])
    build_block = partial(build_bottleneck, HE_NORMAL_CONV, partial(build_conv3x3_norm, HE_NORMAL_CONV))
    return build_resnet(stem_layers, build_block, BOTTLENECK_DEPTHS[depth], widths, expansion, num_classes)


_CONFIG_BY_PREFIX = {
    "axial": _AxialConfig("axial attention", stem_channels=32),
    "quate1_": _AxialConfig("axial attention after a quaternion 1x1", inserts_quaternion=True),
    "quate2_": _AxialConfig(
        "axial attention after a quaternion 1x1; PHM head", inserts_quaternion=True, head_n=4
    ),
    "repaa": _AxialConfig("axial attention, quaternion; PHM head", conv=_QUATERNION_CONV, head_n=4),
}
_BUILDERS = {"resnet": (build_bottleneck_resnet, "ordinary")} | {
    prefix: (partial(build_axial_resnet, config), config.summary)
    for prefix, config in _CONFIG_BY_PREFIX.items()
}

for _prefix, (_build, _summary) in _BUILDERS.items():
    for _depth in (26, 35, 50):
        _spec = ModelSpec(partial(_build, _depth), (3, 224, 224), "cifar", _summary, REVIEW_PAPER)
        register_builtin_model(f"{_prefix}{_depth}", _spec)
