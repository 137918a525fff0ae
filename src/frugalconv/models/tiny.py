"""Networks of under 100,000 parameters for microcontrollers, in 1 to 3 dimensions."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

import frugalconv.nn
from frugalconv.models.classifier import Classifier
from frugalconv.models.layers import ConvFactory, build_conv_norm, build_sequential, scale_gains
from frugalconv.models.options import check_width, resolve_dropout, scale_channels
from frugalconv.models.registry import register_builtin_model
from frugalconv.models.resnet import build_basic_block, build_stages
from frugalconv.models.spec import ModelSpec
from frugalconv.nn import init

_RECIPE = "tiny_{dims}d"
_MLPERF_TINY = "MLPerf Tiny"
_DS_CNN_STEM_KERNELS = {1: (10,), 2: (10, 4), 3: (4, 4, 4)}


class _LayerKind(NamedTuple):
    class_prefix: str  # In `fc.nn`; empty for `nn.Conv`.
    n: int = 1
    adapt: Callable[[Any], nn.Module] = lambda layer: layer


class SubtractChannelMean(nn.Module):
    """Subtracts the mean over channels at each position."""

    def forward(self, input: Tensor) -> Tensor:
        return input - input.mean(1, keepdim=True)


def _center_min_plus(layer: Any) -> nn.Module:
    """Remove the common mode of a min-plus-sum layer.

    Every output channel sums every input channel with slope 1, so all outputs are nearly the same signal.
    What differs is the tap that each selects, which requires weights on the scale of the input.
    """
    init.normal_(layer.weight)
    return build_sequential(min_plus=layer, center=SubtractChannelMean())


_KINDS_BY_SUFFIX = {
    "": _LayerKind(""),
    "_adder": _LayerKind("Adder"),
    "_minplus": _LayerKind("MinPlusSum", adapt=_center_min_plus),
    "_compound": _LayerKind("Compound", adapt=scale_gains),
    "_quaternion": _LayerKind("Quaternion", n=4),
}


def _build_conv_factory(in_shape: tuple[int, ...], kind: _LayerKind = _KINDS_BY_SUFFIX[""]) -> ConvFactory:
    dims = len(in_shape) - 1
    layer_class = getattr(frugalconv.nn if kind.class_prefix else nn, f"{kind.class_prefix}Conv{dims}d")

    def build_layer(*arguments: Any, **options: Any) -> nn.Module:
        return kind.adapt(layer_class(*arguments, **options))

    return ConvFactory(build_layer, kind.n, dims=dims)


def build_tinycnn(
    kind: _LayerKind,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    dropout: float | None = None,
) -> Classifier:
    check_width(width)
    real_conv, conv = _build_conv_factory(in_shape), _build_conv_factory(in_shape, kind)
    widths = [scale_channels(channels, width, conv.n) for channels in (32, 32, 48, 64)]
    kernel_size = 5 if conv.dims == 1 else 3
    stem = build_conv_norm(real_conv, in_shape[0], widths[0], kernel_size, relu=True)
    stages = [build_conv_norm(conv, *channels, kernel_size, 2, relu=True) for channels in pairwise(widths)]
    head = nn.Linear(widths[-1], num_classes)
    return Classifier(stem, stages, head, dropout=resolve_dropout(dropout, 0.0), dims=conv.dims)


def build_resnet8(
    kind: _LayerKind,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    dropout: float | None = None,
) -> Classifier:
    check_width(width)
    real_conv, conv = _build_conv_factory(in_shape), _build_conv_factory(in_shape, kind)
    widths = [scale_channels(channels, width, conv.n) for channels in (16, 32, 64)]
    build_block = partial(build_basic_block, conv, conv, real_conv)
    stem = build_conv_norm(real_conv, in_shape[0], widths[0], 3, relu=True)
    stages = build_stages(build_block, widths[0], (1, 1, 1), widths)
    head = nn.Linear(widths[-1], num_classes)
    return Classifier(stem, stages, head, dropout=resolve_dropout(dropout, 0.0), dims=conv.dims)


def build_ds_cnn(
    num_classes: int, in_shape: tuple[int, ...], *, width: float = 1.0, dropout: float | None = None
) -> Classifier:
    check_width(width)
    conv, channels = _build_conv_factory(in_shape), scale_channels(64, width)
    kernel_size = _DS_CNN_STEM_KERNELS[conv.dims]
    # Each output length is half the input's, rounded up, as with TensorFlow's "same" padding.
    padding = [length // 2 - 1 + size % 2 for length, size in zip(kernel_size, in_shape[1:], strict=True)]
    stem = build_conv_norm(conv, in_shape[0], channels, kernel_size, 2, relu=True, padding=tuple(padding))
    blocks = [
        build_sequential(
            depthwise=build_conv_norm(conv, channels, channels, 3, relu=True, groups=channels),
            pointwise=build_conv_norm(conv, channels, channels, 1, relu=True),
        )
        for _ in range(4)
    ]
    head = nn.Linear(channels, num_classes)
    return Classifier(stem, blocks, head, dropout=resolve_dropout(dropout, 0.2), dims=conv.dims)


for _name, _build, _in_shape, _source in (
    ("tinycnn", build_tinycnn, (32, 50), ""),
    ("resnet8", build_resnet8, (3, 32, 32), _MLPERF_TINY),
):
    for _suffix, _kind in _KINDS_BY_SUFFIX.items():
        _summary = f"tiny, {_suffix.removeprefix('_') or 'ordinary'}, 1-D to 3-D"
        _spec = ModelSpec(partial(_build, _kind), _in_shape, _RECIPE, _summary, _source)
        register_builtin_model(f"{_name}{_suffix}", _spec)
register_builtin_model(
    "ds_cnn", ModelSpec(build_ds_cnn, (1, 49, 10), _RECIPE, "tiny, depthwise separable", _MLPERF_TINY)
)
