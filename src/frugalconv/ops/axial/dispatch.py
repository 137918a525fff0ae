"""Selects the back end of axial attention, and converts the operands to its memory layout."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv._torch_compat import has_hooks
from frugalconv.ops import backend, layout
from frugalconv.ops.axial import reference
from frugalconv.ops.norm_state import NormState, read_norm_state

_TRITON_MAX_ELEMENTS = 2**29  # Input elements. The kernels' offsets are 32-bit.
_TRITON_MAX_HEAD_CHANNELS = 256


class AttentionConfig(NamedTuple):
    """An attention layer's options. `table` was allocated for `span`, or for `length` if that is None."""

    channels: int
    heads: int
    axis: int  # 2 or 3.
    length: int
    span: int | None


class AttentionModules(NamedTuple):
    """An attention layer's submodules. A kernel replaces one only if it has the stock type."""

    projection: nn.Module
    projection_norm: nn.Module
    logit_norms: Iterable[nn.Module]  # Of query·key, query·table and key·table.
    output_norms: Iterable[nn.Module]  # Of the attended values and value embeddings.


def attend_images(
    images: Tensor, table: Tensor, config: AttentionConfig, modules: AttentionModules
) -> Tensor:
    """Attend along one axis of (batch, channels, height, width). The output may have any memory layout."""
    norm_state = _read_norms_for_triton(images, table, config, modules)
    table = reference.resize_table(table, images.shape[config.axis], config.length, config.span)
    if norm_state is None:
        return _attend_lines_last(images, table, config, modules)
    return _attend_with_triton(images, table, config.axis, modules, norm_state)


def _read_norms_for_triton(
    images: Tensor, table: Tensor, config: AttentionConfig, modules: AttentionModules
) -> NormState | None:
    """Return the state of the logit norms, or None if the Triton kernels cannot run this call."""
    if not backend.can_use_triton(images) or not config.channels < images.numel() <= _TRITON_MAX_ELEMENTS:
        return None
    norms, device = list(modules.logit_norms), images.device
    if config.channels > config.heads * _TRITON_MAX_HEAD_CHANNELS or any(map(has_hooks, norms)):
        return None
    if not backend.are_kernel_operands([table], device):
        return None
    return read_norm_state(norms, nn.BatchNorm1d, config.heads, device)


def _attend_with_triton(
    images: Tensor, table: Tensor, axis: int, modules: AttentionModules, norm_state: NormState
) -> Tensor:
    """Compute in channels-last, where the kernels read lines along either axis without a copy."""
    from frugalconv.ops.axial import cuda  # Triton is slow to import.

    projected = modules.projection(layout.make_contiguous(images, True, images.dtype))
    values, embeddings = cuda.attend(modules.projection_norm(projected), table, axis, norm_state)
    value_norm, embedding_norm = modules.output_norms
    return value_norm(values) + embedding_norm(embeddings)


def _attend_lines_last(
    images: Tensor, table: Tensor, config: AttentionConfig, modules: AttentionModules
) -> Tensor:
    """Compute with the line index innermost, the layout of the CPU kernels and the reference."""
    axis, other_axis, projection = config.axis, 5 - config.axis, modules.projection
    pixels = images.permute(axis, 0, other_axis, 1)
    length, batch, line_count, _ = pixels.shape
    if type(projection) is nn.Conv2d and not has_hooks(projection):
        projected = _project_pixels(projection.weight.flatten(1), pixels.flatten(0, 2))
    else:
        projected = projection(images).permute(1, axis, 0, other_axis).flatten(1)
    projected = modules.projection_norm(projected.contiguous()[None, :, :, None])
    projected = projected.view(config.heads, len(table), length, batch * line_count)
    outputs = _attend_projected(projected, table, list(modules.logit_norms))
    values, embeddings = (
        norm(output.reshape(1, config.channels, length * batch, line_count))
        for norm, output in zip(modules.output_norms, outputs.unbind(), strict=True)
    )
    return (values + embeddings).view(config.channels, length, batch, line_count).movedim((1, 2), (axis, 0))


def _project_pixels(weight: Tensor, pixels: Tensor) -> Tensor:
    """Return `weight @ pixels.T`, of shape (channels, pixels)."""
    if pixels.is_cpu and not backend.is_compiling_or_jit_tracing() and len(pixels):
        # The same product as a convolution with `pixels` as filters: oneDNN is twice as fast as MKL on AMD.
        return F.conv2d(weight[None, None].permute(0, 3, 1, 2), pixels[:, :, None, None]).flatten(0, 2).T
    return weight @ pixels.T


def _attend_projected(projected: Tensor, table: Tensor, norms: list[Any]) -> Tensor:
    has_stock_norms = all(type(norm) is nn.BatchNorm1d and norm.track_running_stats for norm in norms)
    if not (backend.is_eager_cpu_tensor(projected) and has_stock_norms and projected[0, 0].numel() > 1):
        return reference.attend(projected, table.to(projected.dtype), norms)

    from frugalconv.ops.axial import cpu  # Numba is slow to import.

    return cpu.attend(projected, table, norms)
