import numpy as np
import pytest

from frugalconv.data import DatasetManifest, Split, build_dataset_splits
from frugalconv.data.manifest import build_file_splits
from frugalconv.errors import UsageError

HELD_OUT = {"test": {"share": 0.2, "seed": 0}, "val": {"share": 0.25, "seed": 0}}


def build_dataset(values, labels, groups=None):
    """Return a dataset whose samples each hold one of `values`."""
    split = Split(np.array(values, np.float32).reshape(-1, 1, 1), np.array(labels))
    groups = {} if groups is None else {"train": np.array(groups).astype(str)}
    return build_dataset_splits(
        "data", "classify", DatasetManifest("arrays", {"train": split}, groups=groups)
    )


def select_fold(dataset, fold, folds):
    return dataset.hold_out_splits({"test": {"share": 1 / folds, "seed": 0, "folds": folds, "fold": fold}})


def are_disjoint(arrays):
    unique_values = [np.unique(array) for array in arrays]
    return len(np.unique(np.concatenate(unique_values))) == sum(map(len, unique_values))


def test_held_out_split_is_deterministic_stratified_and_disjoint(load_splits):
    dataset = load_splits("digits")
    assert (dataset.splits["train"].samples.shape[1:], len(dataset.splits["train"].targets)) == (
        (1, 28, 28),
        1797,
    )
    first, second = (dataset.hold_out_splits({"test": {"share": 0.2, "seed": 0}}).splits for _ in range(2))
    assert np.array_equal(first["test"].samples, second["test"].samples)
    assert set(np.bincount(first["test"].targets).tolist()) <= {35, 36, 37}
    train, test = ({bytes(sample) for sample in split.samples} for split in first.values())
    assert len(train | test) == len(train) + len(test) == 1797


def test_duplicates_stay_in_one_stratified_split():
    values = np.arange(300) % 100
    splits = build_dataset(values, values % 4 == 0).hold_out_splits(HELD_OUT).splits
    assert are_disjoint(split.samples for split in splits.values())
    assert [np.bincount(split.targets).tolist() for split in splits.values()] == [
        [135, 45],
        [45, 15],
        [45, 15],
    ]


@pytest.mark.parametrize("seed", range(20))
def test_groups_and_duplicates_stay_in_one_split_and_every_class_trains(seed):
    generator = np.random.default_rng(seed)
    groups, labels = generator.integers(12, size=90), generator.choice(4, 90, p=[0.6, 0.34, 0.03, 0.03])
    values = np.r_[np.arange(88), 0, 1]
    dataset = build_dataset(values, labels, groups).hold_out_splits(HELD_OUT)
    assert are_disjoint(dataset.groups.values())
    assert are_disjoint(split.samples for split in dataset.splits.values())
    assert len(np.unique(dataset.splits["train"].targets)) == len(dataset.classes)


def test_each_class_is_tested_if_it_has_two_groups():
    groups = np.arange(40) // 10
    dataset = build_dataset(range(40), groups % 2, groups).hold_out_splits({"test": HELD_OUT["test"]})
    assert np.bincount(dataset.splits["test"].targets).tolist() == [10, 10]
    with pytest.raises(UsageError, match=r"2 group\(s\) are all needed"):
        build_dataset(range(40), groups % 2, groups % 2).hold_out_splits(HELD_OUT)


def test_blank_sample_in_every_group_does_not_merge_them():
    indices = np.arange(100)
    dataset = build_dataset(indices * (indices % 10 > 0), indices % 2, indices // 10)
    assert len(dataset.hold_out_splits(HELD_OUT).splits["test"].samples) == 20


def test_group_names_affect_neither_fingerprint_nor_splits():
    indices = np.arange(100)
    first, renamed, regrouped = (
        build_dataset(indices, indices % 2, groups)
        for groups in (indices // 5, 99 - indices // 5, indices // 4)
    )
    assert first.compute_fingerprint() == renamed.compute_fingerprint() != regrouped.compute_fingerprint()
    assert np.array_equal(
        *(data.hold_out_splits(HELD_OUT).splits["test"].samples for data in (first, renamed))
    )


def test_folds_partition_the_groups_and_are_stratified():
    groups = np.arange(120) // 4
    dataset = build_dataset(range(120), groups % 3 == 0, groups)
    folds = [select_fold(dataset, fold, 5) for fold in range(5)]
    assert are_disjoint(fold.groups["test"] for fold in folds)
    assert [np.bincount(fold.splits["test"].targets).tolist() for fold in folds] == [[16, 8]] * 5
    with pytest.raises(UsageError, match="folds=31, but data has only 30 group"):
        select_fold(dataset, 0, 31)
    with pytest.raises(UsageError, match="class '1' of data is in one fold"):
        select_fold(build_dataset(range(120), (groups == 0) * 1, groups), 0, 5)


def test_fingerprint_covers_the_whole_file(tmp_path):
    path, fingerprints = tmp_path / "scan.bmp", []
    for last_byte in (b"a", b"b"):
        path.write_bytes(bytes(2**16) + last_byte)
        manifest = DatasetManifest("images", build_file_splits({"train": [(path, "a")]}))
        dataset = build_dataset_splits("data", "classify", manifest)
        fingerprints.append([dataset.compute_fingerprint(version) for version in (1, 2)])
    assert [first == second for first, second in zip(*fingerprints, strict=True)] == [True, False]
