"""ResNet-18 and -34: ordinary, adder, and the tropical paper's compound and parallel ones (section 6.4.1)."""

from functools import partial
from typing import Any, NamedTuple

from torch import nn

from frugalconv.models.classifier import Classifier
from frugalconv.models.layers import (
    HE_NORMAL_CONV,
    ConvFactory,
    build_resnet_stem,
    scale_gains,
)
from frugalconv.models.options import check_width, get_image_channels, resolve_dropout, scale_channels
from frugalconv.models.registry import register_builtin_model
from frugalconv.models.resnet import BASIC_BLOCK_DEPTHS, STANDARD_WIDTHS, build_basic_block, build_resnet
from frugalconv.models.spec import TROPICAL_PAPER, ModelSpec
from frugalconv.nn import AdderConv2d, CompoundConv2d, ParallelConv2d


class _ResNetConfig(NamedTuple):
    summary: str
    first_conv: ConvFactory = HE_NORMAL_CONV
    second_conv: ConvFactory = HE_NORMAL_CONV
    stem_conv: ConvFactory = HE_NORMAL_CONV
    relu: bool = False  # Whether blocks have activations. Tropical layers are already nonlinear.


def build_basic_resnet(
    config: _ResNetConfig,
    depth: int,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    stem: str = "imagenet",
    dropout: float | None = None,
) -> Classifier:
    check_width(width)
    widths = [scale_channels(channels, width) for channels in STANDARD_WIDTHS]
    stem_layers = build_resnet_stem(stem, config.stem_conv, get_image_channels(in_shape), widths[0])
    dropout = resolve_dropout(dropout, 0.2 if stem == "small" else 0.3)
    build_block = partial(
        build_basic_block, config.first_conv, config.second_conv, HE_NORMAL_CONV, relu=config.relu
    )
    return build_resnet(
        stem_layers, build_block, BASIC_BLOCK_DEPTHS[depth], widths, 1, num_classes, dropout=dropout
    )


def _build_with_scaled_gains(layer_class: type[nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    return scale_gains(layer_class(*args, **kwargs))


_ADDER = ConvFactory(AdderConv2d)
_CONFIG_BY_SUFFIX = {
    "": _ResNetConfig("ordinary", relu=True),
    "_adder": _ResNetConfig("adder 3x3s", _ADDER, _ADDER, relu=True),
}
for _name, _layer_class in {"compound": CompoundConv2d, "parallel": ParallelConv2d}.items():
    _conv = ConvFactory(partial(_build_with_scaled_gains, _layer_class))
    _CONFIG_BY_SUFFIX[f"_{_name}_i"] = _ResNetConfig(f"{_name} second 3x3s", second_conv=_conv)
    _CONFIG_BY_SUFFIX[f"_{_name}_ii"] = _ResNetConfig(f"{_name} 3x3s", _conv, _conv)
    _CONFIG_BY_SUFFIX[f"_{_name}"] = _ResNetConfig(f"{_name} 3x3s and stem", _conv, _conv, _conv)

for _depth in BASIC_BLOCK_DEPTHS:
    for _suffix, _config in _CONFIG_BY_SUFFIX.items():
        _build = partial(build_basic_resnet, _config, _depth)
        _spec = ModelSpec(_build, (3, 32, 32), "tropical_resnet", _config.summary, TROPICAL_PAPER)
        register_builtin_model(f"resnet{_depth}{_suffix}", _spec)
