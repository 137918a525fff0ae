"""`fc.evaluate`: computes a stored run's metrics on its test split or on other data."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from frugalconv.data import Data, DatasetSplits, Split, build_label_mapping, remap_class_indices
from frugalconv.deploy.quantization import measure_saturation
from frugalconv.errors import UsageError
from frugalconv.inference.loading import load_run
from frugalconv.inference.quantization import parse_int16_precision, quantize_model_int16
from frugalconv.inference.run_data import RunData
from frugalconv.tasks import Task
from frugalconv.training.distributed import init_distributed
from frugalconv.training.evaluator import evaluate_split


def evaluate(
    run: str | Path,
    data: Data = None,
    *,
    model: nn.Module | None = None,
    precision: str | None = None,
    device: str | torch.device = "auto",
) -> dict[str, Any]:
    """Evaluate a stored run on a test split. It writes no files.

    Args:
        run: A run directory, or the `Run` that `fc.train` returned.
        data: A dataset name, path or Dataset. Default: the data that the run was trained on. Samples and
            groups that the run was trained or validated on are excluded, to prevent data leakage.
        model: For a run of a custom `nn.Module`, an instance to load the weights into.
        precision: `"fp32"` (the default), or `"int16"` to quantize the tropical layers. int16 is calibrated
            on training samples and runs on the CPU.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.

    Returns:
        `{"test": metrics}`, as in metrics.json. With int16, the metrics include `saturated_fraction`.
    """
    is_int16 = parse_int16_precision(precision)
    context = init_distributed("cpu" if is_int16 else device)
    _, task, model = load_run(run, model, context.device)
    run_data = RunData(run, data)
    dataset = run_data.select_test_data()
    task.has_legacy_metrics &= run_data.has_same_fingerprint
    if is_int16:
        calibration_source = run_data if run_data.has_training_split else RunData(run, None)
        model, _ = quantize_model_int16(task, model, calibration_source.select_calibration_data())
    test_split = _read_test_split(task, dataset)
    with measure_saturation(model) as get_saturated_fraction:
        metrics = task.compute_metrics(evaluate_split(context, task, model, test_split))
    if is_int16:
        metrics["saturated_fraction"] = get_saturated_fraction()
    return {"test": metrics}


def _read_test_split(task: Task, dataset: DatasetSplits) -> Split:
    """Read the test split, with its targets mapped to the run's class indices."""
    if dataset.kind == "arrays" and dataset.full_scale != task.input_spec.full_scale:
        raise UsageError(
            f"{dataset.source} has a full scale of {dataset.full_scale:g}, but the run was trained "
            f"on {task.input_spec.full_scale:g}: save it with the value range of the training data"
        )
    if dataset.kind == "audio":
        paths = dataset.splits["test"].samples
        task.input_spec.warn_if_truncated(paths[np.arange(len(paths))])
    split = task.read_split(dataset, "test")
    if dataset.task == "classify" and dataset.kind == "tensors":
        return remap_class_indices(split, dataset.classes, task.classes)
    if dataset.task == "classify":
        targets = split.targets[np.arange(len(split.targets))]
        mapping = build_label_mapping(dataset.source, dataset.labels, np.unique(targets), task.labels)
        return Split(split.samples, mapping[targets])
    if dataset.kind == "tensors" and len(dataset.labels) > len(task.labels):
        raise UsageError(f"the Dataset has {len(dataset.labels)} classes, but the run has {len(task.labels)}")
    return split
