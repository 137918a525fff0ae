"""Classification."""

import statistics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.data import Split
from frugalconv.tasks.base import EvaluationOutputs, Task, get_output_heads

_MAX_PROBE_LOGITS = 2**22


class ClassificationTask(Task):
    primary_metric = "accuracy"
    default_recipe = "plain"

    def compute_loss(self, output: Any, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        logits, smoothing = get_output_heads(output)[0], self.recipe.label_smoothing
        if class_weights is None:
            return F.cross_entropy(logits, targets, label_smoothing=smoothing)
        # reduction="mean" would divide by the batch's total weight, which differs between micro-batches.
        return F.cross_entropy(
            logits, targets, class_weights, reduction="none", label_smoothing=smoothing
        ).mean()

    def generate_probe_batch(self) -> tuple[Tensor, Tensor]:
        class_count = len(self.classes)
        sample_count = min(4 * class_count, _MAX_PROBE_LOGITS // class_count)
        targets = torch.arange(sample_count) % class_count
        return (torch.rand(sample_count, class_count) + F.one_hot(targets, class_count)) / 2, targets

    def count_correct(self, output: Any, targets: Tensor) -> Tensor:
        return (get_output_heads(output)[0].argmax(1) == targets).sum()

    def evaluate_batch(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> EvaluationOutputs:
        return {"logits": get_output_heads(model(inputs))[0].float(), "targets": targets}

    def compute_metrics(self, outputs: EvaluationOutputs, primary_only: bool = False) -> dict[str, Any]:
        if primary_only:
            return _compute_loss_and_accuracy(**outputs)
        logits, targets = outputs["logits"], outputs["targets"]
        metrics = compute_classification_metrics(
            logits, targets, skip_missing_classes=self.has_legacy_metrics
        )
        class_counts = targets.bincount(minlength=len(self.classes))
        return metrics | self.describe_class_balance(class_counts, "majority_accuracy")

    def render_plots(self, model: nn.Module, split: Split, outputs: EvaluationOutputs) -> dict[str, bytes]:
        from frugalconv.tasks import plots  # Matplotlib is slow to import.

        targets, predictions = outputs["targets"].numpy(), outputs["logits"].argmax(1).numpy()
        return {"confusion_matrix.png": plots.plot_confusion_matrix(targets, predictions, self.classes)}


def _compute_loss_and_accuracy(logits: Tensor, targets: Tensor) -> dict[str, float]:
    return {
        "loss": F.cross_entropy(logits, targets).item(),
        "accuracy": (logits.argmax(1) == targets).sum().item() / len(targets),
    }


def compute_classification_metrics(
    logits: Tensor, targets: Tensor, skip_missing_classes: bool = False
) -> dict[str, Any]:
    """F1, precision, recall and AUC are macro averages. A missing class scores 0, with an AUC of 0.5."""
    from sklearn import metrics

    labels, probabilities = targets.numpy(), logits.double().softmax(1).t().numpy()
    present_classes, auc = set(targets.unique().tolist()), None
    classes = sorted(present_classes) if skip_missing_classes else list(range(len(probabilities)))
    if len(present_classes) > 1:
        auc = statistics.fmean(
            metrics.roc_auc_score(labels == index, probabilities[index]) if index in present_classes else 0.5
            for index in classes
        )
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels,
        logits.argmax(1).numpy(),
        labels=None if skip_missing_classes else classes,
        average="macro",
        zero_division=0,
    )
    return _compute_loss_and_accuracy(logits, targets) | {
        "auc": auc,
        "f1": float(f1),
        "precision": float(precision),
        "recall": float(recall),
        "samples": len(targets),
    }
