import pytest
import torch
from torchmetrics.functional import classification

from frugalconv.tasks.classification import compute_classification_metrics


@pytest.mark.parametrize("classes", [2, 5])
def test_metrics_match_torchmetrics(classes):
    labels = (torch.rand(300).square() * classes).long()
    logits = torch.randn(300, classes) + torch.eye(classes)[labels]
    names = {"auc": "auroc", "f1": "f1_score", "precision": "precision", "recall": "recall"}
    expected = {
        name: getattr(classification, f"multiclass_{reference_name}")(logits, labels, classes).item()
        for name, reference_name in names.items()
    }
    expected["accuracy"] = classification.multiclass_accuracy(logits, labels, classes, "micro").item()
    expected |= {"loss": -logits.log_softmax(1)[range(300), labels].mean().item(), "samples": 300}
    assert compute_classification_metrics(logits, labels) == pytest.approx(expected, abs=1e-5)


def test_missing_class_lowers_macro_averages():
    labels, names = torch.tensor([0, 2, 2, 0]), ("auc", "f1", "precision", "recall")
    metrics = compute_classification_metrics(5 * torch.eye(3)[labels], labels)
    assert [metrics[name] for name in names] == pytest.approx([5 / 6, 2 / 3, 2 / 3, 2 / 3])
    legacy_metrics = compute_classification_metrics(
        5 * torch.eye(3)[labels], labels, skip_missing_classes=True
    )
    assert [legacy_metrics[name] for name in names] == [1, 1, 1, 1]
    assert compute_classification_metrics(torch.zeros(2, 3), torch.tensor([1, 1]))["auc"] is None
