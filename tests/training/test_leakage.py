import hashlib
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import frugalconv as fc
from frugalconv.data import DATASET_REGISTRY, load_manifest
from frugalconv.data.sources.registry import DatasetSpec
from frugalconv.inference import run_data
from frugalconv.runs.directory import TRAINING_HASHES_FILE
from frugalconv.training import preparation

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, "lenet_compound", progress=False, device="cpu", epochs=1)


@pytest.fixture
def group_by_first_pixel(monkeypatch):
    """Make the first value of each array sample its group id, as a source with a group column would."""

    def load_grouped_manifest(*arguments):
        manifest = load_manifest(*arguments)
        groups = {name: split.samples[:, 0, 0, 0].astype(str) for name, split in manifest.splits.items()}
        return replace(manifest, groups=groups)

    for module in (preparation, run_data):
        monkeypatch.setattr(module, "load_manifest", load_grouped_manifest)


@pytest.fixture
def run_with_added_images(make_class_directories, make_striped_images, save_image):
    """A run that was trained on 24 of 30 images, and its data directory with 3 images added."""
    data_directory = make_class_directories(splits=[""])
    run = train(data_directory)
    for index, image in enumerate(make_striped_images(3, seed=7)[0]):
        save_image(data_directory / "ant" / f"new{index}.png", image)
    return run, data_directory


def test_evaluate_excludes_training_samples_after_rename(run_with_added_images, caplog):
    run, data_directory = run_with_added_images
    assert fc.evaluate(run, data_directory)["test"]["samples"] == 9
    assert "excluded 24 of the 33" in caplog.text
    assert fc.evaluate(run, data_directory, precision="int16")["test"]["samples"] == 9

    moved = data_directory.rename("moved")
    for file in list(moved.rglob("*.png")):
        file.rename(file.with_stem(f"photo {file.stem}"))
    assert fc.evaluate(run, moved)["test"]["samples"] == 9
    with pytest.raises(fc.UsageError, match="no longer at"):
        fc.evaluate(run)


def test_init_training_samples_are_excluded_from_test_split(run_with_added_images, make_class_directories):
    run, data_directory = run_with_added_images
    copy = shutil.copytree(data_directory, "copy")
    with pytest.raises(fc.UsageError, match="has seen"):
        train(copy, init=run)
    other = make_class_directories("other", ["val", "train", "test"])
    shutil.rmtree(other / "val")  # It has the images of the first run.
    assert fc.evaluate(train(other, init=run), copy)["test"]["samples"] == 9


def test_run_without_hashes_rejects_changed_directory(run_with_added_images):
    run, data_directory = run_with_added_images
    (run.path / TRAINING_HASHES_FILE).unlink()
    with pytest.raises(fc.UsageError, match="was trained on it"):
        fc.evaluate(run, data_directory)
    with pytest.raises(fc.UsageError, match="has seen"):
        train(data_directory, init=run)


def test_duplicates_in_own_test_split_are_removed(make_npz, make_striped_images, caplog):
    (images, labels), new_images = make_striped_images(60), make_striped_images(24, seed=1)[0]
    run = train(make_npz(test_images=np.concatenate([images[:3], new_images[3:]])))
    assert "3 of the 24 test samples are copies" in caplog.text
    assert run.metrics["test"]["samples"] == 21
    assert fc.evaluate(run)["test"] == run.metrics["test"]

    training = make_npz("again.npz", ["test"], test_images=images, test_labels=labels)
    assert fc.evaluate(run, training)["test"]["samples"] == 60
    assert "data leakage: all samples" in caplog.text
    with pytest.raises(fc.UsageError, match="60 of the 60 test samples are copies"):
        train(make_npz(splits=["train"]), test_data=training)


def test_files_with_common_prefix_have_distinct_hashes(tmp_path, save_image):
    for index in range(20):
        scan = np.zeros((300, 300), np.uint8)
        scan[0, index] = 255  # A BMP file ends with the top row.
        save_image(tmp_path / ("old" if index < 10 else "new") / "ab"[index % 2] / f"{index}.bmp", scan)
    shutil.copy("old/a/0.bmp", "new/a")
    run = train("old", test_data=shutil.copytree("new/", "held", ignore=lambda *_: ["0.bmp"]), size=16)
    assert fc.evaluate(run, "new")["test"]["samples"] == 10


def test_dataset_with_training_labels_uses_holdout_and_warns(make_striped_images, caplog):
    images, labels = map(torch.from_numpy, make_striped_images(30))
    run = train(torch.utils.data.TensorDataset(images[:, None], labels))
    noisy = torch.utils.data.TensorDataset(images[:, None] + 1, labels)
    assert fc.evaluate(run, noisy)["test"]["samples"] == 6
    assert "{'test': dataset}" in caplog.text
    assert fc.evaluate(run, {"test": noisy})["test"]["samples"] == 30


def test_official_split_keeps_its_duplicates(make_npz, make_striped_images, monkeypatch, caplog):
    path = make_npz(test_images=make_striped_images(60)[0][:24])
    monkeypatch.setitem(
        DATASET_REGISTRY, "public", DatasetSpec(lambda schema: load_manifest(path, "classify"))
    )
    assert train("public").metrics["test"]["samples"] == 24
    assert "24 of the 24 test samples are copies" in caplog.text


def test_validation_split_equal_to_training_split_is_rejected(make_npz, make_striped_images):
    images, labels = make_striped_images(60)
    with pytest.raises(fc.UsageError, match="60 of the 60 val samples are copies"):
        train(make_npz(val_images=images, val_labels=labels))
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(images)[:, None], torch.from_numpy(labels))
    with pytest.raises(fc.UsageError, match="train and val Datasets have the same samples"):
        train({"train": dataset, "val": dataset})


@pytest.mark.usefixtures("group_by_first_pixel")
def test_training_groups_are_never_evaluated(make_npz, make_striped_images):
    def save_groups(name, split, group_ids, seed):
        images, labels = make_striped_images(6 * len(group_ids), seed=seed)
        images[:, 0, 0] = np.repeat(group_ids, 6)
        return make_npz(name, [], **{f"{split}_images": images, f"{split}_labels": labels})

    data = save_groups("data.npz", "train", range(10), seed=0)
    run = train(data)
    assert run.metrics["test"]["samples"] == 12
    assert fc.evaluate(run)["test"] == run.metrics["test"]
    later_visits = save_groups("later.npz", "test", range(11), seed=1)
    assert fc.evaluate(run, later_visits)["test"]["samples"] == 18
    with pytest.raises(fc.UsageError, match=r"10 group\(s\).*both the train and the test split"):
        train(data, test_data=later_visits)


def test_reencoded_files_at_the_own_path_are_not_scored(run_with_added_images):
    run, data_directory = run_with_added_images
    for index, path in enumerate(sorted(data_directory.rglob("*.png"))):
        if index % 2:
            path.write_bytes(path.read_bytes() + b"\0")
    assert 0 < fc.evaluate(run, data_directory)["test"]["samples"] < 6  # The unchanged held-out files.
    for path in data_directory.rglob("*.png"):
        path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(fc.UsageError, match=r"known to be unseen.*saved again"):
        fc.evaluate(run, data_directory)


def test_renamed_files_keep_their_splits_and_are_hashed_once(make_class_directories, monkeypatch):
    data_directory = make_class_directories(splits=[""])
    run = train(data_directory, validation_share=0.2)
    for path in list(data_directory.rglob("*.png")):
        path.rename(path.with_stem(f"photo {99 - int(path.stem)}"))
    assert fc.evaluate(run)["test"] == run.metrics["test"]

    hashed_names, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: hashed_names.append(file.name) or file_digest(file, name)
    )
    assert train(data_directory, validation_share=0.2, resume=True).path == run.path
    assert len(hashed_names) == 30


def test_resume_distinguishes_datasets_with_equal_labels():
    labels, generator = torch.arange(20) % 2, np.random.default_rng(0)
    first, second = (torch.utils.data.TensorDataset(torch.rand(20, 1, 16, 16), labels) for _ in range(2))
    run = train(first)
    assert train(first, resume=True).path == run.path != train(second, resume=True).path

    class NoisyDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + generator.normal(), labels[index]

    noisy = NoisyDataset(*first.tensors)
    run = train(noisy, resume=True)
    with pytest.raises(fc.UsageError, match="cannot verify the Dataset"):
        train(noisy, resume=True)
    assert train(noisy, resume=True, out=run.path).metrics == run.metrics
