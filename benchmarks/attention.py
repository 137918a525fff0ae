"""Axial attention beside its direct einsum form."""

import re

import torch
from torch import Tensor, nn

import frugalconv as fc
from benchmarks import measure, table
from benchmarks.cases import ATTENTION_CASES, ATTENTION_TARGETS
from frugalconv.cost import measure_median_seconds


class EinsumAttention(nn.Module):
    """Along the height, with one norm over all logit terms and one over both outputs."""

    def __init__(self, channels: int, length: int, heads: int = 8) -> None:
        super().__init__()
        self.heads, self.widths = heads, [channels // heads // 2 * count for count in (1, 1, 2)]
        self.projection = nn.Sequential(
            nn.Conv1d(channels, 2 * channels, 1, bias=False), nn.BatchNorm1d(2 * channels)
        )
        self.table = nn.Parameter(torch.randn(sum(self.widths), 2 * length - 1))
        self.logit_norm, self.output_norm = nn.BatchNorm2d(3 * heads), nn.BatchNorm1d(2 * channels)
        self.offsets = torch.arange(length)[:, None] - torch.arange(length) + length - 1

    def forward(self, images: Tensor) -> Tensor:
        projected = self.projection(images.permute(0, 3, 1, 2).flatten(0, 1))
        query, key, value = projected.unflatten(1, (self.heads, -1)).split(self.widths, 2)
        for_query, for_key, for_value = self.table[:, self.offsets].split(self.widths)
        terms = [
            torch.einsum("nhci,nhcj->nhij", query, key),
            torch.einsum("nhci,cij->nhij", query, for_query),
            torch.einsum("nhcj,cji->nhij", key, for_key),
        ]
        weights = self.logit_norm(torch.cat(terms, 1)).unflatten(1, (3, -1)).sum(1).softmax(3)
        outputs = (
            torch.einsum("nhij,nhcj->nhci", weights, value),
            torch.einsum("nhij,cij->nhci", weights, for_value),
        )
        lines = self.output_norm(torch.cat(outputs, 1).flatten(1, 2)).unflatten(1, (2, -1)).sum(1)
        return lines.unflatten(0, (len(images), -1)).permute(0, 2, 3, 1)


def report_attention(pattern: str) -> None:
    table.print_header(
        "Axial attention: inference / forward + backward", "input", "einsum, ms", "times as fast"
    )
    for batch, channels, side in ATTENTION_CASES:
        if not re.search(pattern, name := f"{batch}x{channels}x{side}x{side}"):
            continue
        images = torch.randn(batch, channels, side, side).to(memory_format=torch.channels_last)
        pair = EinsumAttention(channels, side), fc.nn.AxialAttention(channels, side)
        times = [
            measure_median_seconds(
                [task(layer.train(task is measure.make_backward_task), images) for layer in pair]
            )
            for task in (measure.make_forward_task, measure.make_backward_task)
        ]
        ratios = (
            table.format_ratio(direct / ours, target, at_least=True)
            for (direct, ours), target in zip(times, ATTENTION_TARGETS, strict=True)
        )
        table.print_row(name, table.format_milliseconds(times[0][0], times[1][0]), " / ".join(ratios))
