from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from segmentation_models_pytorch.losses import DiceLoss
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.runs.directory import RunDirectory
from frugalconv.tasks import create_task

pytestmark = pytest.mark.usefixtures("temporary_cwd")
train = partial(fc.train, progress=False, device="cpu")


def test_unet_trains_evaluates_and_predicts(make_segmentation_dataset, save_image, tmp_path):
    root = make_segmentation_dataset(values=(3, 7, 9, 255))
    run = train("unet", root, width=0.125, stem="small", epochs=12, batch_size=4)
    assert run.metrics["test"]["miou"] > 0.85
    assert fc.evaluate(run.path)["test"] == run.metrics["test"]

    save_image(tmp_path / "new/a.jpg", Image.open(root / "images/0.png").resize((120, 96)))
    save_image(tmp_path / "new/a.png", Image.open(root / "images/1.png"))
    large_mask, mask = (
        np.asarray(Image.open(row["output"])) for row in fc.predict(run.path, "new", out="output")
    )
    assert (large_mask[1::3, 1::3] == np.asarray(Image.open(root / "masks/0.png")))[1:].mean() > 0.9
    assert set(np.unique(mask)) == {3, 7, 9}
    with pytest.raises(fc.UsageError, match="already exists"):
        fc.predict(run.path, "new", out="new")


def test_loss_and_miou_match_other_libraries(make_segmentation_dataset):
    run = train(nn.Conv2d(3, 3, 1), make_segmentation_dataset(), task="segment", max_steps=1)
    task = create_task(RunDirectory(run.path).read_config())
    logits, auxiliary_logits = torch.randn(2, 5, 3, 6, 7)
    masks = torch.tensor([0, 0, 1, 2, 255])[torch.randint(5, (5, 1, 6, 7))]
    masks[0] = 255

    def compute_expected_loss(head):
        return F.cross_entropy(head, masks[:, 0], ignore_index=255) + DiceLoss(
            "multiclass", ignore_index=255
        )(head, masks[:, 0])

    assert_close(
        task.compute_loss((logits, auxiliary_logits), masks),
        compute_expected_loss(logits) + 0.4 * compute_expected_loss(auxiliary_logits),
    )
    assert task.compute_loss(logits[:1], masks[:1]) == 0
    class_weights = torch.tensor([0.5, 1, 3])
    pixel_losses = F.cross_entropy(logits, masks[:, 0], class_weights - 1, ignore_index=255, reduction="sum")
    assert_close(
        task.compute_loss(logits, masks, class_weights),
        compute_expected_loss(logits) + pixel_losses / (masks != 255).sum(),
    )
    is_valid = masks[:, 0] != 255
    expected = jaccard_score(masks[:, 0][is_valid], logits.argmax(1)[is_valid], average="macro")
    assert task.compute_metrics(task.evaluate_batch(nn.Identity(), logits, masks))["miou"] == pytest.approx(
        expected
    )
    masks = masks % 255 % 2
    perfect_logits = F.one_hot(masks[:, 0], 3).movedim(3, 1).float()
    metrics = task.compute_metrics(task.evaluate_batch(nn.Identity(), perfect_logits, masks))
    assert (metrics["miou"], metrics["missing_classes"]) == (pytest.approx(2 / 3), ["2"])
    assert metrics["majority_pixel_accuracy"] == pytest.approx((masks == 0).float().mean().item())


@pytest.mark.parametrize(("name", "convert"), [("unet", None), ("deeplabv3", "phm")])
def test_init_loads_classifier_into_backbone(make_segmentation_dataset, make_npz, name, convert):
    classifier_run = train(
        "resnet18_compound_i", make_npz(size=(16, 16, 3)), width=0.125, max_steps=1, convert=convert
    )
    run = train(name, make_segmentation_dataset(), init=classifier_run.path, max_steps=1, learning_rate=1e-12)
    backbone, source = (
        dict(fc.load(run.path).backbone.named_parameters()),
        dict(classifier_run.model.named_parameters()),
    )
    assert_close(backbone, {key: value for key, value in source.items() if not key.startswith("head")})
