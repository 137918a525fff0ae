import copy
import csv
import json
import logging
import math
import statistics
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.comparison import report
from frugalconv.models import MODEL_REGISTRY
from frugalconv.runs.directory import RunDirectory
from frugalconv.training.callbacks import Callback
from frugalconv.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("temporary_cwd")
compare = partial(fc.compare, progress=False, device="cpu", epochs=1)


def build_linear(num_classes, in_shape, bias=True):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(in_shape), num_classes, bias))


@pytest.fixture(autouse=True)
def _skip_plot_rendering(request, monkeypatch):
    """Rendering comparison.png takes longer than these runs, so only the report test does it."""
    if not request.node.name.startswith("test_report_averages"):
        monkeypatch.setattr(report, "encode_png", lambda figure: b"")


@pytest.fixture
def forbid_training(monkeypatch):
    """Return a function after which any training in this process fails."""
    return lambda: monkeypatch.setattr(Trainer, "fit", None)


@pytest.fixture
def registered_name():
    fc.register_model("registered", lambda num_classes, in_shape: build_linear(num_classes, in_shape))
    yield "registered"
    del MODEL_REGISTRY["registered"]


def test_report_averages_seeds_and_datasets_and_runs_are_reused(make_npz, forbid_training):
    datasets = [make_npz("=a|b.npz"), make_npz("signals.npz", size=(96,))]
    result = compare(["lenet_relu", "lenet_f2:width=0.5"], datasets, seeds=2)
    runs = sorted(result.path.glob("lenet_relu-signals*"))
    aucs = [json.loads((run / "metrics.json").read_text())["test"]["auc"] for run in runs]
    image_row, _, signal_row, _, average_row, _ = result.rows
    assert (signal_row["auc"], signal_row["auc_std"]) == (statistics.fmean(aucs), statistics.stdev(aucs))
    assert average_row["auc"] == pytest.approx((image_row["auc"] + signal_row["auc"]) / 2)
    assert signal_row["runs"] == [run.name for run in runs]
    assert signal_row["parameters"] == sum(parameter.numel() for parameter in fc.load(runs[0]).parameters())
    assert f"{100 * signal_row['auc']:.2f} ± {100 * signal_row['auc_std']:.2f}" in result.table
    assert r"=a\|b" in (result.path / "comparison.md").read_text()
    assert (result.path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    with (result.path / "comparison.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["data"] == "'=a|b"

    forbid_training()
    assert compare("lenet_relu", datasets[1], seeds=2).rows[0]["auc"] == signal_row["auc"]


def test_diverged_run_is_excluded_from_the_report(make_npz):
    result = compare(["lenet_relu:learning_rate=1e30", "lenet"], make_npz(), optimizer="sgd", batch_size=8)
    assert [row["model"] for row in result.rows] == ["lenet"]
    assert result.diverged == ["lenet_relu:learning_rate=1e30 on data, seed 0"]


@pytest.mark.slow
def test_parallel_jobs_match_serial_results(make_npz, registered_name, forbid_training, capfd):
    class LocalModule(nn.Linear):  # Not importable, like a class in __main__.
        def forward(self, input):
            return super().forward(input.flatten(1))

    models = ["lenet_relu", "lenet_relu:learning_rate=1e30", registered_name, LocalModule(256, 3)]
    models.append(lambda num_classes, in_shape: LocalModule(256, num_classes))
    data, settings = make_npz(), {"seeds": 2, "optimizer": "sgd", "batch_size": 8}
    serial = compare(models, data, out="serial", **settings)
    parallel = compare(models, data, jobs=2, progress=True, **settings)
    assert "lenet_relu on data, seed 1: epoch 1/1" in capfd.readouterr().err
    assert parallel.diverged == serial.diverged != []
    assert [row["model"] for row in parallel.rows] == ["lenet_relu", "registered", "LocalModule", "lambda"]
    for actual, expected in zip(parallel.rows, serial.rows, strict=True):
        for column in ("auc", "auc_std", "parameters"):
            assert actual[column] == pytest.approx(expected[column], abs=1e-3)

    forbid_training()
    assert compare("lenet_relu", data, **settings).rows[0]["auc"] == parallel.rows[0]["auc"]


def test_changed_dataset_is_retrained(make_striped_images):
    images, labels = map(torch.from_numpy, make_striped_images(40))
    first, second = (
        compare("lenet_relu", torch.utils.data.TensorDataset(inputs[:, None], labels)).rows[0]
        for inputs in (images, images // 255)
    )
    assert first["runs"] != second["runs"]
    assert first["auc"] != second["auc"]


def test_seeds_reinitialize_a_factory_but_not_a_module(make_npz):
    module = build_linear(3, (1, 16, 16))
    rng_state = torch.get_rng_state()
    result = compare(
        {"../a module": module, "factory": build_linear}, make_npz(), seeds=2, learning_rate=1e-12
    )
    assert torch.equal(torch.get_rng_state(), rng_state)
    module_weights, factory_weights = (
        [fc.load(result.path / run, copy.deepcopy(module))[1].weight for run in row["runs"]]
        for row in result.rows
    )
    assert_close(module_weights, [module[1].weight] * 2)
    assert not torch.allclose(*factory_weights, atol=1e-3)
    assert result.rows[0]["runs"] == ["a_module-data", "a_module-data-2"]
    assert result.table.count("start from the same weights") == 1
    for row in result.rows:
        assert (row["parameters"], row["multiplications"]) == (771, 768)
        assert row["latency_ms"] > 0


def test_user_modules_are_not_modified_and_labels_are_unique(make_npz):
    module = build_linear(3, (1, 16, 16))
    expected = copy.deepcopy(module.state_dict())
    models = [module, module, copy.deepcopy(module), lambda *_: module, partial(build_linear, bias=False)]
    result = compare(models, make_npz())
    assert [row["model"] for row in result.rows] == ["Sequential", "Sequential-2", "lambda", "build_linear"]
    assert_close(module.state_dict(), expected, rtol=0, atol=0)
    assert module.training
    assert module[1].weight.grad is None


def test_runs_of_user_code_are_never_reused(make_npz, registered_name):
    models, data = [build_linear(3, (1, 16, 16)), build_linear, registered_name], make_npz()
    first, second = (compare(models, data).rows for _ in range(2))
    assert len({row["runs"][0] for row in first + second}) == 6


def test_runs_with_a_custom_loss_are_never_reused(make_npz):
    data, loss_fn = make_npz(), nn.CrossEntropyLoss()
    first, second = (compare("lenet", data, loss_fn=loss_fn).rows[0]["runs"] for _ in range(2))
    assert first != second


def test_callback_state_is_not_shared_between_runs(make_npz):
    epoch_counts = []

    class EpochCounter(Callback):
        count = 0

        def on_epoch_end(self, trainer, metrics):
            self.count += 1
            epoch_counts.append(self.count)

    compare(build_linear, make_npz(), seeds=2, callbacks=[EpochCounter()])
    assert epoch_counts == [1, 1]


def test_factory_takes_the_task_of_the_named_models(super_resolution_directory):
    def build_conv(num_classes, in_shape):
        return nn.Conv2d(in_shape[0], in_shape[0], 3, padding=1)

    rows = compare([build_conv, "srcnn"], super_resolution_directory, max_steps=1).rows
    assert rows[0]["parameters"] == 10
    assert rows[0]["bicubic_psnr"] == rows[1]["bicubic_psnr"]


def test_report_names_uncounted_operators(make_npz):
    class SortedLinear(nn.Linear):
        def forward(self, input):
            return super().forward(input.flatten(1).sort().values)

    assert "The costs of SortedLinear omit" in compare(SortedLinear(256, 3), make_npz()).table


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (["lenet_relu", "lenet:width=-1"], "^lenet:width=-1: .* must be"),
        (["lenet_relu", "lenet:flip=7"], "^lenet:flip=7: .* must be"),
        (["lenet_relu", lambda: None], r"^lambda: .* build\(num_classes, in_shape\)"),
        (["lenet_relu", 3], "^int: a model must be a name"),
        ([lambda *_: None], "must return an nn.Module, got NoneType"),
        ({1: "lenet"}, "must be non-empty strings, got 1"),
        ([], "models is empty"),
    ],
)
def test_invalid_model_is_rejected_before_training(make_npz, forbid_training, models, message):
    forbid_training()
    with pytest.raises(fc.UsageError, match=message):
        compare(models, make_npz())


def test_unpicklable_model_is_rejected_before_workers_start(make_npz, tmp_path):
    module = build_linear(3, (1, 16, 16))
    module.lock = threading.Lock()
    with pytest.raises(fc.UsageError, match=r"'Sequential' cannot be pickled.*use jobs=1"):
        compare(["lenet", module], make_npz(), jobs=2)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_compare_waits_for_a_locked_run(make_npz, forbid_training, monkeypatch):
    first = compare("lenet_relu", data := make_npz())
    run = RunDirectory(first.path / first.rows[0]["runs"][0])
    metrics_path = (run.path / "metrics.json").rename("metrics.json")
    lock_acquired, compare_blocked = threading.Event(), threading.Event()

    def finish_run_when_compare_blocks():
        with run.acquire_lock():
            lock_acquired.set()
            if compare_blocked.wait(60):
                metrics_path.rename(run.path / "metrics.json")

    monkeypatch.setattr(logging.getLogger("frugalconv"), "warning", lambda *_: compare_blocked.set())
    forbid_training()
    threading.Thread(target=finish_run_when_compare_blocks).start()
    lock_acquired.wait()
    assert compare("lenet_relu", data).rows[0]["runs"] == first.rows[0]["runs"]
    assert not metrics_path.exists()


def test_folds_are_reusable_runs_and_the_report_is_over_folds(make_npz, forbid_training):
    result = compare("lenet_relu", data := make_npz(), folds=2, seeds=2, width=0.2)
    (row,) = result.rows
    runs = [RunDirectory(result.path / name) for name in row["runs"]]
    assert [run.read_config().data.sample_counts for run in runs] == [{"train": 30, "test": 30}] * 4
    aucs = [run.read_metrics()["test"]["auc"] for run in runs]
    fold_aucs = statistics.fmean(aucs[:2]), statistics.fmean(aucs[2:])
    assert (row["auc"], row["auc_std"]) == (statistics.fmean(fold_aucs), statistics.stdev(fold_aucs))
    assert (row["folds"], row["seeds"], row["majority_accuracy"]) == (2, 2, 1 / 3)
    assert "over folds" in result.table
    assert fc.evaluate(runs[2].path)["test"] == runs[2].read_metrics()["test"]

    forbid_training()
    assert compare("lenet_relu", data, folds=2, seeds=2, width=0.2).rows[0]["runs"] == row["runs"]
    with pytest.raises(fc.UsageError, match="cannot go with test_data"):
        compare("lenet_relu", data, folds=2, test_data=data)
    with pytest.raises(fc.UsageError, match="folds must be an integer from 2"):
        compare("lenet_relu", data, folds=0)
    with pytest.raises(fc.UsageError, match="fold must be an integer from 0 to below folds"):
        fc.train("lenet_relu", data, folds=2)
