"""Each hypercomplex algorithm, against n² real convolutions."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.nn.functional import hypercomplex_conv
from frugalconv.ops.hypercomplex import algebra, custom_op, reference
from frugalconv.ops.hypercomplex.cpu import passes
from tests.nn import hypercomplex_reference

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
KINDS = [(4, "cayley_dickson"), (4, "cayley_dickson"), (2, "cayley_dickson"), (3, "signs")]


@pytest.fixture(autouse=True)
def _fill_results_with_nan(monkeypatch):
    """Fill each result with NaN first, to detect elements that the kernel does not write."""
    fill = passes.run_pass

    def fill_after_nan(problem, result_role, tensors, *arguments):
        tensors[result_role].fill_(torch.nan)
        fill(problem, result_role, tensors, *arguments)

    monkeypatch.setattr(passes, "run_pass", fill_after_nan)


def assert_matches_definition(
    n,
    kind,
    batch,
    in_channels,
    out_channels,
    size,
    kernel,
    geometry,
    bias=True,
    channels_last=False,
    dtype=torch.float32,
    learn_rule=False,
):
    """Compare the output and gradients exactly: sums of small integers are exact in any order."""

    def draw_tensor(*shape):
        return torch.randint(-2, 3, shape).to(dtype).requires_grad_()

    groups = geometry[3]
    input, weight = (
        draw_tensor(batch, n * in_channels * groups, *size),
        draw_tensor(n, out_channels * groups, in_channels, *kernel),
    )
    if channels_last:
        input, weight = (
            tensor.movedim(axis, -1).contiguous().movedim(-1, axis)
            for tensor, axis in ((input, 1), (weight, 2))
        )
    bias = draw_tensor(n * out_channels * groups) if bias else None
    factors = {
        "cayley_dickson": {},
        "signs": {"signs": draw_tensor(n, n)},
        "rule": {"rule": draw_tensor(n, n, n)},
    }[kind]
    factors = {name: tensor.requires_grad_(learn_rule) for name, tensor in factors.items()}
    leaves = [
        tensor
        for tensor in (input, weight, bias, *factors.values())
        if tensor is not None and tensor.requires_grad
    ]
    actual = hypercomplex_conv(input, weight, bias, *geometry, **factors)
    # float64 avoids oneDNN, which computes certain strided one-channel convolutions incorrectly.
    tensors = [tensor if tensor is None else tensor.double() for tensor in (input, weight, bias)]
    expected = hypercomplex_reference.compute_convolution(
        *tensors, *geometry, **{name: tensor.double() for name, tensor in factors.items()}
    ).to(dtype)
    assert_close(actual, expected, rtol=0, atol=0)
    output_gradient = draw_tensor(*actual.shape)
    assert_close(
        *(torch.autograd.grad(output, leaves, output_gradient) for output in (actual, expected)),
        rtol=0,
        atol=0,
    )


def assert_random_case_matches(seed, kinds, groups=(1,), **options):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    dims = choose([1, 2, 2, 3])

    def choose_per_axis(*options):
        return tuple(choose(options) for _ in range(dims))

    kernel, dilation, padding, stride = (
        choose_per_axis(1, 1, 2, 3, 3, 4),
        choose_per_axis(1, 1, 2),
        choose_per_axis(0, 1, 1, 3),
        choose_per_axis(1, 1, 2, 3),
    )
    size = [
        max(1, d * (k - 1) + 1 - 2 * p) + choose([0, 1, 2, 12 // dims])
        for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    if choose(range(6)) == 0:
        stride, padding = 1, "same"
    channels = [1, 5, 16, 17, 30, 33]
    if dims < 3:
        channels += [70, 135]
    geometry = stride, padding, dilation, choose(groups)
    shapes = choose([1, 2, 8, 11]), choose(channels), choose(channels), size, kernel
    assert_matches_definition(
        *choose(kinds), *shapes, geometry, choose([True, False]), choose([True, False]), **options
    )


@pytest.mark.parametrize("seed", range(60))
def test_kernel_matches_definition(seed, force_algorithm):
    force_algorithm("kernel")
    assert_random_case_matches(seed, KINDS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 700))
def test_kernel_matches_definition_across_threads_and_dtypes(seed, force_algorithm, threads):
    force_algorithm("kernel")
    threads(1 + seed % 5)
    dtype = torch.float64 if seed % 4 == 0 else torch.float32
    assert_random_case_matches(seed, [*KINDS, (8, "cayley_dickson"), (2, "signs"), (5, "signs")], dtype=dtype)


@pytest.mark.parametrize("algorithm", ["expanded", "pairwise"])
@pytest.mark.parametrize("seed", range(20))
def test_reference_algorithms_match_definition(algorithm, seed, force_algorithm):
    force_algorithm(algorithm)
    kinds = [*KINDS, (1, "cayley_dickson"), (3, "rule"), (2, "rule")]
    assert_random_case_matches(seed, kinds, (1, 2, 3) if algorithm == "expanded" else (1,), learn_rule=True)


@pytest.mark.parametrize("n", [8, 16])
def test_kernel_supports_octonions_and_sedenions(n, force_algorithm):
    force_algorithm("kernel")
    assert_matches_definition(n, "cayley_dickson", 2, 19, 35, (5,), (3,), (1, 1, 1, 1))


@pytest.mark.parametrize(("in_channels", "out_channels", "size"), [(300, 290, (3, 3)), (20, 40, (30, 30))])
def test_kernel_matches_definition_with_many_blocks(in_channels, out_channels, size, force_algorithm):
    force_algorithm("kernel")
    assert_matches_definition(4, "cayley_dickson", 9, in_channels, out_channels, size, (3, 3), (1, 1, 1, 1))


@pytest.mark.parametrize(("n", "products"), [(2, 3), (4, 8), (8, 30), (16, 122)])
def test_scheme_reproduces_rule(n, products):
    scheme = algebra.get_cayley_dickson_scheme(n)
    assert len(scheme.scales) == products
    assert np.array_equal(
        np.einsum("rb,rm,ra,r->mab", *scheme), algebra.get_fixed_rule(False, n, torch.float64, "cpu")
    )


def test_kernel_relative_error_is_below_1e_6(force_algorithm):
    input, weight = torch.randn(2, 256, 6, 6).relu(), torch.randn(4, 64, 64, 3, 3)
    exact = hypercomplex_reference.compute_convolution(input.double(), weight.double(), None)
    force_algorithm("kernel")
    assert (hypercomplex_conv(input, weight) - exact).norm() < 1e-6 * exact.norm()


def test_kernel_results_do_not_depend_on_threads(force_algorithm, threads):
    force_algorithm("kernel")
    input, weight = (
        torch.randn(8, 160, 12, 12, requires_grad=True),
        torch.randn(4, 70, 40, 3, 3, requires_grad=True),
    )
    results = []
    for count in (1, 2, 5):
        threads(count)
        output = hypercomplex_conv(input, weight, padding=1)
        results.append((output, *torch.autograd.grad(output, [input, weight], output)))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_kernel_has_second_derivatives(force_algorithm):
    force_algorithm("kernel")
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 4, 5), (4, 2, 1, 2), 8]
    ]
    assert torch.autograd.gradgradcheck(lambda *args: hypercomplex_conv(*args, stride=2), tensors)


def test_kernel_supports_batched_gradients_and_returns_no_view(force_algorithm):
    force_algorithm("kernel")
    layer, input = fc.nn.QuaternionLinear(8, 8), torch.randn(2, 8)
    assert_close(
        *(torch.autograd.functional.jacobian(layer, input, vectorize=flag) for flag in (True, False))
    )
    assert not layer(input).detach_().requires_grad


def test_nan_affects_only_windows_that_contain_it(force_algorithm):
    force_algorithm("kernel")
    input, weight = torch.randn(9, 20, 7), torch.randn(4, 3, 5, 3)
    input[4, 2, 0] = torch.nan
    expected = hypercomplex_reference.compute_convolution(input, weight, None, 1, 1)
    assert_close(hypercomplex_conv(input, weight, padding=1), expected, equal_nan=True)


def test_operator_passes_opcheck_and_rejects_wrong_shape():
    input, weight = torch.randn(2, 8, 5, requires_grad=True), torch.randn(4, 3, 2, 2, requires_grad=True)
    options = 4, [5], [2], [1], [1], [0], [1]
    assert set(
        torch.library.opcheck(custom_op._operator, (input, weight, None, None, None, *options)).values()
    ) == {"SUCCESS"}
    with pytest.raises(ValueError, match="float32 of shape"):
        custom_op._operator(input[:, :4], weight, None, None, None, *options)


@pytest.mark.parametrize(
    ("build_layer", "shape", "function_name"),
    [
        (lambda: fc.nn.QuaternionConv2d(480, 480, 3), (4, 480, 8, 8), "convolve"),
        (lambda: fc.nn.QuaternionConv2d(4, 120, 3), (4, 4, 32, 32), "convolve_expanded"),
        (lambda: fc.nn.VectormapConv2d(480, 480, 3), (1, 480, 4, 4), "convolve_pairwise"),
        (lambda: fc.nn.VectormapConv2d(480, 480, 3, learn_signs=False), (1, 480, 4, 4), "convolve"),
        (lambda: fc.nn.PHMLinear(512, 512), (2, 512), "convolve_pairwise"),
        (lambda: fc.nn.PHMLinear(64, 64), (512, 64), "convolve_expanded"),
    ],
)
def test_dispatch_selects_expected_algorithm(build_layer, shape, function_name):
    module = custom_op if function_name == "convolve" else reference
    with mock.patch.object(module, function_name, wraps=getattr(module, function_name)) as function:
        build_layer()(torch.randn(shape))
    function.assert_called_once()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.parametrize(
    ("features", "dtype"),
    [("+avx,+avx2,+fma", "float32"), ("", "float64")],
)
@pytest.mark.slow
def test_kernel_matches_definition_with_narrower_vectors(python, features, dtype):
    script = f"""
import torch
from frugalconv.ops.hypercomplex import dispatch
from tests.ops.test_hypercomplex import assert_random_case_matches
dispatch._select_algorithm_cached = lambda *_: "kernel"
for seed in range(8):
    assert_random_case_matches(seed, [(4, "cayley_dickson")], dtype=torch.{dtype})
print("equal")
"""
    assert python(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features) == "equal"
