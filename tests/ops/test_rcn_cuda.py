"""The fused RCN block against its submodules: on a GPU if there is one, or else in Triton's interpreter.

The helpers here also serve test_axial_cuda.py and test_hypercomplex_cuda.py.
"""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.ops import backend

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Using padding='same'")

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
slow_without_gpu = (lambda test: test) if HAS_GPU else pytest.mark.slow
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def launches(monkeypatch, experimental_gpu):
    """Routes CPU tensors to the interpreter, disables TF32, and yields the names of the launched kernels."""
    from frugalconv.ops.cuda.launcher import Launcher

    names, launch = [], Launcher.__call__

    def record_launch(launcher, *operands):
        names.append(launcher._kernel.fn.__name__)
        launch(launcher, *operands)

    monkeypatch.setattr(Launcher, "__call__", record_launch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if not HAS_GPU:
        monkeypatch.setattr(backend, "select_backend", lambda device: "cuda")
    yield names
    torch.use_deterministic_algorithms(False)


def randomize_norms(layer):
    for norm in layer.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                tensor.data.normal_()
            norm.running_var.uniform_(0.5, 2)
    return layer


def make_input(shape, channels_last=False, dtype=torch.float32):
    input = torch.randn(shape, device=DEVICE).to(dtype)
    return input.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else input


def run_step(layer, input, autocast=None):
    """Return the output, every gradient and every buffer by name."""
    leaves = {"input": input.detach().requires_grad_(), **dict(layer.named_parameters())}
    with torch.autocast(input.device.type, autocast, enabled=autocast is not None):
        output = layer(leaves["input"])
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
    named_gradients = {f"{name}.grad": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"output": output.detach(), **named_gradients, **dict(layer.named_buffers())}


def run_reference_step(layer, input):
    with fc.reference_backend():
        return run_step(copy.deepcopy(layer).cpu().double(), input.cpu().double())


def assert_matches_reference(layer, input, autocast=None):
    expected, actual = run_reference_step(layer, input), run_step(layer, input, autocast)
    tolerance = TOLERANCES[autocast or input.dtype]
    # Some gradients cancel to zero, so their rounding error is relative to the other gradients.
    floor = 0.1 * max(tensor.norm() for name, tensor in expected.items() if name.endswith(".grad"))
    for name, tensor in expected.items():
        scale = max(tensor.double().norm(), floor if name.endswith(".grad") else 0)
        assert actual[name].shape == tensor.shape, name
        assert (actual[name].cpu().double() - tensor).norm() <= tolerance * scale, name
    return actual


def assert_second_derivative_matches(layer, input):
    def compute_penalty_gradients(module):
        leaf = input.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(module(leaf).sin().sum(), leaf, create_graph=True)
        gradients = torch.autograd.grad(gradient.square().sum(), [leaf, *module.parameters()])
        return torch.cat([tensor.flatten() for tensor in gradients])

    twin = copy.deepcopy(layer)
    with fc.reference_backend():
        expected = compute_penalty_gradients(twin)
    assert (compute_penalty_gradients(layer) - expected).norm() < 1e-3 * expected.norm()
    assert_close(layer.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


def assert_graph_replay_matches(layer, input):
    """Capture fails if a step synchronizes with the host."""
    twin, static_input = copy.deepcopy(layer), input.clone()

    def train(module, batch):
        leaf = batch.detach().requires_grad_()
        output = module(leaf)
        return output.detach(), *torch.autograd.grad(output.sin().sum(), [leaf, *module.parameters()])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(layer, static_input)
    with torch.cuda.graph(graph, stream=stream):
        actual = train(layer, static_input)
    train(twin, input)
    static_input.copy_(input.flip(0) * 2)
    graph.replay()
    assert_close(actual, train(twin, static_input), rtol=1e-3, atol=1e-3)
    assert_close(layer.state_dict(), twin.state_dict())


def assert_is_deterministic(layer, input):
    torch.use_deterministic_algorithms(True)
    assert_close(*(run_step(copy.deepcopy(layer), input) for _ in range(2)), rtol=0, atol=0)


def compile_steps(python, source):
    """Compile the kernels of the steps that `source` runs, for sm_80 and sm_90, and check for spills.

    Returns the number of launches and of distinct binaries for one target.
    """
    script = f"""
import torch
import frugalconv as fc
from frugalconv.ops import backend
from tests.ops.ahead_of_time import capture_compilations, get_resource_usage
backend.select_backend = lambda device: "cuda"
def step(layer, *shape, dtype=torch.float32, memory_format=torch.contiguous_format):
    input = torch.zeros(shape, dtype=dtype).contiguous(memory_format=memory_format).requires_grad_()
    layer.to(dtype)(input).sum().backward()
for capability in (80, 90):
    with capture_compilations(capability) as kernels:
        exec({source!r})
    binaries = {{kernel.hash: kernel for kernel in kernels}}
    spills = [kernel.name for kernel in binaries.values() if get_resource_usage(kernel)["STACK"]]
    assert not spills, spills
print(len(kernels), len(binaries))
"""
    return tuple(map(int, python(script, timeout=1800, TRITON_INTERPRET="0").split()))


def make_block(*arguments, training=True, **options):
    return randomize_norms(fc.nn.RCNBlock(*arguments, **options, device=DEVICE)).train(training)


@pytest.mark.parametrize(("training", "channels_last"), [(True, True), (False, False)])
def test_block_matches_reference(launches, training, channels_last):
    block, input = make_block(6, 3, 2, training=training), make_input((2, 6, 5, 3), channels_last)
    output = assert_matches_reference(block, input)["output"]
    assert (output.stride(1) == 1) == channels_last
    assert (launches.count("compute_filter_output"), launches.count("compute_filter_gradients")) == (
        3 if training else 1,
        3,
    )


def test_kernels_are_off_by_default(launches, monkeypatch):
    monkeypatch.delenv("FRUGALCONV_EXPERIMENTAL_GPU")
    for layer in make_block(16), fc.nn.AxialAttention(16, 3, device=DEVICE):
        layer(make_input((2, 16, 3, 3), True))
    assert launches == []


@slow_without_gpu
@pytest.mark.parametrize("seed", range(16))
def test_random_geometries(launches, seed):
    rng = random.Random(seed)
    dims, channels = [2, 2, 1, 3][seed % 4], rng.choice([1, 3, 6, 40])
    kernel = [rng.choice([1, 2, 3, 3, 4, 5, 7, 9]) for _ in range(dims)]
    dilation = [rng.choice([1, 2, 3]) if taps % 2 else 1 for taps in kernel]
    stride = [rng.choice([1, 1, 2, 3]) for _ in range(dims)]
    padding = rng.choice(["same", "same", "same", 12])
    block = make_block(channels, kernel, stride, padding, dilation, training=seed % 3 > 0)
    size = [rng.choice([[1, 70, 300], [1, 4, 7, 35], [1, 3, 6]][dims - 1]) for _ in range(dims)]
    input = make_input((rng.choice([3, 6]), channels, *size), channels_last=rng.random() < 0.5)
    output = assert_matches_reference(block, input)["output"]
    assert "compute_filter_gradients" in launches
    with torch.no_grad():
        assert_close(block(input), output)


@slow_without_gpu
@pytest.mark.parametrize(
    ("dtype", "autocast", "channels_last"),
    [
        (torch.bfloat16, torch.bfloat16, True),
        (torch.float32, torch.bfloat16, False),
        (torch.float16, None, False),
    ],
)
def test_half_types(launches, dtype, autocast, channels_last):
    block = make_block(12, dtype=None if autocast else dtype)
    results = assert_matches_reference(block, make_input((5, 12, 9, 6), channels_last, dtype), autocast)
    assert results["output"].dtype == dtype
    assert "compute_filter_gradients" in launches


@slow_without_gpu
def test_statistics_of_input_with_a_large_mean():
    block, input = make_block(3, 1), make_input((8, 3, 32, 32)) + 100
    expected = run_reference_step(block, input)["norms.0.running_var"]
    assert_close(run_step(block, input)["norms.0.running_var"].cpu().double(), expected, rtol=1e-4, atol=0)


@slow_without_gpu
def test_cumulative_average_and_misaligned_input():
    block = make_block(4)
    for norm in block.norms:
        norm.momentum = None
    for offset in (0, 0, 1):
        storage = torch.randn(offset + 96, device=DEVICE)
        assert_matches_reference(block, storage[offset:].view(2, 3, 4, 4).movedim(-1, 1))


@slow_without_gpu
def test_input_without_gradient():
    block, input = make_block(4), make_input((2, 4, 3, 4))
    twin = copy.deepcopy(block)
    block(input).sin().sum().backward()
    with fc.reference_backend():
        twin(input).sin().sum().backward()
    assert_close(*([p.grad for p in module.parameters()] for module in (block, twin)), rtol=1e-3, atol=1e-4)


@slow_without_gpu
@pytest.mark.parametrize("training", [True, False])
def test_second_derivative(training):
    assert_second_derivative_matches(make_block(4, 3, 2, training=training), make_input((2, 4, 5, 3)))


@slow_without_gpu
def test_batched_gradients():
    block, input = make_block(4, training=False), make_input((1, 4, 3, 4))
    actual = torch.autograd.functional.jacobian(block, input, vectorize=True)
    assert_close(actual, torch.func.jacrev(block)(input), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "modify",
    [
        lambda block: block.convs[0].register_forward_hook(lambda *_: None),
        lambda block: block.norms[1].register_forward_pre_hook(lambda *_: None),
        lambda block: block.norms.__setitem__(0, nn.SyncBatchNorm(4)),
        lambda block: block.norms.__setitem__(0, nn.BatchNorm2d(4, affine=False)),
        lambda block: block.convs.__setitem__(0, nn.Conv2d(4, 4, 3, padding="same", groups=4, bias=False)),
        lambda block: block.norms[0].eval(),
        lambda block: setattr(block.convs[0], "padding_mode", "reflect"),
    ],
)
def test_modified_submodules_are_called(launches, modify):
    block = make_block(4)
    modify(block)
    assert_matches_reference(block.to(DEVICE), make_input((2, 4, 3, 4)))
    assert launches == []


def test_traces_and_transforms_use_the_submodules(launches):
    block, input = make_block(4, training=False), make_input((2, 4, 3, 4))
    assert_close(torch.func.vmap(block)(input), torch.fx.symbolic_trace(block)(input))
    assert block(input[:0]).shape == (0, 4, 3, 4)
    assert launches == []


@needs_gpu
@pytest.mark.parametrize("channels_last", [True, False])
def test_graph_replay_and_determinism(channels_last):
    block, input = make_block(120), make_input((18, 120, 16, 16), channels_last)
    assert_matches_reference(block, input)
    assert_graph_replay_matches(block, input)
    assert_is_deterministic(block, input)


@needs_gpu
def test_offsets_past_32_bits(launches):
    block = make_block(64, training=False, dtype=torch.bfloat16)
    input = (
        torch.empty((2**11 + 2, 128, 128, 64), dtype=torch.bfloat16, device=DEVICE).normal_().movedim(-1, 1)
    )
    with torch.no_grad():
        assert torch.equal(block(input)[-2:], block(input[-2:]))
    assert launches == ["compute_filter_output"] * 2


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile the kernels")
def test_kernels_compile_once_for_all_batch_sizes(python):
    """Covers the kernels of all three layers, to start only one process."""
    source = """
from frugalconv.ops.hypercomplex.cuda import combine_into
for batch in (1, 2, 16):
    step(fc.nn.RCNBlock(8, (3,)), batch, 8, 4 * batch + 70, dtype=torch.bfloat16)
    step(fc.nn.AxialAttention(64, batch), batch, 64, batch, 2, dtype=torch.bfloat16)
    combine_into(torch.zeros(batch, 12), torch.zeros(batch, 8), ((1, 1), (1, -1), (0, 2)), 4)
"""
    assert compile_steps(python, source) == (36, 12)


@pytest.mark.slow
def test_many_kernels_compile(python):
    source = """
for kernel, stride, training in [(3, 1, True), (3, 2, False), (5, 2, True), (9, 2, True), (5, 2, False)]:
    for memory_format in (torch.contiguous_format, torch.channels_last):
        step(fc.nn.RCNBlock(8, kernel, stride).train(training), 2, 8, 20, 20, memory_format=memory_format)
step(fc.nn.RCNBlock(1, (3, 1, 2), 2), 2, 1, 1, 1, 1, dtype=torch.float16)
"""
    launch_count, _ = compile_steps(python, source)
    assert launch_count == 79
