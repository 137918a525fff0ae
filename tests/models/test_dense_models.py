"""Segmentation and super-resolution models."""

import pytest
import torch
import torchvision
from torch.testing import assert_close

import frugalconv as fc

BACKBONES = ["resnet18_compound_ii", "mobilenetv2", "shnn26", "rcn18", "axial26", "rc_cmt", "wrn28_10"]


@pytest.mark.parametrize("name", ["unet", "deeplabv3"])
@pytest.mark.parametrize("backbone", [*BACKBONES, "timm/test_resnet"])
def test_segmentation_output_matches_input_size_with_any_backbone(name, backbone):
    options = {"width": 0.125} if backbone in BACKBONES else {}
    model = fc.create_model(name, 5, (3, 40, 40), backbone=backbone, **options).eval()
    with torch.no_grad():
        assert model(torch.randn(1, 3, 37, 50)).shape == (1, 5, 37, 50)


def test_deeplab_dilates_the_last_stage_as_torchvision_does():
    model = fc.create_model("deeplabv3", backbone="resnet50").backbone.eval()
    reference = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True]).eval()
    reference.fc = torch.nn.Identity()
    model.load_state_dict(dict(zip(model.state_dict(), reference.state_dict().values(), strict=True)))
    images = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        assert model.stage_features(images)[-1].shape[2:] == (6, 6)
        assert_close(model(images), reference(images))


@pytest.mark.parametrize(
    ("name", "options"),
    [("srcnn", {}), ("vdsr", {}), ("drcn", {}), ("drrn", {"units": 2, "blocks": 2}), ("rcrn", {"units": 3})],
)
def test_receptive_field_radius_matches_gradient_support(name, options):
    model = fc.create_model(name, width=0.05, **options).double()
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, 0.01, 0.1)
    row = torch.ones(1, 1, 1, 61, dtype=torch.float64, requires_grad=True)
    model(row)[..., 30].backward()
    assert row.grad.count_nonzero() == 2 * model.receptive_field_radius + 1


@pytest.mark.parametrize(("kernel_size", "dilation"), [(3, 1), ((5, 3), 2), ((3,), 1), ((3, 1, 3), 1)])
def test_rcn_block_without_norms_matches_formula(kernel_size, dilation):
    block = fc.nn.RCNBlock(4, kernel_size, dilation=dilation, norm=False)
    expected = input = torch.randn(2, 4, *[7] * block.dims)
    for conv in block.convs:
        expected = expected + conv(expected)
    assert_close(block(input), expected)
