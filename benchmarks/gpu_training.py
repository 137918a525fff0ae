"""`fc.train`'s time for each step on a GPU, beside a bare eager loop and a bare graph-replayed loop."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.nn import functional as F

import frugalconv as fc
from benchmarks import table
from benchmarks.cases import COMMAND_TARGET
from frugalconv.runs.recipe import Recipe, load_recipe
from frugalconv.training.optimizer import build_optimizer
from frugalconv.training.progress import ProgressReporter

_EPOCHS = 3  # The first includes warm-up and capture.


class Case(NamedTuple):
    model: str
    recipe: str
    precision: str
    batch_size: int
    in_shape: tuple[int, int, int]
    epoch_steps: int


CASES = [
    Case("lenet_compound", "lenet_2d", "fp32", 64, (1, 28, 28), 900),
    Case("resnet18_compound_ii", "tropical_resnet", "bf16", 32, (3, 32, 32), 360),
    Case("resnet50", "cifar", "bf16", 128, (3, 128, 128), 24),
]


def measure_step_seconds(step: Callable[[], None], step_count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(step_count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / step_count


def measure_bare_seconds(case: Case, recipe: Recipe) -> tuple[float, float]:
    """Return a step's time, eager and replayed, on one fixed batch: no loading, schedule or metrics."""
    model = fc.create_model(case.model, 10, case.in_shape).to("cuda", memory_format=torch.channels_last)
    optimizer = build_optimizer(recipe, model)
    images = torch.randn(case.batch_size, *case.in_shape, device="cuda")
    labels = torch.randint(10, (case.batch_size,), device="cuda")

    def run_step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=case.precision == "bf16"):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        measure_step_seconds(run_step, 3)
        eager_seconds = measure_step_seconds(run_step, max(10, case.epoch_steps // 10))
    optimizer.param_groups[0]["capturable"] = True
    with torch.cuda.graph(graph, stream=stream):
        run_step()
    measure_step_seconds(graph.replay, 3)
    return eager_seconds, measure_step_seconds(graph.replay, case.epoch_steps // 2)


def measure_train_seconds(case: Case, recipe: Recipe) -> tuple[float, float]:
    """Return a step's time as history.csv has it, and over the whole last epoch, validation included."""
    generator, arrays = np.random.default_rng(0), {}
    train_count = case.batch_size * case.epoch_steps
    counts = {"train": train_count, "test": case.batch_size}
    if recipe.validation_share:
        counts["val"] = round(train_count * recipe.validation_share / (1 - recipe.validation_share))
    for split, count in counts.items():
        shape = (count, *case.in_shape[1:], case.in_shape[0])
        arrays[f"{split}_images"] = generator.integers(0, 256, shape, np.uint8)
        arrays[f"{split}_labels"] = np.arange(count) % 10
    step_seconds, end_times = [], []

    def record_epoch(_: ProgressReporter, row: dict[str, float]) -> None:
        step_seconds.append(row["seconds"] / case.epoch_steps)
        end_times.append(time.perf_counter())

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(ProgressReporter, "report_epoch", record_epoch),
    ):
        np.savez(data := Path(directory, "data.npz"), **arrays)
        train = partial(fc.train, recipe=case.recipe, out=Path(directory, "run"), progress=False)
        train(case.model, data, epochs=_EPOCHS, precision=case.precision, batch_size=case.batch_size)
    return float(np.mean(step_seconds[1:])), (end_times[-1] - end_times[-2]) / case.epoch_steps


def main() -> None:
    columns = "bare eager", "bare graph", "fc.train", "÷ bare eager", "÷ bare graph", "whole epoch"
    title = f"A training step in ms: {torch.cuda.get_device_name()}, torch {torch.__version__}"
    table.print_header(title, "model", "batch", *columns)
    for case in CASES:
        recipe = load_recipe(case.recipe)
        # Second, so that the bare loops use the cuDNN algorithms that fc.train has selected.
        ours, whole_epoch = measure_train_seconds(case, recipe)
        bare = measure_bare_seconds(case, recipe)
        table.print_row(
            case.model,
            f"{case.batch_size} {case.precision}",
            *(f"{1e3 * seconds:.3f}" for seconds in (*bare, ours)),
            *(table.format_ratio(ours / seconds, COMMAND_TARGET) for seconds in bare),
            f"{1e3 * whole_epoch:.3f}",
        )


if __name__ == "__main__":
    main()
