import copy
import pickle
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

import frugalconv as fc
from frugalconv.introspection import compute_max_relative_error


def count_layers(model, layer_class):
    return sum(isinstance(layer, layer_class) for layer in model.modules())


def count_state_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def assert_outputs_match(optimized, model, *inputs):
    with torch.no_grad():
        for input in inputs:
            assert compute_max_relative_error(optimized(input), model(input)) < 1e-4


LAYERS = {
    "conv": lambda: nn.Conv2d(8, 12, 3, 2, 1),
    "reflecting conv": lambda: nn.Conv2d(8, 12, 3, 1, 1, padding_mode="reflect"),
    "compound": lambda: fc.nn.CompoundConv2d(8, 12, 3, padding=1, mix="opposite"),
    "parallel": lambda: fc.nn.ParallelConv2d(8, 12, 3, padding=1, padding_mode="neutral", mix=(1, 1)),
    "min-plus": lambda: fc.nn.MinPlusMaxConv2d(8, 8, 3, groups=8),
    "adder": lambda: fc.nn.AdderConv2d(8, 12, 3, 1, 1, padding_mode="circular"),
    "narrow quaternion": lambda: fc.nn.QuaternionConv2d(8, 12, 3),
    "quaternion": lambda: fc.nn.QuaternionConv2d(200, 136, 3, 2, 1),
    "vectormap": lambda: fc.nn.VectormapConv2d(192, 192, (3, 1), padding="same", n=3),
    "1-D octonion": lambda: fc.nn.OctonionConv1d(256, 128, 2, padding="same"),
    "grouped PHM": lambda: fc.nn.PHMConv3d(8, 12, 3, groups=2, n=2),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_optimize_folds_batch_norm_into_layer(randomize_batch_norms, name, dtype):
    layer = LAYERS[name]()
    dims = len(layer.kernel_size)
    model = randomize_batch_norms(
        nn.Sequential(layer, getattr(nn, f"BatchNorm{dims}d")(layer.out_channels))
    ).to(dtype)
    example, other_input = (
        torch.randn(batch, layer.in_channels, *[side] * dims, dtype=dtype) for batch, side in ((1, 5), (9, 6))
    )
    original_state, optimized = copy.deepcopy(model.state_dict()), fc.optimize(model, example)
    assert count_layers(optimized, nn.modules.batchnorm._BatchNorm) == 0
    assert count_state_bytes(optimized) <= 2.5 * count_state_bytes(model)
    assert optimized(other_input).is_contiguous()
    for duplicate in (optimized, copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))):
        assert_outputs_match(duplicate, model, example, other_input, other_input[:0])
    torch.testing.assert_close(model.state_dict(), original_state)
    expected = optimized(example)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(optimized(example), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel_size": 4, "stride": 2},
        {"kernel_size": (5,), "dilation": 2},
        {"padding": 0, "padding_mode": "reflect"},
        {"norm": False},
    ],
)
def test_optimize_folds_rcn_block(randomize_batch_norms, options):
    block = randomize_batch_norms(fc.nn.RCNBlock(6, **options))
    input = torch.randn(2, 6, *[9] * block.dims)
    optimized = fc.optimize(block, input)
    assert len(optimized.model.norms) == 0
    assert_outputs_match(optimized, block, input, input[0])


@pytest.mark.parametrize(
    "name",
    [
        "lenet_parallel",
        "resnet18_compound",
        "mobilenetv2_compound",
        "shnn26",
        "rcn26",
        "repaa26",
        "rc_cmt",
        "unet",
        "rcrn",
    ],
)
def test_optimized_builtin_model_matches_original(randomize_batch_norms, name):
    model = randomize_batch_norms(fc.create_model(name, 7, (3, 32, 32), width=0.125))
    optimized = fc.optimize(model, example := torch.randn(1, 3, 32, 32))
    assert optimized.channels_last
    assert count_state_bytes(optimized) <= 2.5 * count_state_bytes(model)
    assert_outputs_match(
        optimized, model, example, torch.randn(3, 3, 32, 32).to(memory_format=torch.channels_last)
    )
    if name not in ("repaa26", "rc_cmt"):
        assert count_layers(optimized, nn.BatchNorm2d) == 0


class PartlyFoldableModel(nn.Module):
    """An output with two uses, a norm with two inputs, a norm over another axis, a branch, and `view`."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))
        self.block = torchvision.models.resnet.BasicBlock(4, 4)
        self.tail = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, input):
        first = self.convs[0](input)
        features = self.norms[0](first) + first + sum(self.norms[1](conv(input)) for conv in self.convs[1:])
        features = self.block(features if features.isfinite().all() else input)
        return {"out": self.tail(features.view(len(input), -1).view(-1, 4, 4))}


def test_optimize_folds_only_single_consumer_norms(randomize_batch_norms):
    model, input = randomize_batch_norms(PartlyFoldableModel()), torch.randn(2, 4, 2, 2)
    optimized = fc.optimize(model.train(), input)
    assert (count_layers(optimized, nn.modules.batchnorm._BatchNorm), model.training) == (3, True)
    assert_outputs_match(optimized, model.eval(), input, torch.randn(5, 4, 2, 2))
    assert_outputs_match(torch.compile(optimized, backend="eager"), model, input)
    for action in (optimized.train, lambda: fc.profile(optimized, (4, 2, 2))):
        with pytest.raises(fc.UsageError, match="the original"):
            action()


def test_optimized_model_accepts_other_sizes_but_not_other_arguments(randomize_batch_norms):
    class ViewingConv(nn.Conv2d):
        def forward(self, input, raw=False):
            return super().forward(input).view(len(input) * 4, -1)

    model = ViewingConv(3, 4, 3)
    optimized = fc.optimize(model, torch.randn(1, 3, 3, 3))
    assert_outputs_match(optimized, model, torch.randn(2, 3, 8, 8))
    with pytest.raises(fc.UsageError, match="only the arguments of example_input"):
        optimized(torch.randn(1, 3, 3, 3), raw=True)
    optimized_linear = fc.optimize(
        randomize_batch_norms(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), torch.randn(2, 4)
    )
    with pytest.raises(ValueError, match=r"optimized for input of shape \(N, features\)"):
        optimized_linear(torch.randn(2, 4, 4))


def test_pickle_from_the_released_version_loads():
    """Release 8813ca9 wrote the file, with every class that `optimize` could return. Never regenerate it."""
    optimized, input, expected = pickle.loads(
        Path(__file__).with_name("released_optimized.pickle").read_bytes()
    )
    assert compute_max_relative_error(optimized(input), expected) < 1e-3
