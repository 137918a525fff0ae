"""Rules for hypercomplex convolutions and linear layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv.families.common.builders import build_matching_layer
from frugalconv.families.common.folding import (
    ChannelAffine,
    append_batch_norm,
    compute_channel_affine,
    copy_with_parameters,
    get_spatial_dims,
    has_channels_on_axis_1,
)
from frugalconv.families.common.frozen_conv import FrozenConv, is_builtin_layer, is_cpu_kernel_operand
from frugalconv.families.dense import pack_dense_layer
from frugalconv.families.hypercomplex_projection import project_dense_weight
from frugalconv.families.registry import register_conversion, register_layer_rules
from frugalconv.families.rules import FreezeContext, LayerRules, OperatorCall
from frugalconv.introspection.dense_layers import normalize_layer
from frugalconv.nn.algebras import resolve_algebra
from frugalconv.nn.hypercomplex import Hypercomplex
from frugalconv.ops.hypercomplex.dispatch import (
    estimate_kernel_speedup,
    get_algebra_rule,
    get_product_fraction,
)
from frugalconv.ops.hypercomplex.problem import OUTPUT, HypercomplexProblem
from frugalconv.ops.hypercomplex.reference import expand_weight
from frugalconv.ops.window import NO_WINDOW, Window, make_window

_MIN_KERNEL_SPEEDUP = 0.5  # Below this, expanding the weight on every call is faster than the kernel.


def _convert_layer(class_prefix: str, layer: Any, **options: Any) -> nn.Module:
    replacement = build_matching_layer(class_prefix, layer, **options)
    if not layer.weight.is_meta:
        project_dense_weight(replacement, layer.weight)
    return replacement


def _get_incompatibility_reason(algebra: str, layer: Any, **options: Any) -> str | None:
    n, groups = resolve_algebra(algebra, options.get("n"))[1], getattr(layer, "groups", 1)
    in_channels, out_channels = layer.weight.shape[1], len(layer.weight) // groups
    if in_channels % n or out_channels % n:
        scope = " per group" if groups > 1 else ""
        return f"n={n} does not divide its {in_channels} inputs and {out_channels} outputs{scope}"
    return None


def _get_kernel_product_fraction(layer: Any, call: OperatorCall) -> float:
    if layer.rule is not None or layer.signs is not None or layer.groups > 1:
        return 1
    if call.name == "convolution":
        stride, padding, dilation = map(tuple, call.args[3:6])
        window = Window(tuple(call.args[1].shape[2:]), stride, dilation, padding, padding)
    else:
        window = NO_WINDOW
    input = call.args[1] if call.name == "addmm" else call.args[0]
    return get_product_fraction(input.shape, layer.weight.shape, window)


class FrozenHypercomplexConv(FrozenConv):
    """Applies the batch norm to the kernel's sums. Folding it into the weight would break the sharing."""

    def __init__(self, layer: Any, affine: ChannelAffine) -> None:
        super().__init__(layer)
        self.weight = nn.Buffer(layer.weight.detach().movedim((2, 1), (-2, -1)).contiguous())
        self.gains, self.bias = map(nn.Buffer, affine)
        self.signs = None if layer.signs is None else nn.Buffer(layer.signs.detach().contiguous())

    def _convolve_batch(self, batch: Tensor, window: Window, channels_last: bool) -> Tensor:
        from frugalconv.ops.hypercomplex.cpu.passes import convolve_packed  # Numba is slow to import.

        weight, signs = self.weight, self.signs
        n, *_, in_count, out_count = weight.shape
        problem = HypercomplexProblem(
            n, signs is not None, len(batch), in_count, out_count, tuple(batch.shape[2:]), window
        )
        output = torch.empty_permuted(
            problem.get_shape(OUTPUT), [0, *range(2, batch.dim()), 1], dtype=batch.dtype, device="cpu"
        )
        if len(batch):
            pixels = batch.movedim(1, -1).contiguous()
            convolve_packed(problem, pixels, weight, self.gains, self.bias, signs, output)
        return output if channels_last else output.contiguous()


def _estimate_layer_speedup(layer: Any, input_shape: torch.Size) -> float:
    """Return the speed of the CPU kernel relative to the equivalent dense layer, or 0 if none applies."""
    if layer.rule is not None or layer.groups > 1 or not is_cpu_kernel_operand(layer.weight):
        return 0
    if dims := get_spatial_dims(layer):
        shape = (1, *input_shape)[-dims - 2 :]
        window = make_window(dims, layer.kernel_size, *layer.geometry[:3])
    else:
        shape, window = (input_shape[:-1].numel(), input_shape[-1]), NO_WINDOW
    return estimate_kernel_speedup(torch.Size(shape), layer.weight.shape, window, layer.signs is not None)


def _get_expansion_bytes(layer: Any, input_shape: torch.Size) -> int | None:
    if layer.groups == 1 and _estimate_layer_speedup(layer, input_shape) < 1:
        return layer.weight.nbytes * (layer.n - 1)
    return None


def _expand_to_dense_layer(layer: Any, affine: ChannelAffine) -> nn.Module:
    weight = expand_weight(layer.weight, get_algebra_rule(layer.weight, layer.rule, layer.signs))
    if dims := get_spatial_dims(layer):
        *geometry, padding_mode = layer.geometry
        arguments = layer.in_channels, layer.out_channels, layer.kernel_size, *geometry
        dense = getattr(nn, f"Conv{dims}d")(*arguments, padding_mode=padding_mode, device="meta")
    else:
        dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
    return copy_with_parameters(dense, weight=affine.scale_weight(weight), bias=affine.shift)


def _freeze_layer(layer: Any, norm: Any, context: FreezeContext) -> nn.Module:
    n, out_count, in_count, *kernel_size = layer.weight.shape
    layer = normalize_layer(layer, (n * out_count, n * in_count, *kernel_size))
    affine = compute_channel_affine(layer.weight, n * out_count, layer.bias, norm)
    if context.can_expand:
        return pack_dense_layer(_expand_to_dense_layer(layer, affine), context)
    if kernel_size and _estimate_layer_speedup(layer, context.input_shape) > _MIN_KERNEL_SPEEDUP:
        return FrozenHypercomplexConv(layer, affine)
    return append_batch_norm(layer, norm)


for prefix in ("Complex", "Quaternion", "Octonion", "PHM", "Vectormap"):
    register_conversion(
        prefix.lower(),
        partial(_convert_layer, prefix),
        options=("bias", "n", "learn_signs") if prefix == "Vectormap" else ("bias", "n"),
        get_incompatibility_reason=partial(_get_incompatibility_reason, prefix.lower()),
    )
register_layer_rules(
    [Hypercomplex],
    LayerRules(
        freeze=_freeze_layer,
        can_freeze=is_builtin_layer,
        can_fold_batch_norm=has_channels_on_axis_1,
        get_expansion_bytes=_get_expansion_bytes,
        prefers_channels_last=True,
        get_product_fraction=_get_kernel_product_fraction,
    ),
)
