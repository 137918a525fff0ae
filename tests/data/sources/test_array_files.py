import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data import load_manifest
from frugalconv.data.sources.array_files import INERTIAL_CHANNELS

SIGNALS = np.arange(4 * 9 * 5.0).reshape(4, 9, 5)


@pytest.fixture
def har_directory(tmp_path):
    root = tmp_path / "UCI HAR Dataset"
    for split, subjects in {"train": [1, 1, 3, 3], "test": [2, 2, 2, 2]}.items():
        (signal_directory := root / split / "Inertial Signals").mkdir(parents=True)
        for index, name in enumerate(INERTIAL_CHANNELS):
            np.savetxt(signal_directory / f"{name}_{split}.txt", SIGNALS[:, index], "%16.7e", "", "\r\n")
        np.savetxt(root / split / f"X_{split}.txt", np.zeros((4, 7)))
        np.savetxt(root / split / f"y_{split}.txt", [1, 2, 2, 1], "%d")
        np.savetxt(root / split / f"subject_{split}.txt", subjects, "%d")
    (root / "activity_labels.txt").write_text("1 WALKING\n2 WALKING_UPSTAIRS  \n")
    return root


def test_har_signals_are_channels_and_subjects_are_groups(har_directory, load_splits, caplog):
    manifest = load_manifest(har_directory.parent, "classify")
    np.testing.assert_array_equal(manifest.splits["test"].samples, SIGNALS)
    assert (manifest.schema.axes, manifest.groups["train"].tolist()) == ("NCL", ["1", "1", "3", "3"])
    assert "X_train.txt" in caplog.text
    assert load_splits(har_directory).classes == ["WALKING", "WALKING_UPSTAIRS"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test/Inertial Signals/body_gyro_x_test.txt", None, "body_gyro_x_test.txt is missing"),
        ("test/Inertial Signals/body_gyro_x_test.txt", "1 2\n", r"has shape \(1, 2\)"),
        ("test/Inertial Signals/body_acc_x_test.txt", "1 2\n\n3\n", "line 3 has 1 values; expected 2"),
        ("test/Inertial Signals/body_acc_x_test.txt", "1,5 2,5\n", "line 1 must contain only numbers"),
        ("test/Inertial Signals/body_acc_x_test.txt", "", "is empty"),
        ("test/y_test.txt", None, "no file of labels"),
        ("test/y_test.txt", "", "4 test samples but 0 labels"),
        ("test/y_test.txt", "label\n1\n2\n1\n", "line 1 is 'label'"),
        ("test/y_test.txt", "0 1\n" * 4, "one value on each line"),
        ("X_test.txt", "1\n", "pass a directory with one dataset"),
        ("activity_labels.txt", "WALKING\n", "line 1: expected a unique label"),
    ],
)
def test_invalid_har_directory_is_rejected(har_directory, name, content, message):
    if content is None:
        (har_directory / name).unlink()
    else:
        (har_directory / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        load_manifest(har_directory, "classify")


@pytest.mark.parametrize(
    ("suffix", "save_array"),
    [
        (".txt", np.savetxt),
        (".txt", lambda path, array: np.savetxt(path, array, "%d", ",")),
        (".npy", np.save),
    ],
)
def test_sample_file_is_paired_with_label_file(tmp_path, suffix, save_array):
    save_array(tmp_path / f"X_train{suffix}", SIGNALS[:, 0])
    save_array(tmp_path / f"y_train{suffix}", [3, 10, 3, 10])
    samples, labels = load_manifest(tmp_path, "classify").splits["train"]
    np.testing.assert_array_equal(samples, SIGNALS[:, :1])
    assert labels.tolist() == [3, 10, 3, 10]
