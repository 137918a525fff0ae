"""Run directories that earlier releases wrote, without their plots. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

import frugalconv as fc


@pytest.fixture(params=[1, 2], ids="format {}".format)
def fixture_directory(request):
    return Path(__file__).with_name(f"format_{request.param}")


def test_finished_run_evaluates_to_stored_metrics(fixture_directory):
    stored = json.loads((fixture_directory / "finished/metrics.json").read_text())["test"]
    assert fc.evaluate(fixture_directory / "finished", "digits")["test"] == pytest.approx(stored, abs=1e-4)


def test_interrupted_run_resumes_without_rewriting_config(fixture_directory, tmp_path):
    run_path = shutil.copytree(fixture_directory / "stopped", tmp_path / "run")
    options = {"epochs": 2, "width": 0.2, "learning_rate": 0.01, "device": "cpu", "progress": False}
    options["optimizer"] = json.loads((run_path / "config.json").read_text())["recipe"]["optimizer"]
    run = fc.train("lenet_compound", "digits", out=run_path, resume=True, **options)
    assert_close(
        run.model.state_dict(), fc.load(fixture_directory / "finished").state_dict(), rtol=0, atol=0.02
    )
    assert (run_path / "config.json").read_bytes() == (fixture_directory / "stopped/config.json").read_bytes()
