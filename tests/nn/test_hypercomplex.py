import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import frugalconv as fc
from tests.nn import hypercomplex_reference

HAMILTON_RULE = torch.tensor(
    [
        [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
        [[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, -1], [0, 0, 1, 0]],
        [[0, 0, -1, 0], [0, 0, 0, 1], [1, 0, 0, 0], [0, -1, 0, 0]],
        [[0, 0, 0, -1], [0, 0, -1, 0], [0, 1, 0, 0], [1, 0, 0, 0]],
    ]
)


def multiply_numbers(left, right):
    layer = fc.nn.HypercomplexLinear(len(left), len(left), bias=False, algebra=len(left), dtype=left.dtype)
    layer.weight.data = left.view(-1, 1, 1)
    return layer(right).detach()


def test_quaternion_product_follows_hamilton_rules():
    one, i, j, k = torch.eye(4)
    for left, right, product in [
        (i, j, k),
        (j, k, i),
        (k, i, j),
        (j, i, -k),
        (i, i, -one),
        (multiply_numbers(i, j), k, -one),
    ]:
        assert torch.equal(multiply_numbers(left, right), product)


def test_complex_conv_matches_torch():
    layer, input = fc.nn.ComplexConv2d(6, 4, 3, bias=False), torch.randn(2, 6, 5, 5)
    expected = F.conv2d(torch.complex(*input.chunk(2, 1)), torch.complex(*layer.weight))
    assert_close(layer(input), torch.cat([expected.real, expected.imag], 1))


@pytest.mark.parametrize("n", [1, 2, 4, 8, 16, 32])
def test_cayley_dickson_product_has_expected_algebraic_laws(n):
    """Each doubling of n loses one law: commutativity, associativity, then the multiplicative norm."""
    x, y, z = torch.randn(3, n, dtype=torch.float64)
    assert_close(multiply_numbers(x, y), hypercomplex_reference.multiply_cayley_dickson(x, y))
    assert torch.allclose(multiply_numbers(x, y), multiply_numbers(y, x)) == (n <= 2)
    assert torch.allclose(
        multiply_numbers(multiply_numbers(x, y), z), multiply_numbers(x, multiply_numbers(y, z))
    ) == (n <= 4)
    assert torch.allclose(multiply_numbers(x, y).norm(), x.norm() * y.norm()) == (n <= 8)
    assert_close(
        multiply_numbers(x, hypercomplex_reference.compute_conjugate(x)),
        F.pad(x.square().sum()[None], (0, n - 1)),
    )


def test_hamilton_rule_matches_quaternion_layer():
    quaternion, input = fc.nn.QuaternionConv2d(8, 12, 3), torch.randn(2, 8, 5, 5)
    for layer in (fc.nn.PHMConv2d(8, 12, 3, n=4), fc.nn.HypercomplexConv2d(8, 12, 3, algebra=HAMILTON_RULE)):
        layer.load_state_dict(quaternion.state_dict() | {"rule": HAMILTON_RULE})
        assert_close(layer(input), quaternion(input))


def test_phm_with_n_1_matches_linear():
    layer, linear, input = fc.nn.PHMLinear(5, 3, n=1), nn.Linear(5, 3), torch.randn(2, 7, 5)
    layer.load_state_dict({"weight": linear.weight[None], "rule": torch.ones(1, 1, 1), "bias": linear.bias})
    assert_close(layer(input), linear(input))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (200,), (2, 3)])
def test_phm_is_a_sum_of_kronecker_products(shape):
    layer, input = fc.nn.PHMLinear(40, 30, n=5), torch.randn(*shape, 40)
    assert_close(layer(input), F.linear(input, sum(map(torch.kron, layer.rule, layer.weight)), layer.bias))
    assert sum(p.numel() for p in layer.parameters()) == 5**3 + 40 * 30 // 5 + 30


@pytest.mark.parametrize("algorithm", ["kernel", "pairwise"])
def test_linear_is_a_pointwise_convolution(algorithm, force_algorithm):
    force_algorithm(algorithm)
    layer, input = fc.nn.QuaternionLinear(20, 12), torch.randn(3, 7, 20, requires_grad=True)
    nn.init.normal_(layer.bias)
    expected = hypercomplex_reference.compute_convolution(input.mT, layer.weight[..., None], layer.bias).mT
    results = [
        (y, *torch.autograd.grad(y.square().sum(), [input, *layer.parameters()]))
        for y in (layer(input), expected)
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "rows", ["++ ++", "+++ -++ -++", "++++ -++- +-+- --++", "+++++ -++-- --+-+ -+-+- ---++"]
)
def test_vectormap_signs_have_expected_initial_pattern(rows):
    n = len(rows.split())
    assert fc.nn.VectormapLinear(n, n, n=n).signs.tolist() == [
        [int(f"{sign}1") for sign in row] for row in rows.split()
    ]


def test_signs_are_learned_unless_frozen():
    learned, frozen = (fc.nn.VectormapConv1d(3, 6, 3, learn_signs=learn) for learn in (True, False))
    assert [name for name, _ in learned.named_parameters()] == ["weight", "signs", "bias"]
    assert [name for name, _ in frozen.named_parameters()] == ["weight", "bias"]
    assert frozen.state_dict().keys() == learned.state_dict().keys()


def test_parameter_rule_is_learned_and_shared():
    rule = nn.Parameter(HAMILTON_RULE.float())
    model = nn.Sequential(*(fc.nn.HypercomplexLinear(4, 4, algebra=rule) for _ in range(2)))
    model(torch.randn(4)).sum().backward()
    assert model[0].rule is model[1].rule is rule
    assert rule.grad.any()


@pytest.mark.parametrize("padding_mode", ["reflect", "replicate", "circular"])
def test_padding_mode_matches_explicit_padding(padding_mode):
    layer, input = (
        fc.nn.OctonionConv1d(8, 16, 4, padding="same", padding_mode=padding_mode),
        torch.randn(2, 8, 9),
    )
    assert_close(
        layer(input),
        hypercomplex_reference.compute_convolution(
            F.pad(input, (1, 2), padding_mode), layer.weight, layer.bias
        ),
    )


def test_groups_partition_the_hypercomplex_channels():
    layer, input = fc.nn.QuaternionConv1d(12, 24, 1, groups=3), torch.randn(12, 1)
    dependency_mask = torch.autograd.functional.jacobian(layer, input)[:, 0, :, 0] != 0
    assert torch.equal(dependency_mask, torch.arange(24)[:, None] % 6 // 2 == torch.arange(12) % 3)


@pytest.mark.parametrize(
    ("layer", "variance", "variance_ratios"),
    [
        (fc.nn.QuaternionConv2d, 1 / (2 * (60 + 120) * 9), [2, 2 / 3, 2 / 3, 2 / 3]),
        (fc.nn.VectormapConv2d, 2 / (3 * 80 * 9), [1.5, 0.75, 0.75]),
        (fc.nn.ComplexConv2d, 1 / ((120 + 240) * 9), [1, 1]),
    ],
)
def test_polar_init_has_expected_component_variances(layer, variance, variance_ratios):
    layer = layer(240, 480, 3)
    assert (layer.weight.flatten(1).square().mean(1) / variance).tolist() == pytest.approx(
        variance_ratios, rel=0.03
    )
    assert not layer.bias.any()


def test_phm_init_has_expected_bounds():
    layer = fc.nn.PHMLinear(400, 200, n=10)
    bounds = [math.sqrt(6 / (400 * 200 / 100 + 400)), math.sqrt(3) / 10, 400**-0.5]
    assert [p.abs().max().item() for p in (layer.weight, layer.rule, layer.bias)] == pytest.approx(
        bounds, rel=0.03
    )


def test_init_follows_torch_seed():
    def init_weight(seed):
        torch.manual_seed(seed)
        return fc.nn.QuaternionConv2d(8, 8, 3).weight

    assert torch.equal(init_weight(1), init_weight(1))
    assert not torch.equal(init_weight(1), init_weight(2))


@pytest.mark.parametrize("algebra", ["quaternion", "vectormap", "phm", "real", HAMILTON_RULE])
def test_meta_layer_can_be_loaded_or_reset(algebra):
    def build_layer(**options):
        torch.manual_seed(0)
        return fc.nn.HypercomplexConv2d(12, 12, 3, algebra=algebra, learn_signs=False, **options)

    original, loaded, reset, input = (
        build_layer(),
        build_layer(device="meta"),
        build_layer(device="meta"),
        torch.randn(12, 4, 4),
    )
    loaded.to_empty(device="cpu").load_state_dict(original.state_dict())
    torch.manual_seed(0)
    reset.to_empty(device="cpu").reset_parameters()
    assert_close([loaded(input), reset(input)], [original(input)] * 2)


def test_backward_works_after_inference_mode():
    layer, input = fc.nn.HypercomplexLinear(64, 64, algebra=64), torch.randn(64)
    with torch.inference_mode():
        layer(input)
    layer(input).sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize(
    ("layer", "shape", "memory_format"),
    [
        (fc.nn.QuaternionConv2d, (2, 4, 5, 5), torch.channels_last),
        (fc.nn.PHMConv3d, (2, 4, 3, 4, 5), torch.channels_last_3d),
    ],
)
def test_model_converts_to_channels_last_and_back(layer, shape, memory_format):
    model, input = nn.Sequential(layer(4, 8, 3), fc.nn.ComplexConv1d(2, 2, 3)), torch.randn(shape)
    weight, expected = model[0].weight, model[0](input)
    output = model.to(memory_format=memory_format)[0](input)
    assert output.is_contiguous(memory_format=memory_format)
    assert_close(output, expected)
    assert model.to(memory_format=torch.contiguous_format)[0].weight is weight
    assert model[0](input).is_contiguous()


def test_repr_lists_non_default_arguments():
    assert repr(fc.nn.QuaternionConv1d(4, 8, 3)) == "QuaternionConv1d(4, 8, kernel_size=(3,), stride=(1,))"
    layer = fc.nn.HypercomplexLinear(5, 5, False, algebra="vectormap", n=5, learn_signs=False)
    assert repr(layer) == "HypercomplexLinear(5, 5, bias=False, algebra='vectormap', n=5, learn_signs=False)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fc.nn.QuaternionConv2d(3, 8, 3), "in_channels must be a multiple of n=4, got 3: .* is 4"),
        (lambda: fc.nn.PHMLinear(10, 7, n=5), "out_features .* got 7: .* are 5 and 10"),
        (lambda: fc.nn.ComplexConv1d(8, 12, 3, groups=3), r"n \* groups = 6, got 8: .* are 6 and 12"),
        (lambda: fc.nn.QuaternionLinear(4, 4, n=2), "has n=4"),
        (lambda: fc.nn.QuaternionLinear(4, 4, algebra="phm"), "always has algebra='quaternion'"),
        (lambda: fc.nn.HypercomplexLinear(4, 4), "algebra must be one of"),
        (lambda: fc.nn.HypercomplexLinear(4, 4, algebra="quaternian"), "Did you mean 'quaternion'"),
        (lambda: fc.nn.HypercomplexLinear(6, 6, algebra=6), "power of 2"),
        (lambda: fc.nn.HypercomplexLinear(4, 4, algebra=torch.eye(4)), r"shape \(n, n, n\)"),
        (lambda: fc.nn.PHMLinear(4096, 4096, n=4096), "n must be an integer from 1 to 256"),
        (lambda: fc.nn.ComplexConv1d(2, 2, 3, padding_mode="neutral"), "padding_mode must be"),
        (lambda: fc.nn.ComplexConv1d(2, 2, 3)(torch.zeros(1, 4, 5)), "must have 2 channels"),
        (lambda: fc.nn.ComplexConv1d(2, 2, 3)(torch.zeros(1, 2, 2)), "too small"),
        (lambda: fc.nn.ComplexLinear(2, 2)(torch.zeros(2, 4)), "must have 2 features"),
        (lambda: fc.nn.ComplexLinear(2, 2)(torch.zeros(2).double()), "float64 but weight is"),
        (
            lambda: fc.nn.functional.hypercomplex_conv(torch.zeros(3, 5), torch.zeros(3, 1, 1, 1)),
            "power of 2",
        ),
    ],
)
def test_layers_reject_invalid_arguments_and_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
