"""Directories with a file for each array: IDX files, X_train.txt with y_train.txt, and UCI HAR."""

import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frugalconv.data.formats import idx, npz, text_arrays
from frugalconv.data.lazy_array import Array, LazyArray, Samples, concatenate_chunks, iterate_chunks
from frugalconv.data.manifest import UNSPLIT
from frugalconv.data.paths import SPLIT_ALIASES, PathParts, get_suffix, warn_skipped_files
from frugalconv.data.sources.array_names import ArrayName, parse_array_name
from frugalconv.errors import UsageError

INERTIAL_CHANNELS = [f"{name}_{axis}" for name in ("body_acc", "body_gyro", "total_acc") for axis in "xyz"]

_IDX_NAME_PATTERN = re.compile(r"(train|val|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?$", re.I)
_SIGNAL_DIRECTORY = "Inertial Signals"
_MAX_IDX_DEPTH = 2  # torchvision stores its downloads in NAME/raw/.

_log = logging.getLogger("frugalconv")


class ArrayFiles(NamedTuple):
    arrays: dict[ArrayName, Samples]
    axes: str | None  # If the layout of the files defines it.
    class_names: dict[str, str]


def read_idx_arrays(root: Path, files: list[PathParts]) -> dict[ArrayName, Samples]:
    """Read the IDX files that are nearest to `root`. Return an empty dict if there are none."""
    matches = {
        parts: match
        for parts in files
        if len(parts) <= _MAX_IDX_DEPTH + 1 and (match := _IDX_NAME_PATTERN.search(parts[-1]))
    }
    min_length, candidates = min(map(len, matches), default=0), defaultdict(list)
    for parts, match in matches.items():
        if len(parts) == min_length:
            candidates[match[1].lower().replace("t10k", "test"), match[2].lower()].append(
                root.joinpath(*parts)
            )
    for paths in candidates.values():
        # A gzipped or renamed copy in the same directory is not ambiguous.
        if len({(path.parent, _IDX_NAME_PATTERN.sub("", path.name)) for path in paths}) > 1:
            raise UsageError(f"both {paths[0]} and {paths[-1]} match: pass a directory with one dataset")
    arrays = {}
    for split in sorted({split for split, _ in candidates}):
        for role, name in (("samples", "images"), ("labels", "labels")):
            if (split, name) not in candidates:
                raise UsageError(f"{root} has no IDX file of {split} {name}; a split needs both files")
            arrays[ArrayName(split, role)] = idx.read_array(candidates[split, name][0])
    if arrays:
        skipped_files = [parts for parts in files if parts not in matches or len(parts) > min_length]
        warn_skipped_files(root, skipped_files, "not an IDX file of the dataset")
    return arrays


def read_array_files(root: Path, files: list[PathParts]) -> ArrayFiles | None:
    """Read X_train, y_train and so on. In UCI HAR, the inertial signals replace the features in X."""
    if not (paths := _find_array_files(root, files)):
        return None
    has_signals = any((path.parent / _SIGNAL_DIRECTORY).is_dir() for path in paths.values())
    names_path = _get_dataset_directory(next(iter(paths.values()))) / "activity_labels.txt"
    arrays, used_paths = {}, {names_path}
    for name, path in paths.items():
        if has_signals and name.role == "samples":
            directory = path.parent / _SIGNAL_DIRECTORY
            channel_paths = [directory / f"{channel}_{name.split}.txt" for channel in INERTIAL_CHANNELS]
            arrays[name] = _read_channels(channel_paths)
            used_paths.update(channel_paths)
        else:
            read_text = text_arrays.read_matrix if name.role == "samples" else text_arrays.read_vector
            arrays[name] = npz.read_npy(path) if get_suffix(path) == ".npy" else read_text(path)
            used_paths.add(path)
    reason = "not named like X_train, y_train or subject_train"
    if has_signals:
        _log.info("channels: %s", ", ".join(INERTIAL_CHANNELS))
        reason = f"the samples are those in {_SIGNAL_DIRECTORY}/"
    warn_skipped_files(root, [parts for parts in files if root.joinpath(*parts) not in used_paths], reason)
    class_names = _read_class_names(names_path) if names_path.is_file() else {}
    return ArrayFiles(arrays, "NCL" if has_signals else None, class_names)


def _find_array_files(root: Path, files: list[PathParts]) -> dict[ArrayName, Path]:
    """Return the .txt and .npy files named like X_train, y_train and subject_train, if there is an X file."""
    names = {
        parts: name
        for parts in files
        if get_suffix(parts[-1]) in (".txt", ".npy") and (name := parse_array_name(parts[-1][:-4]))
        # Beside image files, train_images.txt is a list of paths.
        if name.split != UNSPLIT and not re.search(r"images.*\.txt", parts[-1], re.I)
    }
    if not any(name.role == "samples" for name in names.values()):
        return {}
    paths: dict[ArrayName, Path] = {}
    for parts, name in names.items():
        if (duplicate := paths.setdefault(name, path := root.joinpath(*parts))) != path:
            raise UsageError(f"both {duplicate} and {path} match: pass a directory with one dataset")
    first_path = next(iter(paths.values()))
    for (split, _), path in paths.items():
        if _get_dataset_directory(path) != _get_dataset_directory(first_path):
            raise UsageError(f"{first_path} and {path} are in different datasets: pass a directory with one")
        for role, letter in (("samples", "X"), ("labels", "y")):
            if (split, role) not in paths:
                raise UsageError(
                    f"{path} has no file of {role} beside it, such as {letter}_{split}{path.suffix}"
                )
    return paths


def _read_class_names(path: Path) -> dict[str, str]:
    names = {}
    for line_number, line in text_arrays.iterate_lines(path):
        if len(fields := line.split(maxsplit=1)) != 2 or fields[0] in names:
            raise UsageError(f"{path}, line {line_number}: expected a unique label, a space and a class name")
        names[fields[0]] = fields[1]
    return names


def _get_dataset_directory(path: Path) -> Path:
    name = parse_array_name(path.stem)
    is_in_split_directory = name and SPLIT_ALIASES.get(path.parent.name.lower()) == name.split
    return path.parent.parent if is_in_split_directory else path.parent


def _read_channels(paths: list[Path]) -> Samples:
    """Stack a matrix of shape (N, L) from each of `paths` to (N, C, L)."""
    channels: list[Samples] = []
    for path in paths:
        if not path.is_file():
            raise UsageError(f"{path} is missing: UCI HAR has {len(INERTIAL_CHANNELS)} signals in each split")
        channels.append(text_arrays.read_matrix(path))
        if (shape := channels[-1].shape) != channels[0].shape:
            raise UsageError(f"{path} has shape {shape}, but the first channel has {channels[0].shape}")

    def read_rows(indices: Array) -> Array:
        return np.stack([channel[indices] for channel in channels], 1)

    return concatenate_chunks(iterate_chunks(LazyArray(len(channels[0]), read_rows)))
