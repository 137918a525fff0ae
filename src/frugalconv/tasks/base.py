"""`Task`: the batch preparation, loss, metrics and plots of a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from frugalconv.data import (
    TORCH_DATASET_SOURCE,
    Array,
    DatasetSplits,
    InputSpec,
    Preprocessing,
    Split,
    copy_to_device,
    read_split,
)
from frugalconv.runs.config import RunConfig

EvaluationOutputs = dict[str, Tensor]  # Each tensor has one row per sample.
LossFunction = Callable[[Tensor, Tensor], Tensor]


class Task(ABC):
    """Built only from a `RunConfig`, so that training, evaluation and prediction process samples alike."""

    primary_metric: ClassVar[str]  # Selects the best epoch. Higher is better.
    default_recipe: ClassVar[str]  # For a user's module.
    target_dtype: ClassVar[torch.dtype] = torch.int64
    has_fixed_evaluation_shape: ClassVar[bool] = True  # Whether all evaluation samples have one shape.

    def __init__(self, config: RunConfig) -> None:
        stored = config.preprocessing
        self.recipe, self.labels, self.classes = config.recipe, config.labels, config.classes
        self.input_spec = InputSpec(
            config.model.in_shape,
            stored.full_scale,
            stored.sample_rate,
            stored.ignore_label,
            stored.crop_fraction,
            stored.interpolation,
            stored.log_mel,
            white_levels=stored.white_levels,
            mask_palette=stored.mask_palette,
        )
        self.preprocessing = Preprocessing(stored.divisor, stored.mean, stored.std)
        self.augmentation = self.recipe.build_augmentation()
        # A user's Dataset may apply random transforms, so its samples must be read again in each epoch.
        self.has_constant_samples = TORCH_DATASET_SOURCE not in (config.data.source, config.data.test_source)
        # Formats 1 to 3 stored no baseline, and averaged only over the classes that have samples.
        self.has_legacy_metrics = config.data_schema.version == 1
        self.evaluation_batch_size = max(1, self.recipe.batch_size // self.recipe.micro_batches)

    def read_split(self, dataset: DatasetSplits, name: str) -> Split:
        return read_split(
            dataset, name, self.input_spec, self.labels, self.recipe.scale, bool(self.recipe.size)
        )

    def load_evaluation_batch(
        self, split: Split, indices: Array, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return the model's inputs and the targets on `device`, without augmentation."""
        samples, targets = self.read_host_batch(split, indices, augment=False)
        return self.prepare_batch(*self.copy_batch_to_device(samples, targets, device), augment=False)

    def read_host_batch(self, split: Split, indices: Array, augment: bool) -> tuple[Array, Array]:
        """Read a batch on the host, and apply the per-image augmentations."""
        samples, targets = split.samples[indices], split.targets[indices]
        if augment:
            return self.augmentation.transform_images(samples, targets, self.input_spec.full_scale)
        return samples, targets

    def copy_batch_to_device(
        self, samples: Array, targets: Array, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        return copy_to_device(samples, device, torch.float32), copy_to_device(
            targets, device, self.target_dtype
        )

    def prepare_batch(self, samples: Tensor, targets: Tensor, augment: bool) -> tuple[Tensor, Tensor]:
        """Augment and normalize a batch on its device. A CUDA graph can capture this."""
        if augment:
            samples, targets = self.augmentation.transform_batch(samples, targets)
        return self.preprocessing.normalize_batch(samples), targets

    @abstractmethod
    def compute_loss(self, output: Any, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """Return the task's training loss. `class_weights` has shape (class_count,)."""

    def apply_loss_fn(self, loss_fn: LossFunction, output: Any, targets: Tensor) -> Tensor:
        """Return a user's loss in place of `compute_loss`."""
        return loss_fn(get_output_heads(output)[0], targets)

    @abstractmethod
    def generate_probe_batch(self) -> tuple[Tensor, Tensor]:
        """Return a random output and targets for a user's loss. Values from 0 to 1 suit every loss."""

    def count_correct(self, output: Any, targets: Tensor) -> Tensor | None:
        """Return the number of correct predictions in a training batch, if the task tracks accuracy."""
        return None

    @abstractmethod
    def evaluate_batch(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> EvaluationOutputs: ...

    @abstractmethod
    def compute_metrics(self, outputs: EvaluationOutputs, primary_only: bool = False) -> dict[str, Any]:
        """Aggregate a split. With `primary_only`, only the loss and `primary_metric` are required."""

    def describe_class_balance(self, class_counts: Tensor, baseline_key: str) -> dict[str, Any]:
        """Return the accuracy of always predicting a split's most frequent class, and its missing classes."""
        if self.has_legacy_metrics:
            return {}
        result: dict[str, Any] = {baseline_key: class_counts.max().item() / class_counts.sum().item()}
        if missing := [name for name, count in zip(self.classes, class_counts, strict=True) if not count]:
            result["missing_classes"] = missing
        return result

    @abstractmethod
    def render_plots(self, model: nn.Module, split: Split, outputs: EvaluationOutputs) -> dict[str, bytes]:
        """Return PNG contents by file name."""


def get_output_heads(output: Any) -> list[Tensor]:
    """Return the main tensor of a model's output, then any auxiliary ones.

    torchvision's segmenters return a dict of heads. The other entries beside Hugging Face's `logits`, such
    as hidden states, are not heads.
    """
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Mapping):
        return [output["logits"]] if "logits" in output else list(output.values())
    return list(output)


def get_model_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def get_evenly_spaced_indices(count: int, max_count: int = 3) -> Array:
    return np.unique(np.linspace(0, count - 1, max_count).astype(int))
