import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data import load_manifest


def write_voc_lists(root, **names_by_list):
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for list_name, names in names_by_list.items():
        (root / f"ImageSets/Segmentation/{list_name}.txt").write_text("\n".join(names.split()))


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"default": "a b.1 day/c"}, {"all": 3}),
        ({}, {"all": 3}),
        ({"Train": "a b.1", "Validation": "day/c"}, {"train": 2, "test": 1}),
        ({"trainval": "a b.1", "test": "day/c"}, {"train": 2, "test": 1}),
        ({"trainval": "a b.1 day/c", "train": "a b.1", "val": "b.1 day/c"}, {"train": 1, "test": 2}),
    ],
)
def test_voc_exports_of_labeling_tools(write_files, list_samples, caplog, lists, expected):
    directories = ("JPEGImages", "SegmentationClass", "SegmentationObject")
    root = write_files(
        *(f"{directory}/{name}.png" for directory in directories for name in ("a", "b.1", "day/c"))
    )
    write_voc_lists(root, **lists)
    splits = list_samples(task="segment")
    assert {name: len(pairs) for name, pairs in splits.items()} == expected
    assert list(splits.values())[-1]["JPEGImages/day/c.png"] == "SegmentationClass/day/c.png"
    assert "SegmentationObject/a.png" in caplog.text


def test_voc_export_without_images_is_rejected(write_files):
    write_voc_lists(root := write_files("SegmentationClass/a.png"), default="a")
    with pytest.raises(UsageError, match=r"no image 'a'.*with its images"):
        load_manifest(root, "segment")


def test_cityscapes_uses_label_ids_and_groups_by_city(write_files, list_samples):
    frames = {"train": "ulm_000001_000019", "val": "lindau_000002_000019", "test": "bonn_000003_000019"}
    images = {split: f"leftImg8bit/{split}/city/{frame}_leftImg8bit.png" for split, frame in frames.items()}
    masks = {
        split: f"gtFine_trainvaltest/gtFine/{split}/city/{frame}_gtFine_" for split, frame in frames.items()
    }
    suffixes = ("color.png", "instanceIds.png", "labelIds.png", "polygons.json")
    root = write_files(
        *images.values(), *(prefix + suffix for prefix in masks.values() for suffix in suffixes)
    )
    assert list_samples(task="segment") == {
        "train": {images["train"]: masks["train"] + "labelIds.png"},
        "test": {images["val"]: masks["val"] + "labelIds.png"},
    }
    manifest = load_manifest(root, "segment")
    assert (len(manifest.class_names), manifest.class_names["26"]) == (19, "car")
    np.testing.assert_array_equal(manifest.groups["train"], ["ulm"])


def test_cityscapes_ignores_the_ids_outside_its_benchmark(tmp_path, save_image, read_data):
    label_ids = np.resize(np.array([0, 7, 9, 26], np.uint8), (8, 8))
    save_image(tmp_path / "leftImg8bit/train/ulm/ulm_000001_000019_leftImg8bit.png", label_ids)
    save_image(tmp_path / "gtFine/train/ulm/ulm_000001_000019_gtFine_labelIds.png", label_ids)
    dataset, _, arrays = read_data(tmp_path, "segment")
    assert (len(dataset.classes), dataset.classes[13]) == (19, "car")
    assert arrays["train"][1][0, 0, 0, :4].tolist() == [255, 0, 255, 13]


def test_cvat_label_map_names_the_colors(tmp_path, save_image, read_data):
    colors = np.resize(np.array([[0, 0, 0], [250, 50, 83]], np.uint8), (8, 8, 3))
    for directory in ("JPEGImages", "SegmentationClass"):
        save_image(tmp_path / directory / "a.png", colors)
    (tmp_path / "labelmap.txt").write_text("# label:color_rgb\nbackground:0,0,0::\nroad sign:250,50,83::\n")
    assert read_data(tmp_path, "segment")[0].classes == ["background", "road sign"]
