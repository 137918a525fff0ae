"""Chooses the splits of a new or resumed run."""

import hashlib
import logging
from typing import Any, NamedTuple

import numpy as np

from frugalconv.data import DATASET_REGISTRY, DatasetSplits, resolve_source
from frugalconv.errors import UsageError
from frugalconv.runs.config import UNVERIFIABLE_DIGEST, DataConfig
from frugalconv.runs.directory import SampleRecord
from frugalconv.training import leakage
from frugalconv.training.arguments import TrainArguments

_SPLIT_SEED = 0  # The same for every run, so that models and seeds are compared on the same samples.
_TEST_FRACTION = 0.2

_logger = logging.getLogger("frugalconv")


class RunSplits(NamedTuple):
    dataset: DatasetSplits
    config: DataConfig
    sample_record: SampleRecord | None


def create_splits(dataset: DatasetSplits, arguments: TrainArguments, validation_share: float) -> RunSplits:
    """Hold out the missing splits, and make all splits disjoint. Schema version 1 keeps its overlaps."""
    init, is_legacy = arguments.init, dataset.schema.version == 1
    held_out = _choose_holdout_splits(dataset, arguments, validation_share)
    fingerprint = dataset.compute_fingerprint()
    source_hashes = dataset.concatenate_hashes() if dataset.sample_hashes else None
    tensor_digest = None
    if dataset.kind == "tensors" and not is_legacy:
        leakage.check_distinct_datasets(dataset)
        tensor_digest = _combine_digests(list(dataset.tensor_digests.values()))

    has_init_data = has_init_split = False
    if init and "test" in held_out and not is_legacy:
        stored, version = init.config.data, init.config.data_schema.version
        has_init_data = dataset.compute_fingerprint(version) == stored.fingerprint
        stored_split: dict[str, Any] = {**stored.held_out.get("test", {})}
        is_grouped = stored_split.pop("grouped", version > 1)
        has_init_split = has_init_data and stored_split == held_out["test"]
        if has_init_split and not is_grouped:  # Any other test split would have its training samples.
            held_out["test"]["grouped"] = False

    test_source = None if arguments.test_data is None else resolve_source(arguments.test_data)
    official_names = dataset.splits.keys() - held_out.keys() if dataset.source in DATASET_REGISTRY else set()
    if test_source:
        official_names.discard("test")
    dataset = dataset.hold_out_splits(held_out)
    if not is_legacy:
        if init and "test" in held_out and not has_init_split:
            leakage.check_holdout_test_split(dataset, init, has_init_data)
        dataset = leakage.separate_splits(dataset, official_names, init)
    _log_splits(dataset, held_out)

    config = DataConfig(
        source=dataset.source,
        test_source=test_source,
        fingerprint=fingerprint,
        held_out=held_out,
        sample_counts={name: len(split.samples) for name, split in dataset.splits.items()},
        tensor_digest=tensor_digest,
    )
    record = None if source_hashes is None else leakage.build_sample_record(dataset, source_hashes, init)
    return RunSplits(dataset, config, record)


def _choose_holdout_splits(
    dataset: DatasetSplits, arguments: TrainArguments, validation_share: float
) -> dict[Any, Any]:
    if "train" not in dataset.splits:
        raise UsageError(f"{dataset.source} has no training split")
    if dataset.task != "upscale" and len(dataset.classes) < 2:
        raise UsageError(
            f"{dataset.source} has only the classes {dataset.classes}; a model needs two or more"
        )
    held_out: dict[Any, Any] = {}
    if folds := arguments.folds:  # The fold replaces any test split of the source.
        held_out["test"] = {"share": 1 / folds, "seed": _SPLIT_SEED, "folds": folds, "fold": arguments.fold}
    for name, fraction in {"test": _TEST_FRACTION, "val": validation_share}.items():
        if fraction and name not in dataset.splits:
            held_out.setdefault(name, {"share": fraction, "seed": _SPLIT_SEED})
    return held_out


def _combine_digests(digests: list[bytes | None]) -> str:
    if None in digests:
        return UNVERIFIABLE_DIGEST
    return hashlib.sha256(b"".join(filter(None, digests))).hexdigest()


def _log_splits(dataset: DatasetSplits, held_out: dict[str, Any]) -> None:
    descriptions = []
    for name, split in dataset.splits.items():
        description = f"{name} {len(split.samples):,}"
        if name in dataset.groups:
            description += f" in {len(np.unique(dataset.groups[name])):,} group(s)"
        if options := held_out.get(name):
            description += f" (fold {options['fold']})" if "fold" in options else " (held out)"
        descriptions.append(description)
    _logger.info("samples: %s", ", ".join(descriptions))
