"""Decodes .npy, .npz and .ts files for `fc.predict`, in the layout and value range of the training data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frugalconv.data import Array, Samples, get_suffix, iterate_chunks
from frugalconv.data.formats import arrays, ts
from frugalconv.data.formats.axes import match_input_axes
from frugalconv.data.lazy_array import read_all_rows
from frugalconv.data.sources.npz_archives import read_unlabeled_samples
from frugalconv.errors import UsageError
from frugalconv.runs.config import RunConfig
from frugalconv.tasks import Task

ARRAY_SUFFIXES = {".npy", ".npz", ts.SUFFIX}


def read_array_batches(
    task: Task, config: RunConfig, path: Path
) -> Iterator[tuple[list[dict[str, Any]], Array]]:
    """Yield chunks of samples, each with the `line` or `index` of its samples unless there is only one."""
    schema, may_resize = config.data_schema, bool(task.recipe.size)
    if get_suffix(path) == ts.SUFFIX:
        file = ts.read_series(path, require_labels=False)
        samples, line_numbers = ts.stack_series(file, schema.padded_length), file.line_numbers
        locations: Iterator[dict[str, int]] = ({"line": number} for number in line_numbers)
    else:
        arrays.check_sample_array(array := read_unlabeled_samples(path), str(path))
        axes = match_input_axes(str(path), array.shape, task.input_spec.sample_shape, schema.axes, may_resize)
        if axes.startswith("N"):
            locations = ({"index": index} for index in range(len(array)))
        else:
            array, axes, locations = read_all_rows(array)[None], f"N{axes}", iter([{}])
        samples = arrays.to_channels_first(array, axes, str(path))
    _check_value_range(samples, path, config)
    for chunk in iterate_chunks(task.input_spec.resize_samples(path, samples, may_resize)):
        yield [{"input": str(path), **next(locations)} for _ in chunk], chunk


def _check_value_range(samples: Samples, path: Path, config: RunConfig) -> None:
    """Reject only a clear mismatch of scale: a few valid samples can be integer-valued, dark or all zero."""
    file_scale, training_scale = (
        arrays.infer_full_scale(str(path), {"": samples}),
        config.preprocessing.full_scale,
    )
    min_value, max_value = arrays.compute_value_range(samples)
    training_abs_max = max(map(abs, config.sample_range or [0]))
    is_rescaled = samples.dtype.kind == "f" and file_scale == 1 and training_scale > 1 and max_value > 0
    is_too_large = file_scale > 1 and max(max_value, -min_value) > max(training_scale, 2 * training_abs_max)
    if is_rescaled or is_too_large:
        raise UsageError(
            f"{path} has values from {min_value:g} to {max_value:g}, which does not match the training data "
            f"(full scale {training_scale:g}): save it with the same value range"
        )
