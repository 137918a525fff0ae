"""Axial attention in plain PyTorch, for any device and derivatives of any order."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def attend(projected: Tensor, table: Tensor, norms: Iterable[Callable[[Tensor], Tensor]]) -> Tensor:
    """Attend, applying `norms` to query·key, query·table and key·table, each (lines, heads, pairs)."""
    _, channels, length, _ = projected.shape
    span, widths = (table.shape[1] + 1) // 2, [channels // 4, channels // 4, channels // 2]
    positions = torch.arange(length, device=table.device)[:, None]
    key_positions = (positions - span // 2).clamp(0, length - span) + torch.arange(span, device=table.device)
    offsets = positions - key_positions
    query, key, value = projected.split(widths, 1)
    query_table, key_table, value_table = table.split(widths)
    key_axes = "hcjn"
    if not (isinstance(length, int) and span == length):  # A symbolic `length` may exceed `span`.
        key, value, key_axes = key[:, :, key_positions], value[:, :, key_positions], "hcijn"

    terms = (
        torch.einsum(f"hcin,{key_axes}->nhij", query, key),
        torch.einsum("hcin,cij->nhij", query, query_table[:, span - 1 + offsets]),
        torch.einsum(f"{key_axes},cij->nhij", key, key_table[:, span - 1 - offsets]),
    )
    query_key, query_position, key_position = (
        norm(term.flatten(2)) for norm, term in zip(norms, terms, strict=True)
    )
    logits = query_key + query_position + key_position
    weights = logits.unflatten(2, (length, span)).softmax(3).to(value.dtype)
    values = torch.einsum(f"nhij,{key_axes}->hcin", weights, value)
    return torch.stack([values, torch.einsum("nhij,cij->hcin", weights, value_table[:, span - 1 + offsets])])


def resize_table(table: Tensor, length: Any, table_length: int, span: int | None) -> Tensor:
    """Return `table` for lines of `length`: cropped if there is a `span`, otherwise interpolated."""
    if span is not None:
        # A minimum without a guard. In `torch.onnx.export(dynamo=False)`, `length` is a tensor.
        clamped_span = length.clamp_max(span) if isinstance(length, Tensor) else torch.sym_min(length, span)
        return table[:, span - clamped_span : span + clamped_span - 1]
    if length != table_length:
        return F.interpolate(table[None], 2 * length - 1, mode="linear")[0]
    return table
