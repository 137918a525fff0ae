"""Whole training steps, and the first step of a new process."""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import frugalconv as fc
from benchmarks import measure, table
from benchmarks.cases import COMMAND_TARGET, FIRST_STEP_TARGET, LENET_TARGET
from frugalconv.cost import measure_median_seconds

_BATCH, _STEPS = 64, 200
_BARE_EPOCHS = """
import statistics, timeit, torch
from benchmarks.training import make_bare_step
torch.set_num_threads({0})
step = make_bare_step("lenet_compound", (1, 28, 28), torch.channels_last)
print(statistics.median(timeit.repeat(step, "gc.enable()", number={1}, repeat=3)) / {1})
"""
_FIRST_STEP = """
import time, torch, frugalconv as fc
layer, input = fc.nn.{}Conv2d(64, 64, 3), torch.randn(8, 64, 16, 16, requires_grad=True)
start = time.perf_counter()
layer(input).sum().backward()
print(time.perf_counter() - start)
"""


def make_bare_step(name: str, in_shape: tuple[int, ...], memory_format: torch.memory_format) -> measure.Task:
    model = fc.create_model(name, in_shape=in_shape).to(memory_format=memory_format)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    images, labels = torch.rand(_BATCH * _STEPS, *in_shape), torch.randint(10, (_BATCH * _STEPS,))
    batches = cycle(torch.randperm(len(labels)).split(_BATCH))

    def run_step() -> None:
        batch = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()

    return run_step


def measure_bare_seconds(names: list[str], in_shape: tuple[int, ...]) -> list[float]:
    """Return each model's step time in its faster memory format."""
    formats = (torch.contiguous_format, torch.channels_last)
    times = measure_median_seconds(
        [make_bare_step(name, in_shape, f) for name in names for f in formats], seconds_per_round=0.15
    )
    return list(map(min, times[::2], times[1::2]))


def measure_command_seconds(name: str) -> float:
    with tempfile.TemporaryDirectory() as temporary_directory:
        data, run, count = (
            Path(temporary_directory, "data.npz"),
            Path(temporary_directory, "run"),
            _BATCH * _STEPS,
        )
        images, labels = (
            np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8),
            np.arange(count) % 10,
        )
        np.savez(
            data,
            train_images=images,
            train_labels=labels,
            test_images=255 - images[:99],
            test_labels=labels[:99],
        )
        options = f"--model {name} --epochs 3 --device cpu --threads {torch.get_num_threads()}".split()
        command = [sys.executable, "-m", "frugalconv", "train", "--data", data, "--out", run, *options]
        subprocess.run(command, check=True, capture_output=True)
        rows = csv.DictReader((run / "history.csv").read_text().splitlines())
        return statistics.median(float(row["seconds"]) for row in rows) / _STEPS


def report_training(_: str) -> None:
    table.print_header(f"A training step at batch {_BATCH}", "step", "ms", "beside", "ms", "ratio")
    for in_shape in ((3, 32, 32), (1, 28, 28)):
        relu, compound = measure_bare_seconds(["lenet_relu", "lenet_compound"], in_shape)
        cells = table.format_milliseconds(compound), "lenet_relu", table.format_milliseconds(relu)
        table.print_row(
            f"lenet_compound {'x'.join(map(str, in_shape))}",
            *cells,
            table.format_ratio(compound / relu, LENET_TARGET),
        )
    # Interleaved, since the machine's speed drifts. Both are whole epochs in a new process.
    bare_loop = [sys.executable, "-c", _BARE_EPOCHS.format(torch.get_num_threads(), _STEPS)]
    timings = [
        (measure_command_seconds("lenet_compound"), float(subprocess.check_output(bare_loop)))
        for _ in range(7)
    ]
    command, bare = map(statistics.median, zip(*timings, strict=True))
    cells = table.format_milliseconds(command), "a bare loop", table.format_milliseconds(bare)
    table.print_row("frugalconv train", *cells, table.format_ratio(command / bare, COMMAND_TARGET))

    table.print_header(
        "A layer's first step in a new process, in seconds", "layer", "compiling", "from the cache"
    )
    for kind in ("MinPlusMax", "Compound", "Parallel"):
        with tempfile.TemporaryDirectory() as cache:
            command_line, environment = (
                [sys.executable, "-c", _FIRST_STEP.format(kind)],
                os.environ | {"NUMBA_CACHE_DIR": cache},
            )
            seconds = [float(subprocess.check_output(command_line, env=environment)) for _ in range(2)]
        table.print_row(kind, *(table.format_ratio(value, FIRST_STEP_TARGET) for value in seconds))
