"""Finds the input files of `fc.predict`, and decodes them into batches for a classifier."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from frugalconv.data import Array, DataSchema, get_suffix, list_files, map_in_threads
from frugalconv.data.formats import audio, images, tables
from frugalconv.data.lazy_array import read_all_rows
from frugalconv.data.sources.listing import MEDIA_SUFFIXES, DirectoryListing
from frugalconv.data.sources.manifest_files import list_manifest_paths, open_manifest_file
from frugalconv.data.sources.tables import read_unlabeled_samples
from frugalconv.errors import UsageError
from frugalconv.inference.array_inputs import ARRAY_SUFFIXES, read_array_batches
from frugalconv.runs.config import RunConfig
from frugalconv.tasks import Task

Inputs = str | Path | Iterable[str | Path]
# The location of each sample ("input", and "line" or "index"), and the samples before preprocessing.
Batch = tuple[list[dict[str, Any]], Array]


def find_input_files(inputs: Inputs, *suffix_groups: set[str]) -> dict[Path, Path]:
    """Map each file to its path relative to the directory in `inputs`, or to its name if passed directly.

    A directory contributes the files of the first of `suffix_groups` that it contains. If that first group
    is of images or audio, a CSV manifest contributes the files that it lists.
    """
    files: dict[Path, Path] = {}
    for input_path in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        if not isinstance(input_path, str | os.PathLike):
            raise UsageError(
                f"inputs must be files or directories, got {type(input_path).__name__}: for tensors, call "
                "the model that fc.load(run) returns"
            )
        path = Path(input_path).expanduser()
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        if path.is_dir():
            files |= {path / relative: relative for relative in _list_matching_files(path, suffix_groups)}
        elif suffix_groups[0] <= MEDIA_SUFFIXES and (
            table := open_manifest_file(path.absolute(), "classify", DataSchema())
        ):
            files |= {listed: Path(listed.name) for listed in map(Path, list_manifest_paths(table))}
        else:
            files[path] = Path(path.name)
    return files


def _list_matching_files(directory: Path, suffix_groups: Sequence[set[str]]) -> list[Path]:
    listing = DirectoryListing(directory, list_files(directory))
    listing.exclude_auxiliary_files(keep_report_directories=True)
    for suffixes in suffix_groups:
        matches = listing.select_tables() if suffixes == tables.SUFFIXES else listing.select_files(suffixes)
        if matches:
            listing.mark_used(map(listing.get_path, matches))
            listing.report_skipped_files("not of the type of the other inputs")
            return [Path(*parts) for parts in matches]
    accepted = " ".join(sorted(set().union(*suffix_groups)))
    raise UsageError(f"{directory} has no files of a type that this run accepts: {accepted}")


def read_classifier_batches(task: Task, config: RunConfig, inputs: Inputs) -> Iterator[Batch]:
    if task.input_spec.sample_rate:
        preferred_suffixes = audio.SUFFIXES
    elif len(task.input_spec.in_shape) == 3:
        preferred_suffixes = images.SUFFIXES
    else:
        preferred_suffixes = tables.SUFFIXES
    for file_suffix, paths in groupby(
        find_input_files(inputs, preferred_suffixes, ARRAY_SUFFIXES), get_suffix
    ):
        if file_suffix in (*tables.SUFFIXES, ".txt"):
            for path in paths:
                yield from _read_csv_batches(task, config, path)
        elif file_suffix in ARRAY_SUFFIXES:
            for path in paths:
                yield from read_array_batches(task, config, path)
        else:
            yield from _read_media_batches(task, config, list(paths), is_audio=file_suffix in audio.SUFFIXES)


def _read_media_batches(task: Task, config: RunConfig, paths: list[Path], is_audio: bool) -> Iterator[Batch]:
    """Decode image or audio files, each of which is one sample."""
    if not is_audio and config.sample_range:
        min_value, max_value = config.sample_range
        if not 0 <= min_value <= max_value <= task.input_spec.full_scale:
            raise UsageError(
                f"the run was trained on arrays of values from {min_value:.3g} to {max_value:.3g}, which are "
                f"not pixels: preprocess {paths[0]} in the same way, and save it as .npy"
            )
    if is_audio:
        task.input_spec.warn_if_truncated(np.array(paths))
    decode_file = task.input_spec.read_audio if is_audio else task.input_spec.read_image
    for start in range(0, len(paths), task.evaluation_batch_size):
        batch_paths = np.array(paths[start : start + task.evaluation_batch_size])
        samples = np.stack(list(map_in_threads(decode_file, batch_paths)))
        yield [{"input": str(path)} for path in batch_paths], samples


def _read_csv_batches(task: Task, config: RunConfig, path: Path) -> Iterator[Batch]:
    if task.input_spec.sample_rate:
        raise UsageError(f"{path} is a table, but the run was not trained on rows of numbers")
    in_shape = task.input_spec.in_shape
    for line_numbers, samples in read_unlabeled_samples(path, config.data_schema, in_shape, config.labels):
        samples = read_all_rows(task.input_spec.resize_samples(path, samples, bool(task.recipe.size)))
        yield [{"input": str(path), "line": line} for line in line_numbers.tolist()], samples
