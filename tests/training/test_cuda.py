"""Training on a GPU."""

import copy
import gc
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.models import find_model
from frugalconv.runs.checkpoint import load_checkpoint, save_checkpoint
from frugalconv.runs.directory import RunDirectory
from frugalconv.tasks.base import get_output_heads
from frugalconv.training import batch_loader, checkpointer, trainer
from frugalconv.training.callbacks import Callback, EarlyStopping
from frugalconv.training.memory_budget import MemoryBudget
from frugalconv.training.progress import ProgressReporter

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("temporary_cwd", "experimental_gpu"),
]
WIDE_MODELS = [
    "resnet18_compound_i",
    "resnet18_adder",
    "mobilenetv2_compound",
    "qphm26",
    "vphm26",
    "shnn26",
    "rcn26",
]
MODEL_NAMES = [
    *WIDE_MODELS,
    *("lenet_relu", "lenet_f2", "lenet_compound", "lenet_parallel_mixed_1p"),
    *("rc_mobilenet", "rc_squeezenext", "rc_efficientnetv2_b0", "rc_cmt", "repaa26"),
    *("unet", "deeplabv3", "rcrn", "drcn"),
]
SHORT_RUN = {"epochs": 3, "batch_size": 8, "learning_rate": 1e-4, "progress": False}
# Everything that a captured step can contain.
FULL_RECIPE = SHORT_RUN | {
    **{
        "epochs": 4,
        "learning_rate": 2e-3,
        "warmup": 0.3,
        "cosine": True,
        "clip_norm": 1,
        "weight_decay": 1e-3,
    },
    **{"standardize": True, "crop_padding": 2, "flip": True, "quarter_turns": True, "label_smoothing": 0.1},
}
ALL_SPLITS = ("train", "val", "test")


@pytest.fixture(autouse=True)
def _use_reproducible_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def replayed_graphs(monkeypatch):
    """Gets the id of the graph at each replay."""
    graph_ids, replay = [], torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        graph_ids.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return graph_ids


@pytest.fixture
def train_eagerly(monkeypatch):
    """`fc.train` with neither graphs nor device-resident data."""

    def train(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(MemoryBudget, "measure_spare_bytes", lambda _: 0)
            return fc.train(*args, **kwargs)

    return train


def read_history(run):
    return pd.read_csv(run.path / "history.csv").drop(columns="seconds")


def assert_same_run(actual, expected, tolerance=1e-5):
    pd.testing.assert_frame_equal(
        read_history(actual), read_history(expected), rtol=tolerance, atol=tolerance
    )
    weights = (run.model.state_dict() for run in (actual, expected))
    assert_close(*weights, rtol=tolerance, atol=tolerance, check_device=False)


def build_classifier(conv=nn.Conv2d):
    torch.manual_seed(0)
    features = conv(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(4 * 14 * 14, 3))


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_trains_from_graph_and_matches_cpu_output(
    name, make_npz, make_segmentation_dataset, super_resolution_directory, replayed_graphs
):
    if name == "unet":
        pytest.importorskip("segmentation_models_pytorch")
    task = find_model(name).task
    data = {
        "classify": make_npz(size=(32, 32)),
        "segment": make_segmentation_dataset(),
        "upscale": super_resolution_directory,
    }[task]
    options = {"width": 0.2} if name in WIDE_MODELS else {}
    run = fc.train(name, data, **SHORT_RUN | options | {"batch_size": 4, "epochs": 2})
    assert len(replayed_graphs) >= run.metrics["steps"] - 6
    assert fc.evaluate(run, device="cuda")["test"]["loss"] == pytest.approx(run.metrics["test"]["loss"], 1e-2)
    input = torch.rand(2, 3 if task == "segment" else 1, 32, 32)
    with torch.no_grad():
        expected, actual = (
            get_output_heads(run.model(input)),
            get_output_heads(copy.deepcopy(run.model).cuda()(input.cuda())),
        )
    assert_close(actual, expected, rtol=1e-2, atol=1e-3, check_device=False)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_losses_match_cpu(make_npz, optimizer, precision):
    settings = SHORT_RUN | {"optimizer": optimizer, "cosine": True, "clip_norm": 5, "learning_rate": 2e-3}
    expected = read_history(fc.train("lenet_compound", make_npz(), device="cpu", **settings))["train_loss"]
    actual = read_history(fc.train("lenet_compound", make_npz(), precision=precision, **settings))[
        "train_loss"
    ]
    assert actual.tolist() == pytest.approx(
        expected.tolist(), rel=0.02 if precision == "fp32" else 0.2, abs=0.02
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_replayed_training_equals_eager_training(
    make_npz, replayed_graphs, train_eagerly, optimizer, precision
):
    data, settings = (
        make_npz(splits=ALL_SPLITS),
        FULL_RECIPE | {"optimizer": optimizer, "precision": precision},
    )
    expected = train_eagerly(build_classifier(), data, **settings)
    assert not replayed_graphs
    actual = fc.train(build_classifier(), data, **settings)
    # Of 4 epochs of 7 full batches, 1 short one and 3 of validation, two of each shape and source warm up.
    # The final test and validation passes replay their third batch.
    assert len(replayed_graphs) == (28 - 4) + (4 - 2) + (12 - 4) + 2
    assert_same_run(actual, expected)


@pytest.mark.parametrize(
    "case", ["adder", "tropical", "uint16", "per_image", "dataset", "segment", "upscale"]
)
def test_replay_equals_eager_for_each_kind_of_step(
    case,
    make_npz,
    make_striped_images,
    make_segmentation_dataset,
    super_resolution_directory,
    replayed_graphs,
    train_eagerly,
):
    data, settings, build = make_npz(splits=ALL_SPLITS), FULL_RECIPE | {"optimizer": "sgd"}, build_classifier
    images, labels = make_striped_images(60)
    match case:
        case "adder" | "tropical":
            build = partial(build_classifier, fc.nn.AdderConv2d if case == "adder" else fc.nn.CompoundConv2d)
        case "uint16":
            data = make_npz(splits=["train"], train_images=images.astype(np.uint16) * 257)
        case "per_image":
            settings |= {"zoom": [0.8, 1.2]}
        case "dataset":
            data = torch.utils.data.TensorDataset(torch.from_numpy(images[:, None]), torch.from_numpy(labels))
        case "segment":
            data, build = make_segmentation_dataset(), partial(nn.Conv2d, 3, 3, 3, padding=1)
            settings = SHORT_RUN | {"task": case, "batch_size": 4, "zoom": [], "shift": 0, "crop_padding": 2}
        case "upscale":
            data, build, settings = (
                super_resolution_directory,
                partial(nn.Conv2d, 1, 1, 3, padding=1),
                SHORT_RUN | {"task": case},
            )
    model = build()
    expected = train_eagerly(copy.deepcopy(model), data, **settings)
    actual = fc.train(model, data, **settings)
    assert replayed_graphs
    assert_same_run(actual, expected, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"class_weights": "balanced", "optimizer": "adamw"},
        {"precision": "fp16"},
        {"optimizer": "sgd"},
        {"micro_batches": 2},
        {"zoom": [0.8, 1.2]},
    ],
    ids=str,
)
def test_steady_state_steps_do_not_synchronize(make_npz, monkeypatch, settings):
    track, checked_batches = ProgressReporter.track_batches, []

    def forbid_synchronization(reporter, batches, epoch):
        torch.cuda.set_sync_debug_mode("error" if epoch == 3 else "default")
        yield from track(reporter, batches, epoch)
        checked_batches.extend(batches if epoch == 3 else ())
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(ProgressReporter, "track_batches", forbid_synchronization)
    monkeypatch.setattr(trainer, "_STEPS_BETWEEN_CHECKS", 2)
    try:
        fc.train(build_classifier(), make_npz(), **FULL_RECIPE | settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(checked_batches) == 8


@pytest.mark.parametrize(("optimizer", "precision"), [("adam", "fp16"), ("sgd", "fp32")])
def test_resumed_run_equals_uninterrupted_run(make_npz, monkeypatch, optimizer, precision):
    def save_and_interrupt(directory, state):
        save_checkpoint(directory, state)
        raise KeyboardInterrupt

    data = make_npz(splits=ALL_SPLITS)
    settings = FULL_RECIPE | {"optimizer": optimizer, "precision": precision}
    expected = fc.train(build_classifier(), data, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "save_checkpoint", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fc.train(build_classifier(), data, out="stopped", **settings)
    assert len(load_checkpoint(RunDirectory("stopped")).history) == 1
    assert_same_run(fc.train(build_classifier(), data, out="stopped", resume=True, **settings), expected)


def test_divergence_stops_the_epoch(make_npz, monkeypatch, replayed_graphs):
    monkeypatch.setattr(trainer, "_STEPS_BETWEEN_CHECKS", 4)
    monkeypatch.setattr(trainer, "get_learning_rate", lambda *_: float("inf"))
    with pytest.raises(fc.UsageError, match="in epoch 1"):
        fc.train(build_classifier(), make_npz(), **SHORT_RUN | {"batch_size": 2})
    assert len(replayed_graphs) == 8 - 4


def test_user_module_code_runs_at_every_step(make_npz, replayed_graphs):
    class CountingLayer(nn.Module):
        step_count = 0

        def forward(self, input):
            self.step_count += self.training
            return input if input.sum() > 0 else -input

    run = fc.train(build_classifier().append(CountingLayer()), make_npz(), **SHORT_RUN)
    assert run.model[-1].step_count == run.metrics["steps"]
    assert not replayed_graphs


def test_loss_fn_and_callbacks_run_at_every_step(make_npz, replayed_graphs):
    class StepRecorder(Callback):
        def on_step_end(self, trainer, step, loss):
            calls.append(step)

    def compute_loss(output, targets):
        calls.append(None)
        return nn.functional.cross_entropy(output, targets)

    calls, data = [], make_npz()
    for options in ({"loss_fn": compute_loss}, {"callbacks": [StepRecorder()]}):
        fc.train(build_classifier(), data, **SHORT_RUN | options)
    assert calls == [None] * (1 + 24) + list(range(1, 25))  # One call identifies the loss.
    assert len(replayed_graphs) == 2  # Each test pass replays its third batch.
    fc.train(build_classifier(), data, callbacks=[EarlyStopping(monitor="train_loss")], **SHORT_RUN)
    assert len(replayed_graphs) > 10


def test_capture_succeeds_with_live_autograd_graph(make_npz, replayed_graphs):
    model = build_classifier().cuda()
    output = model(torch.rand(2, 1, 16, 16, device="cuda"))
    fc.train(model, make_npz(), **SHORT_RUN)
    assert replayed_graphs
    assert output.grad_fn is not None


def test_model_near_memory_limit_trains_eagerly(make_npz, monkeypatch, replayed_graphs, train_eagerly):
    layers = (
        nn.Upsample(scale_factor=64),
        nn.Conv2d(1, 8, 1),
        nn.AvgPool2d(256),
        nn.Flatten(),
        nn.Linear(128, 3),
    )
    model, data = nn.Sequential(*layers), make_npz()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train_eagerly(copy.deepcopy(model), data, **SHORT_RUN)
    limit_bytes = 1.1 * torch.cuda.max_memory_reserved()
    monkeypatch.setattr(batch_loader, "_copy_rows_to_device", None)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        run = fc.train(model, data, **SHORT_RUN)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.metrics["steps"] == 24
    assert len(replayed_graphs) <= 1  # The test pass needs less memory than training.


def test_train_restores_global_cuda_state(make_npz, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_STEPS_TO_AUTOTUNE", 1)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    fc.train(build_classifier(), make_npz(), **FULL_RECIPE)  # Allocates cuBLAS's workspaces.
    gc.collect()
    model = build_classifier()
    rng_state, allocated_bytes = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    fc.train(model, make_npz(), **FULL_RECIPE)
    gc.collect()
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
    assert not torch.backends.cudnn.benchmark
    assert torch.cuda.memory_allocated() <= allocated_bytes


def test_cpu_run_preserves_gpu_generators(make_npz):
    expected = torch.cuda.get_rng_state_all()
    fc.train("lenet_relu", make_npz(), device="cpu", **SHORT_RUN)
    assert_close(torch.cuda.get_rng_state_all(), expected)
