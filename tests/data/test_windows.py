import numpy as np
import pandas as pd
import pytest

import frugalconv as fc
from frugalconv.data import UNSPLIT, DataSchema, load_manifest, windows
from frugalconv.data.identity import compute_rolling_hashes, compute_window_hashes
from frugalconv.data.lazy_array import read_all_rows
from frugalconv.inference.run_data import RunData
from frugalconv.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("temporary_cwd")


def make_recording(labels, seed=0, **columns):
    """Return the frame, and a function from windows to the index of each of their rows."""
    values = np.random.default_rng(seed).permutation(len(labels)) + 0.5
    frame = pd.DataFrame({"time": np.arange(len(labels)) / 50, "x": values, "y": -values, **columns})
    return frame.assign(activity=labels), lambda samples: values.argsort()[samples[:, 0].astype(int)]


def load_windows(source="data.csv", window=10, hop=4):
    manifest = load_manifest(source, "classify", schema=DataSchema(window=window, hop=hop))
    samples, labels = manifest.splits[UNSPLIT]
    return read_all_rows(samples), labels, manifest.groups[UNSPLIT]


@pytest.mark.parametrize("max_bytes", [0, 2**28])
def test_window_has_one_label_and_group(monkeypatch, max_bytes):
    monkeypatch.setattr(windows, "MAX_IN_MEMORY_BYTES", max_bytes)
    labels, subjects = np.repeat(["sit", "walk"], 45), np.repeat([1, 2, 3], 30)
    frame, find_rows = make_recording(labels, subject=subjects)
    frame[["subject", "time", "x", "y", "activity"]].to_csv("data.csv", index=False)
    samples, actual_labels, groups = load_windows()
    starts = np.r_[0:21:4, 30, 34, 45, 49, 60:81:4]
    np.testing.assert_array_equal(find_rows(samples), starts[:, None] + np.arange(10))
    np.testing.assert_array_equal(samples[:, 1], -samples[:, 0])
    assert (list(actual_labels), list(groups)) == (list(labels[starts]), list(map(str, subjects[starts])))


@pytest.mark.parametrize("segment_count", [2, 12])
def test_groups_of_a_single_file_share_no_row(segment_count):
    frame, find_rows = make_recording(np.resize(["sit", "walk"], segment_count).repeat(240 // segment_count))
    frame.to_csv("data.csv", index=False)
    samples, labels, groups = load_windows(hop=2)
    rows = [set(find_rows(samples[groups == group]).flat) for group in set(groups)]
    assert sum(map(len, rows)) == len(set().union(*rows)) == 240
    assert len(set(groups[labels == "sit"])) >= 5


def test_each_file_is_a_group_and_time_restarts_end_a_window(tmp_path):
    for seed in range(3):
        frame = make_recording(["sit"] * 30 + ["walk"] * 15, seed)[0]
        frame.assign(time=np.arange(45) % 15 / 50).to_csv(f"{seed}.csv", index=False)
    assert np.unique(load_windows(tmp_path)[2], return_counts=True)[1].tolist() == [6, 6, 6]


def test_recording_requires_a_window_that_fits():
    make_recording(["sit"] * 20 + ["walk"] * 20)[0].to_csv("data.csv", index=False)
    with pytest.raises(fc.UsageError, match=r"\('time'\) is a time.*set window"):
        load_windows(window=None, hop=None)
    with pytest.raises(fc.UsageError, match="no window=21 consecutive rows"):
        load_windows(window=21)


def test_predict_gives_one_row_for_each_window():
    frame = make_recording(np.resize(["sit", "walk"], 12).repeat(100))[0]
    frame.to_csv("data.csv", index=False)
    run = fc.train("lenet_relu", "data.csv", window=96, hop=50, max_steps=1, progress=False)
    frame[["y", "x"]][:200].to_csv("new.csv", index=False)
    predictions = fc.predict(run, "new.csv")
    assert [row["line"] for row in predictions] == [2, 52, 102]
    assert predictions[0]["probability"] == pytest.approx(fc.predict(run, "data.csv")[0]["probability"])
    assert fc.evaluate(run)["test"]["accuracy"] == run.metrics["test"]["accuracy"]


def test_misspelled_label_does_not_end_a_window():
    labels = ["sit"] * 4 + ["SIT"] + ["sit"] * 15 + ["walk"] * 20
    make_recording(labels, subject=1)[0].to_csv("data.csv", index=False)
    assert list(load_windows(hop=10)[1]) == ["sit", "sit", "walk", "walk"]


@pytest.mark.parametrize("path", ["data.csv", "trimmed.csv"])
def test_eval_excludes_windows_that_overlap_training_windows(path):
    frame = make_recording(np.repeat(["sit", "walk", "sit"], 200))[0]
    frame[:400].to_csv("data.csv", index=False)
    run = fc.train("tinycnn", "data.csv", window=16, hop=4, max_steps=1, progress=False)
    frame[3 * (path != "data.csv") :].to_csv(path, index=False)
    training_hashes = RunDirectory(run).read_sample_record().training_hashes
    all_windows = np.lib.stride_tricks.sliding_window_view(frame[["x", "y"]].to_numpy(np.float32), 16, 0)
    training_values = all_windows[np.isin(compute_window_hashes(all_windows), training_hashes), 0]
    test_values = RunData(run, path).select_test_data().splits["test"].samples[:, 0]
    assert min(len(training_values), len(test_values)) > 40
    assert not np.isin(test_values, training_values).any()


def test_test_data_and_init_do_not_leak_shifted_windows():
    frame = make_recording(np.repeat(["sit", "walk", "sit", "walk"], 200))[0]
    frame[:400].to_csv("data.csv", index=False)
    frame[303:].to_csv("later.csv", index=False)
    options = {"window": 16, "hop": 4, "max_steps": 1, "progress": False}
    run = fc.train("tinycnn", "data.csv", test_data="later.csv", **options)
    dataset = RunData(run, None).select_test_data()
    training_values, test_values = (dataset.splits[name].samples[:, 0] for name in ("train", "test"))
    assert len(test_values) == run.metrics["test"]["samples"] > 60
    assert not np.isin(test_values, training_values).any()

    frame[3:400].to_csv("trimmed.csv", index=False)
    with pytest.raises(fc.UsageError, match="copies of training samples"):
        fc.train("tinycnn", "data.csv", test_data="trimmed.csv", **options)
    with pytest.raises(fc.UsageError, match="has seen in training"):
        fc.train("tinycnn", "trimmed.csv", init=run.path, **options)


def test_rolling_hashes_equal_window_hashes():
    steps = np.random.default_rng(0).integers(0, 9, (50, 3)).astype(np.float32)
    expected = compute_window_hashes(windows.cut_windows(steps, np.arange(44), 7))
    np.testing.assert_array_equal(compute_rolling_hashes(steps, 7), expected)
    assert len(set(expected)) == 44
