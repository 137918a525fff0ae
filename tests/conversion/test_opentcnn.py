import pytest
import torch
from torch import nn

import frugalconv as fc


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("gain_count", [0, 1, 2])
def test_translated_layer_matches_opentcnn_formula(parallel, gain_count):
    names = ["weight1", "weight2"] if parallel else ["weight"]
    opentcnn_state = {name: torch.randn(4, 2, 3, 3) for name in names} | {"bias": torch.randn(4)}
    opentcnn_state |= {name: torch.randn(4, 2) for name in ["alpha", "beta"][:gain_count]}
    input = torch.randn(2, 3, 3)
    maxima, minima = (
        (input + opentcnn_state[names[0]]).amax((2, 3)),
        (input + opentcnn_state[names[-1]]).amin((2, 3)),
    )
    alpha = opentcnn_state.get("alpha", 1)
    beta = opentcnn_state.get("beta", 1 - alpha if gain_count else 1)

    layer_class = fc.nn.ParallelConv2d if parallel else fc.nn.CompoundConv2d
    layer = layer_class(2, 4, 3, mix=[(1, 1), "complementary", "free"][gain_count])
    nn.Sequential(layer).load_state_dict(
        fc.from_opentcnn({f"0.{name}": value for name, value in opentcnn_state.items()})
    )
    torch.testing.assert_close(
        layer(input).flatten(), (alpha * maxima + beta * minima).sum(1) + opentcnn_state["bias"]
    )
    layer.load_state_dict(fc.from_opentcnn(opentcnn_state))


def test_other_entries_pass_through():
    state = {"fc.weight": torch.ones(2, 2), "fc.alpha": torch.ones(2, 2), "conv.weight": torch.ones(2, 2, 3)}
    assert fc.from_opentcnn(state).keys() == state.keys()


def test_grouped_layer_is_rejected():
    with pytest.raises(ValueError, match="groups"):
        fc.from_opentcnn({"weight": torch.ones(4, 1, 3, 3), "alpha": torch.ones(4, 4)})


def test_unused_alpha_of_the_constant_3d_layer_is_dropped():
    stored = {"weight": torch.randn(4, 2, 3, 3, 3), "alpha": torch.randn(4, 2), "bias": torch.randn(4)}
    model = nn.Sequential(
        fc.nn.CompoundConv3d(2, 4, 3, mix=(1, 1)), fc.nn.CompoundMinMaxPlusSumConv3d1p(2, 4, 3)
    )
    state = {f"{index}.{name}": value for index in range(2) for name, value in stored.items()}
    model.load_state_dict(fc.from_opentcnn(state, model))
    model[0].load_state_dict(fc.from_opentcnn(stored, model[0]))
    input = torch.randn(2, 3, 3, 3)
    terms = (input + stored["weight"]).flatten(2)
    expected = (terms.amax(2) + terms.amin(2)).sum(1) + stored["bias"]
    torch.testing.assert_close(model[0](input).flatten(), expected)
    torch.testing.assert_close(model[1].min_gain, 1 - stored["alpha"])
