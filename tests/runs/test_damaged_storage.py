"""Checksums of stored tensors, and a config.json that was edited by hand."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import frugalconv as fc
from frugalconv.runs.checkpoint import TrainerState, load_checkpoint, save_checkpoint
from frugalconv.runs.directory import CHECKPOINT_FILE, TRAINING_HASHES_FILE, WEIGHTS_FILE, RunDirectory


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory(shutil.copytree(Path(__file__).with_name("format_2") / "finished", tmp_path / "run"))


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_checksum_detects_flipped_bit(run_directory):
    weights = run_directory.read_weights()
    run_directory.write_tensors(WEIGHTS_FILE, weights)
    run_directory.write_tensors(TRAINING_HASHES_FILE, {"digests": torch.arange(3)})
    save_checkpoint(run_directory, TrainerState(weights, history=[{"epoch": 1}]))
    readers = {WEIGHTS_FILE: fc.load, TRAINING_HASHES_FILE: lambda _: run_directory.read_sample_record()}
    for name, read in (readers | {CHECKPOINT_FILE: lambda _: load_checkpoint(run_directory)}).items():
        read(run_directory.path)
        flip_last_bit(run_directory.path / name)
        with pytest.raises(fc.UsageError, match=rf"{name} is damaged \(its checksum"):
            read(run_directory.path)


def test_checksum_covers_metadata_and_every_dtype(run_directory):
    tensors = {"half": torch.ones(2).bfloat16(), "scalar": torch.tensor(True), "empty": torch.ones(0, 2)}
    run_directory.write_tensors(CHECKPOINT_FILE, tensors, history="[1111]")
    torch.testing.assert_close(run_directory.read_tensors(CHECKPOINT_FILE)[0], tensors)
    path = run_directory.path / CHECKPOINT_FILE
    path.write_bytes(path.read_bytes().replace(b"[1111]", b"[1112]"))
    with pytest.raises(fc.UsageError, match="checksum"):
        run_directory.read_tensors(CHECKPOINT_FILE)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("data", "source", 3),
        ("data", "test_source", []),
        ("data", "held_out", {}),
        ("data", "held_out", {"test": {"share": 2, "seed": 0}}),
        ("data", "held_out", {"test": {"share": 0.2}}),
        ("model", "in_shape", [1, 28, 0]),
        ("model", "convert", {"kind": "phm"}),
        ("preprocessing", "divisor", 0),
        ("preprocessing", "full_scale", "255"),
        ("preprocessing", "mean", [0.5]),
        ("preprocessing", "divisor", 10**400),
        ("recipe", "epochs", 0),
        ("recipe", "unknown_key", 1),
        (None, "format_version", 0),
        (None, "format_version", "3"),
        (None, "model", None),
        (None, "recipe", []),
        (None, "loss_fn", "os.system"),
        (None, "labels", ["0"]),
        (None, "columns", "names"),
    ],
)
def test_evaluate_rejects_invalid_config_entry(run_directory, section, key, value):
    config = json.loads((path := run_directory.path / "config.json").read_text())
    (config[section] if section else config)[key] = value
    path.write_text(json.dumps(config))
    with pytest.raises(fc.UsageError, match=r"config\.json is damaged"):
        fc.evaluate(run_directory.path)


def test_load_needs_only_the_model_entries(run_directory):
    config = json.loads((path := run_directory.path / "config.json").read_text())
    path.write_text(json.dumps(config | {"seed": -1, "data": None}))
    assert not fc.load(run_directory.path).training
    with pytest.raises(fc.UsageError, match="data cannot be None"):
        run_directory.read_config()
