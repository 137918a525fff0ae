"""Files that earlier releases wrote still open and give the same results. Never regenerate them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc

RUNS = Path(__file__).with_name("runs")
INT16_PATH = RUNS / "format_2/int16.safetensors"  # Exported from format_2/finished by the release at 8813ca9.


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize("version", [1, 2])
def test_stored_run_predicts(version, tmp_path, save_image):
    run = RUNS / f"format_{version}/finished"
    pixels = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
    expected = fc.load(run)(torch.from_numpy(pixels)[None, None] / 255).softmax(1)[0]
    [prediction] = fc.predict(run, [save_image(tmp_path / "digit.png", pixels)])
    assert prediction["label"] == str(expected.argmax().item())
    assert prediction["probability"] == pytest.approx(expected.max().item(), abs=1e-4)


def test_int16_file_evaluates_by_the_documented_formula():
    tensors, layers = load_file(INT16_PATH), json.loads(read_metadata(INT16_PATH)["layers"])

    def run_integer_layer(name, input):
        layer = {key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items()}
        limit = layer["input_limit"].item()
        integers = (input * layer["input_factor"]).clamp(-limit, limit).round()
        parameters = (layer[key].double() for key in ("weight", "min_gain", "max_gain"))
        sums = fc.nn.functional.compound_conv(integers.double(), *parameters, padding=layers[name]["before"])
        assert torch.equal(sums.int(), layer["test_sums"])
        return sums.float() * layer["output_scale"][:, None, None] + layer["bias"][:, None, None]

    features = tensors["test.input"]
    for name in layers:
        features = F.avg_pool2d(run_integer_layer(name, features), 2)
    features = features.flatten(1)
    for name in ("fc1", "fc2", "fc3"):
        logits = F.linear(features, tensors[f"{name}.weight"], tensors[f"{name}.bias"])
        features = logits.relu()
    assert_close(logits, tensors["test.output"], rtol=1e-4, atol=1e-4)
    assert_close(logits, fc.load(RUNS / "format_2/finished")(tensors["test.input"]), rtol=0, atol=0.02)


def test_int16_export_keeps_the_released_format(tmp_path):
    path, run = tmp_path / "model.safetensors", RUNS / "format_2/finished"
    command = ["export", run, "--out", path, "--precision", "int16"]
    subprocess.run([sys.executable, "-m", "frugalconv", *command], check=True)
    actual_layout, expected_layout = (
        {key: (tensor.shape, tensor.dtype) for key, tensor in load_file(file).items()}
        for file in (path, INT16_PATH)
    )
    assert actual_layout == expected_layout
    actual, expected = read_metadata(path), read_metadata(INT16_PATH)
    assert actual.keys() >= expected.keys()
    for key in ("format", "layers", "task", "classes", "labels", "in_shape"):
        assert actual[key] == expected[key]
    assert json.loads(actual["preprocessing"]).items() >= json.loads(expected["preprocessing"]).items()
