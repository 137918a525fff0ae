"""Whole cheap models against their ordinary baselines."""

import torch
from torch import Tensor, nn

import frugalconv as fc
from benchmarks import measure, table
from benchmarks.cases import MODEL_PAIRS, filter_cases
from frugalconv.cost import measure_median_seconds
from frugalconv.tasks.base import get_output_heads


def make_training_step(model: nn.Module, images: Tensor) -> measure.Task:
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        get_output_heads(model(images))[0].square().mean().backward()
        optimizer.step()

    return run_step


def report_rivals(pattern: str) -> None:
    title = "Whole models in channels-last: inference / a training step"
    table.print_header(title, "model", "baseline", "stem", "input", "baseline, ms", "time ÷ baseline's")
    for case in filter_cases(MODEL_PAIRS, pattern):
        images = torch.randn(case.batch, 3, case.size, case.size).to(memory_format=torch.channels_last)
        pair = [
            fc.create_model(name, 10, images.shape[1:], stem=case.stem).to(memory_format=torch.channels_last)
            for name in (case.model, case.baseline)
        ]
        steps = measure_median_seconds([make_training_step(model, images) for model in pair], 4, 0.3)
        forwards = measure_median_seconds(
            [measure.make_forward_task(model.eval(), images) for model in pair], 4, 0.2
        )
        ratios = [
            table.format_ratio(ours / baseline_seconds, target)
            for (ours, baseline_seconds), target in ((forwards, case.forward), (steps, case.step))
        ]
        shape = "x".join(map(str, images.shape))
        table.print_row(
            *case[:3], shape, table.format_milliseconds(forwards[1], steps[1]), " / ".join(ratios)
        )
