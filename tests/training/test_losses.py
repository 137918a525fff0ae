"""`loss_fn` and class weights."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.tasks import plots
from frugalconv.training.callbacks import Callback

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, progress=False, device="cpu", epochs=2, optimizer="sgd", learning_rate=0.05)
IMBALANCED_LABELS = np.repeat([0, 1, 2], [30, 20, 10])


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    monkeypatch.setattr("frugalconv.training.plots.plot_curves", lambda *_: b"")
    for name in ("plot_confusion_matrix", "plot_segmentation_examples", "plot_super_resolution_examples"):
        monkeypatch.setattr(plots, name, lambda *_: b"")


def build_classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, 3))


def build_conv(channel_count):
    torch.manual_seed(0)
    return nn.Conv2d(channel_count, channel_count, 1)


class Interrupt(Callback):
    def on_epoch_end(self, trainer, metrics):
        raise KeyboardInterrupt


@pytest.mark.parametrize("task", ["classify", "segment", "upscale"])
def test_torch_loss_matches_equivalent_recipe(
    task, make_npz, make_segmentation_dataset, super_resolution_directory
):
    build, data, loss_fn, settings = {
        "classify": (
            build_classifier,
            make_npz(),
            nn.CrossEntropyLoss(label_smoothing=0.3),
            {"label_smoothing": 0.3},
        ),
        "segment": (
            partial(build_conv, 3),
            make_segmentation_dataset(),
            nn.CrossEntropyLoss(ignore_index=255),
            {"dice_weight": 0},
        ),
        "upscale": (partial(build_conv, 1), super_resolution_directory, F.mse_loss, {}),
    }[task]
    expected = train(build(), data, task=task, **settings)
    actual = train(build(), data, task=task, loss_fn=loss_fn)
    assert_close(actual.model.state_dict(), expected.model.state_dict())
    assert fc.evaluate(actual, model=build(), device="cpu")["test"] == actual.metrics["test"]


def test_resume_requires_same_loss(make_npz):
    def build_loss(model, smoothing=0.1, penalty=1e-3):
        return lambda output, targets: (
            F.cross_entropy(output, targets, label_smoothing=smoothing)
            + penalty * model[2].weight.abs().sum()
        )

    data, model, reference = make_npz(), build_classifier(), build_classifier()
    with pytest.raises(KeyboardInterrupt):
        train(model, data, loss_fn=build_loss(model), callbacks=[Interrupt()], out="run")
    for loss_fn in (
        None,
        nn.CrossEntropyLoss(),
        build_loss(model, smoothing=0.11),
        build_loss(model, penalty=0),
    ):
        with pytest.raises(fc.UsageError, match="different 'loss_fn'"):
            train(model, data, loss_fn=loss_fn, out="run", resume=True)
    train(model, data, loss_fn=build_loss(model), out="run", resume=True)
    train(reference, data, loss_fn=build_loss(reference))
    assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss_fn": nn.CrossEntropyLoss}, "must be a function"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, "scalar tensor, got shape"),
        ({"loss_fn": lambda output: output.sum()}, "failed on output of shape"),
        ({"loss_fn": lambda output, _: output.detach().sum()}, "no gradient"),
        ({"loss_fn": nn.Bilinear(3, 1, 1)}, "'weight', which would not be trained"),
        ({"loss_fn": F.cross_entropy, "class_weights": "balanced"}, "replaces the loss that class_weights"),
        ({"class_weights": [1, 2]}, "2 values, but the data has 3 classes"),
        ({"class_weights": {"cat": 2}}, "'cat', which is not a class"),
        ({"class_weights": [0, 0, 0]}, "is 0 for every class"),
    ],
)
def test_invalid_loss_is_rejected_before_run_directory_exists(make_npz, arguments, message):
    with pytest.raises(fc.UsageError, match=message):
        train(build_classifier(), make_npz(), **arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"class_weights": "balanced"},
        {"class_weights": [2, 3, 6], "micro_batches": 3},
        {"class_weights": {"1": 1.5, "2": 3}},
    ],
    ids=str,
)
def test_class_weights_match_torch_on_full_batch(make_npz, settings):
    data, (model, reference) = (
        make_npz(train_labels=IMBALANCED_LABELS),
        (build_classifier()[::2] for _ in range(2)),
    )
    train(model, data, **settings)
    train(reference, data, loss_fn=nn.CrossEntropyLoss(torch.tensor([2.0, 3, 6])))
    assert_close(model.state_dict(), reference.state_dict())


def test_resume_rejects_removed_class_weights(make_segmentation_dataset):
    start_run = partial(
        train, build_conv(3), make_segmentation_dataset(), task="segment", out="run", resume=True
    )
    metrics = start_run(class_weights="balanced").metrics
    assert start_run(class_weights="balanced").metrics == metrics
    with pytest.raises(fc.UsageError, match="different 'class_weights'"):
        start_run()
