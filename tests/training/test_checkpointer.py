"""Which epochs are saved."""

import pytest
import torch

import frugalconv as fc
from frugalconv.runs.checkpoint import TrainerState, load_checkpoint
from frugalconv.runs.directory import RunDirectory
from frugalconv.training import checkpointer
from frugalconv.training.callbacks import Callback
from frugalconv.training.distributed import DistributedContext


@pytest.mark.parametrize(
    ("device", "save_seconds", "expected_epochs"),
    [
        ("cpu", 9, [1, 2, 3, 4, 5, 6]),
        ("cuda", 0.1, [1, 2, 3, 4, 5, 6]),
        ("cuda", 0.3, [1, 3, 5, 6]),
        ("cuda", 9, [1, 4, 6]),
    ],
)
def test_slow_saves_are_throttled_on_gpu(device, save_seconds, expected_epochs, monkeypatch, tmp_path):
    def record_save(_, state):
        elapsed_seconds.append(save_seconds)
        saved_epochs.append(len(state.history))

    elapsed_seconds, saved_epochs = [], []
    monkeypatch.setattr(checkpointer, "monotonic", lambda: sum(elapsed_seconds))
    monkeypatch.setattr(checkpointer, "save_checkpoint", record_save)
    saver = checkpointer.Checkpointer(RunDirectory(tmp_path), DistributedContext(torch.device(device)), None)
    for epoch in range(1, 7):
        elapsed_seconds.append(11)
        saver.update_state(TrainerState(history=[{"epoch": 1}] * epoch))
        saver.save_if_due()
    saver.save_pending_state()
    assert saved_epochs == expected_epochs


@pytest.mark.usefixtures("temporary_cwd")
def test_interrupt_saves_last_complete_epoch_even_if_not_due(make_npz, monkeypatch):
    class InterruptInThirdEpoch(Callback):
        def on_step_end(self, trainer, step, loss):
            if step == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr(checkpointer.Checkpointer, "save_if_due", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        fc.train("lenet_relu", make_npz(), callbacks=[InterruptInThirdEpoch()], out="run", progress=False)
    assert len(load_checkpoint(RunDirectory("run")).history) == 2
