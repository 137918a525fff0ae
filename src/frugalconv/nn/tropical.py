"""Tropical convolution layers. Every exported class is a `TropicalConv`, `CompoundConv` or `ParallelConv`."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from frugalconv.nn import functional, init
from frugalconv.nn.base import ConvLike
from frugalconv.nn.docstrings import document_subclasses
from frugalconv.nn.mix import MAX_GAIN_FROM_MIN_GAIN, Mix, get_learned_gain_names
from frugalconv.ops.window import Size


class TropicalConv(ConvLike):
    """A {dims}-D {extreme}-plus convolution, reduced over input channels by {reduction}.

    For output channel `o`, input channels `c` and window taps `t`::

        output[o] = bias[o] + {reduction}({extreme}(input[c, t] + weight[o, c, t] for t) for c)

    It uses no multiplications. `weight` has shape `(out_channels, in_channels / groups, *kernel_size)`.

    Args:
        {channel_args}
        {geometry_args}
        bias: Whether to add a learned bias.
        {tropical_padding_mode_arg}
        {factory_args}

    {conv_shapes}
    """

    extreme: ClassVar[str]
    reduction: ClassVar[str]
    weight: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        return functional.tropical_conv(
            input,
            self.weight,
            self.bias,
            *self.geometry,
            extreme=self.extreme,
            reduction=self.reduction,
            training=self.training,
        )


class MixedConv(ConvLike):
    """Base class of the compound and parallel convolutions: it holds `min_gain`, `max_gain` and `mix`."""

    preset: ClassVar[str | None] = None
    min_gain: nn.Parameter
    max_gain: nn.Parameter

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        mix: Mix | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        if mix is None:
            mix = self.preset or "free"
        elif self.preset not in (None, mix):
            raise ValueError(f"{type(self).__name__} always has mix={self.preset!r}, got mix={mix!r}")
        weight = getattr(self, self.weight_names[0])
        for name in get_learned_gain_names(mix):
            self.register_parameter(name, nn.Parameter(weight.new_empty(weight.shape[:2])))
        self.mix: Mix = mix if isinstance(mix, str) else (float(mix[0]), float(mix[1]))
        self._reset_gains()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_gains()

    def _reset_gains(self) -> None:
        for name in get_learned_gain_names(self.mix):
            init.normal_(getattr(self, name))

    def compute_gains(self) -> tuple[Tensor | float, Tensor | float]:
        """Return the effective `(min_gain, max_gain)`, whether learned, tied or fixed by `mix`."""
        if not isinstance(self.mix, str):
            return self.mix
        if self.mix == "free":
            return self.min_gain, self.max_gain
        gain = self.min_gain.to(torch.promote_types(self.min_gain.dtype, torch.float32))
        return gain, MAX_GAIN_FROM_MIN_GAIN[self.mix](gain)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mix={self.mix!r}"


class CompoundConv(MixedConv):
    """A {dims}-D tropical convolution that combines the minimum and the maximum of one weight.

    For output channel `o`, input channels `c` and window taps `t`::

        low[o, c] = min(input[c, t] + weight[o, c, t] for t)
        high[o, c] = max(input[c, t] + weight[o, c, t] for t)
        output[o] = bias[o] + sum(min_gain[o, c] * low[o, c] + max_gain[o, c] * high[o, c] for c)

    `weight` has shape `(out_channels, in_channels / groups, *kernel_size)`, and a learned gain has shape
    `(out_channels, in_channels / groups)`.

    Args:
        {channel_args}
        {geometry_args}
        bias: Whether to add a learned bias.
        {tropical_padding_mode_arg}
        {factory_args}
        {mix_arg}

    {conv_shapes}
    """

    weight: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        return functional.compound_conv(
            input, self.weight, *self.compute_gains(), self.bias, *self.geometry, training=self.training
        )


class ParallelConv(MixedConv):
    """A {dims}-D tropical convolution that combines a minimum and a maximum with separate weights.

    For output channel `o`, input channels `c` and window taps `t`::

        low[o, c] = min(input[c, t] + min_weight[o, c, t] for t)
        high[o, c] = max(input[c, t] + max_weight[o, c, t] for t)
        output[o] = bias[o] + sum(min_gain[o, c] * low[o, c] + max_gain[o, c] * high[o, c] for c)

    Both weights have shape `(out_channels, in_channels / groups, *kernel_size)`, and a learned gain has shape
    `(out_channels, in_channels / groups)`.

    Args:
        {channel_args}
        {geometry_args}
        bias: Whether to add a learned bias.
        {tropical_padding_mode_arg}
        {factory_args}
        {mix_arg}

    {conv_shapes}
    """

    weight_names = ("min_weight", "max_weight")
    min_weight: nn.Parameter
    max_weight: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        weights = self.min_weight, self.max_weight
        return functional.parallel_conv(
            input, *weights, *self.compute_gains(), self.bias, *self.geometry, training=self.training
        )


class MinPlusSumConv1d(TropicalConv):
    dims, extreme, reduction = 1, "min", "sum"


class MinPlusSumConv2d(TropicalConv):
    dims, extreme, reduction = 2, "min", "sum"


class MinPlusSumConv3d(TropicalConv):
    dims, extreme, reduction = 3, "min", "sum"


class MinPlusMinConv1d(TropicalConv):
    dims, extreme, reduction = 1, "min", "min"


class MinPlusMinConv2d(TropicalConv):
    dims, extreme, reduction = 2, "min", "min"


class MinPlusMinConv3d(TropicalConv):
    dims, extreme, reduction = 3, "min", "min"


class MinPlusMaxConv1d(TropicalConv):
    dims, extreme, reduction = 1, "min", "max"


class MinPlusMaxConv2d(TropicalConv):
    dims, extreme, reduction = 2, "min", "max"


class MinPlusMaxConv3d(TropicalConv):
    dims, extreme, reduction = 3, "min", "max"


class MaxPlusSumConv1d(TropicalConv):
    dims, extreme, reduction = 1, "max", "sum"


class MaxPlusSumConv2d(TropicalConv):
    dims, extreme, reduction = 2, "max", "sum"


class MaxPlusSumConv3d(TropicalConv):
    dims, extreme, reduction = 3, "max", "sum"


class MaxPlusMinConv1d(TropicalConv):
    dims, extreme, reduction = 1, "max", "min"


class MaxPlusMinConv2d(TropicalConv):
    dims, extreme, reduction = 2, "max", "min"


class MaxPlusMinConv3d(TropicalConv):
    dims, extreme, reduction = 3, "max", "min"


class MaxPlusMaxConv1d(TropicalConv):
    dims, extreme, reduction = 1, "max", "max"


class MaxPlusMaxConv2d(TropicalConv):
    dims, extreme, reduction = 2, "max", "max"


class MaxPlusMaxConv3d(TropicalConv):
    dims, extreme, reduction = 3, "max", "max"


class CompoundConv1d(CompoundConv):
    dims = 1


class CompoundConv2d(CompoundConv):
    dims = 2


class CompoundConv3d(CompoundConv):
    dims = 3


class CompoundMinMaxPlusSumConv1d1p(CompoundConv1d):
    preset = "complementary"


class CompoundMinMaxPlusSumConv1d2p(CompoundConv1d):
    preset = "free"


class CompoundMinMaxPlusSumConv2d1p(CompoundConv2d):
    preset = "complementary"


class CompoundMinMaxPlusSumConv2d2p(CompoundConv2d):
    preset = "free"


class CompoundMinMaxPlusSumConv3d1p(CompoundConv3d):
    preset = "complementary"


class CompoundMinMaxPlusSumConv3d2p(CompoundConv3d):
    preset = "free"


class ParallelConv1d(ParallelConv):
    dims = 1


class ParallelConv2d(ParallelConv):
    dims = 2


class ParallelConv3d(ParallelConv):
    dims = 3


class ParallelMinMaxPlusSumConv1d1p(ParallelConv1d):
    preset = "complementary"


class ParallelMinMaxPlusSumConv1d2p(ParallelConv1d):
    preset = "free"


class ParallelMinMaxPlusSumConv2d1p(ParallelConv2d):
    preset = "complementary"


class ParallelMinMaxPlusSumConv2d2p(ParallelConv2d):
    preset = "free"


class ParallelMinMaxPlusSumConv3d1p(ParallelConv3d):
    preset = "complementary"


class ParallelMinMaxPlusSumConv3d2p(ParallelConv3d):
    preset = "free"


_MIX_DOCS = {
    None: """
        mix: `"free"` (the default) learns both gains. `"complementary"`, `"shared"` and `"opposite"` learn
            `min_gain`, and set `max_gain` to `1 - min_gain`, `min_gain` and `-min_gain`. A pair of numbers
            fixes `(min_gain, max_gain)`.""",
    "free": 'mix: Always `"free"` in this class: both gains are learned.',
    "complementary": 'mix: Always `"complementary"` in this class: `max_gain` is `1 - min_gain`.',
}
document_subclasses(TropicalConv, lambda layer: {"extreme": layer.extreme, "reduction": layer.reduction})
document_subclasses(CompoundConv, lambda layer: {"mix_arg": _MIX_DOCS[layer.preset]})
document_subclasses(ParallelConv, lambda layer: {"mix_arg": _MIX_DOCS[layer.preset]})
