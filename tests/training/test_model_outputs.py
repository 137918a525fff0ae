"""Modules that return a mapping with `logits`, as Hugging Face models do."""

import copy

import pytest
from torch import nn

import frugalconv as fc
from frugalconv.tasks import plots


class MappingOutput(nn.Sequential):
    def forward(self, input):
        return {"hidden_states": (input,), "logits": super().forward(input), "attentions": (input,)}


@pytest.mark.usefixtures("temporary_cwd")
@pytest.mark.parametrize("task", ["classify", "segment", "upscale"])
def test_mapping_output_matches_tensor_output(
    task, make_npz, make_segmentation_dataset, super_resolution_directory, monkeypatch
):
    monkeypatch.setattr("frugalconv.training.plots.plot_curves", lambda *_: b"")  # Plotting is slow.
    for name in ("plot_confusion_matrix", "plot_segmentation_examples", "plot_super_resolution_examples"):
        monkeypatch.setattr(plots, name, lambda *_: b"")
    data, layers = {
        "classify": (make_npz(), [nn.Flatten(), nn.Linear(256, 3)]),
        "segment": (make_segmentation_dataset(), [nn.Conv2d(3, 3, 1)]),
        "upscale": (super_resolution_directory, [nn.Conv2d(1, 1, 1)]),
    }[task]
    settings = {"task": task, "epochs": 1, "device": "cpu", "progress": False}
    expected = fc.train(nn.Sequential(*copy.deepcopy(layers)), data, **settings)
    run = fc.train(MappingOutput(*layers), data, **settings)
    assert run.metrics["test"] == expected.metrics["test"]
    assert fc.evaluate(run, model=run.model, device="cpu")["test"] == run.metrics["test"]
    inputs = [data if task == "classify" else next(data.rglob("0.png"))]
    predictions = fc.predict(run, inputs, model=run.model, device="cpu")
    assert len(predictions) == (24 if task == "classify" else 1)
