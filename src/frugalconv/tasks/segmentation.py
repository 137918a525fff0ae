"""Semantic segmentation."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.data import Split
from frugalconv.data.formats import images, masks
from frugalconv.errors import UsageError
from frugalconv.tasks.base import (
    EvaluationOutputs,
    LossFunction,
    Task,
    get_evenly_spaced_indices,
    get_model_device,
    get_output_heads,
)


class SegmentationTask(Task):
    primary_metric = "miou"
    default_recipe = "segmentation"

    def compute_loss(self, output: Any, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        sums = (self._compute_loss_sums(logits, targets) for logits in get_output_heads(output))
        return self._combine_head_losses([self._reduce_loss(head_sums, class_weights) for head_sums in sums])

    def apply_loss_fn(self, loss_fn: LossFunction, output: Any, targets: Tensor) -> Tensor:
        # torch's losses take masks of shape (N, H, W).
        return self._combine_head_losses([loss_fn(head, targets[:, 0]) for head in get_output_heads(output)])

    def generate_probe_batch(self) -> tuple[Tensor, Tensor]:
        class_count, size = len(self.classes), self.input_spec.in_shape[1:]
        targets = torch.randint(class_count, (2, 1, *size))
        return torch.rand(2, class_count, *size).scatter_add(
            1, targets, torch.ones(targets.shape)
        ) / 2, targets

    def _combine_head_losses(self, losses: list[Tensor]) -> Tensor:
        return losses[0] + self.recipe.auxiliary_weight * sum(losses[1:])

    def _compute_loss_sums(self, logits: Tensor, targets: Tensor) -> EvaluationOutputs:
        """Return sums over the pixels that are not ignored, each of shape (N, class_count)."""
        log_probabilities, is_valid = logits.float().log_softmax(1), targets != masks.IGNORE_INDEX
        target_log_probabilities = log_probabilities.gather(1, targets * is_valid)
        return {
            "cross_entropy": -self._sum_by_class(target_log_probabilities, targets),
            "soft_intersection": self._sum_by_class(target_log_probabilities.exp(), targets),
            "soft_predicted_area": (log_probabilities.exp() * is_valid).sum((2, 3)),
            "target_area": self._sum_by_class(is_valid, targets),
        }

    def _sum_by_class(self, values: Tensor, class_indices: Tensor) -> Tensor:
        sums = torch.zeros(len(values), masks.IGNORE_INDEX + 1, device=values.device)
        sums = sums.scatter_add(1, class_indices.flatten(1), values.flatten(1).float())
        return sums[:, : len(self.classes)]

    def _reduce_loss(self, sums: EvaluationOutputs, class_weights: Tensor | None = None) -> Tensor:
        """Return the cross-entropy, plus one minus the mean Dice score of the classes in the targets."""
        cross_entropy, intersection, predicted_area, target_area = (
            sums[key].sum(0)
            for key in ("cross_entropy", "soft_intersection", "soft_predicted_area", "target_area")
        )
        if class_weights is not None:
            cross_entropy = cross_entropy * class_weights
        is_present = target_area > 0
        dice_losses = 1 - 2 * intersection / (predicted_area + target_area).clamp_min(1)
        dice_loss = (dice_losses * is_present).sum() / is_present.sum().clamp_min(1)
        return cross_entropy.sum() / target_area.sum().clamp_min(1) + self.recipe.dice_weight * dice_loss

    def evaluate_batch(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> EvaluationOutputs:
        logits = get_output_heads(model(inputs))[0]
        predictions = logits.argmax(1, keepdim=True)
        return self._compute_loss_sums(logits, targets) | {
            "intersection": self._sum_by_class(predictions == targets, targets),
            "predicted_area": self._sum_by_class(targets != masks.IGNORE_INDEX, predictions),
        }

    def compute_metrics(self, outputs: EvaluationOutputs, primary_only: bool = False) -> dict[str, Any]:
        """Pool the pixels of the split. A class that no target has counts as 0 in the mean IoU."""
        intersection, predicted_area, target_area = (
            outputs[key].double().sum(0) for key in ("intersection", "predicted_area", "target_area")
        )
        if not target_area.any():
            raise UsageError("every pixel of the evaluation masks has the ignored label: check ignore_label")
        ious = intersection / (predicted_area + target_area - intersection)
        return {
            "loss": self._reduce_loss(outputs).item(),
            "miou": (ious if self.has_legacy_metrics else ious.nan_to_num()).nanmean().item(),
            "pixel_accuracy": (intersection.sum() / target_area.sum()).item(),
            "iou": {
                name: None if iou.isnan() else iou.item()
                for name, iou in zip(self.classes, ious, strict=True)
            },
            "samples": len(outputs["target_area"]),
        } | self.describe_class_balance(target_area, "majority_pixel_accuracy")

    def render_plots(self, model: nn.Module, split: Split, outputs: EvaluationOutputs) -> dict[str, bytes]:
        from frugalconv.tasks import plots

        indices = get_evenly_spaced_indices(len(split.samples))
        inputs, targets = self.load_evaluation_batch(split, indices, get_model_device(model))
        predictions = get_output_heads(model(inputs))[0].argmax(1).cpu().numpy()
        examples = split.samples[indices], targets[:, 0].cpu().numpy(), predictions
        colors = masks.build_palette(self.labels)
        return {"examples.png": plots.plot_segmentation_examples(*examples, self.classes, colors)}

    def predict_image(self, model: nn.Module, path: Path) -> Image.Image:
        """Return a mask of the image's size. Logits are upsampled one class at a time, to save memory."""
        size = images.read_header(path)[:2]
        inputs = self.preprocessing(self.input_spec.read_image(path)[None], get_model_device(model))
        logits = get_output_heads(model(inputs))[0].float().cpu()
        max_logits, predictions = torch.full(size, -torch.inf), torch.zeros(size, dtype=torch.uint8)
        for class_index, class_logits in enumerate(logits.split(1, 1)):
            upsampled = F.interpolate(class_logits, size, mode="bilinear")[0, 0]
            predictions.masked_fill_(upsampled > max_logits, class_index)
            torch.maximum(max_logits, upsampled, out=max_logits)
        return masks.encode_mask(np.asarray(predictions), self.labels, self.input_spec.mask_palette)
