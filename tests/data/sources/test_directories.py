import shutil
import unicodedata

import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data import DataSchema, load_manifest


def test_os_files_label_spelling_and_wrapper_directories_are_ignored(
    make_class_directories, read_data, tmp_path
):
    reference = read_data(make_class_directories())
    root = make_class_directories("outer/inner", ["Training Set", "TEST"])
    for name in (".DS_Store", "TEST/ant/Thumbs.db", "TEST/ant/._0.png", "__MACOSX/ant/0.png", "README.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"not an image")
    (root / "TEST/bee").rename(root / "TEST/Bee")
    (root / "TEST/élan").rename(root / "TEST" / unicodedata.normalize("NFD", "élan"))
    (root / "TEST/ant/up").symlink_to(root)
    dataset, _, arrays = read_data(tmp_path / "outer")
    assert dataset.classes == reference[0].classes == ["ant", "bee", "élan"]
    for split, pair in arrays.items():
        actual, expected = (
            {(sample.tobytes(), label) for sample, label in zip(*split_arrays, strict=True)}
            for split_arrays in (pair, reference[2][split])
        )
        assert actual == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "test/bee/1.png").write_bytes(b""), "test/bee/1.png cannot be read"),
        (
            lambda root: (root / "train/ant/0.png").write_bytes(
                (root / "train/ant/0.png").read_bytes()[:150]
            ),
            "ant/0.png cannot",
        ),
        (lambda root: shutil.rmtree(root / "train/bee"), "class 'bee' has no training samples"),
        (
            lambda root: shutil.copytree(root / "test", root / "holdout"),
            "holdout is not a train, val or test directory",
        ),
    ],
)
def test_invalid_class_directories_are_rejected(make_class_directories, read_data, corrupt, message):
    corrupt(root := make_class_directories())
    with pytest.raises(UsageError, match=message):
        read_data(root)


def test_skipped_files_and_missing_classes_are_logged(make_class_directories, read_data, caplog):
    shutil.rmtree((root := make_class_directories()) / "test/ant")
    (root / "train/ant/photo.heic").touch()
    assert set(read_data(root)[2]["test"][1]) == {1, 2}
    assert "no samples of class 'ant'" in caplog.text
    assert "photo.heic" in caplog.text


def test_compound_split_names_and_splits_inside_classes_are_detected(
    make_class_directories, read_data, tmp_path
):
    root = make_class_directories(splits=["trainset", "TestData"])
    for path in list(root.glob("*/*")):
        shutil.copytree(path, tmp_path / "inside" / path.name / path.parent.name)
    for source in (root, tmp_path / "inside"):
        dataset = read_data(source)[0]
        assert (dataset.classes, set(dataset.splits)) == (["ant", "bee", "élan"], {"train", "test"})


@pytest.mark.parametrize(
    ("image", "mask", "values", "labels"),
    [
        ("s/images/{}.png", "s/masks/{}.png", (0, 1, 2, 255), "0 1 2"),
        ("s/train/Images/{}.PNG", "s/train/Labels/{}_mask.png", (10, 20, 30, 255), "10 20 30"),
        ("s/img/train/x/{}.png", "s/annotations/train/x/{}.png", (1, 2, 3, 255), "1 2 3"),
        ("s/{}.png", "s/{}_mask.png", (0, 1, 2, 255), "0 1 2"),
        ("s/train/{}.png", "s/trainannot/{}.png", (0, 1, 2, 11), " ".join(map(str, range(11)))),
    ],
)
def test_images_are_paired_with_masks_in_common_layouts(
    make_segmentation_dataset, read_data, image, mask, values, labels
):
    expected = read_data(make_segmentation_dataset(), "segment")[2]["train"]
    dataset, _, arrays = read_data(make_segmentation_dataset(image, mask, values), "segment")
    assert dataset.labels == labels.split()
    assert set(np.unique(expected[1])) == {0, 1, 2, 255}
    assert {
        (sample.tobytes(), target.tobytes()) for sample, target in zip(*arrays["train"], strict=True)
    } == {(sample.tobytes(), target.tobytes()) for sample, target in zip(*expected, strict=True)}


def test_directory_for_another_task_is_rejected(make_segmentation_dataset, make_class_directories, read_data):
    with pytest.raises(UsageError, match="seems to contain masks"):
        read_data(make_segmentation_dataset())
    with pytest.raises(UsageError, match="has no masks"):
        read_data(make_class_directories(), "segment")


def test_low_resolution_copies_are_skipped(super_resolution_directory):
    shutil.copytree(
        super_resolution_directory,
        super_resolution_directory / "LR_bicubic",
        ignore=shutil.ignore_patterns("LR*"),
    )
    assert len(load_manifest(super_resolution_directory, "upscale").splits["all"].samples) == 8


@pytest.mark.parametrize(
    "pattern",
    [
        "{0}_x/{0}_x/{1}/1.png",
        "{0}/images/{1}/1.png",
        "{0}/{0}/images/{1}/1.png",
        "archive/photos/{0}/{1}/1.png",
    ],
)
def test_wrapper_directories_are_not_classes(write_files, list_samples, caplog, pattern):
    expected = {
        split: {pattern.format(split, label): label for label in ("bus", "train")}
        for split in ("train", "test")
    }
    write_files(*expected["train"], *expected["test"], "README.md", "cover.png")
    assert list_samples() == expected
    assert "README.md" in caplog.text
    assert "cover.png" in caplog.text


def test_unlabeled_directories_are_skipped(write_files, list_samples, caplog):
    write_files("train/a/1.png", "train/b/2.png", "test/test/3.png", "to_predict/to_predict/4.png")
    assert list_samples() == {"train": {"train/a/1.png": "a", "train/b/2.png": "b"}}
    assert "test/test/3.png, to_predict/to_predict/4.png" in caplog.text


@pytest.mark.parametrize(
    ("task", "patterns"),
    [
        ("classify", ["a/{}.png", "b/{}.png"]),
        ("segment", ["a/images/{}.png", "a/masks/{}.png"]),
        ("upscale", ["a/{}.png"]),
    ],
)
def test_previews_and_plots_are_not_samples(write_files, list_samples, caplog, task, patterns):
    write_files(*(pattern.format(index) for pattern in patterns for index in range(8)))
    expected = list_samples(task=task)
    extra_files = [
        "a/plots/loss.png" if task == "classify" else "plots/loss.png",
        "Previews/0.png",
        "a/thumbnails/0.png",
        "a/preview.png",
        patterns[0].format("0_overlay"),
    ]
    write_files(*extra_files, "a/.ipynb_checkpoints/0-checkpoint.png", "__MACOSX/a/0.png")
    assert list_samples(task=task) == expected
    assert all(name in caplog.text for name in extra_files)


def test_class_named_like_a_report_directory_is_kept(write_files, list_samples):
    write_files(*(f"{label}/{index}.png" for label in ("figures", "tables", "text") for index in range(4)))
    assert set(list_samples()["all"].values()) == {"figures", "tables", "text"}


def test_nested_copy_is_not_a_class_except_in_stored_runs(write_files, list_samples):
    write_files("iris/1.png", "rose/2.png", "flowers/iris/1.png", "flowers/rose/2.png")
    assert set(list_samples()["all"].values()) == {"iris", "rose"}
    assert set(list_samples(version=1)["all"].values()) == {"flowers", "iris", "rose"}


def test_warning_about_many_skipped_files_is_bounded(write_files, list_samples, caplog):
    write_files("a/1.png", "b/1.png", "b/clip.mov", *(f"a/{index}.xml" for index in range(300)))
    list_samples()
    assert "300 of a/*.xml such as a/0.xml, b/clip.mov" in caplog.text
    write_files(*(f"a/1.v{index}" for index in range(300)))
    list_samples()
    assert len(caplog.messages[-1]) < 500


@pytest.mark.parametrize("names", [["Gait_TRAIN.txt", "Gait_TEST.txt"], ["monday.txt", "tuesday.txt"]])
def test_directory_of_text_tables_excludes_notes_and_plots(write_files, caplog, names):
    root = write_files("README.txt", "plots/example.png")
    for name in names:
        np.savetxt(root / name, np.c_[np.arange(6) % 2, np.random.default_rng(0).normal(size=(6, 9))])
    assert sum(len(split.samples) for split in load_manifest(root, "classify").splits.values()) == 12
    assert "README.txt" in caplog.text
    assert "plots/example.png" in caplog.text


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("img_dir/{}/1.jpg", "ann_dir/{}/1.png"),
        ("{}/img/1.jpg", "{}/ann/1.png"),
        ("{}/images/1.jpg", "{}/ground_truth/1.png"),
        ("images/{}/ann/1.jpg", "masks/{}/ann/1.png"),
    ],
)
def test_mask_directory_names(write_files, list_samples, image, mask):
    expected = {split: {image.format(split): mask.format(split)} for split in ("train", "val")}
    write_files("example.png", *(name.format(split) for name in (image, mask) for split in expected))
    assert list_samples(task="segment") == expected


def test_small_report_directory_beside_classes_is_not_dropped(write_files):
    root = write_files("figures/0.png", *(f"{label}/{index}.png" for label in "ab" for index in range(4)))
    with pytest.raises(UsageError, match=r"figures may be a small class.*class_level=1"):
        load_manifest(root, "classify")
    manifest = load_manifest(root, "classify", schema=DataSchema(class_level=1))
    assert set(manifest.splits["all"].targets) == {"a", "b", "figures"}


def test_class_level_decides_between_classes_and_groups(write_files):
    root = write_files(*(f"{patient}/{label}/0.png" for patient in (101, 102, 103) for label in (0, 1)))
    with pytest.raises(UsageError, match="class_level=2"):
        load_manifest(root, "classify")
    by_first, by_second = (load_manifest(root, "classify", schema=DataSchema(class_level=n)) for n in (1, 2))
    assert list(by_second.splits["all"].targets) == ["0", "1"] * 3
    assert list(by_second.groups["all"]) == list(by_first.splits["all"].targets)
