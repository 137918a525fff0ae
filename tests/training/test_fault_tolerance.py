"""Killed processes, full disks, concurrent writers and torchrun."""

import errno
import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.runs.checkpoint import load_checkpoint
from frugalconv.runs.directory import RunDirectory
from frugalconv.training import trainer

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, progress=False, device="cpu")
assert_identical = partial(assert_close, rtol=0, atol=0)

KILL_SCRIPT = """
import os, signal, torch, frugalconv as fc
import frugalconv.training.api, sklearn.model_selection, sklearn.metrics, torch._dynamo

torch.set_num_threads(1)
sync, unlink = os.fsync, os.unlink
for kill_point in map(int, os.environ["KILL_POINTS"].split()):
    if not os.fork():
        countdown = iter(range(kill_point - 1, -1, -1))
        def add_kill(action):
            return lambda *args: action(*args) if next(countdown) else os.kill(os.getpid(), signal.SIGKILL)
        os.fsync = add_kill(sync)
        os.unlink = lambda path: (add_kill(unlink) if str(path).endswith("safetensors") else unlink)(path)
        fc.train("lenet_relu", "data.npz", out=f"run{kill_point}", epochs=2, flip=True, batch_size=16)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kill_points", [[2, 11], pytest.param(range(1, 13), marks=pytest.mark.slow)])
def test_resume_is_exact_after_kill_during_write(make_npz, python, threads, kill_points):
    threads(1)
    start_run = partial(train, "lenet_relu", make_npz(), epochs=2, flip=True, batch_size=16)
    kill_points_text = " ".join(
        map(str, [*kill_points, 13])
    )  # A run has 12 write operations, so the last run finishes.
    uninterrupted, statuses = (
        start_run(),
        python(KILL_SCRIPT, CUDA_VISIBLE_DEVICES="", KILL_POINTS=kill_points_text).split(),
    )
    assert statuses == [str(-signal.SIGKILL)] * len(kill_points) + ["0"]
    for kill_point in kill_points:
        run = start_run(out=f"run{kill_point}", resume=True)
        assert_identical(fc.load(run.path).state_dict(), uninterrupted.model.state_dict())
        assert sorted(os.listdir(run.path)) == sorted(os.listdir(uninterrupted.path))  # noqa: PTH208


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resume_is_exact_after_full_disk(make_npz, monkeypatch, precision):
    start_run = partial(
        train, "lenet_compound", make_npz(), epochs=3, batch_size=16, precision=precision, clip_norm=5
    )
    writes = iter(range(4))

    def fsync_until_full(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space countdown on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync_until_full)
        with pytest.raises(fc.UsageError, match=r"checkpoint.safetensors \(No space countdown.*--resume"):
            start_run(out="run")
    assert len(load_checkpoint(RunDirectory("run")).history) == 1
    mixed = start_run(out="run", resume=True).model.state_dict()
    assert_identical(mixed, start_run().model.state_dict())
    assert not torch.equal(mixed["fc1.weight"], start_run(precision=32).model.fc1.weight)


def test_divergence_keeps_last_finite_checkpoint(make_npz, monkeypatch):
    start_run = partial(train, "lenet_relu", make_npz(), epoch_decay=1)
    expected = start_run(epochs=2)
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "get_learning_rate", lambda _, epoch, *__: 1e-3 if epoch < 2 else float("inf"))
        with pytest.raises(fc.UsageError, match=r"in epoch 3.*--init run"):
            start_run(out="run")
    assert_close(
        start_run(init="run", epochs=1, learning_rate=1e-12).model.state_dict(), expected.model.state_dict()
    )


def test_lock_rejects_second_writer(make_npz, monkeypatch):
    start_run, errors = partial(train, "lenet_relu", make_npz(), epochs=1, out="run"), []

    def start_second_writer(*_):
        with pytest.raises(fc.UsageError, match="another process is writing") as error:
            start_run(resume=True)
        errors.append(error)

    monkeypatch.setattr(RunDirectory, "write_history", start_second_writer)
    start_run()
    assert errors


def test_resume_rejects_truncated_checkpoint(make_npz, monkeypatch):
    monkeypatch.setattr(RunDirectory, "write_history", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        train("lenet_relu", make_npz(), out="run")
    Path("run/checkpoint.safetensors").write_bytes(Path("run/checkpoint.safetensors").read_bytes()[:-9])
    with pytest.raises(fc.UsageError, match=r"checkpoint\.safetensors is damaged"):
        train("lenet_relu", make_npz(), out="run", resume=True)


def test_micro_batches_match_full_batch(make_npz):
    start_run = partial(
        train, "lenet_relu", make_npz(), epochs=2, batch_size=25, optimizer="sgd", learning_rate=0.1
    )
    assert_close(start_run(micro_batches=3).model.state_dict(), start_run().model.state_dict())


TORCHRUN_SCRIPT = """
import json, os, sys, torch, frugalconv as fc
from torch import nn
from frugalconv.cli import main
from frugalconv.training.callbacks import Callback
from frugalconv.training.trainer import Trainer

write_results = Trainer._test_and_write_results
def save_rank_weights(trainer, run_directory):
    torch.save(trainer.model.state_dict(), f"{run_directory.path}-{trainer.rank}.pt")
    write_results(trainer, run_directory)
Trainer._test_and_write_results = save_rank_weights

class StopFromRankOne(Callback):
    def on_epoch_begin(self, trainer, epoch):
        trainer.model[1].requires_grad_(epoch == 2)
        trainer.model[2].bias.requires_grad_(False)
        trainer.should_stop = trainer.rank == 1 and epoch == 2

extensions = {"callbacks": [StopFromRankOne()], "loss_fn": nn.MultiMarginLoss(), "num_workers": 1}
model = nn.Sequential(nn.Flatten(), nn.Linear(256, 3).requires_grad_(False), nn.Linear(3, 3))
fc.train(model, "data.npz", epochs=5, batch_size=30, optimizer="sgd", shift=0.1, out="extended", **extensions)
fc.train("resnet18_compound_i", "data.npz", width=0.125, epochs=2, out="batch_norm", micro_batches=2)
sys.argv = "frugalconv train --model lenet_relu --data data.npz --recipe recipe.toml".split()
sys.argv += ["--out", "plain", "--json"]
main()
"""


def test_torchrun_ranks_agree_and_match_single_process(make_npz, make_striped_images, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    images, labels = make_striped_images(23, seed=5)
    data = make_npz(test_images=images, test_labels=labels)
    Path("recipe.toml").write_text('epochs = 2\nbatch_size = 25\noptimizer = "sgd"\nlearning_rate = 0.1')
    Path("script.py").write_text(TORCHRUN_SCRIPT)
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launch += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    result = subprocess.run(
        [sys.executable, *launch.split(), "script.py"], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    for name in ("batch_norm", "plain", "extended"):
        assert_identical(torch.load(f"{name}-0.pt"), torch.load(f"{name}-1.pt"))
    for name in ("batch_norm", "plain"):
        stored = json.loads(Path(name, "metrics.json").read_text())["test"]
        assert (stored["samples"], stored) == (23, pytest.approx(fc.evaluate(name)["test"], abs=1e-4))
    single_process_run = train("lenet_relu", data, recipe="recipe.toml")
    assert_close(fc.load("plain").state_dict(), single_process_run.model.state_dict())
    assert json.loads(result.stdout)["test"] == pytest.approx(single_process_run.metrics["test"], abs=1e-4)
    actual_accuracy, expected_accuracy = (
        Path(path, "history.csv").read_text().split(",")[-1] for path in ("plain", single_process_run.path)
    )
    assert actual_accuracy == expected_accuracy
    assert RunDirectory("extended").read_metrics()["epochs"] == 2
