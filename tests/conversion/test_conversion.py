import copy
import logging

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.conversion import convert_layers
from frugalconv.families.registry import CONVERSIONS, is_builtin_conversion
from tests.marks import mark_slow_unless

ALGEBRAS = ["complex", "quaternion", "octonion", "vectormap", "phm"]


def get_leaf_class_names(model):
    return [type(layer).__name__ for layer in model.modules() if not list(layer.children())]


@pytest.mark.parametrize("kind", list(filter(is_builtin_conversion, CONVERSIONS)))
@pytest.mark.parametrize("dims", mark_slow_unless(lambda dims: dims < 3, [1, 2, 3]))
def test_convert_preserves_geometry_dtype_and_mode(kind, dims):
    conv = getattr(nn, f"Conv{dims}d")
    model = nn.Sequential(
        conv(24, 48, 3, 2, 0, padding_mode="reflect"), conv(48, 48, 3, 1, 2, 2, 2, False, "circular")
    ).double()
    model[1].eval().requires_grad_(False)
    original_state, input = copy.deepcopy(model.state_dict()), torch.randn(2, 24, *(9, 6, 5)[:dims]).double()
    converted = fc.convert(model, kind)
    assert not any(type(layer) is conv for layer in converted)
    assert converted(input).shape == model(input).shape
    for layer, is_trainable in zip(converted, (True, False), strict=True):
        assert {module.training for module in layer.modules()} == {is_trainable}
        assert {(tensor.dtype, tensor.requires_grad) for tensor in layer.parameters()} == {
            (torch.float64, is_trainable)
        }
    assert_close(model.state_dict(), original_state)
    assert all(parameter.is_meta for parameter in fc.convert(model.to("meta"), kind).parameters())


def compute_linear_map(layer, channels):
    basis = torch.eye(channels * 2, dtype=torch.float64).view(-1, channels, 2)
    return layer(basis) - layer(torch.zeros_like(basis))


@pytest.mark.parametrize("kind", ALGEBRAS)
@pytest.mark.parametrize("groups", [1, 2, 3])
def test_projection_minimizes_squared_error(kind, groups):
    dense = nn.Conv1d(24 * groups, 48 * groups, 2, groups=groups).double()
    layer = fc.convert(dense, kind)
    (
        compute_linear_map(layer, 24 * groups) - compute_linear_map(dense, 24 * groups)
    ).square().sum().backward()
    assert layer.weight.grad.abs().max() < 1e-10
    assert kind != "phm" or layer.rule.grad.abs().max() < 1e-10
    assert torch.equal(layer.bias, dense.bias)


@pytest.mark.parametrize("kind", ALGEBRAS)
def test_projection_is_exact_for_structured_weights(kind):
    source = getattr(fc.nn, f"{'PHM' if kind == 'phm' else kind.title()}Linear")(24, 48)
    dense = nn.Linear(24, 48)
    dense.weight.data, dense.bias.data = (
        (source(torch.eye(24)) - source.bias).T.detach(),
        source.bias.detach(),
    )
    input = torch.randn(5, 24)
    assert_close(fc.convert(dense, kind)(input), dense(input))


def test_phm_projection_is_exact_with_fewer_weights_than_components():
    dense, input = nn.Linear(4, 8), torch.randn(3, 4)
    assert_close(fc.convert(dense, "phm", n=4)(input), dense(input))


def test_convert_applies_include_and_exclude_and_logs_reasons(caplog):
    model = torchvision.models.resnet18(num_classes=10)
    with caplog.at_level(logging.INFO, "frugalconv"):
        converted = fc.convert(model, "phm", include=["conv1", "layer[12]", "fc"], exclude="*.1.conv2", n=4)
    assert get_leaf_class_names(converted).count("PHMConv2d") == 7
    assert {
        "converted layer2.0.downsample.0 to PHMConv2d",
        "skipped conv1: n=4 does not divide its 3 inputs and 64 outputs",
        "skipped layer1.1.conv2: it is excluded",
        "skipped layer3.0.conv1: it is not included",
    } <= set(caplog.messages)


@pytest.mark.parametrize("kind", ["compound", "adder", "quaternion", "rcn"])
@pytest.mark.parametrize(
    "name", ["resnet18", "squeezenet1_1", pytest.param("mobilenet_v3_small", marks=pytest.mark.slow)]
)
def test_converted_torchvision_model_has_gradients(name, kind):
    model = torchvision.models.get_model(name, num_classes=8).to(memory_format=torch.channels_last)
    converted = fc.convert(model, kind)
    converted(torch.randn(2, 3, 33, 33)).sum().backward()
    assert all(parameter.grad is not None for parameter in converted.parameters())
    added_norm_count = get_leaf_class_names(converted).count("BatchNorm2d") - get_leaf_class_names(
        model
    ).count("BatchNorm2d")
    assert kind != "adder" or added_norm_count == (9 if name == "squeezenet1_1" else 0)


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Sequential(nn.Conv2d(2, 2, 3)), nn.Identity(), nn.BatchNorm2d(2))
        self.conv, self.norm = nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)

    def forward(self, input):
        return self.norm(F.relu(self.conv(self.inner(input)))) if input.sum() > 0 else input


def test_adder_conversion_adds_batch_norm_only_where_missing():
    converted = convert_layers(BranchingModel(), "adder").converted
    assert converted == {"inner.0.0": "AdderConv2d", "conv": "AdderConv2d and BatchNorm2d"}


@pytest.mark.parametrize("kind", ["parallel", "phm", "adder", "rcn"])
def test_convert_preserves_weight_sharing(kind):
    first, second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, stride=2)
    second.weight = first.weight
    model = fc.convert(nn.Sequential(first, second, first), kind)
    assert model[0] is model[2]
    assert next(model[0].parameters()) is next(model[1].parameters())
    assert kind in ("adder", "rcn") or model[0].bias is not model[1].bias


class DoublingLinear(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_convert_skips_unsupported_layers():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(8, 8),
            "encoder": nn.TransformerEncoderLayer(8, 2, 8),
            "custom": DoublingLinear(8, 8),
            "normed": parametrizations.weight_norm(nn.Linear(8, 8)),
            "pruned": prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5),
            "lazy": nn.LazyLinear(8),
            "up": nn.ConvTranspose2d(8, 8, 2),
            "attention": fc.nn.AxialAttention(16, 4),
        }
        | {name: nn.Linear(8, 8) for name in ("tied", "hooked", "plain")}
    )
    model["tied"].weight = model["embedding"].weight
    model["hooked"].register_forward_hook(lambda *_: None)
    result = convert_layers(model, "quaternion")
    assert list(result.converted) == ["plain"]
    assert result.skipped["tied"] == "it shares its weight with embedding"
    assert result.skipped["encoder.linear1"] == "the model reads its weight directly"


def test_convert_passes_options_to_layers():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(4, 8, 3))
    assert fc.convert(model, "Compound", mix="shared")[0].mix == "shared"
    blocks = fc.convert(model, "rcn", kernel_size=7)
    assert (blocks[0].convs[0].kernel_size, type(blocks[1])) == ((7, 1), nn.Conv2d)
    assert blocks(torch.randn(2, 4, 9, 9)).shape == (2, 8, 3, 3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("quaternions", {}, "Did you mean 'quaternion'"),
        ("quaternion", {}, r"no layer .* \(0: n=4 does not divide its 3 inputs"),
        ("compound", {"exclude": "conv"}, "exclude='conv' matches no module"),
        ("compound", {"include": [nn.Conv2d]}, "include takes module names"),
        ("compound", {"n": 4}, "has no option 'n'"),
        ("compound", {"mix": "both"}, "mix must be"),
        ("phm", {"n": 0}, "n must be"),
    ],
)
def test_convert_rejects_invalid_arguments(kind, options, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.convert(nn.Sequential(nn.Conv2d(3, 4, 3)), kind, **options)


def test_convert_skips_layer_whose_weight_is_read_by_index():
    class TiedAutoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.middle = nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 8)

        def decode(self, code):
            return self.middle(code) @ self.encoder[0].weight

    converted = fc.convert(TiedAutoencoder(), "phm")
    assert (type(converted.encoder[0]), type(converted.middle)) == (nn.Linear, fc.nn.PHMLinear)


def test_rcn_kernel_size_requires_centered_padding():
    with pytest.raises(fc.UsageError, match="not centered"):
        fc.convert(nn.Conv2d(8, 8, 3), "rcn", kernel_size=7)
