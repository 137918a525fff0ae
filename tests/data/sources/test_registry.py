"""Synthetic data in the layouts of the built-in datasets. Nothing is downloaded."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import soundfile
import torch
from PIL import Image

from frugalconv import UsageError
from frugalconv.data import DATASET_REGISTRY, DataSchema, load_manifest

IMAGE = np.zeros((8, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setenv("FRUGALCONV_DATA", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", raise_network_error)
    monkeypatch.setattr("torchvision.datasets.MNIST.download", raise_network_error)
    return tmp_path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_audio(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.zeros(800), 16000)


def get_labels_by_split(arrays):
    return {split: pair[1].tolist() for split, pair in arrays.items()}


@pytest.mark.parametrize("name", [name for name in DATASET_REGISTRY if name != "digits"])
def test_missing_dataset_error_names_url_and_cache_directory(root, name):
    with pytest.raises(UsageError, match=rf"(http|\.com|\.org).* in {root}"):
        load_manifest(name, DATASET_REGISTRY[name].task)


def test_tiny_imagenet_loads_from_archive_and_by_path(root, save_image, read_data, monkeypatch):
    directory = root / "staging/tiny-imagenet-200"
    for name in (
        "train/n2/images/n2_0",
        "train/n1/images/n1_0",
        "val/images/val_0",
        "val/images/val_1",
        "test/images/test_0",
    ):
        save_image(directory / f"{name}.JPEG", IMAGE)
    write_text(directory / "wnids.txt", "n2\nn1\n")
    write_text(directory / "words.txt", "n0\tentity\nn1\tcrane, bird\nn2\tcrane\n")
    write_text(
        directory / "val/val_annotations.txt", "val_0.JPEG\tn2\t0\t0\t7\t7\nval_1.JPEG\tn1\t0\t0\t7\t7\n"
    )
    shutil.make_archive(root / "tiny-imagenet-200", "zip", root / "staging")
    monkeypatch.setattr("torchvision.datasets.utils.check_md5", lambda *_: True)
    for source in ("Tiny_ImageNet", directory):
        dataset, _, arrays = read_data(source)
        assert dataset.classes == ["crane (n1)", "crane (n2)"]
        assert get_labels_by_split(arrays) == {"train": [1, 0], "test": [1, 0]}


def test_imagenet300k_limits_samples_per_class(root, save_image):
    first = save_image(root / "imagenet/val/n1/0.JPEG", IMAGE)
    for name in [*(f"train/n1/{index}" for index in range(302)), "train/n2/0", "val/n2/0"]:
        write_text(path := root / f"imagenet/{name}.JPEG", "")
        shutil.copy(first, path)
    torch.save(({"n1": ("tench",), "n2": ("goldfish", "carp")}, []), root / "imagenet/meta.bin")
    full, subset = (load_manifest(name, "classify") for name in ("imagenet", "imagenet300k"))
    assert [len(manifest.splits["train"].samples) for manifest in (full, subset)] == [303, 301]
    assert (subset.class_names["n2"], list(subset.splits["test"].targets)) == ("goldfish", ["n1", "n2"])


def test_svhn_and_medmnist_load_from_cached_files(root, read_data, make_npz, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.utils.check_md5", lambda *_: True)
    digits = np.random.default_rng(0).integers(0, 255, (32, 32, 3, 2), np.uint8)
    for split in ("train", "test"):
        scipy.io.savemat(root / f"{split}_32x32.mat", {"X": digits, "y": [[10], [7]]})
    dataset, _, arrays = read_data("svhn")
    assert dataset.classes == ["0", "7"]
    np.testing.assert_array_equal(arrays["test"][0], digits.transpose(3, 2, 0, 1))
    make_npz("fracturemnist3d_64.npz", ("train", "val", "test"), (6, 6, 6))
    assert read_data("fracturemnist3d_64")[0].classes == ["buckle", "nondisplaced", "displaced"]


def test_speech_commands_uses_official_split_lists(root, read_data):
    directory = root / "speech_commands_v0.02"
    for name in (
        "no/a_nohash_0",
        "no/b_nohash_0",
        "yes/a_nohash_0",
        "yes/c_nohash_0",
        "_background_noise_/tap",
    ):
        write_audio(directory / f"{name}.wav")
    write_text(directory / "validation_list.txt", "no/b_nohash_0.wav\n")
    write_text(directory / "testing_list.txt", "yes/c_nohash_0.wav\n")
    _, input_spec, arrays = read_data("speech-commands")
    assert (input_spec.in_shape, get_labels_by_split(arrays)) == (
        (1, 8000),
        {"train": [0, 1], "val": [0], "test": [1]},
    )
    assert list(load_manifest("speech-commands", "classify").groups["train"]) == ["a", "a"]
    assert not load_manifest("speech-commands", "classify", schema=DataSchema(version=1)).groups


def test_urbansound_splits_by_fold(root, read_data):
    rows = [(1, "siren"), (2, "siren"), (2, "dog_bark"), (10, "dog_bark")]
    lines = [f"{index}.wav,1,0,4,1,{fold},0,{name}\n" for index, (fold, name) in enumerate(rows)]
    write_text(
        root / "UrbanSound8K/metadata/UrbanSound8K.csv",
        "slice_file_name,fsID,start,end,salience,fold,classID,class\n" + "".join(lines),
    )
    for index, (fold, _) in enumerate(rows):
        write_audio(root / f"UrbanSound8K/audio/fold{fold}/{index}.wav")
    for name, test_labels in (("urbansound8k", [0]), ("urbansound8k-fold1", [1])):
        _, input_spec, arrays = read_data(name)
        assert (input_spec.in_shape, get_labels_by_split(arrays)["test"]) == ((1, 32000), test_labels)
    assert list(load_manifest("urbansound8k", "classify").groups["train"]) == ["fold1", "fold2", "fold2"]


def test_ecg_ptbdb_concatenates_both_files(root, read_data):
    for label, name in enumerate(("normal", "abnormal")):
        write_text(
            root / f"ecg/ptbdb_{name}.csv",
            f"1.0e+00,5.0e-01,2.5e-01,{label}.0e+00\n9.0e-01,1.0e-01,0.0e+00,{label}.0e+00\n",
        )
    dataset, _, arrays = read_data("ecg-ptbdb")
    assert (dataset.classes, get_labels_by_split(arrays)) == (["normal", "abnormal"], {"train": [0, 0, 1, 1]})


def test_voc_loads_by_name_and_by_path(root, save_image, read_data):
    mask = Image.fromarray(np.resize(np.array([0, 15, 255], np.uint8), (8, 8)))
    mask.putpalette(np.random.default_rng(0).bytes(768))
    for year, splits in (("2007", "train val test"), ("2012", "train val")):
        directory = root / f"VOCdevkit/VOC{year}"
        for split in splits.split():
            write_text(directory / f"ImageSets/Segmentation/{split}.txt", f"{split}{year}\n")
            save_image(directory / f"JPEGImages/{split}{year}.jpg", IMAGE + len(split) + int(year) % 100)
            save_image(directory / f"SegmentationClass/{split}{year}.png", mask)
    for source, sizes in (
        ("voc", [1, 1]),
        ("voc-2007-2012", [2, 2, 1]),
        (root / "VOCdevkit/VOC2007", [1, 1, 1]),
    ):
        dataset, _, arrays = read_data(source, "segment")
        assert (dataset.classes[15], [len(pair[0]) for pair in arrays.values()]) == ("person", sizes)
        np.testing.assert_array_equal(arrays["test"][1][0, 0], mask)


def write_voc_year(directory, **names_by_split):
    for split, names in names_by_split.items():
        write_text(directory / f"ImageSets/Segmentation/{split}.txt", "\n".join(names))
        for name in names:
            write_text(directory / f"JPEGImages/{name}.jpg", name)
            write_text(directory / f"SegmentationClass/{name}.png", name)


def test_voc_2007_2012_has_each_image_in_one_split(root):
    write_voc_year(root / "VOCdevkit/VOC2007", train=["01", "02"], val=["03"], test=["04", "05"])
    write_voc_year(
        root / "VOCdevkit/VOC2012", train=["2007_01", "2007_04", "2008_04"], val=["2007_02", "2007_05"]
    )
    for version, expected in [
        (2, {"train": "01 2008_04", "val": "03 2007_02", "test": "04 05"}),
        (1, {"train": "01 02 2007_01 2007_04 2008_04", "val": "03 2007_02 2007_05", "test": "04 05"}),
    ]:
        splits = load_manifest("voc-2007-2012", "segment", schema=DataSchema(version=version)).splits
        assert {
            name: " ".join(Path(path).stem for path in split.samples) for name, split in splits.items()
        } == expected


def test_interrupted_voc_extraction_is_redone(root, monkeypatch):
    def extract_partially(*_):
        write_text(mask_path, "")
        raise KeyboardInterrupt

    write_voc_year(root / "VOCdevkit/VOC2012", train=["a"], val=["b"])
    shutil.make_archive(root / "VOCtrainval_11-May-2012", "tar", root, "VOCdevkit")
    monkeypatch.setattr("torchvision.datasets.utils.check_md5", lambda *_: True)
    (mask_path := root / "VOCdevkit/VOC2012/SegmentationClass/b.png").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("torchvision.datasets.utils.extract_archive", extract_partially)
        with pytest.raises(KeyboardInterrupt):
            load_manifest("voc", "segment")
    load_manifest("voc", "segment")
    assert mask_path.read_text() == "b"


def test_interrupted_imagenet_extraction_is_never_used(root, monkeypatch):
    def extract_partially(directory, folder):
        write_text(directory / folder / "n1/0.JPEG", "")
        raise KeyboardInterrupt

    write_text(root / "imagenet/meta.bin", "")
    monkeypatch.setattr("torchvision.datasets.imagenet.parse_train_archive", extract_partially)
    with pytest.raises(KeyboardInterrupt):
        load_manifest("imagenet", "classify")
    assert not (root / "imagenet/train").exists()
    write_text(root / "imagenet/train/n2.tar", "")
    with pytest.raises(UsageError, match="extraction was interrupted"):
        load_manifest("imagenet", "classify")
