"""Preparing CIFAR-sized batches, beside a training step and beside torchvision's DataLoader."""

import tempfile
import timeit
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from benchmarks import table
from benchmarks.cases import INPUT_PERCENT_TARGET, INPUT_SPEED_TARGET
from benchmarks.rivals import make_training_step
from frugalconv.cost import measure_median_seconds
from frugalconv.tasks import Task, create_task
from frugalconv.training.arguments import parse_train_arguments
from frugalconv.training.distributed import init_distributed
from frugalconv.training.preparation import PreparedData, build_run_config, prepare_data, prepare_model

_SAMPLES = 20_000


class PerImageDataset(torch.utils.data.Dataset):
    """Transforms one image at a time, as torchvision's CIFAR10 does."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = images
        augment = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), index % 10


def report_inputs(_: str) -> None:
    title = "A batch of resnet18's input, cropped, flipped and standardised"
    table.print_header(title, "batch", "ms", "step, ms", "% of a step", "DataLoader, ms", "times as fast")
    images = np.random.default_rng(0).integers(0, 256, (_SAMPLES, 32, 32, 3), np.uint8)
    with tempfile.TemporaryDirectory() as temporary_directory:
        np.savez(
            path := Path(temporary_directory, "data.npz"),
            train_images=images,
            train_labels=np.arange(_SAMPLES) % 10,
        )
        arguments, context = parse_train_arguments("resnet18", path, flip=True), init_distributed("cpu")
        data = prepare_data(arguments, context)
        model, model_config = prepare_model(arguments, data, context)
        task = create_task(build_run_config(arguments, data, model, model_config, context.device))
    for size in (32, 128):
        _print_batch_row(task, data, model, images, size)


def _print_batch_row(
    task: Task, data: PreparedData, model: torch.nn.Module, images: np.ndarray, size: int
) -> None:
    split = data.splits["train"]

    def prepare_batch() -> torch.Tensor:
        indices = np.random.randint(len(split.samples), size=size)
        batch = task.copy_batch_to_device(
            *task.read_host_batch(split, indices, augment=True), torch.device("cpu")
        )
        return task.prepare_batch(*batch, augment=True)[0]

    step = make_training_step(model.to(memory_format=torch.channels_last), prepare_batch())
    ours, step_seconds = measure_median_seconds([prepare_batch, step], seconds_per_round=0.3)
    loaders = [
        torch.utils.data.DataLoader(PerImageDataset(images), size, shuffle=True, num_workers=workers)
        for workers in (0, torch.get_num_threads())
    ]
    baseline_seconds = min(
        timeit.timeit(partial(deque, loader, 0), number=1) / len(loader) for loader in loaders
    )
    table.print_row(
        str(size),
        *map(table.format_milliseconds, (ours, step_seconds)),
        table.format_ratio(100 * ours / step_seconds, INPUT_PERCENT_TARGET),
        table.format_milliseconds(baseline_seconds),
        table.format_ratio(baseline_seconds / ours, INPUT_SPEED_TARGET, at_least=True),
    )
