"""The `nn.Module` contract: devices, dtypes, memory formats, copying, tracing and compilation."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from tests.marks import mark_slow_unless

TROPICAL_CLASSES = [
    fc.nn.MaxPlusMinConv2d,
    fc.nn.CompoundMinMaxPlusSumConv2d1p,
    fc.nn.ParallelConv2d,
    fc.nn.AdderConv2d,
]
HYPERCOMPLEX_CASES = [
    (fc.nn.QuaternionConv2d, "kernel"),
    (fc.nn.ComplexConv2d, "expanded"),
    (fc.nn.PHMConv2d, "pairwise"),
]


@pytest.fixture(
    params=[(layer_class, None) for layer_class in TROPICAL_CLASSES] + HYPERCOMPLEX_CASES,
    ids=lambda pair: pair[0].__name__,
)
def layer(request, force_algorithm):
    layer_class, algorithm = request.param
    force_algorithm(algorithm)
    return layer_class(4, 8, 3, padding=1)


@pytest.fixture(params=TROPICAL_CLASSES)
def tropical_layer(request):
    return request.param(4, 8, 3, padding=1)


@pytest.fixture
def input():
    return torch.randn(2, 4, 6, 7)


def run_forward_backward(model, input):
    input = input.detach().requires_grad_()
    output = model(input)
    return output, *torch.autograd.grad(output.float().square().sum(), [input, *model.parameters()])


def test_meta_layer_infers_shapes_and_can_be_materialized(layer):
    meta = type(layer)(4, 4, 3, stride=2, device="meta", dtype=torch.float64)
    output, *gradients = run_forward_backward(
        meta, torch.empty(2, 4, 9, 9, device="meta", dtype=torch.float64)
    )
    assert (output.shape, output.dtype, gradients[0].is_meta) == ((2, 4, 4, 4), torch.float64, True)
    meta.to_empty(device="cpu").reset_parameters()
    assert all(parameter.abs().max() < 10 for parameter in meta.parameters())
    assert next(meta.parameters()).all()


def test_unbatched_input_matches_batched(layer, input):
    assert_close(layer(input[0]), layer(input)[0])


def test_empty_batch_gives_zero_gradients(layer, input):
    output, input_gradient, *gradients = run_forward_backward(layer, input[:0])
    assert (output.shape, input_gradient.shape) == ((0, 8, 6, 7), (0, 4, 6, 7))
    assert not any(gradient.any() for gradient in gradients)


def test_non_contiguous_input_matches_contiguous(layer):
    for input in (torch.randn(2, 4, 12, 9)[:, :, ::2, 1:-1], torch.randn(1, 4, 1, 7).expand(2, 4, 6, 7)):
        assert_close(run_forward_backward(layer, input), run_forward_backward(layer, input.contiguous()))


@pytest.mark.parametrize("converted", ["input", "layer", "both"])
def test_channels_last_input_or_weight_gives_channels_last_output(layer, input, converted):
    expected = run_forward_backward(layer, input)
    assert expected[0].is_contiguous()
    if converted != "input":
        layer.to(memory_format=torch.channels_last)
    if converted != "layer":
        input = input.to(memory_format=torch.channels_last)
    actual = run_forward_backward(layer, input)
    assert actual[0].stride() == (336, 1, 56, 8)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_channels_last_3d_is_preserved():
    input = torch.randn(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d)
    layer = fc.nn.CompoundConv3d(3, 4, 3, padding=1, padding_mode="circular")
    assert layer(input).is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("size", [(1, 1), (5, 1)])
def test_contiguous_input_of_one_column_gives_contiguous_output(size):
    assert fc.nn.MinPlusSumConv2d(3, 4, 3, padding=2)(torch.randn(2, 3, *size)).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_compute_in_float32(tropical_layer, input, dtype):
    half_layer, rounded = copy.deepcopy(tropical_layer).to(dtype), input.to(dtype)
    assert torch.equal(half_layer(rounded), copy.deepcopy(half_layer).float()(rounded.float()).to(dtype))
    assert {tensor.dtype for tensor in run_forward_backward(half_layer, rounded)} == {dtype}


def test_autocast_casts_activations_but_not_parameters(tropical_layer, input):
    with torch.autocast("cpu", torch.bfloat16):
        output, *gradients = run_forward_backward(tropical_layer, input)
        half_input_output = tropical_layer(input.bfloat16())
    assert torch.equal(output, tropical_layer(input.bfloat16().float()).bfloat16())
    assert torch.equal(output, half_input_output)
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


def test_autocast_matches_reference_backend(tropical_layer, input):
    with torch.autocast("cpu", torch.bfloat16):
        expected = tropical_layer(input)
        with fc.reference_backend():
            assert_close(tropical_layer(input), expected)


def test_autocast_error_is_bounded(layer, input):
    with torch.autocast("cpu", torch.bfloat16):
        output, *gradients = run_forward_backward(layer, input)
        assert output.dtype == layer(input.bfloat16()).dtype == torch.bfloat16
    assert (output - layer(input)).norm() < 0.02 * output.norm()
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


def test_per_sample_gradients_match_single_sample(layer, input):
    def compute_loss(parameters, sample):
        return torch.func.functional_call(layer, parameters, sample).square().sum()

    gradients = torch.func.vmap(torch.func.grad(compute_loss), (None, 0))(
        dict(layer.named_parameters()), input
    )
    assert_close(
        [gradient[1] for gradient in gradients.values()],
        list(run_forward_backward(layer, input[1])[2:]),
        rtol=1e-4,
        atol=1e-4,
    )


def test_vmap_supports_channels_last(layer, input):
    layer.to(memory_format=torch.channels_last)
    assert_close(torch.vmap(layer)(input[None])[0], layer(input))


def test_deepcopy_and_pickle_preserve_output(layer, input):
    for layer_copy in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(layer_copy(input), layer(input))


def test_edits_to_parameter_data_take_effect(layer, input):
    original_output = layer(input)
    for parameter in layer.parameters():
        parameter.data.mul_(3)
    assert not torch.equal(layer(input), original_output)
    assert torch.equal(layer(input), copy.deepcopy(layer)(input))


def test_output_can_be_changed_in_place(layer, input):
    assert_close(
        run_forward_backward(nn.Sequential(layer, nn.ReLU(inplace=True)), input),
        run_forward_backward(nn.Sequential(layer, nn.ReLU()), input),
    )


def test_inference_mode_matches_grad_mode(layer, input):
    with torch.inference_mode():
        output = layer(input)
    assert_close(output, layer(input))


@pytest.mark.parametrize(
    "padding_mode", mark_slow_unless(lambda mode: mode == "reflect", ["zeros", "neutral", "reflect"])
)
def test_compile_supports_dynamic_shapes(layer, padding_mode):
    torch.compiler.reset()
    layer.padding_mode = padding_mode if padding_mode in layer.padding_modes else "circular"
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for shape in [(2, 4, 6, 7), (5, 4, 9, 8), (3, 4, 4, 11)]:
        input = torch.randn(shape)
        assert_close(
            run_forward_backward(compiled, input), run_forward_backward(layer, input), rtol=1e-4, atol=1e-4
        )


def test_inductor_matches_eager(input, force_algorithm):
    torch.compiler.reset()
    force_algorithm("kernel")
    model = nn.Sequential(
        fc.nn.CompoundConv2d(4, 4, 3, mix="opposite"),
        nn.Tanh(),
        fc.nn.QuaternionConv2d(4, 8, 1),
        fc.nn.MinPlusMaxConv2d(8, 2, 3),
    )
    input = input.to(memory_format=torch.channels_last)
    actual, expected = (
        run_forward_backward(torch.compile(model, fullgraph=True), input),
        run_forward_backward(model, input),
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual[0].stride() == expected[0].stride()


@pytest.mark.parametrize("strict", [False, True])
def test_export_supports_dynamic_shapes(layer, input, strict):
    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim("height", min=3, max=999)}
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, (input,), dynamic_shapes=(sizes,), strict=strict), file)
    resized_input = torch.randn(5, 4, 9, 7)
    assert_close(torch.export.load(file).module()(resized_input), layer(resized_input))


def test_symbolic_trace_matches_eager(layer, input):
    assert_close(torch.fx.symbolic_trace(nn.Sequential(layer))(input), layer(input))


@pytest.mark.slow
def test_ddp_gradients_match_single_process(python, tmp_path):
    script = f"""
import torch, torch.distributed as dist, frugalconv as fc

def run_worker(rank):
    dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        fc.nn.CompoundConv2d(4, 4, 1, mix="shared"), fc.nn.ParallelConv2d(4, 4, 3, groups=4, mix=(1, 1)),
        fc.nn.QuaternionConv2d(4, 192, 3), fc.nn.QuaternionConv2d(192, 192, 1),
        fc.nn.VectormapConv2d(192, 3, 1),
    ).to(memory_format=torch.channels_last)
    input = torch.randn(4, 4, 6, 6)
    expected = torch.autograd.grad(model(input).square().mean(), list(model.parameters()))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # The second step fails if a parameter went unused.
        model.zero_grad()
        parallel(input[rank::2]).square().mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), rtol=1e-4, atol=1e-4)
    assert all(p.grad.stride() == p.stride() for p in model.parameters())
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(run_worker, nprocs=2)
    print("equal")
"""
    assert python(script, GLOO_SOCKET_IFNAME="lo").endswith("equal")
