"""Runs of converted and timm models."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.models import MODEL_REGISTRY, register_model
from frugalconv.runs.directory import RunDirectory
from frugalconv.runs.model_building import set_memory_format

ONE_STEP = {"max_steps": 1, "batch_size": 8, "device": "cpu", "progress": False}


@pytest.mark.parametrize(("kind", "options"), [("adder", {"exclude": "conv1"}), ("phm", {"n": 2})])
def test_converted_run_loads(make_npz, tmp_path, kind, options):
    run = fc.train("lenet_relu", make_npz(), convert=kind, out=tmp_path / "run", **ONE_STEP, **options)
    assert kind in repr(run.model.conv2).lower()
    assert isinstance(run.model.conv1, torch.nn.Conv2d)
    assert fc.evaluate(run.path) == {"test": run.metrics["test"]}


def test_load_does_not_download_pretrained_weights(make_npz, tmp_path, monkeypatch):
    stored, fetches = timm.create_model("test_resnet").state_dict(), []

    def fetch_weights(*_, **__):
        fetches.append(1)
        return dict(stored)

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fetch_weights)
    options = {"pretrained": True, "convert": "quaternion", "learning_rate": 1e-9, "out": tmp_path / "run"}
    run = fc.train("timm/test_resnet", make_npz(), **options, **ONE_STEP)
    assert_close(fc.load(run.path).conv1[0].weight, stored["conv1.0.weight"].sum(1, keepdim=True))
    assert (len(fetches), type(run.model.layer1[0].conv1)) == (1, fc.nn.QuaternionConv2d)
    assert json.loads((run.path / "config.json").read_text())["preprocessing"]["mean"] == [0.5]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("timm/resnet1", {}, "timm has no model named 'resnet1'. Did you mean"),
        ("timm/hf-hub:timm/resnet18.a1_in1k", {}, "timm has no model named"),
        ("timm/resnet18.best", {}, "it has resnet18.a1_in1k"),
        ("resnet18", {"pretrained": True}, "only models named timm/NAME"),
        ("resnet18", {"n": 4}, "no setting is named 'n'"),
    ],
)
def test_train_rejects_invalid_model_arguments(model, options, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.train(model, "digits", **options)


@pytest.mark.parametrize("entries", [{"name": "my_net"}, {"name": "unet", "options": {"backbone": "my_net"}}])
def test_load_names_the_model_to_register(tmp_path, entries):
    run_path = shutil.copytree(Path(__file__).with_name("format_2") / "finished", tmp_path / "run")
    config = json.loads((run_path / "config.json").read_text())
    config["model"] |= entries
    (run_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fc.UsageError, match=r"fc\.register_model\('my_net', build\)"):
        fc.load(run_path)


@pytest.mark.usefixtures("temporary_cwd")
def test_registered_model_keeps_memory_format_and_has_checked_options(make_npz, request):
    def build_model(num_classes, in_shape, *, activation="ReLU", momentum=0.1):
        layers = nn.Conv2d(1, 2, 3), getattr(nn, str(activation), nn.ReLU)(), nn.Conv2d(2, num_classes, 14)
        return nn.Sequential(*layers, nn.Flatten())

    register_model("my_net", build_model)
    request.addfinalizer(lambda: MODEL_REGISTRY.pop("my_net"))
    run = fc.train("my_net", make_npz(), activation="Tanh", **ONE_STEP)
    model = set_memory_format(fc.load(run), RunDirectory(run.path).read_config().model)
    assert isinstance(model[1], nn.Tanh)
    assert model[2].weight.is_contiguous()
    with pytest.raises(fc.UsageError, match=r"cannot be stored in config\.json"):
        fc.train("my_net", make_npz(), activation=nn.Tanh, **ONE_STEP)
    with pytest.raises(fc.UsageError, match="both a recipe setting and an option"):
        fc.train("my_net", make_npz(), momentum=0.5)
