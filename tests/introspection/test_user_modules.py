"""`convert`, `profile` and `optimize` on modules with edited attributes, closures, hooks and state."""

import copy
import functools
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.conversion import convert_layers
from frugalconv.introspection import collect_tensors, compute_max_relative_error


def create_block(**options):
    block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, **options), nn.BatchNorm2d(8))
    block[1].running_mean.fill_(5)
    return block.eval()


def count_norms(model):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


def prune_manually(block):
    block[0].weight = nn.Parameter(block[0].weight[:4, :, :2].detach())
    block[0].bias = nn.Parameter(block[0].bias[:4].detach())
    block[1] = nn.BatchNorm2d(4).eval()


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda block: vars(block[0]).update(padding=2, dilation=2),
        lambda block: vars(block[0]).update(stride=[2], padding=[0, 1]),
        lambda block: vars(block[0]).update(in_channels=3, out_channels=5, kernel_size=7),
        prune_manually,
    ],
    ids=["integers", "lists", "stale", "pruned"],
)
def test_tools_accept_manually_edited_attributes(edit, padding_mode):
    edit(model := create_block(padding_mode=padding_mode))
    expected = model(input := torch.randn(2, 8, 9, 9))
    optimized = fc.optimize(model, input)
    assert count_norms(optimized) == 0
    assert compute_max_relative_error(optimized(input), expected) < 1e-4
    for kind in ("quaternion", "rcn"):
        assert fc.convert(model, kind)(input).shape == expected.shape


@dataclass
class Output:
    logits: torch.Tensor
    hidden_states: tuple


class CachingModel(nn.Module):
    """It stores activations and a lock, returns an object, and its `train` returns None."""

    def __init__(self):
        super().__init__()
        self.conv, self.lock = nn.Conv2d(8, 8, 3), threading.Lock()

    def forward(self, input):
        with self.lock:
            features = self.conv(input)
        self.cache = {"outputs": [Output(features, (features.relu(),))]}
        return self.cache["outputs"][0]

    def train(self, mode=True):
        super().train(mode)


def test_tools_accept_stored_activations_and_output_objects():
    model, input = CachingModel(), torch.randn(2, 8, 6, 6)
    expected = model(input)
    assert len(collect_tensors(expected)) == 2
    assert fc.convert(model, "quaternion")(input).logits.shape == expected.logits.shape
    assert fc.profile(model, (8, 6, 6)).multiply_adds == 8 * 8 * 9 * 16
    assert compute_max_relative_error(fc.optimize(model, input)(input), expected) < 1e-4
    assert model.cache["outputs"][0] is expected


def apply_weight(layer, input):
    return F.linear(input, layer.weight)


class WeightReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(8, 8), nn.Linear(8, 8)
        self.listed = nn.ModuleList([nn.Linear(8, 8)])

    @property
    def tied_weight(self):
        return self.read.weight


def read_through_variable(self, input):
    layer = self.read
    return F.linear(self.called(input), layer.weight)


@pytest.mark.parametrize(
    "forward",
    [
        read_through_variable,
        lambda self, input: apply_weight(self.read, self.called(input)),
        lambda self, input: self.called(input) @ self.tied_weight,
        lambda self, input: self.called(input) @ next(self.read.parameters()),
        lambda self, input: self.called(input) @ self.get_submodule("read").weight,
        lambda self, input: sum(self.called(input) @ layer.weight for layer in self.listed),
    ],
    ids=["variable", "helper", "property", "parameters", "by_name", "loop"],
)
def test_convert_skips_layer_whose_weight_is_read_indirectly(forward):
    model = type("Model", (WeightReader,), {"forward": forward})()
    converted = fc.convert(model, "quaternion")
    assert isinstance(converted.called, fc.nn.QuaternionLinear)
    assert converted(torch.randn(2, 8)).shape == (2, 8)


def test_convert_skips_layer_aliased_in_a_plain_list():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.steps = [model[1]]
    result = convert_layers(model, "quaternion")
    assert (list(result.converted), result.model.steps) == (["0"], [result.model[1]])


def wrap_in_closure(model):
    original = model.forward
    model.forward = lambda input: original(input).relu()


def wrap_in_default_argument(model):
    model.forward = lambda input, original=model.forward: original(input).relu()


def wrap_in_partial(model):
    original = model.forward
    model.forward = functools.partial(lambda function, input: function(input), lambda input: original(input))


def wrap_in_global(model):
    exec("original = model.forward\nmodel.forward = lambda input: original(input).relu()", {"model": model})


def wrap_in_hooks(model):
    model[1].register_forward_hook(lambda _, __, output: setattr(model, "features", output))
    model.register_forward_hook(lambda *_: model.features.relu())


@pytest.mark.parametrize(
    "wrap", [wrap_in_closure, wrap_in_default_argument, wrap_in_partial, wrap_in_global, wrap_in_hooks]
)
def test_copied_functions_refer_to_the_copy(wrap):
    wrap(model := create_block().train())
    state, input = copy.deepcopy(model.state_dict()), torch.randn(2, 8, 5, 5)
    optimized, converted = fc.optimize(model, input), fc.convert(model, "quaternion")
    assert fc.profile(model, input).multiply_adds == 2 * 8 * 8 * 9 * 25
    converted(input).square().sum().backward()
    assert (model[0].weight.grad, converted[0].weight.grad is None) == (None, False)
    actual = optimized(input)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert compute_max_relative_error(actual, model.eval()(input)) < 1e-4


class BranchingModel(nn.Module):
    """Positive input runs all of `block`; other input runs its convolution without its norm."""

    def __init__(self):
        super().__init__()
        self.block, self.safe, self.call_count = create_block(), create_block(), 0


def branch_by_index(self, input):
    return self.safe(input) + (self.block(input) if input.mean() > 0 else self.block[0](input))


def branch_by_iteration(self, input):
    if input.mean() > 0:
        return self.block(self.safe(input))
    return sum(layer(input) for layer in self.block)


def branch_by_state(self, input):
    self.call_count += 1
    return self.safe(input) + (self.block(input) if self.call_count < 2 else self.block[0](input))


@pytest.mark.parametrize("forward", [branch_by_index, branch_by_iteration, branch_by_state])
def test_norm_is_folded_only_if_every_path_allows_it(forward):
    model, input = type("Model", (BranchingModel,), {"forward": forward})().eval(), torch.rand(2, 8, 5, 5)
    optimized = fc.optimize(model, input)
    assert count_norms(optimized) == 1
    for sample in (input, -input):
        assert compute_max_relative_error(optimized(sample), model(sample)) < 1e-4


class Accumulator(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.total, self.inputs = nn.Buffer(torch.zeros(4)), []

    def forward(self, input):
        self.total += input.sum(0)
        self.inputs.append(input)
        self.weight.data.mul_(1 if len(self.inputs) < 3 else 0.5)
        return super().forward(input) + self.total * len(self.inputs)


def test_verification_runs_modify_no_state():
    model, input = nn.Sequential(nn.Linear(4, 4), Accumulator()), torch.randn(2, 4)
    state, optimized = copy.deepcopy(model.state_dict()), fc.optimize(model, input)
    fc.profile(model, input, latency=True)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    for _ in range(2):
        assert compute_max_relative_error(optimized(input), model(input)) < 1e-4


class RgbOnlyLayer(nn.Module):
    def forward(self, input):
        assert input.shape[1] == 3, "expected RGB\ninput"
        return input


@pytest.mark.parametrize(
    "run_tool", [fc.optimize, fc.profile, lambda model, input: fc.export_onnx(model, "unused.onnx", input)]
)
def test_rejected_example_names_the_layer(run_tool):
    with pytest.raises(fc.UsageError, match=r"\(1, 2\) in 1 \(AssertionError: expected RGB input"):
        run_tool(nn.Sequential(nn.Linear(2, 2), RgbOnlyLayer()), torch.ones(1, 2))
