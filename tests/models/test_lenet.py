import pytest
import torch

import frugalconv as fc
from frugalconv.models.lenet import PairMean

BASELINE_COUNTS = (61_706, 83_126, 63_339)
COUNTS = {
    **dict.fromkeys(["lenet", "lenet_relu", "lenet_f1", "lenet_f2", "lenet_f3"], BASELINE_COUNTS),
    "lenet_compound_1p": (61_808, 83_240, 63_441),
    "lenet_compound": (61_910, 83_354, 63_543),
    "lenet_compound_mixed_1p": (61_712, 83_144, 63_345),
    "lenet_compound_mixed": (61_718, 83_162, 63_351),
    "lenet_parallel_1p": (64_358, 86_090, 64_209),
    "lenet_parallel": (64_460, 86_204, 64_311),
    "lenet_parallel_mixed_1p": (61_862, 83_594, 63_825),
    "lenet_parallel_mixed": (61_868, 83_612, 63_831),
    # Not in the paper's tables: the 1p counts minus the gains.
    "lenet_compound_0p": BASELINE_COUNTS,
    "lenet_compound_mixed_0p": BASELINE_COUNTS,
    "lenet_parallel_0p": (64_256, 85_976, 64_107),
    "lenet_parallel_mixed_0p": (61_856, 83_576, 63_819),
}


def test_list_models_filters_by_pattern():
    assert sorted(fc.list_models("lenet*")) == sorted(COUNTS)
    assert fc.list_models("lenet_f?") == ["lenet_f1", "lenet_f2", "lenet_f3"]


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts_match_the_paper(name):
    with torch.device("meta"):
        models = [
            fc.create_model(name, *arguments)
            for arguments in [(10, (1, 28, 28)), (10, (3, 32, 32)), (5, (1, 187))]
        ]
    assert tuple(sum(p.numel() for p in model.parameters()) for model in models) == COUNTS[name]


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize("in_shape", [(2, 83), (3, 12, 19), (1, 12, 13, 14)])
def test_every_parameter_gets_a_gradient(name, in_shape):
    model = fc.create_model(name, num_classes=7, in_shape=in_shape)
    logits = model(torch.rand(3, *in_shape))
    assert logits.shape == (3, 7)
    logits.square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_activations_follow_the_variant():
    def get_activation_names(name):
        return [type(layer).__name__ for key, layer in fc.create_model(name).named_children() if "act" in key]

    assert get_activation_names("lenet") == ["Sigmoid"] * 4
    assert get_activation_names("lenet_relu") == ["ReLU"] * 4
    assert get_activation_names("lenet_f3") == ["Identity", "Identity", "ReLU", "ReLU"]


def test_width_scales_channels():
    assert fc.create_model("lenet_compound", width=0.5).conv2.weight.shape == (8, 3, 5, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "lenet_compund"}, "Did you mean 'lenet_compound'"),
        ({"in_shape": (1, 11, 28)}, "at least 12"),
        ({"in_shape": (1, 82)}, "at least 83"),
        ({"in_shape": 28}, "in_shape must be"),
        ({"num_classes": 0}, "num_classes must be"),
        ({"depth": 3}, "no option 'depth'; it takes width"),
        ({"width": 0}, "width must be"),
    ],
)
def test_create_model_rejects_invalid_arguments(arguments, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.create_model(**{"name": "lenet"} | arguments)


@pytest.mark.parametrize("shape", [(2, 3, 9), (3, 8), (0, 3, 4)])
def test_pair_mean_matches_avg_pool1d(shape):
    input = torch.randn(shape, requires_grad=True)
    outputs = PairMean()(input), torch.nn.AvgPool1d(2)(input)
    torch.testing.assert_close(
        *((output, *torch.autograd.grad(output.square().sum(), input)) for output in outputs)
    )


def test_complementary_max_gain_is_initialized_around_zero():
    min_gain, max_gain = fc.create_model("lenet_parallel_1p", width=4).conv2.compute_gains()
    assert (min_gain.mean().item(), max_gain.mean().item()) == pytest.approx((1, 0), abs=0.1)
