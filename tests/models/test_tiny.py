import pytest
import torch
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.runs.recipe import load_recipe
from frugalconv.training.optimizer import build_optimizer

NAMES = [*fc.list_models("tinycnn*"), *fc.list_models("resnet8*"), "ds_cnn"]


@pytest.mark.parametrize("in_shape", [(3, 1), (6, 13), (2, 5, 6, 3)])
@pytest.mark.parametrize("name", NAMES)
def test_signals_and_volumes_give_finite_gradients(name, in_shape):
    model = fc.create_model(name, 4, in_shape, width=0.3)
    logits = model(torch.randn(3, *in_shape))
    logits.square().sum().backward()
    assert logits.shape == (3, 4)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "classes", "expected"), [("resnet8", 10, 12_501_632), ("ds_cnn", 12, 2_656_768)]
)
def test_multiply_adds_match_mlperf_tiny(name, classes, expected):
    in_shape = {"resnet8": (3, 32, 32), "ds_cnn": (1, 49, 10)}[name]
    assert fc.profile(fc.create_model(name, classes, in_shape), in_shape).multiply_adds == expected


def test_min_plus_channels_are_not_one_signal():
    def compute_top_variance_fraction(features):
        eigenvalues = torch.linalg.eigvalsh(features.transpose(0, 1).flatten(1).corrcoef())
        return eigenvalues[-1] / eigenvalues.sum()

    model = fc.create_model("tinycnn_minplus", 2, (8, 64)).requires_grad_(False)
    layer, features = model.stages[0].conv, model.stem(torch.randn(32, 8, 64).cumsum(2))
    # The borders are left out: padding adds a constant that differs by channel.
    assert compute_top_variance_fraction(layer.min_plus(features)[..., 2:-2]) > 0.9
    assert compute_top_variance_fraction(layer(features)[..., 2:-2]) < 0.4


@pytest.mark.parametrize("name", ["tinycnn_adder", "tinycnn_minplus", "tinycnn_compound"])
def test_additive_weights_form_a_parameter_group_without_decay(name):
    model = fc.create_model(name)
    others, additive = build_optimizer(load_recipe("tiny"), model).param_groups
    assert [tuple(weight.shape) for weight in additive["params"]] == [(32, 32, 5), (48, 32, 5), (64, 48, 5)]
    assert (additive["weight_decay"], others["weight_decay"]) == (0, 0.05)
    assert len(others["params"]) + 3 == len(list(model.parameters()))


@pytest.mark.usefixtures("temporary_cwd")
def test_additive_lr_factor_scales_the_step_and_resumes_exactly(make_npz):
    class Interrupt(fc.callbacks.Callback):
        def on_epoch_end(self, trainer, metrics):
            raise KeyboardInterrupt

    def train(**options):
        options = {"width": 0.25, "recipe": "tiny", "device": "cpu", "progress": False} | options
        return fc.train("tinycnn_compound", make_npz(), **options).model.state_dict()

    steps = [train(max_steps=1, additive_lr_factor=factor) for factor in (1, 2, 4)]
    weights = [state_dict["stages.0.conv.weight"] for state_dict in steps]
    assert not torch.equal(weights[0], weights[1])
    assert_close(weights[2] - weights[1], 2 * (weights[1] - weights[0]))
    assert_close(steps[0]["head.weight"], steps[2]["head.weight"])

    with pytest.raises(KeyboardInterrupt):
        train(epochs=2, out="run", callbacks=[Interrupt()])
    assert_close(train(epochs=2, out="run", resume=True), train(epochs=2), rtol=0, atol=0)
