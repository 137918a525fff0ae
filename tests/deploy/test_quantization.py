import json

import numpy as np
import pytest
import safetensors
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

import frugalconv as fc
from frugalconv.deploy.quantization import measure_saturation
from frugalconv.deploy.safetensors_export import serialize_int16_model
from frugalconv.introspection import compute_max_relative_error


def compute_output_from_file(content, path, name=""):
    """Check a layer's test sums in int64 as docs/deployment.md specifies, and return its output."""
    path.write_bytes(content)
    with safetensors.safe_open(path, "np") as file:
        layer = json.loads(file.metadata()["layers"])[name]
        names = file.keys()
        tensors = {
            key.removeprefix(f"{name}."): file.get_tensor(key) for key in names if key.startswith(f"{name}.")
        }
    dims, groups, form = len(layer["kernel"]), layer["groups"], layer["form"]
    mode = {"zeros": "constant", "reflect": "reflect"}[layer["padding_mode"]]
    padded = np.pad(
        tensors["test_input"][0].astype(np.int64),
        [(0, 0), *zip(layer["before"], layer["after"], strict=True)],
        mode,
    )
    spans = [step * (length - 1) + 1 for length, step in zip(layer["kernel"], layer["dilation"], strict=True)]
    steps = [slice(None, None, step) for step in layer["stride"] + layer["dilation"]]
    windows = sliding_window_view(padded, spans, tuple(range(1, dims + 1)))[:, *steps]
    size = windows.shape[1 : dims + 1]
    windows = windows.reshape(groups, 1, len(padded) // groups, np.prod(size), -1)

    def compute_extremum(extremum):
        weight = tensors.get("weight", tensors.get(f"{extremum}_weight"))
        terms = windows + weight.reshape(groups, -1, weight.shape[1], 1, windows.shape[-1])
        assert abs(terms).max() < 2**15
        return getattr(terms, extremum)(-1).reshape(*weight.shape[:2], -1)

    if "min_gain" in tensors:
        terms = np.concatenate(
            [
                compute_extremum(extremum) * tensors[f"{extremum}_gain"][..., None]
                for extremum in ("min", "max")
            ],
            1,
        )
        assert abs(terms).sum(1).max() < 2**31
        sums = terms.sum(1)
    else:
        sums = getattr(compute_extremum(form[:3]), form[-3:])(1)
    np.testing.assert_array_equal(tensors["test_sums"].reshape(sums.shape), sums)
    return torch.from_numpy(sums * tensors["output_scale"][:, None] + tensors["bias"][:, None]).view(
        1, -1, *size
    )


@pytest.mark.parametrize(
    ("class_name", "arguments", "options", "size"),
    [
        ("MinPlusSumConv2d", (37, 6, 3), {"padding": 1}, (9, 8)),
        ("MaxPlusMinConv2d", (5, 6, 3), {"stride": 2}, (9, 8)),
        ("MinPlusMaxConv2d", (18, 6, 3), {"groups": 2, "dilation": 2, "padding": "same"}, (9, 8)),
        ("CompoundConv2d", (21, 12, 3), {"groups": 3, "padding": 1, "padding_mode": "reflect"}, (20, 30)),
        ("CompoundConv2d", (6, 6, 3), {"groups": 6, "mix": "shared"}, (9, 8)),
        ("ParallelConv2d", (130, 4, 1), {}, (3, 3)),
        ("CompoundConv1d", (1, 6, 80), {"padding": 2}, (187,)),
    ],
)
def test_int16_kernel_matches_exported_file_and_float_layer(
    randomize_batch_norms, tmp_path, class_name, arguments, options, size
):
    layer = getattr(fc.nn, class_name)(*arguments, **options)
    model = randomize_batch_norms(nn.Sequential(layer, getattr(nn, f"BatchNorm{len(size)}d")(arguments[1])))
    input = torch.randn(5, arguments[0], *size)
    quantized = fc.optimize(model, input, "int16", [(input, "labels")])
    with torch.no_grad():
        assert 0 < compute_max_relative_error(quantized(input), model(input)) < 1e-3
    for sample in (input[:1], 50 * input[:1], torch.full_like(input[:1], -1e9)):
        expected = compute_output_from_file(
            serialize_int16_model(quantized, sample, {}), tmp_path / "file", "0"
        )
        assert compute_max_relative_error(quantized(sample), expected) < 1e-6
        assert compute_max_relative_error(quantized.model(sample), expected) < 1e-6  # Not in channels-last.


@pytest.mark.parametrize("class_name", ["MaxPlusSumConv2d", "CompoundConv2d"])
def test_extreme_input_saturates_without_overflow(class_name):
    layer = getattr(fc.nn, class_name)(1024, 2, 1)
    for parameter in layer.parameters():
        nn.init.ones_(parameter)
    max_input = torch.full((1, 1024, 3, 3), 2.0)  # The limit of the calibrated range.
    quantized = fc.optimize(layer, max_input / 4, "int16")
    for value in (2.0, 2.1, 1e4, 1e30, torch.inf):
        for sign in (1, -1):
            expected = layer(sign * max_input).detach()
            assert compute_max_relative_error(quantized(sign * value / 2 * max_input), expected) < 2e-3
    with pytest.raises(ValueError, match="NaN"):
        quantized(max_input * torch.nan)


def test_int16_evaluation_preserves_accuracy(tmp_path):
    run = fc.train("lenet_parallel", "digits", epochs=4, out=tmp_path / "run", progress=False, device="cpu")
    metrics = fc.evaluate(run, precision="int16")["test"]
    assert metrics["accuracy"] == pytest.approx(run.metrics["test"]["accuracy"], abs=0.003)
    assert metrics["saturated_fraction"] == 0
    assert 0 < abs(metrics["loss"] - run.metrics["test"]["loss"]) < 0.002


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (nn.Conv2d(1, 1, 1), {"precision": "int16"}, "has none"),
        (fc.nn.CompoundConv2d(1, 1, 1), {"precision": "int8"}, "precision must be"),
        (fc.nn.CompoundConv2d(1, 1, 1), {"precision": "int16", "calibration": []}, "no batches"),
        (
            fc.nn.CompoundConv2d(1, 1, 1),
            {"precision": "int16", "calibration": torch.zeros(1, 1, 2, 2)},
            "only zeros",
        ),
    ],
)
def test_quantization_rejects_invalid_arguments(layer, options, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.optimize(layer, torch.ones(1, 1, 2, 2), **options)


def test_only_input_beyond_headroom_counts_as_saturated():
    layer, input = fc.nn.CompoundConv2d(3, 8, 3), torch.rand(1, 3, 4, 4) / 2 + 0.5
    quantized = fc.optimize(layer, input, "int16")
    with measure_saturation(quantized) as get_saturated_fraction:
        assert compute_max_relative_error(quantized(-4 * input), layer(-4 * input)) < 1e-3
        assert get_saturated_fraction() == 0
        quantized(9 * input)
        assert get_saturated_fraction() == 0.5


class TwoInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_conv, self.state_conv = fc.nn.CompoundConv2d(2, 2, 3), fc.nn.CompoundConv2d(2, 2, 3)

    def forward(self, input, state):
        return self.input_conv(input) + self.state_conv(input=state)


def test_layer_called_by_keyword_is_quantized():
    model, inputs = TwoInputModel(), tuple(torch.randn(2, 2, 2, 5, 5))
    quantized = fc.optimize(model, inputs, "int16")
    assert type(quantized.model.state_conv).__name__ == "Int16TropicalConv"
    assert compute_max_relative_error(quantized(*inputs), model(*inputs)) < 1e-3


def test_zero_range_error_names_the_layer():
    with pytest.raises(fc.UsageError, match="state_conv gets no nonzero input"):
        fc.optimize(TwoInputModel(), (torch.randn(1, 2, 5, 5), torch.zeros(1, 2, 5, 5)), "int16")
