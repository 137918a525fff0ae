"""Manifests of sample and label arrays: .npz archives and directories of IDX files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from frugalconv.data.formats import idx, npz, ts
from frugalconv.data.formats.arrays import to_channels_first
from frugalconv.data.lazy_array import Array, Samples, read_all_rows
from frugalconv.data.manifest import UNSPLIT, DatasetManifest, Split
from frugalconv.data.paths import SPLIT_ALIASES, tokenize_name
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.time_series import build_series_manifest, find_series_files
from frugalconv.errors import UsageError

ArraysBySplit = dict[str, tuple[Samples, Samples]]  # Channels-last samples, and labels.

_IDX_NAME_PATTERN = re.compile(r"(train|val|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?$", re.I)


def build_array_file_manifest(path: Path, schema: DataSchema) -> DatasetManifest:
    """Build the manifest of a .ts file or an .npz archive."""
    if path.suffix.lower() == ts.SUFFIX:
        return build_series_manifest({UNSPLIT: path}, schema)
    return build_array_manifest(path, read_npz_splits(path), schema)


def detect_array_directory(root: Path, schema: DataSchema) -> DatasetManifest | None:
    """Return the manifest of the IDX or .ts files in `root`, or None if there are none."""
    if arrays := read_idx_splits(root):
        return build_array_manifest(root, arrays, schema)
    if files := find_series_files(sorted(root.glob("[!.]*"))):
        return build_series_manifest(files, schema)
    return None


def build_array_manifest(
    source: object, arrays: ArraysBySplit, schema: DataSchema, class_names: Mapping[str, str] | None = None
) -> DatasetManifest:
    splits = {}
    for split, (samples, labels) in arrays.items():
        splits[split] = Split(
            to_channels_first(samples, f"{source}: {split} images"),
            _read_labels(labels, f"{source}: {split} labels"),
        )
        if len(samples) != len(labels):
            raise UsageError(f"{source} has {len(samples)} {split} images but {len(labels)} labels")
    return DatasetManifest("arrays", splits, class_names or {}, schema=schema)


def _read_labels(stored: Samples, source: str) -> Array:
    """Validate `stored`, and return it as a vector of int64 or str."""
    if stored.shape[1:] not in ((), (1,)) or not stored.shape:
        raise UsageError(
            f"{source} must have shape (N,) or (N, 1), got {stored.shape}; for one-hot labels save "
            "labels.argmax(1)"
        )
    labels = read_all_rows(stored).ravel()
    if labels.dtype.kind in "SU":
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels == np.floor(labels))).all():
        raise UsageError(f"{source} must be integers or text; got other values of dtype {labels.dtype}")
    return labels.astype(np.int64)


def read_npz_splits(path: Path) -> ArraysBySplit:
    keys = npz.list_members(path).keys()
    splits = [split for split in ("train", "val", "test") if {f"{split}_images", f"{split}_labels"} & keys]
    for key in keys:  # A split with a misspelled key must not be dropped silently.
        if splits and {SPLIT_ALIASES.get(word) for word in tokenize_name(key)} - {None, "train", *splits}:
            raise UsageError(f"{path} has {key}, which is not one of {npz.KEY_PATTERN}: rename or remove it")
    return {
        split: (npz.read_member(path, f"{split}_images"), npz.read_member(path, f"{split}_labels"))
        for split in splits or ["train"]
    }


def read_idx_splits(directory: Path) -> ArraysBySplit:
    """Return an empty dict if `directory` has no IDX files."""
    files = _find_idx_files(directory)
    arrays = {}
    for split in sorted({split for split, _ in files}):
        for role in ("images", "labels"):
            if (split, role) not in files:
                raise UsageError(f"{directory} has no IDX file of {split} {role}; a split needs both files")
        arrays[split] = idx.read_array(files[split, "images"]), idx.read_array(files[split, "labels"])
    return arrays


def _find_idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """Search `directory`, or else up to two levels below it, where torchvision stores its downloads."""
    for pattern in ("*", "*/*", "*/*/*"):
        candidates = defaultdict(list)
        for path in sorted(directory.glob(pattern)):
            match = _IDX_NAME_PATTERN.search(path.name)
            if match and not path.name.startswith(".") and path.is_file():
                candidates[match[1].lower().replace("t10k", "test"), match[2].lower()].append(path)
        for paths in candidates.values():
            # A gzipped or renamed copy in the same directory is not ambiguous.
            if len({(path.parent, _IDX_NAME_PATTERN.sub("", path.name)) for path in paths}) > 1:
                raise UsageError(f"both {paths[0]} and {paths[-1]} match: pass a directory with one dataset")
        if candidates:
            return {key: paths[0] for key, paths in candidates.items()}
    return {}
