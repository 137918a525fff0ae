"""Dataset splits with encoded labels, their fingerprint, and held-out validation and test splits."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from frugalconv.data import partition
from frugalconv.data.formats.arrays import infer_full_scale
from frugalconv.data.identity import (
    FileHashCache,
    compute_sample_hashes,
    compute_window_hashes,
    read_legacy_file_signature,
)
from frugalconv.data.labels import build_class_names, encode_labels, normalize_labels
from frugalconv.data.lazy_array import Array, iterate_chunks, read_all_rows
from frugalconv.data.manifest import DatasetManifest, Recording, SampleKind, Split, check_splits_match
from frugalconv.data.mask_labels import infer_mask_labels
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.torch_identity import compute_dataset_digest
from frugalconv.data.windows import find_overlapping_windows
from frugalconv.errors import UsageError


@dataclass(frozen=True)
class DatasetSplits:
    source: str
    task: str
    kind: SampleKind
    splits: dict[str, Split]
    labels: list[str]  # The raw label of each class.
    classes: list[str]  # The display name of each class.
    settings: Mapping[str, Any]
    schema: DataSchema
    groups: Mapping[str, Array] = field(default_factory=dict)  # By split, if the source has groups.
    file_hash_cache: FileHashCache = field(default_factory=dict, repr=False)
    recordings: Mapping[str, Recording] = field(default_factory=dict)  # By split, if the samples are windows.

    @property
    def has_files(self) -> bool:
        return self.kind in ("images", "audio")

    @cached_property
    def full_scale(self) -> float | None:
        """The scale of the training split. None for files, which can be decoded to any scale."""
        if self.has_files:
            return None
        samples = {name: split.samples for name, split in self.splits.items()}
        return self.settings.get("full_scale") or infer_full_scale(self.source, samples)

    @cached_property
    def sample_hashes(self) -> dict[str, Array]:
        """By split. It is empty for a torch Dataset, which may apply random transforms."""
        if self.kind == "tensors":
            return {}
        if self.kind == "tables" and self.schema.window:
            return {name: compute_window_hashes(split.samples) for name, split in self.splits.items()}
        cache = self.file_hash_cache
        return {name: compute_sample_hashes(split.samples, cache) for name, split in self.splits.items()}

    @cached_property
    def tensor_digests(self) -> dict[str, bytes | None]:
        """The digest of each split of a torch Dataset; None if its samples are not reproducible."""
        if self.kind != "tensors":
            return {}
        return {name: compute_dataset_digest(split) for name, split in sorted(self.splits.items())}

    def compute_fingerprint(self, schema_version: int | None = None) -> str:
        """Return an order-dependent SHA-256 of the samples, targets and groups, without their names.

        A torch Dataset's inputs are omitted for classification, so that another transform of them keeps
        the run's splits.
        """
        is_legacy = (schema_version or self.schema.version) == 1
        in_shape = next(iter(self.splits.values())).samples.shape[1:]
        digest = hashlib.sha256(repr((self.labels, in_shape)).encode())
        for name, (samples, targets) in sorted(self.splits.items()):
            digest.update(name.encode())
            if not is_legacy:
                if name in self.groups:
                    digest.update(partition.encode_by_first_occurrence(self.groups[name]).tobytes())
                if self.kind != "tensors":
                    digest.update(self.sample_hashes[name].tobytes())
                elif self.task == "segment" and (tensor_digest := self.tensor_digests[name]):
                    digest.update(tensor_digest)  # Masks may be cropped at random.
                    continue
            for array in [samples, targets] if is_legacy and self.kind != "tensors" else [targets]:
                for chunk in iterate_chunks(array):
                    if chunk.dtype != object:
                        digest.update(chunk.tobytes())
                    elif is_legacy:
                        for path in chunk:
                            digest.update(read_legacy_file_signature(path))
                    else:
                        digest.update(compute_sample_hashes(chunk, self.file_hash_cache).tobytes())
        return digest.hexdigest()

    def find_copies(self, name: str, hashes: Array) -> Array:
        """Return a mask of the samples of split `name` that are in `hashes`, or overlap a window that is."""
        is_copy = np.isin(self.sample_hashes[name], hashes)
        if name in self.recordings and self.schema.window:
            is_copy |= find_overlapping_windows(self.recordings[name], self.schema.window, hashes)
        return is_copy

    def concatenate_hashes(self) -> Array:
        """Return the hashes of all samples, in the order that the fingerprint covers."""
        return np.concatenate([hashes for _, hashes in sorted(self.sample_hashes.items())])

    def restore_file_order(self, stored_hashes: Array | None) -> "DatasetSplits | None":
        """Undo a renaming of files: return the dataset whose `concatenate_hashes` is `stored_hashes`.

        Return None if the files differ from those, or the samples are not files.
        """
        if not self.has_files or stored_hashes is None:
            return None
        selections, start = {}, 0
        for name, hashes in sorted(self.sample_hashes.items()):
            expected, start = stored_hashes[start : start + len(hashes)], start + len(hashes)
            if not np.array_equal(np.sort(expected), np.sort(hashes)):
                return None
            selections[name] = name, hashes.argsort(kind="stable")[expected.argsort(kind="stable").argsort()]
        return self.select_rows(selections) if start == len(stored_hashes) else None

    def select_rows(self, selections: Mapping[str, tuple[str, Array]]) -> "DatasetSplits":
        """Replace or add each split in `selections`, which maps its name to a source split and indices."""

        def select_values(values: Mapping[str, Array]) -> dict[str, Array]:
            return {name: array for name, array in values.items() if name not in selections} | {
                name: values[source][indices]
                for name, (source, indices) in selections.items()
                if source in values
            }

        splits = {name: self.splits[source].select_rows(rows) for name, (source, rows) in selections.items()}
        starts = select_values({name: recording.starts for name, recording in self.recordings.items()})
        recordings = {
            name: Recording(self.recordings[selections[name][0] if name in selections else name].steps, rows)
            for name, rows in starts.items()
        }
        groups = select_values(self.groups)
        dataset = replace(self, splits=self.splits | splits, groups=groups, recordings=recordings)
        if "sample_hashes" in vars(self):  # Fill the cached property, so that each sample is hashed once.
            vars(dataset)["sample_hashes"] = select_values(self.sample_hashes)
        return dataset

    def hold_out_splits(self, held_out: Mapping[Any, Mapping[str, Any]]) -> "DatasetSplits":
        """Move training samples to each split in `held_out`, which maps its name to a `HoldoutSplit`."""
        dataset = self
        for name, options in held_out.items():
            train_indices, held_out_indices = dataset._partition_training_split(name, options)
            dataset = dataset.select_rows(
                {"train": ("train", train_indices), name: ("train", held_out_indices)}
            )
        return dataset

    def _partition_training_split(self, name: str, options: Mapping[str, Any]) -> tuple[Array, Array]:
        """Return the indices that remain for training, and those of the split `name`."""
        train, fraction, seed = self.splits["train"], options["share"], options["seed"]
        sample_count = len(train.samples)
        strata = read_all_rows(train.targets) if self.task == "classify" else np.zeros(sample_count, np.int64)
        if self.schema.version == 1 or not options.get("grouped", True):
            return self._partition_samples(name, strata, fraction, seed)
        units = partition.find_units(sample_count, self.groups.get("train"), self.sample_hashes.get("train"))
        if "folds" in options:
            is_held_out = self._select_fold(units, strata, options["folds"], options["fold"], seed)
        elif units.max() + 1 < sample_count:
            is_held_out = partition.select_held_out(units, strata, fraction, seed)
        else:
            train_indices, held_out_indices = self._partition_samples(name, strata, fraction, seed)
            if not len(np.setdiff1d(strata, strata[train_indices])):
                return train_indices, held_out_indices
            is_held_out = partition.restore_training_strata(np.isin(units, held_out_indices), units, strata)
        if not is_held_out.any():
            raise UsageError(
                f"cannot hold out a {name} split of {self.source}: its {self._describe_units(units)} are all "
                f"needed to train on every class. Add data, {_suggest_alternatives(name)}"
            )
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def _partition_samples(self, name: str, strata: Array, fraction: float, seed: int) -> tuple[Array, Array]:
        from sklearn.model_selection import train_test_split

        is_stratified = self.task == "classify"
        try:
            train_indices, held_out_indices = train_test_split(
                np.arange(len(strata)),
                test_size=fraction,
                stratify=strata if is_stratified else None,
                random_state=seed,
            )
        except ValueError as error:
            detail = f"the training split has {len(strata)}"
            if is_stratified:
                class_indices, counts = np.unique(strata, return_counts=True)
                detail = f"class {self.classes[class_indices[counts.argmin()]]!r} has {counts.min()} left"
            raise UsageError(
                f"{self.source} has too few samples to hold out a fraction of {fraction:g} as the {name} "
                f"split ({detail}): add samples, {_suggest_alternatives(name)}"
            ) from error
        return train_indices, held_out_indices

    def _select_fold(self, units: Array, strata: Array, fold_count: int, fold: int, seed: int) -> Array:
        """Return a mask of one fold. All folds are validated, so that an error precedes any training."""
        if units.max() + 1 < fold_count:
            raise UsageError(f"folds={fold_count}, but {self.source} has only {self._describe_units(units)}")
        folds = partition.assign_parts(units, strata, [1 / fold_count] * fold_count, seed)
        fold_counts = np.bincount(np.unique(strata * fold_count + folds) // fold_count)
        if len(confined := np.flatnonzero(fold_counts == 1)):
            raise UsageError(
                f"with folds={fold_count}, class {self.classes[confined[0]]!r} of {self.source} is in one "
                "fold, whose run could not train on it: add distinct samples or groups of it, or remove it"
            )
        return folds == fold

    def _describe_units(self, units: Array) -> str:
        return f"{units.max() + 1:,} {'group(s)' if 'train' in self.groups else 'distinct sample(s)'}"


def _suggest_alternatives(name: str) -> str:
    return "provide a val split, or --set validation_share=0" if name == "val" else "or provide a test split"


def build_dataset_splits(
    source: str,
    task: str,
    manifest: DatasetManifest,
    ignore_label: int | str | None = None,
    file_hash_cache: FileHashCache | None = None,
) -> DatasetSplits:
    """Check that the splits of `manifest` are consistent, and encode their labels."""
    splits, class_names, settings = manifest.splits, manifest.class_names, dict(manifest.settings)
    samples = {name: split.samples for name, split in splits.items()}
    if manifest.schema.mask_orientation and (task, manifest.kind) != ("segment", "images"):
        raise UsageError(f"mask_orientation is for mask files, but {source} has none")
    if manifest.kind not in ("images", "audio"):
        check_splits_match(source, "sample shape", {name: array.shape[1:] for name, array in samples.items()})

    if manifest.kind == "tensors":  # A torch Dataset's targets are already class indices.
        labels = list(class_names)
    elif task == "classify":
        raw_labels = {name: read_all_rows(split.targets) for name, split in splits.items()}
        if manifest.kind != "arrays":
            raw_labels = normalize_labels(raw_labels, manifest.schema)
        labels, targets = encode_labels(source, raw_labels)
        splits = {name: Split(samples[name], targets[name]) for name in splits}
    elif task == "segment":
        labels, manifest = infer_mask_labels(source, manifest, ignore_label)
        class_names, settings = manifest.class_names, dict(manifest.settings)
    else:
        labels = []
    classes = build_class_names(labels, class_names)
    cache = {} if file_hash_cache is None else file_hash_cache
    dataset = DatasetSplits(
        source,
        task,
        manifest.kind,
        splits,
        labels,
        classes,
        settings,
        manifest.schema,
        manifest.groups,
        cache,
        manifest.recordings,
    )
    if len(splits) > 1 and manifest.schema.version > 1:
        _ = dataset.full_scale  # It rejects a split of the source that has another scale.
    return dataset
