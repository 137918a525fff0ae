"""Selects between the fused Triton kernels and an RCN block's submodules."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv._torch_compat import has_hooks
from frugalconv.ops import backend
from frugalconv.ops.norm_state import read_norm_state

# By number of spatial axes: the convolution and batch-norm types that the kernels can replace.
SUBMODULE_TYPES: dict[int, tuple[Any, Any]] = {
    1: (nn.Conv1d, nn.BatchNorm1d),
    2: (nn.Conv2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.BatchNorm3d),
}

_MAX_POOL_ELEMENTS = 8  # The kernels unroll the pooling window.
_MAX_TAPS = 9  # Longer windows spill registers.
_MAX_SAMPLE_ELEMENTS = 2**28  # Offsets within a sample and within the partial sums are 32-bit.


def apply_axis_convolutions(
    input: Tensor,
    convs: Iterable[nn.Module],
    norms: Iterable[nn.Module],
    stride: tuple[int, ...],
    can_fuse_pool: bool,
    fallback: Callable[[Tensor], Tensor],
) -> tuple[Tensor, tuple[int, ...]]:
    """Apply every axis's convolution, norm and residual connection.

    Args:
        input: Shape (batch, channels, *size).
        convs: The depthwise convolution of each axis.
        norms: The batch norm of each axis.
        stride: The window and stride of the block's final average pool.
        can_fuse_pool: Whether the pool follows the last axis directly, so that the kernels may apply it.
        fallback: Computes the unpooled features if the kernels cannot.

    Returns:
        The features, and the pooling stride that the caller still has to apply.
    """
    if backend.can_use_triton(input):
        unit_stride = (1,) * len(stride)
        fuses_pool = can_fuse_pool and math.prod(stride) <= _MAX_POOL_ELEMENTS
        features = _try_triton_kernels(input, list(convs), list(norms), stride if fuses_pool else unit_stride)
        if features is not None:
            return features, unit_stride if fuses_pool else stride
    return fallback(input), stride


def _try_triton_kernels(
    input: Tensor, convs: list[Any], norms: list[Any], pool: tuple[int, ...]
) -> Tensor | None:
    """Return the filtered and pooled features, or None if the kernels do not support these operands."""
    if not len(convs) == len(norms) == len(pool) or any(map(has_hooks, convs + norms)):
        return None
    channels, (conv_type, norm_type) = input.shape[1], SUBMODULE_TYPES[len(pool)]
    for axis, conv in enumerate(convs):
        if type(conv) is not conv_type or not _is_supported_conv(conv, axis, channels):
            return None
    weights, norm_state = (
        [conv.weight for conv in convs],
        read_norm_state(norms, norm_type, channels, input.device),
    )
    if norm_state is None or not _are_supported_operands(input, weights):
        return None

    from frugalconv.ops.rcn import cuda  # Triton is slow to import.

    kernel = tuple([conv.kernel_size[axis] for axis, conv in enumerate(convs)])
    dilation = tuple([conv.dilation[axis] for axis, conv in enumerate(convs)])
    return cuda.apply_axis_convolutions(input, weights, kernel, dilation, pool, norm_state)


def _is_supported_conv(conv: Any, axis: int, channels: int) -> bool:
    taps = conv.kernel_size[axis]
    return (
        (conv.padding, conv.padding_mode) == ("same", "zeros")
        and conv.groups == conv.in_channels == conv.out_channels == channels
        and taps == math.prod(conv.kernel_size) <= _MAX_TAPS
        # The residual is folded into the center tap, which a dilated window of even length lacks.
        and (taps % 2 == 1 or conv.dilation[axis] == 1)
        and conv.bias is None
    )


def _are_supported_operands(input: Tensor, weights: list[Tensor]) -> bool:
    device, dtype = input.device, input.dtype
    # The fallback handles the dtypes that torch rejects or promotes.
    if torch.is_autocast_enabled(device.type):
        if dtype not in (torch.float32, torch.get_autocast_dtype(device.type)):
            return False
    elif any(weight.dtype != dtype for weight in weights):
        return False
    if input.numel() <= input.shape[1] or math.prod(input.shape[1:]) > _MAX_SAMPLE_ELEMENTS:
        return False
    return backend.are_kernel_operands(weights, device)
