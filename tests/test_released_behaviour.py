"""Compares with `released_behaviour.json`, which the release at 8813ca9 produced. Never regenerate it."""

import hashlib
import inspect
import json
from pathlib import Path

import pytest
import torch

import frugalconv as fc

RELEASED = json.loads(Path(__file__).with_name("released_behaviour.json").read_text(encoding="utf-8"))
NAMESPACES = {"fc": fc, "fc.nn": fc.nn, "fc.nn.functional": fc.nn.functional}
TRAINING_OPTIONS = {"lenet_compound": {"width": 0.5}, "unet": {"flip": True}, "srcnn": {}}


def describe_parameters(function):
    """Return each parameter without its annotation, and with `*` first if it is keyword-only."""
    return [
        "*" * (parameter.kind is parameter.KEYWORD_ONLY) + str(parameter.replace(annotation=parameter.empty))
        for parameter in inspect.signature(function).parameters.values()
    ]


def hash_state_dict_layout(name):
    with torch.device("meta"):
        layout = [(key, list(tensor.shape)) for key, tensor in fc.create_model(name).state_dict().items()]
    return hashlib.sha256(json.dumps(sorted(layout)).encode()).hexdigest()[:16]


def compute_update_norms(name, data):
    """Return the distance between the weights after 1 and 3 seeded steps, by top-level submodule."""
    options = TRAINING_OPTIONS[name] | {"optimizer": "sgd", "learning_rate": 1e-3, "batch_size": 4}
    first, last = (
        dict(
            fc.train(
                name, data, max_steps=steps, device="cpu", progress=False, **options
            ).model.named_parameters()
        )
        for steps in (1, 3)
    )
    squares = {}
    for key, parameter in last.items():
        prefix = key.partition(".")[0]
        squares[prefix] = squares.get(prefix, 0) + (parameter - first[key]).square().sum().item()
    return {prefix: square**0.5 for prefix, square in squares.items()}


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_released_calls_still_bind(namespace):
    for name, expected in RELEASED["signatures"][namespace].items():
        actual = describe_parameters(getattr(NAMESPACES[namespace], name))
        assert [parameter for parameter in actual if parameter in expected] == expected, name
        positional = [parameter for parameter in expected if not parameter.startswith("*")]
        assert actual[: len(positional)] == positional, name
        assert all("=" in parameter for parameter in actual if parameter not in expected), name


def test_pickles_find_the_layer_classes():
    assert {name: getattr(fc.nn, name).__module__ for name in RELEASED["modules"]} == RELEASED["modules"]


def test_saved_exports_find_the_operator():
    assert str(torch.ops.frugalconv.tropical_conv.default._schema) == RELEASED["operator_schema"]


def test_state_dict_keys_and_shapes():
    assert {name: hash_state_dict_layout(name) for name in RELEASED["state_dicts"]} == RELEASED["state_dicts"]


@pytest.mark.usefixtures("temporary_cwd")
@pytest.mark.parametrize("name", TRAINING_OPTIONS)
def test_seeded_training_steps(name, make_npz, make_segmentation_dataset, super_resolution_directory):
    data = {
        "lenet_compound": make_npz(),
        "unet": make_segmentation_dataset(),
        "srcnn": super_resolution_directory,
    }[name]
    assert compute_update_norms(name, data) == pytest.approx(RELEASED["update_norms"][name], rel=0.01)
