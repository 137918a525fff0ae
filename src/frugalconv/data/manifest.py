"""The samples and raw labels of a source, before label encoding and file decoding."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from frugalconv.data.lazy_array import Array, Samples, select_samples
from frugalconv.data.schema import DataSchema
from frugalconv.errors import UsageError

SampleKind = Literal["arrays", "tables", "tensors", "images", "audio"]

UNSPLIT = "all"  # The only split of a source without splits. All of it is used for training or evaluation.


class Split(NamedTuple):
    samples: Samples  # (N, C, *size) in the stored dtype, or N file paths.
    targets: Samples  # Labels, masks or high-resolution images, or their file paths.

    def select_rows(self, indices: Array) -> "Split":
        return Split(select_samples(self.samples, indices), select_samples(self.targets, indices))


class Recording(NamedTuple):
    """The rows that a split's windows were cut from."""

    steps: Array  # (T, C)
    starts: Array  # The first row of each window.


class FileEntry(NamedTuple):
    """A sample that is a file."""

    split: str
    path: str | Path
    target: str | Path  # A label, or the path of a mask.
    group: str | None = None


@dataclass(frozen=True)
class DatasetManifest:
    kind: SampleKind
    splits: dict[str, Split]
    class_names: Mapping[str, str] = field(default_factory=dict)  # By raw label, if the source defines any.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Defaults for settings that the recipe omits.
    schema: DataSchema = field(default_factory=DataSchema)  # With the roles that the source resolved.
    # By split, a string id for each sample. Samples with the same id must stay in one split.
    groups: Mapping[str, Array] = field(default_factory=dict)
    recordings: Mapping[str, Recording] = field(default_factory=dict)  # By split, if the samples are windows.

    @property
    def dims(self) -> int:
        """The number of spatial dimensions of a sample."""
        samples = next(iter(self.splits.values())).samples
        return {"images": 2, "audio": 1}.get(self.kind) or len(samples.shape) - 2


def build_file_splits(pairs_by_split: Mapping[str, Iterable[tuple[str | Path, object]]]) -> dict[str, Split]:
    """Build each split from pairs of a sample path and its label or target path."""
    splits = {}
    for name, pairs in pairs_by_split.items():
        table = np.array([(str(path), str(target)) for path, target in pairs], object).reshape(-1, 2)
        splits[name] = Split(table[:, 0], table[:, 1])
    return splits


def build_file_manifest(kind: SampleKind, entries: Iterable[FileEntry], **fields: Any) -> DatasetManifest:
    """Build the splits of `entries`, and their groups if all have one. `fields` are the manifest's others."""
    entries_by_split = defaultdict(list)
    for entry in entries:
        entries_by_split[entry.split].append(entry)
    pairs, groups = {}, {}
    for split, members in entries_by_split.items():
        pairs[split] = [(entry.path, entry.target) for entry in members]
        if all(entry.group is not None for entry in members):
            groups[split] = np.array([entry.group for entry in members], object)
    return DatasetManifest(kind, build_file_splits(pairs), groups=groups, **fields)


def map_indices_to_class_names(names: Iterable[str]) -> dict[str, str]:
    return {str(index): name for index, name in enumerate(names)}


def check_splits_match(source: str, property_name: str, values_by_split: dict[str, Any]) -> None:
    if len(set(values_by_split.values())) > 1:
        values = ", ".join(f"{value} in {split}" for split, value in values_by_split.items())
        raise UsageError(f"{source}: all splits must have the same {property_name}; got {values}")
