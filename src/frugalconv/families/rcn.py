"""Rules for the residual 1-D block."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from frugalconv._torch_compat import has_hooks
from frugalconv.families.common.builders import get_1x1_skip_reason, get_factory_kwargs
from frugalconv.families.common.folding import (
    compute_channel_affine,
    copy_with_parameters,
    is_foldable_batch_norm,
)
from frugalconv.families.dense import pack_dense_layer
from frugalconv.families.registry import register_conversion, register_layer_rules
from frugalconv.families.rules import FreezeContext, LayerRules
from frugalconv.introspection.dense_layers import CONV_TYPES
from frugalconv.nn import RCNBlock
from frugalconv.nn.rcn import get_depthwise_taps


def _has_centered_padding(conv: Any) -> bool:
    axes = zip(conv.kernel_size, conv.dilation, strict=True)
    return conv.padding in ("same", tuple(dilation * (length - 1) / 2 for length, dilation in axes))


def _convert_layer(conv: Any, **options: Any) -> nn.Module:
    dims, kernel_size = len(conv.kernel_size), options.get("kernel_size", conv.kernel_size)
    if isinstance(kernel_size, int):
        kernel_size = (kernel_size,) * dims
    padding = "same" if _has_centered_padding(conv) else conv.padding
    geometry = kernel_size, conv.stride, padding, conv.dilation, conv.padding_mode
    block = RCNBlock(conv.in_channels, *geometry, **get_factory_kwargs(conv))
    if conv.in_channels == conv.out_channels:
        return block
    arguments = {"groups": conv.groups, "bias": conv.bias is not None} | get_factory_kwargs(conv)
    pointwise = getattr(nn, f"Conv{dims}d")(conv.in_channels, conv.out_channels, 1, **arguments)
    pointwise.bias = conv.bias
    return nn.Sequential(OrderedDict(rcn=block, pointwise=pointwise))


def _get_incompatibility_reason(conv: Any, **options: Any) -> str | None:
    if reason := get_1x1_skip_reason(conv):
        return reason
    if "kernel_size" in options and not _has_centered_padding(conv):
        return f"padding={conv.padding} is not centered, so another kernel_size would change the output size"
    return None


class FoldedRCNBlock(RCNBlock):
    """A block whose batch norms and residual connections are folded into `convs`."""

    def _apply_submodules(self, features: Tensor) -> Tensor:
        for conv in self.convs:
            features = conv(features)
        return features


def _can_fold_axis(axis: int, conv: Any, norm: nn.Module) -> bool:
    if has_hooks(conv) or not (is_foldable_batch_norm(norm) or type(norm) is nn.Identity):
        return False
    # A dilated kernel of even length has no tap at the position of the residual.
    return conv.kernel_size[axis] % 2 == 1 or conv.dilation[axis] == 1


def _fold_axis(conv: Any, norm: nn.Module) -> nn.Module:
    batch_norm = norm if is_foldable_batch_norm(norm) else None
    affine = compute_channel_affine(conv.weight, len(conv.weight), None, batch_norm)
    weight = get_depthwise_taps(affine.scale_weight(conv.weight))
    return copy_with_parameters(conv, weight=weight, bias=affine.shift)


def _freeze_block(block: Any, norm: None, context: FreezeContext) -> nn.Module:
    pairs = list(zip(block.convs, block.norms, strict=True))
    if not all(_can_fold_axis(axis, *pair) for axis, pair in enumerate(pairs)):
        return block
    if block.is_one_convolution():
        convs = [copy_with_parameters(block.convs[0], weight=block.compute_merged_weight())]
        convs[0].kernel_size = tuple(convs[0].weight.shape[2:])
    else:
        convs = [_fold_axis(*pair) for pair in pairs]
    folded = copy_with_parameters(block)
    folded.__class__ = FoldedRCNBlock
    folded.convs = nn.ModuleList(pack_dense_layer(conv, context) for conv in convs)
    folded.norms = nn.ModuleList()
    return folded


register_conversion(
    "rcn",
    _convert_layer,
    layer_types=CONV_TYPES,
    options=["kernel_size"],
    get_incompatibility_reason=_get_incompatibility_reason,
)
register_layer_rules([RCNBlock], LayerRules(is_composite=True, freeze=_freeze_block))
