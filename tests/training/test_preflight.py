"""Input sizes, memory estimates and trial runs, which all come before a run directory exists."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.data import InputSpec
from frugalconv.inference.profiler import profile_name_or_run
from frugalconv.training import preflight
from frugalconv.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, max_steps=1, device="cpu", progress=False)


@pytest.fixture
def set_memory_limit(monkeypatch, tmp_path):
    def set_limit(byte_count):
        (path := tmp_path / "memory.max").write_text(f"{byte_count}\n")
        monkeypatch.setattr("frugalconv.utils.memory._CGROUP_LIMIT_PATHS", [path])

    return set_limit


@pytest.mark.parametrize("in_shape", [(1, 86), (1, 87), (1, 15, 14), (1, 16, 19), (1, 12, 15, 13)])
def test_lenet_reads_every_pixel(in_shape):
    input = torch.randn(2, *in_shape, requires_grad=True)
    fc.create_model("lenet", 3, in_shape)(input).square().sum().backward()
    assert input.grad.abs().sum(0).all()


def test_lenet_of_format_2_keeps_its_padding(make_npz):
    run = train("lenet_relu", make_npz(size=(15, 15)), padding=2)
    config = json.loads((path := run.path / "config.json").read_text())
    config["model"]["options"] = {}
    path.write_text(json.dumps(config | {"format_version": 2, "columns": None}))
    assert_close(fc.load(run.path).state_dict(), run.model.state_dict())


@pytest.mark.parametrize(
    ("side", "message"), [(35, "last rows or columns of 35x35 input unused"), (28, r"fails .* in stages\.3")]
)
def test_timm_model_rejects_unsupported_size(side, message, make_npz):
    with pytest.raises(fc.UsageError, match=f"{message}.*size=160x160"):
        train("timm/test_convnext", make_npz(size=(side, side)))
    assert not Path("runs").exists()
    assert fc.create_model("timm/test_convnext", 3, (1, 36, 36))(torch.ones(1, 1, 36, 36)).shape == (1, 3)


def test_pretrained_weights_get_their_size_crop_and_interpolation(make_npz, monkeypatch):
    weights = timm.create_model("test_convnext").state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights))
    images = np.random.default_rng(0).integers(0, 256, (10, 8, 8), "u1")
    data = make_npz(splits=["train"], train_images=images, train_labels=np.arange(10) % 2)

    def train_and_get_geometry(**options):
        config = json.loads((train("timm/test_convnext", data, **options).path / "config.json").read_text())
        return config["model"]["in_shape"], *map(
            config["preprocessing"].get, ("crop_fraction", "interpolation")
        )

    assert train_and_get_geometry(pretrained=True, out="first") == ([1, 160, 160], 0.95, "bicubic")
    assert train_and_get_geometry(init="first") == ([1, 160, 160], 0.95, "bicubic")
    assert train_and_get_geometry(pretrained=True, size=32) == ([1, 32, 32], None, "bilinear")


@pytest.mark.parametrize("size", [(50, 77), (91, 40), (20, 20)])
def test_center_crop_matches_timm(size):
    pixels = np.random.default_rng(0).integers(100, 156, (*size, 3), dtype="u1")
    Image.fromarray(pixels).save("image.png")
    transform = timm.data.create_transform(32, crop_pct=0.875, interpolation="bicubic", normalize=False)
    expected, input_spec = np.asarray(transform(Image.open("image.png"))), InputSpec((3, 32, 32), 255.0)
    input_spec = input_spec._replace(crop_fraction=0.875, interpolation="bicubic")
    np.testing.assert_array_equal(input_spec.read_image("image.png"), expected)
    arrays = input_spec.resize_samples("arrays", pixels.transpose(2, 0, 1)[None], may_resize=True)
    np.testing.assert_allclose(arrays[np.arange(1)][0], expected, atol=1.5)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_estimate_counts_saved_activations_and_not_weights(device):
    model = nn.Sequential(fc.nn.PHMConv1d(4, 8, 1, n=2), nn.ReLU(), nn.Conv1d(8, 8, 1)).to(device)
    assert preflight.run_probe_forward(model, (4, 100)).activation_bytes == 4 * 100 * (4 + 8)


def test_memory_check_suggests_settings_that_fit(make_npz, set_memory_limit):
    set_memory_limit(5_000_000)
    start_run = partial(train, "lenet_relu", make_npz(size=(64, 64)), width=0.5)
    with pytest.raises(fc.UsageError, match=r"on 60 sample\(s\) at a time needs at least .* GiB") as error:
        start_run()
    assert not Path("runs").exists()
    settings = dict(re.findall(r"(\w+)=(\d+)", str(error.value)))
    assert settings.keys() == {"micro_batches", "batch_size"}
    for key, value in settings.items():
        assert start_run(**{key: int(value)}).metrics["steps"] == 1


@pytest.mark.parametrize(("name", "options"), [("lenet_relu", {"size": 8000}), ("resnet18", {"width": 16})])
def test_memory_check_rejects_model_before_allocation(name, options, make_npz, set_memory_limit):
    set_memory_limit(8 * 2**30)
    with pytest.raises(fc.UsageError, match=r"has 8\.0 GiB: use a smaller size, width"):
        train(name, make_npz(), **options)


@pytest.mark.parametrize("name", ["lenet_relu", "resnet18"])  # By its weights, and by its activations.
def test_memory_check_rejects_latency_measurement(name, set_memory_limit):
    set_memory_limit(8 * 2**30)
    with pytest.raises(fc.UsageError, match="measuring latency needs at least"):
        profile_name_or_run(name, (3, 30_000, 30_000), None, True, None, {"width": 0.125})


def test_allocation_failure_is_one_line(make_npz, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_: torch.empty(2**58))
    with pytest.raises(
        fc.UsageError, match=r"^out of memory while allocating \d+ bytes: raise micro_batches"
    ):
        train("lenet_relu", make_npz())


def test_trial_preserves_buffers_and_initializes_lazy_layers():
    model = nn.BatchNorm1d(2)
    model.register_forward_hook(lambda norm, *_: norm.running_mean.add_(1))
    preflight.run_probe_forward(model, (2, 4))
    assert not model.running_mean.any()
    preflight.run_probe_forward(lazy := nn.LazyLinear(3), (2, 4))
    assert lazy.weight.shape == (3, 4)
