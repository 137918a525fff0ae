"""Each command from start to end in a new process, on small and large data sets."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import table

_SAMPLE_COUNTS = {"few": 500, "many": 50_000}
_COMMANDS = [
    "--help",
    "models",
    "profile resnet34_compound --in-shape 3x200x300",
    *(
        line.format(name)
        for name in _SAMPLE_COUNTS
        for line in (
            "train --model lenet_compound --data {0}.npz --epochs 1 --out run-{0}",
            "eval run-{0}",
            "eval run-{0} --precision int16",
            "predict run-{0} {0}",
        )
    ),
    "compare --models lenet_relu,lenet_compound --data few.npz --epochs 1 --seeds 2",
    *(
        f"compare --models lenet_relu,lenet_compound --data many.npz --epochs 3 --seeds 2 --jobs {jobs} "
        f"--out jobs-{jobs}"
        for jobs in (1, 2)
    ),
    "export run-few --out model.onnx",
    "export run-few --out model.safetensors --precision int16",
]


def _make_data(directory: Path) -> None:
    """Write each data set, with a test split of a tenth of its size that is also saved as PNG files."""
    for name, count in _SAMPLE_COUNTS.items():
        images, labels = (
            np.random.default_rng(0).integers(0, 256, (count, 24, 30), np.uint8),
            np.arange(count) % 5,
        )
        test = {"test_images": 255 - images[: count // 10], "test_labels": labels[: count // 10]}
        np.savez(directory / f"{name}.npz", train_images=images, train_labels=labels, **test)
        (directory / name).mkdir()
        for index, image in enumerate(test["test_images"]):
            Image.fromarray(image).save(directory / name / f"{index}.png")


def _measure_process(arguments: list[str], directory: str) -> tuple[float, float]:
    started, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.Popen([sys.executable, *arguments], cwd=directory, env=environment, **quiet)
    # Sampled, since the kernel's own figure for a child starts from its parent's.
    status, peak = Path(f"/proc/{process.pid}/status"), 0
    while process.poll() is None:
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status.read_text()))])
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, peak / 1024


def report_commands(_: str) -> None:
    table.print_header("Whole commands", "command", "seconds", "÷ importing torch", "peak MiB")
    with tempfile.TemporaryDirectory() as directory:
        _make_data(Path(directory))
        import_cost = min(_measure_process(["-c", "import torch"], directory) for _ in range(3))
        lines = {
            "import torch": ["-c", "import torch"],
            "import frugalconv.nn": ["-c", "import frugalconv.nn"],
        }
        for title, arguments in (
            lines | {line: ["-m", "frugalconv", *line.split()] for line in _COMMANDS}
        ).items():
            seconds, megabytes = _measure_process(arguments, directory)
            table.print_row(title, f"{seconds:.1f}", f"{seconds / import_cost[0]:.1f}", f"{megabytes:.0f}")
