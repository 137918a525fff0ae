import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data import DataSchema, build_label_mapping
from frugalconv.data.labels import normalize_labels


@pytest.mark.parametrize(
    "classes", [["2", "9", "10"], ["bus", "car", "train"], ["A", "B", "a"], ["hat", "mask", "none"]]
)
def test_directory_names_become_sorted_classes(make_class_directories, read_data, classes):
    assert read_data(make_class_directories(splits=[""], classes=classes))[0].classes == classes


@pytest.mark.parametrize(
    ("names", "classes"),
    [([1, 2, 10], ["1", "2", "10"]), ([-1.0, 0.0, 1.0], ["-1", "0", "1"]), (["ant", "bee", "élan"], None)],
)
def test_labels_are_encoded_consistently_across_splits(load_splits, make_npz, names, classes):
    labels = np.array(names)
    dataset = load_splits(make_npz(train_labels=np.tile(labels, 20)[:, None], test_labels=labels[[2] * 24]))
    assert dataset.classes == (classes or names)
    assert dataset.splits["test"].targets.tolist() == [2] * 24


def normalize(train, test=(), **settings):
    labels = {"train": np.array(train, object), "test": np.array(test, object)}
    return {split: set(array) for split, array in normalize_labels(labels, DataSchema(**settings)).items()}


def test_rare_spelling_and_spelling_of_another_split_are_merged_and_reported(caplog):
    actual = normalize(["Sea bird"] * 20 + ["sea bird"] * 2 + ["Sea\xa0bird"] * 9, ["SEA BIRD"] * 9)
    assert actual == {"train": {"Sea bird"}, "test": {"Sea bird"}}
    assert "'sea bird' into 'Sea bird', 'SEA BIRD' into" in caplog.text


def test_label_case_decides_between_common_spellings():
    labels = ["Rr"] * 6 + ["RR"] * 4
    with pytest.raises(UsageError, match=r"'Rr' \(6 samples\) and 'RR' \(4\).*label_case"):
        normalize(labels)
    assert normalize(labels, label_case="keep")["train"] == {"Rr", "RR"}
    assert normalize(labels, label_case="merge")["train"] == normalize(labels, version=1)["train"] == {"Rr"}


def test_label_that_matches_two_classes_except_in_case_is_unknown():
    with pytest.raises(UsageError, match="class 'rr'"):
        build_label_mapping("data", ["Rr", "rr"], np.arange(2), ["RR", "Rr"])
