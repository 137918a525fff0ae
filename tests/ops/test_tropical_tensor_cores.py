"""The tensor-core kernels: on a GPU if there is one, or else in Triton's interpreter."""

import math
import random

import pytest
import torch

import frugalconv as fc
from frugalconv.ops.tropical import tensor_cores
from frugalconv.ops.tropical.form import FORMS
from tests.ops.parity import convolve_case, make_fixed_case, make_random_case, make_tensors

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.usefixtures("triton_backend", "experimental_gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about the interpreter's NaN.
]

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
slow_without_gpu = [] if HAS_GPU else [pytest.mark.slow]
SUM_FORMS = ["minplus_sum", "maxplus_sum", "compound", "parallel"]
DEFAULTS = {"values": "normal", "input_dtype": torch.bfloat16, "training": True}


def make_case(form="compound", **options):
    return make_fixed_case(form, **DEFAULTS | {"size": (4, 4), "group_in": 2, "group_out": 32} | options)


def make_operands(case, weight_scale=0.03):
    tensors, upstream = make_tensors(case, DEVICE)
    for weight in get_weights(tensors):
        weight.mul_(weight_scale)
    return tensors, upstream


def get_weights(tensors):
    return [tensor for name, tensor in tensors.items() if name.startswith("weight")]


def run_step(function, case, tensors, upstream, names=None):
    """Return the output and the gradients of `names`, or of every tensor."""
    tensors = {
        name: tensor.detach().requires_grad_(not names or name in names) for name, tensor in tensors.items()
    }
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    output = function(case, tensors)
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream.to(output.dtype))
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def convolve_exactly(case, tensors):
    with fc.reference_backend():
        return convolve_case(case, {name: tensor.double() for name, tensor in tensors.items()})


def compute_scales(case, tensors):
    """Return each input channel's scale, and the magnitude of its operands, as (group, channel)."""
    weights = torch.cat(
        [weight.detach().flatten(2).unflatten(0, (case.groups, -1)) for weight in get_weights(tensors)], 1
    )
    inputs = tensors["input"].detach().transpose(0, 1).flatten(1).unflatten(0, (case.groups, -1))
    magnitudes = inputs.abs().amax(2).double() + weights.abs().amax((1, 3))
    ranges = (weights.amax(3) - weights.amin(3)).amax(1)
    return 128 / torch.maximum(ranges, magnitudes / 512), magnitudes


def convolve_with_logsumexp(case, tensors):
    """The approximation in float64. Axes: batch, group, output channel, input channel, position, tap."""
    scales = compute_scales(case, tensors)[0][:, None, :, None]
    windows = (
        case.window.unfold_input(tensors["input"].double()).flatten(2, -2).unflatten(1, (case.groups, 1, -1))
    )
    is_inside = case.window.unfold_input(torch.ones(case.size, device=DEVICE)).flatten(0, -2) > 0
    output = 0
    for weight, extremes in zip(get_weights(tensors), FORMS[case.form].extremes, strict=True):
        sums = windows + weight.flatten(2).unflatten(0, (case.groups, -1)).unsqueeze(-2)
        for extreme in extremes:
            slopes = scales if extreme == "max" else -scales
            exponents = sums * slopes.unsqueeze(-1) * math.log(2)
            exponents = exponents.where(is_inside, -math.inf) if case.neutral else exponents
            gains = tensors.get(f"{extreme}_gain", torch.ones_like(weight.flatten(2)[..., 0]))
            gains = gains.unflatten(0, (case.groups, -1)).unsqueeze(-1)
            output = output + (gains * exponents.logsumexp(-1) / (slopes * math.log(2))).sum(3)
    return (output.flatten(1, 2) + tensors["bias"][:, None]).unflatten(
        2, case.window.get_output_size(case.size)
    )


def compute_error_bound(case, tensors):
    """Twice the largest error that rounding input and weights to bfloat16 could cause, by output channel."""
    gains = sum(tensor.abs() for name, tensor in tensors.items() if name.endswith("gain"))
    gains = gains if FORMS[case.form].has_gains else torch.ones_like(tensors["weight0"].flatten(2)[..., 0])
    bounds = gains.unflatten(0, (case.groups, -1)) * 2 * 2**-8 * compute_scales(case, tensors)[1][:, None]
    return bounds.sum(2).view(-1, *[1] * len(case.size))


def find_tensor_core_channels(case, tensors):
    output = convolve_case(case, tensors | {"bias": tensors["bias"].detach().requires_grad_()})
    workspace = tensor_cores.Workspace(*output.grad_fn.saved_tensors[4:])
    return output.detach(), (workspace.scales != 0).tolist()


def assert_near(actual, expected, tolerance=0.02):
    """In norm, with NaN and infinities at the same elements."""
    for name, reference in expected.items():
        is_finite = reference.isfinite()
        torch.testing.assert_close(
            actual[name][~is_finite].double(), reference[~is_finite].double(), equal_nan=True
        )
        error = (actual[name].double() - reference.double())[is_finite].norm()
        assert error <= tolerance * reference[is_finite].double().norm(), name


def assert_matches_logsumexp(case, names=None, gradient_scale=1.0):
    tensors, upstream = make_operands(case)
    operands = case, tensors, upstream * gradient_scale, names
    assert_near(run_step(convolve_case, *operands), run_step(convolve_with_logsumexp, *operands))


@pytest.mark.parametrize("form", SUM_FORMS)
def test_output_and_gradients(form):
    assert_matches_logsumexp(make_case(form))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow_without_gpu) for seed in range(1, 16))])
def test_random_geometries(seed):
    generator = random.Random(seed)
    case = make_random_case(
        seed, kernels=[(3, 3), (3, 3), (5,), (2, 5), (5, 5), (3, 3, 3)], scale=int(HAS_GPU)
    )
    options = {
        "form": generator.choice(SUM_FORMS),
        "batch": max(case.batch, 24 // math.prod(case.size)),  # A norm of a few sums can cancel by chance.
        "groups": min(case.groups, 2),
        "group_in": generator.choice([2, 19, 37] if HAS_GPU else [1, 3]),
        "group_out": generator.choice([32, 45, 100, 130] if HAS_GPU else [33, 70]),
        "input_dtype": generator.choice([torch.bfloat16, torch.float16]),
        "dtype": torch.float32,
    }
    assert_matches_logsumexp(case._replace(**DEFAULTS | options))


@pytest.mark.parametrize("form", [pytest.param("compound", marks=slow_without_gpu), "maxplus_sum"])
def test_several_tiles_and_splits(form):
    options = {"group_in": 40, "group_out": 256, "batch": 9} if HAS_GPU else {"group_in": 17, "batch": 1}
    assert_matches_logsumexp(
        make_case(form, size=(12, 12), kernel=2, neutral=True, channels_last=True, **options)
    )


@pytest.mark.parametrize("name", ["input", "weight1", "max_gain", "bias"])
def test_single_gradient(name):
    assert_matches_logsumexp(make_case("parallel", group_in=1), names=[name])


@pytest.mark.parametrize("gradient_scale", [1e-30, 1e30])
def test_extreme_gradient_magnitudes(gradient_scale):
    assert_matches_logsumexp(make_case(group_in=1), gradient_scale=gradient_scale)


@pytest.mark.parametrize(
    "form", [*(pytest.param(form, marks=slow_without_gpu) for form in SUM_FORMS[:3]), "parallel"]
)
@pytest.mark.parametrize("values", ["normal", "ties"])
def test_error_bound_holds_for_every_weight_range(form, values):
    case = make_case(form, values=values, group_in=7, input_dtype=torch.float16)
    tensors, _ = make_operands(case, weight_scale=1)
    for weight in get_weights(tensors):
        weight *= torch.tensor([0, 1e-6, 0.01, 0.1, 0.3, 3, 100], device=DEVICE).view(-1, 1, 1)
    output, channels = find_tensor_core_channels(case, tensors)
    assert channels[:4] + channels[5:] == [True] * 4 + [False] * 2
    expected = convolve_exactly(case, tensors)
    # The exact channels add only their share of the output's rounding.
    tensors["weight0"][:, 5:], tensors["input"][:, 5:] = 0, 0
    get_weights(tensors)[-1][:, 5:] = 0
    assert ((output - expected).abs() <= compute_error_bound(case, tensors) + 2**-10 * expected.abs()).all()


@pytest.mark.parametrize(("weight_range", "is_approximated"), [(0.34, True), (0.39, False)])
def test_worst_case_is_a_tie_of_all_taps(weight_range, is_approximated):
    case = make_case("maxplus_sum", group_in=1, padding=0, input_dtype=torch.float16)
    tensors, _ = make_operands(case, weight_scale=0)
    tensors["input"].fill_(1)
    tensors["bias"].fill_(-1)
    tensors["weight0"][0, 0, 0, 0] = -weight_range
    output, channels = find_tensor_core_channels(case, tensors)
    assert channels == [is_approximated]
    fraction_of_bound = (output / compute_error_bound(case, tensors)).max().item()
    assert 0.75 < fraction_of_bound <= 1 if is_approximated else fraction_of_bound == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", math.nan),
        ("weight0", -math.inf),
        *(
            pytest.param(name, value, marks=slow_without_gpu)
            for name, values in {
                "input": (math.inf, -math.inf, 1e30),
                "weight0": (math.nan, math.inf, 1e30),
                "min_gain": (math.nan, math.inf, 1e30),
            }.items()
            for value in values
        ),
    ],
)
def test_channel_with_a_special_value_is_exact(name, value):
    case = make_case(size=(3, 3), batch=1)
    tensors, upstream = make_operands(case, weight_scale=0.003)
    tensors[name][(0, 1, 1, 1)[: tensors[name].dim()]] = value
    assert find_tensor_core_channels(case, tensors)[1] == [True, False]
    actual, expected = (
        run_step(function, case, tensors, upstream) for function in (convolve_case, convolve_exactly)
    )
    assert_near(actual, {"output": expected.pop("output"), "bias": expected.pop("bias")})
    for key, gradient in expected.items():
        assert actual[key][:, 0].isfinite().all()
        assert_near({key: actual[key][:, 1]}, {key: gradient[:, 1]})


def test_all_channels_exact():
    case = make_case("minplus_sum", size=(3, 3), groups=2, group_in=1, channels_last=True)
    tensors, upstream = make_operands(case, weight_scale=10)
    assert find_tensor_core_channels(case, tensors)[1] == [False, False]
    assert_near(
        *(run_step(function, case, tensors, upstream) for function in (convolve_case, convolve_exactly))
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_overflowed_gradient_reaches_the_gradient_scaler(dtype):
    case = make_case("maxplus_sum", group_in=1, input_dtype=dtype)
    tensors, upstream = make_operands(case)
    upstream[0, 0, 1, 1] = math.inf
    gradients = run_step(convolve_case, case, tensors, upstream)
    assert not gradients["weight0"][0].isfinite().all()
    assert not gradients["input"][0].isfinite().all()
    assert gradients["weight0"][1:].isfinite().all()
    assert gradients["input"][1].isfinite().all()


def is_using_tensor_cores(layer, input):
    with torch.autograd.profiler.profile() as profile:
        layer(input)
    return any(event.name == "frugalconv::tropical_conv_lse" for event in profile.function_events)


@pytest.fixture
def layer():
    return fc.nn.CompoundConv2d(2, 32, 3, padding=1, device=DEVICE)


@pytest.fixture
def input():
    return torch.randn(2, 2, 4, 4, device=DEVICE, dtype=torch.bfloat16)


def test_only_half_precision_training_is_approximated(layer, input, monkeypatch):
    assert is_using_tensor_cores(layer, input)
    assert not is_using_tensor_cores(layer, input.float())
    with torch.autocast(DEVICE, torch.bfloat16):
        assert is_using_tensor_cores(layer, input.float())
    with torch.no_grad():
        assert not is_using_tensor_cores(layer, input)
    assert not is_using_tensor_cores(layer.eval(), input)
    assert "tropical_conv_lse" not in torch.export.export(layer.train(), (input,)).graph_module.code
    torch.use_deterministic_algorithms(True)
    assert not is_using_tensor_cores(layer, input)
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("FRUGALCONV_TENSOR_CORES", "0")
    assert not is_using_tensor_cores(layer, input)
    monkeypatch.delenv("FRUGALCONV_TENSOR_CORES")
    assert not is_using_tensor_cores(layer, input)


@pytest.mark.parametrize("kind", ["MinPlusMaxConv2d", "AdderConv2d"])
def test_other_forms_are_exact(kind, input):
    assert not is_using_tensor_cores(getattr(fc.nn, kind)(2, 32, 3, device=DEVICE), input)


def test_operation_counts_do_not_change(layer):
    counts = fc.profile(layer, (2, 4, 4))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert fc.profile(layer, (2, 4, 4)).comparisons == counts.comparisons > 0


def run_layer_step(layer, input):
    output = layer(input.requires_grad_())
    leaves = {"input": input, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad(output, list(leaves.values()), output.detach().sign())
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def test_compile(layer, input):
    expected = run_layer_step(layer, input)
    layer.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    assert is_using_tensor_cores(layer, input)
    assert_near(run_layer_step(layer, input), expected, tolerance=1e-3)


def test_second_derivative_is_refused(layer, input):
    (gradient,) = torch.autograd.grad(layer(input.requires_grad_()).sum(), input, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


@needs_gpu
def test_cuda_graph_selects_channels_again_at_each_replay(layer, input):
    run_layer_step(layer, input.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_layer_step(layer, input)
    for _ in range(2):
        graph.replay()
        assert_near(replayed, run_layer_step(layer, input.detach().clone()), tolerance=1e-3)
        layer.weight.detach()[:, 0].mul_(1000)
