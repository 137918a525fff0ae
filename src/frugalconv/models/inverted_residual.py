"""torchvision's MobileNetV2 and EfficientNetV2, unmodified and with their depthwise layers replaced."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from frugalconv.errors import UsageError
from frugalconv.models.classifier import Classifier, group_by_resolution
from frugalconv.models.layers import HE_NORMAL_CONV, get_stem_stride
from frugalconv.models.options import check_width, get_image_channels, resolve_dropout
from frugalconv.models.rcn_variants import register_with_rcn_variant
from frugalconv.models.registry import register_builtin_model
from frugalconv.models.spec import TROPICAL_PAPER, ModelSpec
from frugalconv.nn import CompoundConv2d, RCNBlock
from frugalconv.nn.mix import get_learned_gain_names

_MIX_ALIASES = {"2p": "free", "1p": "complementary", "0p": (1, 1)}
# (expansion, stride, in_channels, out_channels, repeats). The first three stages use fused MBConv blocks.
_EFFICIENTNET_V2_B0 = [
    (1, 1, 32, 16, 1),
    (4, 2, 16, 32, 2),
    (4, 2, 32, 48, 2),
    (4, 2, 48, 96, 3),
    (6, 1, 96, 112, 5),
    (6, 2, 112, 192, 8),
]


def _convert_to_classifier(
    torchvision_model: Any, in_shape: tuple[int, ...], stem: str, dropout: float
) -> Classifier:
    stem_layers, *groups, neck = torchvision_model.features
    stem_layers[0] = HE_NORMAL_CONV(
        get_image_channels(in_shape), stem_layers[0].out_channels, 3, get_stem_stride(stem)
    )
    blocks = [block for group in groups for block in (group if isinstance(group, nn.Sequential) else [group])]
    strides = [
        max(conv.stride[0] for conv in block.modules() if isinstance(conv, nn.Conv2d)) for block in blocks
    ]
    return Classifier(
        stem_layers, group_by_resolution(blocks, strides), torchvision_model.classifier[-1], neck, dropout
    )


def _find_depthwise_units(model: nn.Module) -> Iterator[tuple[nn.Sequential, nn.Conv2d]]:
    """Yield each depthwise (convolution, norm, activation) sequence, and its convolution."""
    for unit in list(model.modules()):
        if isinstance(unit, nn.Sequential) and isinstance(unit[0], nn.Conv2d) and unit[0].groups > 1:
            yield unit, unit[0]


def build_mobilenetv2(
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    stem: str = "imagenet",
    dropout: float | None = None,
) -> Classifier:
    from torchvision.models import MobileNetV2

    check_width(width)
    return _convert_to_classifier(
        MobileNetV2(num_classes, width), in_shape, stem, resolve_dropout(dropout, 0.2)
    )


def build_mobilenetv2_compound(
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    stem: str = "imagenet",
    dropout: float | None = None,
    mix: Any = "free",
) -> Classifier:
    mix = _MIX_ALIASES.get(mix, mix) if isinstance(mix, str) else mix
    try:
        get_learned_gain_names(mix)
    except ValueError as error:
        raise UsageError(f"{error}. It may also be '0p', '1p' or '2p'.") from error
    model = build_mobilenetv2(num_classes, in_shape, width=width, stem=stem, dropout=dropout)
    for unit, conv in _find_depthwise_units(model):
        unit[0] = CompoundConv2d(
            conv.groups, conv.groups, 3, conv.stride, 1, groups=conv.groups, bias=False, mix=mix
        )
    for module in [*model.stages.modules(), model.neck]:
        if isinstance(module, nn.Sequential) and isinstance(module[-1], nn.ReLU6):
            del module[-1]
    return model


def build_efficientnetv2_b0(
    rcn_kernel_size: int | None, num_classes: int, in_shape: tuple[int, ...], width: float, stem: str
) -> Classifier:
    from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig

    check_width(width)
    stages = [
        (FusedMBConvConfig if index < 3 else MBConvConfig)(
            expansion, 3, stride, *(MBConvConfig.adjust_channels(count, width) for count in channels), repeats
        )
        for index, (expansion, stride, *channels, repeats) in enumerate(_EFFICIENTNET_V2_B0)
    ]
    torchvision_model = EfficientNet(
        stages, 0, 0, num_classes, last_channel=MBConvConfig.adjust_channels(1280, width)
    )
    model = _convert_to_classifier(torchvision_model, in_shape, stem, 0.2)
    if rcn_kernel_size:
        for unit, conv in _find_depthwise_units(model):
            unit[0] = RCNBlock(conv.groups, rcn_kernel_size, conv.stride)
            del unit[1]
    return model


_make_spec = partial(ModelSpec, in_shape=(3, 32, 32), recipe="tropical_mobilenet", paper=TROPICAL_PAPER)
register_builtin_model("mobilenetv2", _make_spec(build_mobilenetv2, summary="depthwise separable"))
register_builtin_model(
    "mobilenetv2_compound", _make_spec(build_mobilenetv2_compound, summary="compound depthwise")
)
register_with_rcn_variant(
    "efficientnetv2_b0", build_efficientnetv2_b0, "imagenet", "fused and depthwise separable"
)
