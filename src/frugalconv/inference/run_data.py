"""Selects the samples for evaluating and calibrating a stored run, without data leakage."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from frugalconv.data import (
    DATASET_REGISTRY,
    TORCH_DATASET_SOURCE,
    UNSPLIT,
    Array,
    Data,
    DatasetSplits,
    assign_unsplit_to_train,
    build_dataset_splits,
    load_manifest,
    resolve_source,
)
from frugalconv.data.identity import compute_group_hashes, compute_rolling_hashes
from frugalconv.errors import UsageError
from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import CONFIG_FILE, RunDirectory, SampleRecord

_logger = logging.getLogger("frugalconv")


class RunData:
    """`data`, or by default the run's dataset. If its fingerprint matches, it gets the run's splits."""

    def __init__(self, run: str | Path, data: Data) -> None:
        self._run_directory, self._is_explicit = RunDirectory(run), data is not None
        self._config = config = self._run_directory.read_config()
        data, test_data = (data, None) if self._is_explicit else _get_stored_sources(config)
        manifest = load_manifest(data, config.task, test_data, config.data_schema)
        self._is_unsplit = UNSPLIT in manifest.splits
        # A source that has no use for the stored schema may not pass its version on.
        schema = manifest.schema.model_copy(update={"version": config.data_schema.version})
        manifest = replace(assign_unsplit_to_train(manifest), schema=schema)
        dataset = build_dataset_splits(
            resolve_source(data), config.task, manifest, config.recipe.ignore_label
        )
        self._has_same_source = dataset.source == config.data.source != TORCH_DATASET_SOURCE
        original = self._match_fingerprint(dataset)
        self.has_same_fingerprint = original is not None
        self._dataset = self._restore_splits(original) if original else dataset

    @cached_property
    def _record(self) -> SampleRecord | None:
        return self._run_directory.read_sample_record()

    def _match_fingerprint(self, dataset: DatasetSplits) -> DatasetSplits | None:
        """Return `dataset` in the order that the run read it, or None if it is other data."""
        fingerprint = self._config.data.fingerprint
        if dataset.compute_fingerprint() == fingerprint:
            return dataset
        restored = dataset.restore_file_order(self._record.source_hashes) if self._record else None
        return restored if restored and restored.compute_fingerprint() == fingerprint else None

    def _restore_splits(self, dataset: DatasetSplits) -> DatasetSplits:
        config = self._config
        dataset = dataset.hold_out_splits(config.data.held_out)
        if "test" not in dataset.splits:
            raise UsageError(
                f"{self._run_directory.path / CONFIG_FILE} is damaged (data.held_out has no test split)"
            )
        test_count = len(dataset.splits["test"].samples)
        if test_count > config.data.sample_counts.get("test", test_count) and dataset.sample_hashes:
            # Training removed the copies of training samples.
            parts = [hashes for name, hashes in dataset.sample_hashes.items() if name != "test"]
            training_hashes = self._record.training_hashes if self._record else np.concatenate(parts)
            is_copy = dataset.find_copies("test", training_hashes)
            dataset = dataset.select_rows({"test": ("test", np.flatnonzero(~is_copy))})
        return replace(dataset, settings={**dataset.settings, "full_scale": config.preprocessing.full_scale})

    @property
    def has_training_split(self) -> bool:
        """Whether there is a training split that is disjoint from the result of `select_test_data`."""
        return "train" in self._dataset.splits and (self.has_same_fingerprint or not self._is_unsplit)

    def select_test_data(self) -> DatasetSplits:
        """Return a dataset whose test split excludes the run's training samples, unless it has no others."""
        dataset, source = self._dataset, self._dataset.source
        if self.has_same_fingerprint:
            if "test" in self._config.data.held_out and dataset.kind == "tensors":
                _logger.warning(
                    "the Dataset has the same labels as the run's training Dataset, so only the held-out "
                    "test samples are evaluated; to evaluate all samples, pass {'test': dataset}"
                )
            return dataset
        if not self._is_explicit:
            raise UsageError(
                f"{source} has changed since training: pass it with --data to evaluate the samples "
                "that were not used in training"
            )
        split_name = "train" if self._is_unsplit else "test"
        if split_name not in dataset.splits:
            raise UsageError(f"{source} has no test split to evaluate")
        is_unseen = self._find_unseen_samples(split_name)
        return dataset.select_rows({"test": (split_name, np.flatnonzero(is_unseen))})

    def _find_unseen_samples(self, split_name: str) -> Array:
        """Return a mask of the samples to evaluate, in data that is not the run's own or has changed."""
        dataset, source = self._dataset, self._dataset.source
        sample_count = len(dataset.splits[split_name].samples)
        is_own_path = self._has_same_source and source not in DATASET_REGISTRY
        is_copy, is_training_group = (
            self._compute_training_mask(split_name),
            self._compute_group_mask(split_name),
        )
        if is_own_path and (is_copy is None or is_copy.all()):
            raise UsageError(
                f"{source} has no samples that are known to be new, and the run was trained on it: pass "
                "other data with --data"
            )
        if is_copy is None or is_copy.all():
            if is_copy is not None:
                _logger.warning("data leakage: all samples of %s were used in training or validation", source)
            return np.ones(sample_count, bool)

        reason = "were used in training or validation"
        if is_training_group is not None:
            is_excluded, reason = is_copy | is_training_group, f"{reason}, or belong to a group that was"
        else:
            is_excluded = is_copy
        if split_name in dataset.recordings and self._record:
            is_overlapping = dataset.find_copies(split_name, self._record.training_hashes)
            if (is_overlapping & ~is_excluded).any():
                is_excluded = is_excluded | is_overlapping
                reason = "overlap the windows, or are in the groups, of training or validation"
        if is_own_path and not self._contains_all_training_samples():
            is_excluded = is_excluded | ~self._find_held_out_samples(split_name)
            reason = "may be training samples that were edited or saved again"
        if is_excluded.all():
            raise UsageError(
                f"no sample of {source} is known to be unseen: they {reason}. Evaluate the original data, or "
                "pass new samples, at another path and with new group ids"
            )
        if is_excluded.any():
            _logger.warning(
                "excluded %d of the %d samples, which %s", is_excluded.sum(), sample_count, reason
            )
        return ~is_excluded

    def _contains_all_training_samples(self) -> bool:
        """Return whether they are unchanged, which proves that no other sample is a new version of one."""
        assert self._record
        hashes = self._record.training_hashes
        if self._record.source_hashes is not None:  # The others are those of an `init` run.
            hashes = np.intersect1d(hashes, self._record.source_hashes)
        present_hashes = self._dataset.concatenate_hashes()
        for recording in self._dataset.recordings.values():  # Added rows move the blocks.
            rolling_hashes = compute_rolling_hashes(recording.steps, self._dataset.schema.window or 1)
            present_hashes = np.r_[present_hashes, rolling_hashes]
        return bool(np.isin(hashes, present_hashes).all())

    def _find_held_out_samples(self, split_name: str) -> Array:
        """Return a mask of the samples that the run's data had too, and that were not used in training."""
        assert self._record
        hashes, stored_hashes = self._dataset.sample_hashes[split_name], self._record.source_hashes
        if stored_hashes is None:
            return np.zeros(len(hashes), bool)
        return np.isin(hashes, np.setdiff1d(stored_hashes, self._record.training_hashes))

    def select_calibration_data(self) -> DatasetSplits:
        """Return a dataset with a training split; if the data changed, only its original samples."""
        dataset = self._dataset
        if "train" not in dataset.splits:
            raise UsageError(f"{dataset.source} has no training split to calibrate on")
        if self.has_same_fingerprint or self._is_explicit:
            return dataset
        training_mask = self._compute_training_mask("train")
        if training_mask is None or not training_mask.any():
            raise UsageError(
                f"{dataset.source} has changed since training: pass calibration data that has a training "
                "split with --data"
            )
        return dataset.select_rows({"train": ("train", np.flatnonzero(training_mask))})

    def _compute_training_mask(self, split_name: str) -> Array | None:
        """Return which samples the run was trained or validated on; None if there are no hashes."""
        if self._record is None or split_name not in self._dataset.sample_hashes:
            return None
        return np.isin(self._dataset.sample_hashes[split_name], self._record.training_hashes)

    def _compute_group_mask(self, split_name: str) -> Array | None:
        """Return which samples are in a training or validation group; None if either has no groups."""
        if not self._record or self._record.group_hashes is None or split_name not in self._dataset.groups:
            return None
        return np.isin(compute_group_hashes(self._dataset.groups[split_name]), self._record.group_hashes)


def _get_stored_sources(config: RunConfig) -> tuple[Data, Data]:
    """Return the run's `data` and `test_data` arguments, which must still exist."""
    sources = config.data.source, config.data.test_source
    if TORCH_DATASET_SOURCE in sources:
        raise UsageError("the run was trained on a Python Dataset, which it does not store: pass data")
    for source in sources:
        if source and source not in DATASET_REGISTRY and not Path(source).exists():
            raise UsageError(f"the run's data is no longer at {source}: pass its new path with --data")
    return sources
