import csv
import json
import sys
from functools import partial

import numpy as np
import pytest
import torch

import frugalconv as fc
from frugalconv.runs.checkpoint import save_checkpoint
from frugalconv.runs.directory import RunDirectory
from frugalconv.training import checkpointer

train = partial(fc.train, "lenet_compound", progress=False, device="cpu")


pytestmark = pytest.mark.usefixtures("temporary_cwd")


def read_history(run):
    with (run.path / "history.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_train_learns_digits_and_writes_run_directory():
    run = train("digits", epochs=12)
    assert run.metrics["test"]["accuracy"] > 0.85
    assert {file.name for file in run.path.iterdir()} == {
        "config.json",
        "model.safetensors",
        "seen.safetensors",
        "metrics.json",
        "history.csv",
        "curves.png",
        "confusion_matrix.png",
    }
    config = json.loads((run.path / "config.json").read_text())
    assert (config["format_version"], config["recipe"]["epochs"], len(read_history(run))) == (4, 12, 12)
    assert config["data"]["samples"] == {"train": 1437, "test": 360}
    assert fc.evaluate(run.path, device="cpu")["test"] == run.metrics["test"]
    assert not fc.load(run.path).training


@pytest.mark.parametrize(("size", "batch_size"), [((96,), 32), ((15, 15, 3), 64), ((12, 12, 12), 32)])
def test_default_recipe_depends_on_dimensions(make_npz, size, batch_size):
    run = train(make_npz(size=size), epochs=25, epoch_decay=1, learning_rate=3e-3)
    assert run.metrics["test"]["accuracy"] > 0.9
    assert json.loads((run.path / "config.json").read_text())["recipe"]["batch_size"] == batch_size


def test_loaded_model_takes_preprocessed_input(make_npz):
    path = make_npz()
    run, arrays = train(path, epochs=2, width=0.5), np.load(path)
    logits = fc.load(run.path)(torch.from_numpy(arrays["test_images"])[:, None] / 255)
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(arrays["test_labels"]))
    assert loss.item() == pytest.approx(run.metrics["test"]["loss"])


def test_batch_norm_model_standardizes_and_resumes(make_npz, monkeypatch):
    path = make_npz(size=(8, 8))  # The last stage is 1x1, and the last batch has one sample.
    start_run = partial(
        fc.train, "shnn26", path, width=0.1, epochs=2, batch_size=59, progress=False, device="cpu"
    )
    run, arrays = start_run(), np.load(path)
    preprocessing = json.loads((run.path / "config.json").read_text())["preprocessing"]
    assert preprocessing["mean"] == pytest.approx([arrays["train_images"].mean() / 255])
    images = (
        torch.from_numpy(arrays["test_images"])[:, None] / 255 - preprocessing["mean"][0]
    ) / preprocessing["std"][0]
    loss = torch.nn.functional.cross_entropy(
        fc.load(run.path)(images), torch.from_numpy(arrays["test_labels"])
    )
    assert loss.item() == pytest.approx(run.metrics["test"]["loss"], rel=1e-4)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_history", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            start_run(out="stopped")
    assert_same_weights(start_run(out="stopped", resume=True), run)
    with pytest.raises(fc.UsageError, match="batch_size must be at least 2"):
        start_run(batch_size=1)


def test_best_validation_epoch_is_saved(make_npz):
    # The validation labels are wrong, so more training lowers the validation accuracy.
    data = make_npz(splits=("train", "val", "test"), val_labels=(np.arange(24) + 1) % 3)
    run = train(data, epochs=6, batch_size=16)
    best = max(read_history(run), key=lambda row: (float(row["val_accuracy"]), -float(row["val_loss"])))
    assert run.metrics["kept_epoch"] == int(best["epoch"]) < 6
    assert run.metrics["val"]["loss"] == pytest.approx(float(best["val_loss"]))


def test_seed_determines_weights_and_preserves_global_generator(make_npz):
    before = torch.get_rng_state()
    first, repeated, other = (train(make_npz(), epochs=2, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_weights(first, repeated)
    assert not torch.equal(first.model.fc1.weight, other.model.fc1.weight)
    assert [run.path.name[-6:] for run in (first, repeated, other)] == ["d-data", "data-2", "data-3"]


def test_max_steps_and_validation_share_apply(make_npz):
    run = train(make_npz(), max_steps=5, batch_size=16, validation_share=0.2)
    assert [row["steps"] for row in read_history(run)] == ["3", "5"]
    assert run.metrics["val"]["samples"] == 12


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_resume_is_exact_and_rejects_changed_config(make_npz, monkeypatch, optimizer):
    start_run = partial(train, make_npz(), epochs=4, batch_size=16, optimizer=optimizer)

    def save_and_interrupt(run_directory, state):
        save_checkpoint(run_directory, state)
        if len(state.history) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "save_checkpoint", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            start_run(out="interrupted")
    with pytest.raises(fc.UsageError, match="unfinished run"):
        fc.load("interrupted")
    with pytest.raises(fc.UsageError, match="different 'seed'"):
        start_run(out="interrupted", resume=True, seed=5)
    with pytest.raises(fc.UsageError, match="different 'momentum'"):
        start_run(out="interrupted", resume=True, momentum=0.5)
    resumed = start_run(out="interrupted", resume=True)
    assert_same_weights(resumed, start_run())
    assert start_run(out="interrupted", resume=True).metrics == resumed.metrics


def test_resume_finds_directory_with_same_config(make_npz):
    first, _ = (train(make_npz(), epochs=1, seed=seed) for seed in (1, 2))
    assert train(make_npz(), epochs=1, seed=1, resume=True).path == first.path


def test_fingerprint_detects_changed_data_and_accepts_moved_data(make_npz, make_striped_images):
    data = make_npz(splits=["train"])
    run = train(data, epochs=1, out="run")
    assert fc.evaluate("run", data.rename("moved.npz"))["test"] == run.metrics["test"]
    images, labels = make_striped_images(60)
    make_npz(splits=["train"], train_images=images[::-1], train_labels=labels[::-1])
    with pytest.raises(fc.UsageError, match="changed since training"):
        fc.evaluate("run")
    with pytest.raises(fc.UsageError, match="different 'data'"):
        train(data, epochs=1, out="run", resume=True)


def test_train_accepts_numpy_scalars_and_torch_device(make_npz):
    run = train(make_npz(), epochs=np.int64(2), seed=np.int32(1), momentum=0, device=torch.device("cpu"))
    assert run.metrics["epochs"] == 2


def test_existing_run_is_not_overwritten(make_npz):
    run = train(make_npz(), epochs=1, out="run")
    with pytest.raises(fc.UsageError, match="already exists"):
        train(make_npz(), epochs=2, out="run")
    assert json.loads((run.path / "metrics.json").read_text()) == run.metrics


def test_nan_loss_raises_usage_error(make_npz):
    with pytest.raises(fc.UsageError, match="loss became nan"):
        train(make_npz(), optimizer="sgd", learning_rate=1e30)


def test_evaluate_validates_other_data(make_npz, make_striped_images):
    run = train(make_npz(), epochs=15, epoch_decay=1, batch_size=16)
    images, labels = make_striped_images(36, seed=9)
    without_class_0 = make_npz(
        "other.npz", ["test"], test_images=images[labels > 0], test_labels=labels[labels > 0]
    )
    assert fc.evaluate(run.path, without_class_0)["test"]["accuracy"] == 1
    for other, message in [
        (make_npz("a.npz", size=(20, 20)), "samples of shape"),
        (make_npz("b.npz", ["train"]), "no test split"),
        (make_npz("c.npz", ["test"], test_labels=np.full(24, 9)), "class '9'"),
        (make_npz("d.npz", ["test"], test_images=images[:24] / 255), "full scale"),
    ]:
        with pytest.raises(fc.UsageError, match=message):
            fc.evaluate(run.path, other)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"format_version": 99}', "upgrade frugalconv"),
        ("config.json", '{"format_version": 1}', "config.json is damaged"),
        ("config.json", "{", "config.json is damaged"),
        ("model.safetensors", "cut", "model.safetensors is damaged"),
    ],
)
def test_load_rejects_damaged_run_directory(make_npz, file, content, message):
    run = train(make_npz(), epochs=1)
    (run.path / file).write_text(content)
    with pytest.raises(fc.UsageError, match=message):
        fc.load(run.path)


def test_plots_do_not_parse_class_names_as_math(make_npz):
    names = np.array([r"$\nonsense{$", "猫", "c"])
    run = train(make_npz(train_labels=np.tile(names, 20), test_labels=np.tile(names, 8)), epochs=1)
    assert (run.path / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")


def test_train_does_not_seed_unused_devices(make_npz, monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    train(make_npz(), epochs=1)
    assert not seeds


@pytest.mark.parametrize(
    "arguments", [{"num_workers": -1}, {"num_workers": "2"}, {"callbacks": [print]}, {"loss_fn": "mse"}]
)
def test_train_rejects_invalid_extension_argument(arguments):
    with pytest.raises(fc.UsageError, match=f"^{next(iter(arguments))} must be"):
        train("digits", **arguments)
