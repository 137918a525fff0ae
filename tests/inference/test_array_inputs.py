from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import frugalconv as fc

pytestmark = pytest.mark.usefixtures("temporary_cwd")
SIGNALS, LABELS = np.random.default_rng(0).normal(size=(20, 6, 6)).astype("f4"), np.arange(20) % 2


def train_linear_model(data, **settings):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    return fc.train(model, data, max_steps=1, standardize=False, device="cpu", progress=False, **settings)


def check_predictions(run, path, signals):
    rows = fc.predict(run, path, model=run.model, device="cpu")
    expected = run.model(torch.from_numpy(signals)).softmax(1).detach()
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in rows], expected, 1e-5)
    return rows


@pytest.mark.parametrize("is_dataset", [False, True])
def test_predict_and_evaluate_take_training_layout(is_dataset):
    stored = SIGNALS if is_dataset else SIGNALS.mT  # The samples are square, so only the run tells the axes.
    np.savez("d.npz", x_train=stored[:14], y_train=LABELS[:14], x_test=stored[14:], y_test=LABELS[14:])
    np.save("one.npy", stored[3])
    if is_dataset:
        splits = [(SIGNALS[rows], LABELS[rows]) for rows in (slice(14), slice(14, 20))]
        run = train_linear_model([TensorDataset(*map(torch.from_numpy, split)) for split in splits])
    else:
        run = train_linear_model("d.npz", channel_axis=-1)
    assert check_predictions(run, "d.npz", SIGNALS[14:])[5]["index"] == 5
    assert "index" not in check_predictions(run, "one.npy", SIGNALS[3:4])[0]
    metrics = fc.evaluate(run, "d.npz", model=run.model, device="cpu")
    assert metrics["test"]["loss"] == pytest.approx(run.metrics["test"]["loss"])


def test_predict_pads_series_to_stored_length():
    def format_series(values):
        return ":".join(",".join(map(str, channel)) for channel in values)

    rows = [
        f"{format_series(signal[:, label:])}:{label}" for signal, label in zip(SIGNALS, LABELS, strict=True)
    ]
    Path("d.ts").write_text("\n".join(["@classLabel true 0 1", "@data", *rows]))
    Path("new.ts").write_text(f"@classLabel false\n@data\n{format_series(SIGNALS[0, :, :5])}")
    expected = np.concatenate([SIGNALS[:1, :, :5], SIGNALS[:1, :, :5].mean(2, keepdims=True)], 2)
    assert check_predictions(train_linear_model("d.ts"), "new.ts", expected)[0]["line"] == 3
