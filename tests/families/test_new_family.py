"""A layer family that is defined outside the package works in every tool through its rules alone."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.families import registry
from frugalconv.families.common.folding import compute_channel_affine, copy_with_parameters
from frugalconv.families.gradients import build_layer_gradient_transform
from frugalconv.families.rules import LayerRules, QuantizationRule, QuantizedLayer


class BinaryConv2d(nn.Module):
    """A convolution with weights of ±1, and one scale per output channel."""

    def __init__(self, conv, initial_scale=0.1):
        super().__init__()
        self.geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        self.weight = nn.Parameter(conv.weight.detach().clone())
        self.scale = nn.Parameter(torch.full([conv.out_channels], initial_scale))
        self.shift = nn.Parameter(torch.zeros(conv.out_channels))
        self.output_gain = nn.Buffer(torch.ones(()), persistent=False)

    def forward(self, input):
        sums = F.conv2d(input, self.weight.sign(), None, *self.geometry) * self.output_gain
        return sums * self.scale[:, None, None] + self.shift[:, None, None]


class QuantizedBinaryConv2d(nn.Module, QuantizedLayer):
    def __init__(self, layer, norm, input_abs_max):
        super().__init__()
        self.layer, self.factor = freeze_layer(layer, norm, None), 32767 / input_abs_max

    def forward(self, input):
        return self.layer((input * self.factor).round().clamp(-32767, 32767) / self.factor)

    def get_input_range(self):
        return self.factor, 32767

    def export_integers(self, test_input):
        return {"form": "binary"}, {"weight": self.layer.weight.sign().short()}


def count_operations(layer, inputs, output):
    return {"multiplications": output.numel(), "additions": output.numel() * layer.weight[0].numel()}


def freeze_layer(layer, norm, context):
    affine = compute_channel_affine(layer.scale, len(layer.scale), layer.shift, norm)
    return copy_with_parameters(layer, scale=affine.scale_weight(layer.scale), shift=affine.shift)


def zero_scale_gradients(layers, recipe):
    for layer in layers:
        layer.scale.grad.zero_()


@pytest.fixture(autouse=True)
def _register_family(_restore_registries):
    fc.register_conversion("binary", BinaryConv2d, layer_types=nn.Conv2d)
    fc.register_cost_rule(BinaryConv2d, count_operations)
    rules = LayerRules(
        freeze=freeze_layer,
        can_fold_batch_norm=lambda layer, input_shape: len(input_shape) == 4,
        quantization={"int16": QuantizationRule(lambda layer: True, QuantizedBinaryConv2d)},
        transform_gradients=zero_scale_gradients,
    )
    registry.register_layer_rules([BinaryConv2d], rules)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=1)

    def forward(self, input):
        return self.norm(self.conv(input)).relu()


@pytest.fixture
def model():
    return fc.convert(nn.Sequential(Block(), nn.Flatten(), nn.Linear(36, 2)), "binary", initial_scale=0.5)


def test_convert_builds_the_new_layer_with_options(model):
    assert (type(model[0].conv), type(model[2])) == (BinaryConv2d, nn.Linear)
    assert model[0].conv.scale.tolist() == [0.5] * 4


def test_profile_uses_the_cost_rule(model):
    layers = {layer.name: layer for layer in fc.profile(model, (3, 5, 5)).layers}
    conv = layers["0.conv"]
    assert (conv.multiplications, conv.additions, conv.multiply_adds) == (36, 36 * 27, 0)
    assert layers["2"].multiply_adds == 72


@pytest.mark.parametrize(
    ("precision", "expected_class"), [(None, BinaryConv2d), ("int16", QuantizedBinaryConv2d)]
)
def test_optimize_folds_the_batch_norm(model, precision, expected_class):
    input = torch.randn(4, 3, 5, 5)
    model(input)  # Sets the running statistics.
    optimized = fc.optimize(model, input, precision)
    assert (type(optimized.model[0].conv), type(optimized.model[0].norm)) == (expected_class, nn.Identity)
    assert_close(optimized(input), model.eval()(input), rtol=0, atol=1e-3)


def test_optimize_does_not_freeze_an_unregistered_subclass(model):
    model[0].conv.__class__ = type("Subclass", (BinaryConv2d,), {})
    assert type(fc.optimize(model, torch.randn(1, 3, 5, 5)).model[0].norm) is nn.BatchNorm2d


def test_gradient_transform_applies_the_rule_of_every_family():
    binary, adder = BinaryConv2d(nn.Conv2d(3, 4, 3)), fc.nn.AdderConv2d(4, 4, 2)
    model = nn.Sequential(binary, adder)
    model(torch.randn(2, 3, 5, 5)).sum().backward()
    build_layer_gradient_transform(model, SimpleNamespace(adder_eta=0.5))()
    assert (binary.scale.grad.any(), binary.shift.grad.any()) == (False, True)
    assert adder.weight.grad.norm().item() == pytest.approx(0.5 * 64**0.5)


@pytest.mark.slow
def test_compare_sends_the_new_kind_to_workers_and_does_not_reuse_its_runs(make_npz, tmp_path):
    fc.register_conversion(
        "biased",
        lambda conv: nn.Conv2d(conv.in_channels, conv.out_channels, 5, 1, conv.padding),
        layer_types=nn.Conv2d,
    )
    options = {"max_steps": 1, "seeds": 2, "device": "cpu", "progress": False, "out": tmp_path / "runs"}
    try:
        results = [
            fc.compare("lenet_relu", make_npz(), convert="biased", jobs=jobs, **options) for jobs in (2, 1)
        ]
    finally:
        del registry.CONVERSIONS["biased"]
    assert len({run for result in results for run in result.rows[0]["runs"]}) == 4


def test_run_with_the_new_kind_trains_and_loads_only_while_it_is_registered(make_npz, tmp_path):
    options = {"max_steps": 2, "device": "cpu", "progress": False, "out": tmp_path / "run"}
    run = fc.train("lenet_relu", make_npz(), convert="binary", initial_scale=0.25, **options)
    loaded = fc.load(run.path)
    layers = [layer for layer in loaded.modules() if isinstance(layer, BinaryConv2d)]
    assert {scale for layer in layers for scale in layer.scale.tolist()} == {0.25}
    assert not any(buffer.is_meta for buffer in loaded.buffers())
    assert_close(loaded.state_dict(), run.model.state_dict())
    del registry.CONVERSIONS["binary"]
    with pytest.raises(fc.UsageError, match=r"fc\.register_conversion\('binary', build\)"):
        fc.load(run.path)
