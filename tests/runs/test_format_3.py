"""Runs of format 3 on users' data, whose default reading has changed since. Never regenerate them.

Every dataset has duplicates. The images were mirrored, the 3-channel signals were not standardized, the
audio was a raw waveform, and the table's `patient_id` was a feature.
"""

import json
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.comparison import report
from frugalconv.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("temporary_cwd")
FIXTURES = Path(__file__).with_name("format_3")
MODELS = {"images": "resnet18", "signals.npz": "lenet_relu", "audio": "lenet_relu", "table.csv": "lenet_relu"}
SETTINGS = {
    "epochs": 2,
    "width": 0.02,
    "optimizer": "sgd",
    "learning_rate": 1e-3,
    "device": "cpu",
    "progress": False,
}


def copy_run(data_name, state, parent="runs"):
    """Copy a run to its default directory, with the current path of its data."""
    stem = Path(data_name).stem
    run_path = shutil.copytree(FIXTURES / stem / state, Path(parent, f"{MODELS[data_name]}-{stem}"))
    config = json.loads((run_path / "config.json").read_text())
    config["data"]["source"] = str((FIXTURES / "data" / data_name).resolve())
    (run_path / "config.json").write_text(json.dumps(config))
    return run_path


@pytest.mark.parametrize("data_name", MODELS)
def test_finished_run_evaluates_to_stored_metrics(data_name):
    run_path = copy_run(data_name, "finished")
    stored = json.loads((run_path / "metrics.json").read_text())["test"]
    assert fc.evaluate(run_path)["test"] == pytest.approx(stored, abs=1e-4)


@pytest.mark.parametrize(("data_name", "has_out"), list(zip(MODELS, [False, True, False, True], strict=True)))
def test_original_command_resumes(data_name, has_out):
    run_path = copy_run(data_name, "stopped")
    data, out = FIXTURES / "data" / data_name, run_path if has_out else None
    run = fc.train(MODELS[data_name], data, out=out, resume=True, **SETTINGS)
    assert run.path == run_path
    expected = fc.load(FIXTURES / data.stem / "finished").state_dict()
    assert_close(run.model.state_dict(), expected, rtol=1e-2, atol=1e-3)
    assert fc.evaluate(run)["test"] == run.metrics["test"]


def test_other_command_does_not_resume():
    run_path, data = copy_run("signals.npz", "stopped"), FIXTURES / "data/signals.npz"
    adam_settings = {key: value for key, value in SETTINGS.items() if key != "optimizer"}
    with pytest.raises(fc.UsageError, match="different 'optimizer'"):
        fc.train("lenet_relu", data, out=run_path, resume=True, **adam_settings)
    with pytest.raises(fc.UsageError, match="started without channel_axis"):
        fc.train("lenet_relu", data, out=run_path, resume=True, channel_axis=-1, **SETTINGS)
    assert fc.train("lenet_relu", data, resume=True, **adam_settings).path != run_path


def test_compare_reuses_the_run_beside_a_new_one(monkeypatch):
    monkeypatch.setattr(report, "encode_png", lambda figure: b"")
    run_path, data = copy_run("signals.npz", "finished", "runs/compare"), FIXTURES / "data/signals.npz"
    old_row, new_row = fc.compare(["lenet_relu", "lenet"], data, **SETTINGS).rows
    assert (old_row["runs"], old_row["majority_accuracy"]) == ([run_path.name], None)
    assert list(old_row) == list(new_row)
    monkeypatch.setattr(Trainer, "fit", None)
    assert fc.compare("lenet", data, **SETTINGS).rows[0]["runs"] == new_row["runs"]


def test_init_on_the_same_data_inherits_the_test_split():
    run_path = copy_run("signals.npz", "finished")
    run = fc.train("lenet_relu", FIXTURES / "data/signals.npz", init=run_path, **SETTINGS)
    assert (
        0 < run.metrics["test"]["samples"] < fc.evaluate(run_path)["test"]["samples"]
    )  # Without duplicates.
    assert fc.evaluate(run)["test"] == run.metrics["test"]
