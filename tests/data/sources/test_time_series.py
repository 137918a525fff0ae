import numpy as np
import pytest

from frugalconv import UsageError
from frugalconv.data import UNSPLIT, DataSchema, load_manifest

HEADER = "@classLabel true Walk Run"


def write_ts(path, rows, header=HEADER):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"# caf\xe9\r\n" + "\r\n".join([header, "@DATA", *rows, ""]).encode())
    return path


def test_channels_and_labels_are_read(tmp_path):
    path = write_ts(tmp_path / "a.ts", ["1,2,3:4,5,6:Run", "", "7, 8,9e0:0,0,-1: walk"])
    samples, labels = load_manifest(path, "classify").splits[UNSPLIT]
    assert samples.tolist() == [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [0, 0, -1]]]
    assert labels.tolist() == ["Run", "Walk"]


def test_integer_labels_sort_numerically(load_splits, tmp_path):
    assert load_splits(write_ts(tmp_path / "a.ts", ["1:10", "2:9"], "@classlabel TRUE 9 10")).classes == [
        "9",
        "10",
    ]


def test_length_comes_from_training_file(tmp_path, caplog):
    write_ts(tmp_path / "Gait_TRAIN.ts", ["1,2,3:Run", "2,4:Walk"])
    test_path = write_ts(tmp_path / "Gait_TEST.ts", ["0,1,2,3,4:Run", "5:Walk"])
    manifest = load_manifest(tmp_path, "classify")
    assert manifest.schema.padded_length == 3
    assert manifest.splits["train"].samples[:, 0].tolist() == [[1, 2, 3], [2, 4, 3]]
    assert manifest.splits["test"].samples[:, 0].tolist() == [[0, 2, 4], [5, 5, 5]]
    assert "1 series of up to 5 time steps resampled to 3" in caplog.text
    reloaded = load_manifest(test_path, "classify", schema=manifest.schema)
    np.testing.assert_array_equal(reloaded.splits[UNSPLIT].samples, manifest.splits["test"].samples)
    write_ts(test_path, ["1:Run", "1,2,3,4,5,6,7:Run"])
    with pytest.raises(UsageError, match="line 5: the series has 7 time steps"):
        load_manifest(tmp_path, "classify")


def test_datasets_in_one_directory_are_not_merged(tmp_path, caplog):
    for name, row in {"Gait_TRAIN": "1:Run", "Gait_TEST": "2:Run", "Gait_eq_TRAIN": "3:Run"}.items():
        write_ts(tmp_path / f"Gait/{name}.ts", [row])
    assert load_manifest(tmp_path / "Gait", "classify").splits["train"].samples.tolist() == [[[1]]]
    assert "Gait_eq_TRAIN.ts" in caplog.text
    with pytest.raises(UsageError, match="different datasets"):
        load_manifest((tmp_path / "Gait").rename(tmp_path / "other"), "classify")


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (HEADER, ["1,2:3,?:Run"], "line 4, channel 2 has missing"),
        (HEADER, ["1,NaN:Run"], "missing"),
        (HEADER, ["1,x:Run"], "only numbers"),
        (HEADER, ["1,2:3:Run"], "channels of one length"),
        (HEADER, ["1:2:Run", "1:Run"], r"line 5: \(channels, length\) is \(1, 1\)"),
        (HEADER, ["1,2:Jump"], "'Jump' is not listed"),
        (HEADER, [], "no series"),
        (HEADER, ["1:Run"] * 200 + ["1," * 500 + "1:Run"], "501 time steps, over 50 times"),
        (f"@seriesLength 3\n{HEADER}", ["1,2:Run"], r"has \(1, 3\)"),
        (f"@timeStamps true\n{HEADER}", ["(0,1),(1,2):Run"], "@timeStamps"),
        ("@targetLabel true", ["1,2:0.5"], "regression"),
        ("@classLabel false", ["1,2"], "no @classLabel true"),
        ("export const a = 1;", [], "not a .ts time series file"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, header, rows, message):
    with pytest.raises(UsageError, match=message):
        load_manifest(write_ts(tmp_path / "a.ts", rows, header), "classify")


def test_channel_axis_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="channel_axis=1 does not apply"):
        load_manifest(write_ts(tmp_path / "a.ts", ["1:Run"]), "classify", schema=DataSchema(channel_axis=1))


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_LINE_CHARACTERS"])
def test_file_over_limit_is_rejected(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"frugalconv.data.formats.text_arrays.{limit}", 50)
    with pytest.raises(UsageError, match="exceeds the limit"):
        load_manifest(write_ts(tmp_path / "a.ts", ["1," * 50 + "1:Run"]), "classify")
