"""`fc.predict`: applies a stored run's preprocessing and model to files."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from frugalconv.data import PREDICTIONS_MARKER
from frugalconv.data.formats import images
from frugalconv.errors import UsageError
from frugalconv.inference.input_files import Batch, Inputs, find_input_files, read_classifier_batches
from frugalconv.inference.loading import load_run
from frugalconv.tasks import Task
from frugalconv.tasks.base import get_model_device, get_output_heads
from frugalconv.tasks.segmentation import SegmentationTask
from frugalconv.tasks.super_resolution import SuperResolutionTask
from frugalconv.training.distributed import resolve_device
from frugalconv.utils.files import generate_numbered_paths, write_atomically

Prediction = dict[str, Any]


def predict(
    run: str | Path,
    inputs: Inputs,
    *,
    out: str | Path | None = None,
    model: nn.Module | None = None,
    device: str | torch.device = "auto",
) -> list[Prediction]:
    """Apply a stored run's preprocessing and model to files.

    Args:
        run: A run directory, or the `Run` that `fc.train` returned.
        inputs: One or more files or directories of images, audio, CSV rows or NumPy arrays.
        out: The directory for segmentation masks or upscaled images. Default: a new one in predictions/.
            Existing files are never overwritten.
        model: For a run of a custom `nn.Module`, an instance to load the weights into.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.

    Returns:
        One dict for each sample, with the `input` path. A classifier adds `label`, `probability`,
        `probabilities` by class, and the `line` of a CSV row or the `index` in an array. Segmentation and
        super-resolution add `output`, the path of the PNG file.
    """
    return list(iterate_predictions(run, inputs, out, model, device))


@torch.no_grad()
def iterate_predictions(
    run: str | Path,
    inputs: Inputs,
    out: str | Path | None,
    model: nn.Module | None,
    device: str | torch.device,
) -> Iterator[Prediction]:
    """Like `predict`, but yield each prediction as soon as it is computed."""
    config, task, model = load_run(run, model, resolve_device(device))
    if isinstance(task, SegmentationTask | SuperResolutionTask):
        if out is None:
            paths = generate_numbered_paths(Path("predictions", Path(run).resolve().name))
            out = next(path for path in paths if not path.exists())
        yield from _predict_images(task, model, inputs, Path(out).expanduser())
    elif out is None:
        yield from _predict_labels(task, model, read_classifier_batches(task, config, inputs))
    else:
        raise UsageError(f"out={str(out)!r} is for masks and upscaled images, but the run is a classifier")


def _predict_labels(task: Task, model: nn.Module, batches: Iterable[Batch]) -> Iterator[Prediction]:
    for locations, samples in batches:
        for start in range(0, len(samples), task.evaluation_batch_size):
            indices = slice(start, start + task.evaluation_batch_size)
            output = model(task.preprocessing(samples[indices], get_model_device(model)))
            probabilities = get_output_heads(output)[0].float().softmax(1)
            rows, class_indices = probabilities.tolist(), probabilities.argmax(1).tolist()
            for location, row, class_index in zip(locations[indices], rows, class_indices, strict=True):
                if not np.isfinite(row[class_index]):
                    raise UsageError(
                        f"the model's output is NaN for {location['input']}: check that its value range "
                        "matches the training data"
                    )
                yield location | {
                    "label": task.classes[class_index],
                    "probability": row[class_index],
                    "probabilities": dict(zip(task.classes, row, strict=True)),
                }


def _predict_images(
    task: SegmentationTask | SuperResolutionTask, model: nn.Module, inputs: Inputs, output_directory: Path
) -> Iterator[Prediction]:
    files = find_input_files(inputs, images.SUFFIXES)
    output_paths = _assign_output_paths(output_directory, files.values())
    for input_path, output_path in zip(files, output_paths, strict=True):
        image = task.predict_image(model, input_path)
        if not output_directory.exists():
            output_directory.mkdir(parents=True)
            (output_directory / PREDICTIONS_MARKER).touch()
        output_path.parent.mkdir(parents=True, exist_ok=True)
        image.save(buffer := BytesIO(), "PNG", compress_level=3)
        write_atomically(output_path, buffer.getvalue())
        yield {"input": str(input_path), "output": str(output_path)}


def _assign_output_paths(output_directory: Path, relative_paths: Iterable[Path]) -> list[Path]:
    """Return a distinct PNG path for each input, numbered if stems collide. None of them may exist."""
    assigned: dict[str, Path] = {}  # By case-folded path: some file systems are case-insensitive.
    for relative_path in relative_paths:
        candidates = generate_numbered_paths(relative_path.with_name(relative_path.stem), ".png")
        unused_path = next(path for path in candidates if str(path).casefold() not in assigned)
        output_path = output_directory / unused_path
        if output_path.exists():
            raise UsageError(f"{output_path} already exists and would be overwritten: choose another --out")
        assigned[str(unused_path).casefold()] = output_path
    return list(assigned.values())
