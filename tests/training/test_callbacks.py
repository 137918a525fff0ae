"""User callbacks, early stopping and TensorBoard logging."""

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.training import trainer as trainer_module
from frugalconv.training.callbacks import Callback, EarlyStopping

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, "lenet_relu", progress=False, device="cpu", batch_size=30)


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    for name in ("training.plots.plot_curves", "tasks.plots.plot_confusion_matrix"):
        monkeypatch.setattr(f"frugalconv.{name}", lambda *_: b"")


class Recorder(Callback):
    def __init__(self, interrupted_epoch=None):
        self.events, self.losses, self.interrupted_epoch = [], [], interrupted_epoch

    def on_train_begin(self, trainer):
        self.events.append(f"begin after {len(trainer.history)}")

    def on_epoch_begin(self, trainer, epoch):
        self.events.append(f"epoch {epoch}")

    def on_step_end(self, trainer, step, loss):
        self.events.append(step)
        self.losses.append(loss.item())

    def on_epoch_end(self, trainer, metrics):
        assert metrics["train_loss"] == pytest.approx(np.mean(self.losses[-2:]))
        trainer.model.fc1.weight.data.mul_(0.9)
        if metrics["epoch"] == self.interrupted_epoch:
            raise KeyboardInterrupt

    def on_train_end(self, trainer):
        self.events.append("end")


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_hooks_are_called_in_order_and_resume_is_exact(make_npz, micro_batches):
    start_run = partial(train, make_npz(), epochs=2, micro_batches=micro_batches)
    interrupted, resumed = Recorder(interrupted_epoch=1), Recorder()
    with pytest.raises(KeyboardInterrupt):
        start_run(callbacks=[interrupted], out="run")
    run = start_run(callbacks=[resumed], out="run", resume=True)
    assert interrupted.events == ["begin after 0", "epoch 1", 1, 2, "end"]
    assert resumed.events == ["begin after 1", "epoch 2", 3, 4, "end"]
    assert_close(run.model.state_dict(), start_run(callbacks=[Recorder()]).model.state_dict(), rtol=0, atol=0)


def test_stop_request_is_saved_in_checkpoint(make_npz, monkeypatch):
    class StopAtThirdStep(Callback):
        def on_step_end(self, trainer, step, loss):
            trainer.should_stop |= step == 3

    start_run = partial(train, make_npz(), epochs=5, callbacks=[StopAtThirdStep()], out="run", resume=True)
    with monkeypatch.context() as patch:
        patch.setattr(trainer_module, "write_results", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            start_run()
    assert start_run().metrics["steps"] == 4


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"monitor": "val_loss"}, [3, 2, 2], False),
        ({"monitor": "val_loss"}, [3, 2, 2, 4], True),
        ({"monitor": "val_accuracy"}, [1, 2, 1, 3], False),
        ({"monitor": "val_accuracy", "min_delta": 1}, [1, 1.5, 2], True),
    ],
)
def test_early_stopping_counts_epochs_without_improvement(options, values, expected):
    history = [{options["monitor"]: value} for value in values]
    trainer = SimpleNamespace(history=history, config=None, should_stop=False)
    EarlyStopping(2, **options).on_epoch_end(trainer, history[-1])
    assert trainer.should_stop == expected


def test_early_stopping_counts_epochs_before_resume(make_npz):
    data = make_npz(splits=("train", "val", "test"))
    # With this learning rate, the validation accuracy is constant.
    start_run = partial(train, data, learning_rate=1e-12, early_stopping_patience=2, out="run", resume=True)
    with pytest.raises(KeyboardInterrupt):
        start_run(callbacks=[Recorder(interrupted_epoch=1)])
    assert start_run().metrics["epochs"] == 3


@pytest.mark.parametrize(
    ("monitor", "message"), [(None, "no validation split"), ("val_miou", "monitor must be")]
)
def test_early_stopping_rejects_missing_metric(make_npz, monitor, message):
    with pytest.raises(fc.UsageError, match=message):
        train(make_npz(), callbacks=[EarlyStopping(monitor=monitor)])
    assert not Path("runs").exists()


def test_tensorboard_logs_each_epoch_once_across_resume(make_npz):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    start_run = partial(train, make_npz(), epochs=3, tensorboard=True, out="run", resume=True)
    with pytest.raises(KeyboardInterrupt):
        start_run(callbacks=[Recorder(interrupted_epoch=2)])
    run = start_run()
    events = EventAccumulator("run/tensorboard").Reload().Scalars("steps")
    assert [(event.step, event.value) for event in events] == [(1, 2), (2, 4), (3, 6)]
    assert start_run(tensorboard=False).metrics == run.metrics
