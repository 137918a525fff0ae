"""Quantizes a stored run's model to int16, for evaluation and export."""

from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from frugalconv.data import DatasetSplits
from frugalconv.deploy.optimization import OptimizedModel, optimize
from frugalconv.errors import UsageError
from frugalconv.tasks import Task
from frugalconv.tasks.base import get_evenly_spaced_indices

_MAX_CALIBRATION_SAMPLES = 512


def parse_int16_precision(precision: str | None) -> bool:
    """Raise `UsageError` unless `precision` is None, fp32 or int16."""
    if str(precision).lower() not in ("none", "fp32", "float32", "32", "int16"):
        raise UsageError(f"precision must be fp32 or int16 for a stored run, got {precision!r}")
    return str(precision).lower() == "int16"


def quantize_model_int16(
    task: Task, model: nn.Module, dataset: DatasetSplits
) -> tuple[OptimizedModel, Tensor]:
    """Calibrate on the training split. Return the quantized model and one preprocessed sample."""
    split = dataset.splits["train"]
    split = split.select_rows(get_evenly_spaced_indices(len(split.samples), _MAX_CALIBRATION_SAMPLES))
    split = task.read_split(replace(dataset, splits={"train": split}), "train")
    # Reading can multiply the samples: super-resolution cuts each image into patches.
    indices = get_evenly_spaced_indices(len(split.samples), _MAX_CALIBRATION_SAMPLES)
    batch_size = task.evaluation_batch_size
    batches = (
        task.load_evaluation_batch(split, batch_indices, torch.device("cpu"))[0]
        for batch_indices in np.split(indices, range(batch_size, len(indices), batch_size))
    )
    first_batch = next(batches)
    return optimize(model, first_batch, "int16", chain([first_batch], batches)), first_batch[:1]
