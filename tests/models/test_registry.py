"""Registration of users' models, directly and through entry points."""

import importlib
import sys
from functools import partial

import pytest
import torch
from torch import nn

import frugalconv as fc
from frugalconv.cli import main
from frugalconv.models import MODEL_REGISTRY, describe_models, find_model, registry

PLUGIN_HEADER = """
import torch
import frugalconv as fc

def build(num_classes, in_shape):
    return torch.nn.Linear(in_shape[0], num_classes)
"""


@pytest.fixture(autouse=True)
def _restore_registry(monkeypatch):
    monkeypatch.setattr(registry, "_plugin_errors", {})
    names = set(MODEL_REGISTRY)
    yield
    for name in MODEL_REGISTRY.keys() - names:
        del MODEL_REGISTRY[name]


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that puts a module and its distribution metadata on `sys.path`."""
    modules = []

    def install_module(module, source, entry_point=None):
        (tmp_path / f"{module}.py").write_text(PLUGIN_HEADER + source)
        metadata = tmp_path / f"{module}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        entry_point = entry_point or f"{module} = {module}"
        (metadata / "entry_points.txt").write_text(f"[frugalconv.models]\n{entry_point}\n")
        monkeypatch.syspath_prepend(tmp_path)
        modules.append(module)

    yield install_module
    for module in modules:
        sys.modules.pop(module, None)


def build_mlp(num_classes, in_shape, hidden=4, *, bias=True):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(torch.Size(in_shape).numel(), hidden, bias), nn.Linear(hidden, num_classes)
    )


def test_registered_model_is_listed_and_built_with_options():
    assert fc.register_model("My_MLP", build_mlp, in_shape=[2, 5], summary="two layers") is build_mlp
    assert fc.list_models("MY_m*") == ["my_mlp"]
    model = fc.create_model("MY_mlp", 3, hidden=7, bias=False)
    assert (model[1].weight.shape, model[1].bias) == ((7, 10), None)
    assert describe_models("my_mlp") == [
        {"name": "my_mlp", "parameters": 94, "in_shape": (2, 5), "summary": "two layers", "paper": ""}
    ]


def test_decorator_forms_register_and_return_the_builder():
    @fc.register_model
    class BareNet(nn.Linear):
        def __init__(self, num_classes, in_shape):
            super().__init__(in_shape[0], num_classes)

    assert isinstance(fc.create_model("barenet"), BareNet)
    assert fc.register_model("named")(build_mlp) is find_model("named").build is build_mlp
    assert fc.register_model(task="segment")(build_mlp) is find_model("build_mlp").build


@pytest.mark.parametrize(
    ("task", "recipe"), [("classify", "plain"), ("segment", "segmentation"), ("upscale", "super_resolution")]
)
def test_default_recipe_follows_the_task(task, recipe):
    fc.register_model("mlp", build_mlp, task=task)
    assert (find_model("mlp").task, find_model("mlp").recipe) == (task, recipe)


def test_is_builtin_excludes_user_and_timm_models():
    fc.register_model("mlp", build_mlp)
    assert [find_model(name).is_builtin for name in ("lenet", "mlp", "timm/resnet18")] == [True, False, False]


@pytest.mark.usefixtures("temporary_cwd")
def test_run_loads_only_while_its_model_is_registered(make_npz):
    fc.register_model("mlp", build_mlp)
    run = fc.train("mlp", make_npz(), max_steps=1, hidden=5, device="cpu", progress=False)
    assert torch.equal(fc.load(run.path)[1].weight, run.model[1].weight)
    del MODEL_REGISTRY["mlp"]
    with pytest.raises(fc.UsageError, match=r"fc.register_model\('mlp', .*--import MODULE"):
        fc.load(run.path)


@pytest.mark.usefixtures("temporary_cwd")
def test_catch_all_accepts_only_declared_options(make_npz):
    def build_with_catch_all(num_classes, in_shape, **options):
        return build_mlp(num_classes, in_shape, **options)

    fc.register_model("mlp", build_with_catch_all, extra_options=["hidden"])
    assert fc.create_model("mlp", hidden=9)[1].out_features == 9
    with pytest.raises(fc.UsageError, match=r"no option 'bias'.*extra_options"):
        fc.create_model("mlp", bias=False)
    with pytest.raises(fc.UsageError, match="Did you mean 'epochs'"):
        fc.train("mlp", make_npz(), epohcs=1, device="cpu", progress=False)


@pytest.mark.parametrize(
    "name", ["", "a,b", "a:b", "a b", "..", "a.", "-a", "timm/vgg11", "NUL", "a" * 65, 3]
)
def test_register_rejects_unsafe_names(name):
    with pytest.raises(fc.UsageError, match="not a valid model name"):
        fc.register_model(name, build_mlp)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "LeNet"}, "built-in"),
        ({"task": "detect"}, "task must be"),
        ({"in_shape": (3,)}, "in_shape must be"),
        ({"recipe": 3}, "recipe must be"),
        ({"summary": None}, "summary must be"),
        ({"extra_options": "depth"}, "extra_options must be"),
        ({"extra_options": ["depth"]}, "unexpected keyword argument 'depth'"),
        ({"build": nn.Identity()}, "an instance of Identity"),
        ({"build": "build_mlp"}, "not a callable"),
        ({"build": lambda num_classes: None}, "too many positional"),
        ({"build": lambda in_shape, num_classes: None}, "in that order"),
    ],
)
def test_register_rejects_invalid_arguments(arguments, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.register_model(**{"name": "mlp", "build": build_mlp} | arguments)
    assert "mlp" not in MODEL_REGISTRY


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda num_classes, in_shape: None, "must return an nn.Module, got NoneType"),
        (lambda num_classes, in_shape, depth: None, "missing a required argument: 'depth'"),
    ],
)
def test_create_reports_an_unusable_builder(build, message):
    fc.register_model("mlp", build)
    with pytest.raises(fc.UsageError, match=message):
        fc.create_model("mlp")


def test_only_the_same_package_may_register_a_name_again(install_plugin):
    fc.register_model("mlp", build_mlp)
    fc.register_model("mlp", partial(build_mlp, hidden=6))
    assert fc.create_model("mlp")[1].out_features == 6

    install_plugin("zoo", "fc.register_model('zoo_net', build)")
    module = importlib.reload(importlib.import_module("zoo"))
    assert find_model("zoo_net").build is module.build
    with pytest.raises(fc.UsageError, match="already registered by zoo"):
        fc.register_model("zoo_net", build_mlp)


def test_plugins_load_only_for_an_unknown_name(install_plugin):
    install_plugin("zoo", "fc.list_models()\nMEAN = torch.ones(1)\nfc.register_model('zoo_net', build)")
    install_plugin("single", "", "single_net = single:build")
    fc.create_model("lenet")
    assert "zoo" not in sys.modules
    with torch.device("meta"):
        assert fc.create_model("zoo_net").weight.is_meta
    assert not sys.modules["zoo"].MEAN.is_meta
    assert fc.create_model("single_net", 4).out_features == 4


@pytest.mark.parametrize(
    "source", ["import missing_dependency", "raise SystemExit(1)", "fc.register_model('lenet', build)"]
)
def test_broken_plugin_is_reported_and_others_still_load(source, install_plugin, caplog):
    install_plugin("broken", source)
    install_plugin("zoo", "fc.register_model('zoo_net', build)")
    assert fc.list_models("zoo*") == ["zoo_net"]
    assert "'broken = broken' failed to load" in caplog.text
    with pytest.raises(fc.UsageError, match=r"no model is named 'other'.*'broken = broken' failed to load"):
        fc.create_model("other")


def test_models_command_lists_a_model_that_fails_on_the_meta_device(capsys, monkeypatch):
    fc.register_model("needs_values", lambda num_classes, in_shape: nn.Dropout(torch.zeros(1).item()))
    assert describe_models("needs_values")[0]["parameters"] is None
    monkeypatch.setattr("sys.argv", ["frugalconv", "models", "needs_values"])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0
    assert "needs_values" in capsys.readouterr().out
