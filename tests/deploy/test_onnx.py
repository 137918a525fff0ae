import json
import sys
from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import nn

import frugalconv as fc
from frugalconv.deploy.onnx_export import open_session, run_session
from frugalconv.introspection import compute_max_relative_error


def build_mixed_model():
    """Return a model with every layer family, applied to both large and small feature maps."""
    return nn.Sequential(
        fc.nn.CompoundConv2d(3, 8, 3, padding=1, padding_mode="neutral"),
        fc.nn.ParallelConv2d(8, 8, (2, 3), 2, 1, groups=8, mix="complementary"),
        fc.nn.MinPlusMaxConv2d(8, 8, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
        fc.nn.AdderConv2d(8, 8, 2, padding="same"),
        fc.nn.QuaternionConv2d(8, 16, 3),
        fc.nn.QuaternionBatchNorm(16),
        fc.nn.AxialAttention(16, 3, heads=2),
        fc.nn.RCNBlock(16, 3, 2),
        nn.Conv2d(16, 20, 1),
        fc.nn.CompoundConv2d(20, 18, 3, padding=1),
        fc.nn.MaxPlusMinConv2d(18, 16, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        fc.nn.PHMLinear(16, 4),
    ).eval()


def assert_onnx_matches(path, model, input):
    graph = onnx.load(path)
    assert {opset.domain for opset in graph.opset_import} <= {"", "pkg.torch.__subgraph__"}
    with torch.no_grad():
        assert compute_max_relative_error(run_session(open_session(path), (input,)), model(input)) < 1e-3
    return graph


def test_export_supports_every_layer_and_stores_metadata(tmp_path):
    model, path = build_mixed_model(), tmp_path / "model.onnx"
    fc.export_onnx(model, path, torch.randn(1, 3, 12, 11), {"classes": ["a", "é"], "note": "text"})
    graph = assert_onnx_matches(path, model, torch.randn(7, 3, 12, 11))
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert (json.loads(metadata["classes"]), metadata["note"]) == (["a", "é"], "text")
    assert b"test_onnx.py" not in path.read_bytes()


@pytest.mark.parametrize("dynamo", [True, False])
def test_torch_onnx_export_supports_layers(tmp_path, dynamo):
    model = nn.Sequential(
        fc.nn.CompoundConv1d(2, 4, 3), fc.nn.ComplexConv1d(4, 4, 3), fc.nn.MaxPlusSumConv1d(4, 2, 9, 2)
    ).eval()
    torch.onnx.export(model, (torch.randn(2, 2, 80),), tmp_path / "model.onnx", dynamo=dynamo)
    assert_onnx_matches(tmp_path / "model.onnx", model, torch.randn(2, 2, 80))


def test_export_rejects_branch_on_dynamic_size(tmp_path):
    class SizeDependentModel(nn.Module):
        def forward(self, input):
            return input * 2 if input.shape[-1] > 100 else input + 1

    with pytest.raises(fc.UsageError, match="sizes <= 100"):
        fc.export_onnx(SizeDependentModel(), tmp_path / "model.onnx", torch.ones(1, 2, 8), free_size=True)


def test_export_rejects_branch_on_small_size(tmp_path):
    class SizeDependentModel(nn.Module):
        def forward(self, input):
            return input * 2 if input.shape[-1] < 6 else input + 1

    with pytest.raises(fc.UsageError, match=r"\(1, 2, 4\) ONNX Runtime differs"):
        fc.export_onnx(SizeDependentModel(), tmp_path / "model.onnx", torch.randn(1, 2, 16), free_size=True)


@pytest.mark.parametrize("height", [4, 12])
def test_exported_local_attention_accepts_any_length(tmp_path, height):
    model, path = fc.nn.AxialAttention(8, 12, heads=2, span=7).eval(), tmp_path / "model.onnx"
    fc.export_onnx(model, path, torch.randn(2, 8, height, 9), free_size=True)
    for input in (torch.randn(1, 8, length, 5) for length in (1, 3, 6, 7, 8, 20)):
        assert_onnx_matches(path, model, input)


def test_missing_onnx_runtime_is_reported_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(fc.UsageError, match=r"^[^\n]*pip install onnxruntime[^\n]*Python 3\.14[^\n]*$"):
        fc.export_onnx(nn.Linear(2, 2), tmp_path / "model.onnx", torch.ones(1, 2))


def test_export_rejects_invalid_arguments():
    model, example = nn.Linear(2, 2), torch.ones(1, 2)
    with pytest.raises(fc.UsageError, match="path comes before"):
        fc.export_onnx(model, example, "model.onnx")
    with pytest.raises(fc.UsageError, match="export the original"):
        fc.export_onnx(fc.optimize(model, example), "model.onnx", example)


def test_export_writes_nothing_if_verification_fails(tmp_path):
    class ExportDependentLinear(nn.Linear):
        def forward(self, input):
            return super().forward(input) + torch.onnx.is_in_onnx_export()

    with pytest.raises(fc.UsageError, match="ONNX Runtime differs"):
        fc.export_onnx(ExportDependentLinear(2, 2), tmp_path / "model.onnx", torch.ones(1, 2))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *[
            "lenet_f2",
            "resnet18_parallel",
            "resnet18_adder",
            "mobilenetv2_compound",
            "qphm26",
            "shnn26",
            "repaa26",
        ],
        *["rcn26", "wrn28_10", "rc_mobilenet", "rc_squeezenext", "rc_efficientnetv2_b0", "rc_cmt", "unet"],
        *["deeplabv3", "drcn", "rcrn"],
    ],
)
def test_export_supports_every_model_family(randomize_batch_norms, tmp_path, name):
    model = randomize_batch_norms(fc.create_model(name, 7, (3, 36, 40), width=0.125))
    path = fc.export_onnx(model, tmp_path / "model.onnx", torch.randn(1, 3, 36, 40))
    assert_onnx_matches(path, model, torch.randn(4, 3, 36, 40))


class StatefulModel(nn.Module):
    """Adds the previous input. `storage` selects how that input is stored."""

    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.history = torch.zeros(1, 2) if storage == "attribute" else nn.Buffer(torch.zeros(1, 2))

    def forward(self, input):
        output = input + self.history
        if self.storage == "in place":
            self.history.copy_(input[:1])
        else:
            self.history = input[:1]
        return output


@pytest.mark.parametrize("storage", ["in place", "buffer", "attribute"])
def test_stateful_model_error_names_the_state(tmp_path, storage):
    model = nn.Sequential(StatefulModel(storage))
    with pytest.raises(fc.UsageError, match=r"updates its buffer or attribute '0\.history'"):
        fc.export_onnx(model, tmp_path / "model.onnx", torch.zeros(1, 2))
    assert not model[0].history.any()


def test_batch_axes_are_inferred_and_output_objects_flattened(tmp_path):
    class Cell(nn.Module):
        def forward(self, input, state, mixing):
            self.features = [input @ mixing]
            return SimpleNamespace(output=self.features[0] + state[0], state=2 * state, loss=None)

    def make_inputs(batch):
        return torch.randn(batch, 4), torch.randn(1, batch, 4), torch.randn(4, 4)

    session = open_session(fc.export_onnx(Cell(), tmp_path / "model.onnx", make_inputs(3)))
    inputs = make_inputs(5)
    expected = Cell()(*inputs)
    torch.testing.assert_close(run_session(session, inputs), [expected.output, expected.state])


def test_export_supports_static_batch_size(tmp_path):
    model, input = nn.Sequential(nn.Flatten(0), nn.Linear(6, 2)).eval(), torch.randn(1, 6)
    assert_onnx_matches(fc.export_onnx(model, tmp_path / "model.onnx", input), model, input)


def test_export_failure_is_one_line_that_names_the_layer(tmp_path, capsys):
    class DataDependentModel(nn.Module):
        def forward(self, input):
            return input if input.sum() > 0 else -input

    with pytest.raises(
        fc.UsageError, match=r"^torch cannot export 1 to ONNX in DataDependentModel\.forward [^\n]*$"
    ):
        fc.export_onnx(
            nn.Sequential(nn.ReLU(), DataDependentModel()), tmp_path / "model.onnx", torch.ones(2, 2)
        )
    assert capsys.readouterr() == ("", "")


def test_export_failure_in_the_root_module_names_the_method(tmp_path):
    class Detector(nn.Module):
        def forward(self, input):
            return self.filter_boxes(input)

        def filter_boxes(self, boxes):
            return boxes if boxes.sum() > 0 else -boxes

    with pytest.raises(fc.UsageError, match=r"the model to ONNX in Detector\.filter_boxes "):
        fc.export_onnx(Detector(), tmp_path / "model.onnx", torch.ones(2, 2))
