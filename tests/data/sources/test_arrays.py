import gzip
import struct

import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data import UNSPLIT, DataSchema, load_manifest


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)


@pytest.fixture
def write_idx_directory(make_striped_images):
    def write_directory(directory, rename=lambda name: name):
        for split in ("train", "t10k"):
            images, labels = make_striped_images(12)
            write_idx(directory / rename(f"{split}-images-idx3-ubyte"), images)
            write_idx(directory / rename(f"{split}-labels-idx1-ubyte"), labels)
        return directory

    return write_directory


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: f"{name}.gz",
        lambda name: f"{name}.gz".upper(),
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"FashionMNIST/raw/{name}",
        lambda name: f"{name}/{name}",
        lambda name: f"emnist-digits-{name.replace('t10k', 'test')}",
    ],
)
def test_idx_files_are_found_under_common_names(
    load_splits, tmp_path, write_idx_directory, make_striped_images, rename
):
    write_idx_directory(tmp_path, rename)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"resource fork")
    dataset = load_splits(tmp_path)
    images, labels = make_striped_images(12)
    assert (dataset.classes, dataset.full_scale, set(dataset.splits)) == (
        ["0", "1", "2"],
        255,
        {"train", "test"},
    )
    np.testing.assert_array_equal(dataset.splits["test"].samples, images[:, None])
    np.testing.assert_array_equal(dataset.splits["test"].targets, labels)


def test_gzipped_copy_of_idx_file_is_not_ambiguous(load_splits, tmp_path, write_idx_directory):
    write_idx_directory(write_idx_directory(tmp_path), lambda name: f"{name}.gz")
    assert load_splits(tmp_path).splits["train"].samples.shape[1:] == (1, 16, 16)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda file: file.unlink(), "no IDX file of train images"),
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), "train-images.* corrupt or truncated"),
        (lambda file: file.write_bytes(gzip.compress(b"<html>404</html>")), "not an IDX file"),
        (
            lambda file: file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes())[:-1])),
            "shorter than the shape",
        ),
        (lambda file: file.write_bytes(gzip.compress(b"\0\0\x08\x02" + b"\xff" * 8)), "limited to 32 GiB"),
        (lambda file: write_idx(file, np.zeros((5, 16, 16))), "5 train samples but 12 labels"),
        (lambda file: file.with_name(f"other-{file.name}").touch(), "with one dataset"),
    ],
)
def test_invalid_idx_directory_is_rejected(load_splits, tmp_path, write_idx_directory, corrupt, message):
    corrupt(write_idx_directory(tmp_path, lambda name: f"{name}.gz") / "train-images-idx3-ubyte.gz")
    with pytest.raises(UsageError, match=message):
        load_splits(tmp_path)


@pytest.mark.parametrize(
    ("name", "directory", "first_class"),
    [("mnist", "MNIST", "0 - zero"), ("Fashion_MNIST", "FashionMNIST", "T-shirt/top")],
)
def test_builtin_idx_datasets_load_from_cache_directory(
    load_splits, tmp_path, write_idx_directory, monkeypatch, name, directory, first_class
):
    def raise_network_error(*args, **kwargs):
        raise RuntimeError("no network")

    monkeypatch.setenv("FRUGALCONV_DATA", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.MNIST.download", raise_network_error)
    with pytest.raises(UsageError, match=f"could not download.*{directory}.raw"):
        load_splits(name)
    monkeypatch.setattr("torchvision.datasets.MNIST.download", lambda self: None)
    write_idx_directory(tmp_path / directory / "raw")
    dataset = load_splits(name)
    assert (dataset.classes[0], len(dataset.splits["train"].targets)) == (first_class, 12)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train_labels": np.eye(60)}, "one-hot"),
        ({"train_labels": np.linspace(0, 1, 60)}, "integers or text"),
        ({"test_labels": np.full(24, 7)}, "class '7' has no training samples"),
        ({"test_labels": np.full(24, "a")}, "label type"),
        ({"test_images": np.zeros((24, 8, 8), "u1")}, "sample shape"),
        ({"test_images": np.full((24, 16, 16), 0.5)}, "full scale"),
        ({"train_images": np.zeros((60, 6, 16, 16))}, "channel_axis=1 for images of 6"),
        ({"train_images": np.zeros((0, 16, 16))}, "must be numbers of shape"),
        ({"train_images": np.full((60, 16, 16), np.nan)}, "NaN or infinite"),
        ({"train_images": np.array([None] * 60)}, "dtype=object"),
        ({"val_images": np.zeros((2, 16, 16))}, "has no val_labels"),
        ({"x_val": np.zeros((2, 16, 16))}, "has no val_labels"),
        ({"valid_imgs": np.zeros((2, 16, 16))}, "rename or remove"),
        ({"x_train": np.zeros((60, 16, 16))}, "both train_images and x_train.*ignore_columns"),
        ({"groups": np.arange(84)}, "groups in no split"),
        ({"train_groups": np.arange(5)}, "60 train samples but 5 group ids"),
    ],
)
def test_invalid_npz_is_rejected(load_splits, make_npz, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_splits(make_npz(**overrides))


@pytest.mark.parametrize(
    ("sample_key", "label_key", "group_key", "split"),
    [
        ("x_train", "y_train", "groups_train", "train"),
        ("X_train", "Y_TRAIN", "subject_train", "train"),
        ("trainX", "trainY", "train_patient_ids", "train"),
        ("x_valid", "y_valid", "valid_groups", "val"),
        ("X", "y", "groups", UNSPLIT),
    ],
)
def test_npz_keys_give_split_and_role(tmp_path, sample_key, label_key, group_key, split):
    samples = np.arange(36.0).reshape(4, 9)
    np.savez(tmp_path / "d.npz", **{label_key: [1, 0, 1, 0], group_key: [7, 7, 8, 8], sample_key: samples})
    manifest = load_manifest(tmp_path / "d.npz", "classify")
    assert list(manifest.splits) == [split]
    np.testing.assert_array_equal(manifest.splits[split].samples[:, 0], samples)
    assert manifest.splits[split].targets.tolist() == [1, 0, 1, 0]
    assert manifest.groups[split].tolist() == ["7", "7", "8", "8"]


def test_npz_members_without_role_are_named(make_npz, caplog):
    path = make_npz(labels=["a", "b", "c"], train_weights=np.ones(60), val_notes=[0])
    load_manifest(path, "classify", schema=DataSchema(ignore_columns="val_notes"))
    assert "ignored [labels, train_weights]" in caplog.text
    with pytest.raises(UsageError, match="ignore_columns has 'val_note'"):
        load_manifest(path, "classify", schema=DataSchema(ignore_columns="val_note"))


def test_npz_keys_that_differ_in_case_are_not_merged(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros((2, 9)), X=np.ones((2, 9)), y=[0, 1])
    with pytest.raises(UsageError, match="both x and X"):
        load_manifest(tmp_path / "d.npz", "classify")


def test_released_run_reads_only_medmnist_keys(make_npz):
    path = make_npz(x_train=np.zeros((3, 9)), train_groups=np.arange(60))
    manifest = load_manifest(path, "classify", schema=DataSchema(version=1))
    assert (manifest.splits["train"].samples.shape, manifest.groups) == ((60, 1, 16, 16), {})
