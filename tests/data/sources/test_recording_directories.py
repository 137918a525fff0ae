"""Recordings whose labels are their directories."""

from pathlib import Path

import numpy as np
import pytest

import frugalconv as fc
from frugalconv.data import UNSPLIT, DataSchema, load_manifest


def write_recordings(root, names, number_format="%.3f", header="ax,ay,az", seed=0):
    generator = np.random.default_rng(seed)
    for name in names:
        (path := root / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, generator.normal(0, 40, (160, 3)), number_format, ",", header=header, comments="")
    return root


def load_recordings(root, **settings):
    return load_manifest(root, "classify", schema=DataSchema(**{"window": 16} | settings))


@pytest.mark.parametrize("header", ["ax,ay,az", ""])
def test_directory_is_the_label_in_train_eval_and_predict(tmp_path, header):
    names = [f"{label}/{index}" for label in ("run", "walk") for index in range(5)]
    root = write_recordings(tmp_path / "data", names, header=header)
    manifest = load_recordings(root)
    assert list(manifest.splits[UNSPLIT].targets) == ["run"] * 50 + ["walk"] * 50
    assert np.unique(manifest.groups[UNSPLIT], return_counts=True)[1].tolist() == [10] * 10
    run = fc.train("tinycnn", root, window=16, max_steps=1, progress=False)
    assert fc.evaluate(run)["test"]["samples"] == 20
    other_root = write_recordings(tmp_path / "other", names[3:7], header=header, seed=1)
    assert fc.evaluate(run, other_root)["test"]["samples"] == 40
    assert len(fc.predict(run, other_root)) == 40
    with pytest.raises(fc.UsageError, match="pass their parent directory"):
        fc.evaluate(run, Path(other_root, "run/3.csv"))


@pytest.mark.parametrize("window", [16, None])
def test_integer_channel_is_not_taken_as_the_label(tmp_path, window):
    root = write_recordings(tmp_path, ["run/1", "walk/1"], "%d")
    with pytest.raises(fc.UsageError, match="label_column=3, or set class_level=1"):
        load_recordings(root, window=window)
    assert load_recordings(root, class_level=1).splits[UNSPLIT].samples.shape == (20, 3, 16)


def test_one_file_for_each_class_is_cut_into_blocks(tmp_path):
    root = write_recordings(tmp_path, ["run/1", "walk/1"])
    assert len(set(load_recordings(root).groups[UNSPLIT])) == 10
    with pytest.raises(fc.UsageError, match="set window"):
        load_recordings(root, window=None)


def test_class_level_2_makes_subjects_groups(tmp_path):
    root = write_recordings(tmp_path, [f"{name}/{label}/1" for name in "abc" for label in ("run", "walk")])
    with pytest.raises(fc.UsageError, match="class_level=2"):
        load_recordings(root)
    assert list(load_recordings(root, class_level=2).groups[UNSPLIT]) == list(np.repeat(list("abc"), 20))


@pytest.mark.parametrize("pattern", ["{split}/{label}/1", "{label}/{split}"])
def test_split_names_are_kept(tmp_path, pattern):
    names = [pattern.format(split=split, label=label) for split in ("train", "test") for label in "ab"]
    splits = load_recordings(write_recordings(tmp_path, names)).splits
    assert {name: len(split.targets) for name, split in splits.items()} == {"train": 20, "test": 20}
