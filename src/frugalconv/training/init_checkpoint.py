"""`init=`: initial weights from another run."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from frugalconv.errors import UsageError
from frugalconv.models.segmentation import DeepLabV3, UNet
from frugalconv.runs.checkpoint import load_checkpoint
from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import CHECKPOINT_FILE, WEIGHTS_FILE, RunDirectory, SampleRecord

_CLASSIFIER_HEAD_NAMES = ("neck", "head", "fc", "classifier")


class InitCheckpoint(NamedTuple):
    path: Path
    config: RunConfig
    state_dict: dict[str, Tensor]
    is_backbone: bool  # Whether the weights are a classifier's, for the backbone of a segmentation model.
    sample_record: SampleRecord | None

    def get_inherited_options(self, model_name: str | None) -> tuple[dict[str, Any], str | None]:
        """Return the options and the conversion kind that give the new model the stored model's layers."""
        stored = self.config.model
        if not (stored.name and model_name and (self.is_backbone or model_name.lower() == stored.name)):
            return {}, None
        options = {key: value for key, value in stored.options.items() if key != "pretrained"}
        if self.is_backbone:
            options["backbone"] = stored.name
        if stored.conversion is None:
            return options, None
        layers = stored.conversion.layers
        if self.is_backbone:
            layers = [
                f"backbone.{name}" for name in layers if name.split(".")[0] not in _CLASSIFIER_HEAD_NAMES
            ]
        return options | stored.conversion.options | {"include": layers}, stored.conversion.kind

    def load_weights_into(self, model: nn.Module, labels: list[str], in_shape: tuple[int, ...]) -> None:
        """Load all weights of the model or its backbone, except those of the head if `labels` differ."""
        module = model.get_submodule("backbone") if self.is_backbone else model
        expected = module.state_dict()
        skipped_prefixes: tuple[str, ...] = ()
        if not self.is_backbone and labels != self.config.labels:
            skipped_prefixes = tuple(f"{name}." for name in _find_head_names(model, in_shape))
        keys = [key for key in expected if not key.startswith(skipped_prefixes)]
        unexpected_keys = [] if self.is_backbone else [key for key in self.state_dict if key not in expected]
        for key in unexpected_keys + keys:
            stored_shape, expected_shape = (
                _describe_shape(self.state_dict, key),
                _describe_shape(expected, key),
            )
            if stored_shape != expected_shape:
                raise UsageError(
                    f"the weights of {self.path} do not fit: {key} is {stored_shape} in that run and "
                    f"{expected_shape} in this model. Use the run's model, options, channels and size."
                )
        module.load_state_dict({key: self.state_dict[key] for key in keys}, strict=False)


def load_init_checkpoint(run: str | Path, task: str) -> InitCheckpoint:
    """Read a run's weights; from an unfinished run, those of its best epoch so far."""
    directory = RunDirectory(run)
    config = directory.read_config()
    is_backbone = (config.task, task) == ("classify", "segment")
    if config.task != task and not is_backbone:
        raise UsageError(
            f"init={str(run)!r} has task={config.task!r}, so it cannot start a run of task={task!r}"
        )
    if directory.has_file(CHECKPOINT_FILE) and not directory.has_file(WEIGHTS_FILE):
        state_dict = load_checkpoint(directory).best_state_dict
    else:
        state_dict = directory.read_weights()
    record = directory.read_sample_record()
    return InitCheckpoint(directory.path.resolve(), config, state_dict, is_backbone, record)


def _describe_shape(state_dict: dict[str, Tensor], key: str) -> str:
    return str(tuple(state_dict[key].shape)) if key in state_dict else "missing"


@torch.no_grad()
def _find_head_names(model: nn.Module, in_shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return a built-in segmentation model's heads, or else the last layer with parameters that runs."""
    if isinstance(model, UNet | DeepLabV3):
        return model.heads
    called_names = []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name and next(layer.parameters(recurse=False), None) is not None:
                hooks.enter_context(
                    layer.register_forward_hook(lambda *_, name=name: called_names.append(name))
                )
        model.eval()
        model(next(model.parameters()).new_zeros(1, *in_shape))
    return tuple(called_names[-1:])
