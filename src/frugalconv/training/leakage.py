"""Prevents data leakage: training samples or groups in a validation or test split."""

import logging
from itertools import combinations

import numpy as np

from frugalconv.data import TORCH_DATASET_SOURCE, Array, DatasetSplits
from frugalconv.data.identity import compute_group_hashes
from frugalconv.errors import UsageError
from frugalconv.runs.directory import SampleRecord
from frugalconv.training.init_checkpoint import InitCheckpoint

_MAX_COINCIDENTAL_OVERLAP = 0.01  # Unrelated datasets have a few samples in common, such as blank ones.
_MAX_REMOVED_FRACTION = 0.5
_SPLIT_ORDER = ("train", "val", "test")  # Each split must be disjoint from those before it.

_logger = logging.getLogger("frugalconv")


def check_distinct_datasets(dataset: DatasetSplits) -> None:
    """Raise `UsageError` if two splits of a torch Dataset have the same content."""
    for (first, digest), (second, other_digest) in combinations(dataset.tensor_digests.items(), 2):
        if digest is not None and digest == other_digest:
            raise UsageError(
                f"the {first} and {second} Datasets have the same samples: pass disjoint ones, or omit "
                f"{first if second == 'train' else second!r} to hold it out of the training samples"
            )


def separate_splits(
    dataset: DatasetSplits, official_names: set[str], init: InitCheckpoint | None
) -> DatasetSplits:
    """Reject groups that span splits, and remove from each split the copies of earlier splits' samples.

    The splits in `official_names` are published ones. They are not changed, so that metrics are comparable.
    """
    names = [name for name in _SPLIT_ORDER if name in dataset.splits]
    for first, second in combinations([name for name in names if name in dataset.groups], 2):
        if second not in official_names:
            _check_disjoint_groups(dataset, first, second)
    for index, name in enumerate(names):
        if index == 0 or name not in dataset.sample_hashes:
            continue
        earlier_hashes = [dataset.sample_hashes[earlier] for earlier in names[:index]]
        if name == "test" and init and init.sample_record:
            earlier_hashes.append(init.sample_record.training_hashes)
        is_copy = dataset.find_copies(name, np.concatenate(earlier_hashes))
        if not is_copy.any():
            continue
        origin = "training or validation" if "val" in names[:index] else "training"
        summary = f"{is_copy.sum():,} of the {len(is_copy):,} {name} samples are copies of {origin} samples"
        if name in official_names:
            _logger.warning("%s, so the %s metrics may be too high", summary, name)
        elif is_copy.mean() > _MAX_REMOVED_FRACTION:
            raise UsageError(f"{summary}: provide another {name} split, or omit it to hold one out")
        else:
            _logger.warning("%s, and are removed from the %s split", summary, name)
            dataset = dataset.select_rows({name: (name, np.flatnonzero(~is_copy))})
    return dataset


def _check_disjoint_groups(dataset: DatasetSplits, first: str, second: str) -> None:
    if len(shared := np.intersect1d(dataset.groups[first], dataset.groups[second])):
        raise UsageError(
            f"{len(shared):,} group(s) of {dataset.source}, such as {str(shared[0])!r}, are in both the "
            f"{first} and the {second} split: move each to one split. If the overlap is intended, name the "
            "group column in ignore_columns"
        )


def build_sample_record(
    dataset: DatasetSplits, source_hashes: Array, init: InitCheckpoint | None
) -> SampleRecord:
    """Record the samples and groups of the training and validation splits, and those of `init`."""
    sample_parts = [hashes for name, hashes in dataset.sample_hashes.items() if name != "test"]
    group_parts = [
        compute_group_hashes(np.unique(ids)) for name, ids in dataset.groups.items() if name != "test"
    ]
    if init and (inherited := init.sample_record):
        sample_parts.append(inherited.training_hashes)
        if inherited.group_hashes is not None:
            group_parts.append(inherited.group_hashes)
    group_hashes = np.unique(np.concatenate(group_parts)) if group_parts else None
    return SampleRecord(np.unique(np.concatenate(sample_parts)), group_hashes, source_hashes)


def check_holdout_test_split(dataset: DatasetSplits, init: InitCheckpoint, has_same_data: bool) -> None:
    """Raise `UsageError` if a held-out test split that is not that of `init` has its training samples."""
    if init.sample_record and "test" in dataset.sample_hashes:
        overlap = dataset.find_copies("test", init.sample_record.training_hashes).mean().item()
        has_leak = overlap > _MAX_COINCIDENTAL_OVERLAP
    else:
        has_leak = has_same_data or dataset.source == init.config.data.source != TORCH_DATASET_SOURCE
    if has_leak:
        raise UsageError(
            f"a test split held out of {dataset.source} would contain samples that {init.path} has seen in "
            "training: pass new samples with --test-data"
        )
