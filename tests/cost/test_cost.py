import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import frugalconv as fc


def get_operation_counts(cost):
    return cost.multiplications, cost.additions, cost.comparisons


K, C = 6, 4  # Taps, and input channels in a group.


@pytest.mark.parametrize(
    ("name", "options", "counts_per_output"),
    [
        ("MinPlusSum", {}, (0, C - 1 + K * C, (K - 1) * C)),
        ("MaxPlusMin", {}, (0, K * C, K * C - 1)),
        ("Compound", {}, (2 * C, K * C + 2 * C - 1, 2 * (K - 1) * C)),
        ("Parallel", {}, (2 * C, 2 * K * C + 2 * C - 1, 2 * (K - 1) * C)),
        *(
            ("Compound", {"mix": mix}, (products * C, K * C + 2 * C - 1, 2 * (K - 1) * C))
            for mix, products in [
                ("complementary", 2),
                ("shared", 1),
                ("opposite", 1),
                ((1, -1), 0),
                ((0.5, 0.5), 1),
            ]
        ),
        ("Adder", {}, (0, 2 * K * C - 1, K * C)),
        ("Quaternion", {}, (K * C, K * C - 1, 0)),
        ("PHM", {"n": 2}, (K * C, K * C - 1, 0)),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
def test_layer_counts_match_published_formulas(name, options, counts_per_output, bias):
    layer = getattr(fc.nn, f"{name}Conv2d")(2 * C, 8, (2, 3), groups=2, bias=bias, **options)
    multiplications, additions, comparisons = counts_per_output
    expected = tuple(8 * 4 * 5 * count for count in (multiplications, additions + int(bias), comparisons))
    assert get_operation_counts(fc.profile(layer, (2 * C, 5, 7))) == expected
    with fc.reference_backend():
        assert get_operation_counts(fc.profile(layer.bfloat16(), (2 * C, 5, 7))) == expected


@pytest.mark.parametrize(
    ("name", "image_size", "class_count", "millions", "digits"),
    [
        ("resnet50_w120", 32, 100, 4560, 0),
        ("qphm26", 32, 100, 2556, 0),
        ("vcnn35", 32, 100, 3307, 0),
        ("shnn50", 32, 100, 3352, 0),
        ("rcn26", 32, 10, 671, 0),
        ("mobilenet", 32, 10, 11.6, 1),
        ("rc_squeezenext", 32, 10, 28.8, 1),
        ("axial26", 224, 1000, 1810, -1),
        ("quate1_26", 224, 1000, 2110, -1),
    ],
)
def test_model_multiply_adds_match_expected(name, image_size, class_count, millions, digits):
    with torch.device("meta"):
        model = fc.create_model(name, class_count)
    cost = fc.profile(model, (3, image_size, image_size))
    assert (round(cost.multiply_adds / 1e6, digits), cost.uncounted) == (millions, {})
    assert (cost.scheme_multiplications < 0.6 * cost.multiplications) == (name == "qphm26")


def test_lenet_counts_and_peak_memory_match_expected():
    relu, compound = (
        fc.profile(fc.create_model(name), (1, 28, 28)) for name in ("lenet_relu", "lenet_compound")
    )
    assert (relu.multiply_adds, round(relu.unified(), -5), round(compound.unified(), -5)) == (
        416_520,
        4.6e6,
        2e6,
    )
    assert relu.peak_activation_bytes == 4 * 28 * 28 * (1 + 6 + 6)


@pytest.mark.parametrize(
    "build_model",
    [
        torchvision.models.resnet18,
        torchvision.models.mobilenet_v3_small,
        lambda: timm.create_model("test_vit", img_size=64),
        lambda: nn.Sequential(
            nn.ConvTranspose2d(3, 6, 3, 2, groups=3), nn.GroupNorm(2, 6), nn.Upsample(9, mode="bilinear")
        ),
    ],
)
def test_multiply_adds_match_torch_flop_counter(build_model):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        (model := build_model().eval())(torch.empty(1, 3, 64, 64))
    cost = fc.profile(model, (3, 64, 64))
    assert (2 * cost.multiply_adds, cost.uncounted) == (counter.get_total_flops(), {})
    assert (
        cost.parameters
        == sum(parameter.numel() for parameter in model.parameters())
        == sum(row.parameters for row in cost.layers)
    )


class IrregularModel(nn.Module):
    """Functional calls, a reused layer, attention, and control flow that needs values."""

    def __init__(self):
        super().__init__()
        self.reused, self.norm = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(5)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, input):
        features = F.linear(self.reused(self.reused(self.norm(input))), 2 * self.reused.weight)
        return self.encoder(features.sort().values if features.abs().sum() >= 0 else features)


def test_profile_counts_irregular_model_without_modifying_it():
    model = IrregularModel()
    original_state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    cost = fc.profile(torch.compile(model), (5, 8), latency=True)
    assert cost.multiply_adds == 3 * 5 * 64 + 4 * 5 * 64 + 2 * 5 * 5 * 8 + 2 * 5 * 8 * 16
    assert {row.name: row.multiply_adds for row in cost.layers}["reused"] == 2 * 5 * 64
    assert (cost.uncounted, cost.latency > 0, model.training) == ({"aten.sort": 1}, True, True)
    assert_close(model.state_dict(), original_state)
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(fc.UsageError, match=r"fails on input of shape \(1, 5, 9\)"):
        fc.profile(model, (5, 9))


def test_adaptive_pooling_counts_overlapping_windows():
    assert get_operation_counts(fc.profile(nn.AdaptiveAvgPool2d(7), (4, 8, 8))) == (4 * 49, 4 * 49 * 3, 0)
    assert get_operation_counts(fc.profile(nn.AdaptiveMaxPool2d((2, 3)), (4, 8, 9))) == (0, 0, 4 * 6 * 11)
