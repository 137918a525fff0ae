import copy

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from frugalconv import reference_backend
from frugalconv.nn import QuaternionBatchNorm


def make_correlated_input(*shape):
    """Return input with 8 make_correlated_input channels, for `shape = (batch, *size)`."""
    return (torch.randn(*shape, 8) @ (torch.randn(8, 8) + 3 * torch.eye(8)) + 5).movedim(-1, 1)


def get_quaternion_samples(tensor, index):
    return tensor[:, index::2].transpose(0, 1).flatten(1)


@pytest.mark.parametrize("shape", [(64,), (8, 9), (4, 5, 6), (3, 3, 4, 5)])
def test_output_is_whitened(shape):
    output = QuaternionBatchNorm(8)(make_correlated_input(*shape))
    for samples in (get_quaternion_samples(output, index) for index in range(2)):
        assert_close(samples.cov(correction=0), torch.eye(4) / 4, rtol=0, atol=1e-4)
        assert samples.mean(1).abs().max() < 1e-5


def test_output_matches_formula_and_passes_gradcheck():
    norm, input = (
        QuaternionBatchNorm(8, dtype=torch.float64),
        make_correlated_input(5, 3).double().requires_grad_(),
    )
    for parameter in norm.parameters():
        parameter.data.normal_()
    samples, scale = get_quaternion_samples(input, 1), torch.zeros(4, 4, dtype=torch.float64)
    scale[*torch.triu_indices(4, 4)] = norm.weight[1]
    factor = torch.linalg.cholesky(samples.cov(correction=0) + 1e-5 * torch.eye(4))
    whitened = torch.linalg.solve(factor, samples - samples.mean(1, keepdim=True))
    assert_close(
        get_quaternion_samples(norm(input), 1), (scale + scale.triu(1).T) @ whitened + norm.bias[1::2, None]
    )
    assert torch.autograd.gradcheck(norm, input)
    assert torch.autograd.gradgradcheck(norm, input, fast_mode=True)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(70, 4), (9, 68, 1, 1), (3, 12, 1, 7), (2, 140, 23, 25), (5, 8, 2, 3, 4)])
def test_kernels_match_the_reference(shape, channels_last, training, threads):
    norm, input, upstream = QuaternionBatchNorm(shape[1]), torch.randn(shape) + 9, torch.randn(shape)
    for parameter in norm.parameters():
        parameter.data.normal_()
    input = input.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else input

    def run_forward_backward(dtype):
        norm_copy, leaf = (
            copy.deepcopy(norm).to(dtype).train(training),
            input.to(dtype, copy=True).requires_grad_(),
        )
        output = norm_copy(leaf)
        gradients = torch.autograd.grad(output, [leaf, *norm_copy.parameters()], upstream.to(dtype))
        return output, *gradients, *norm_copy.buffers()

    with reference_backend():
        expected = run_forward_backward(torch.float64)
    threads(1)
    assert_close(run_forward_backward(torch.float64), expected)
    assert_close(
        single_thread_results := run_forward_backward(torch.float32),
        expected,
        rtol=1e-3,
        atol=1e-3,
        check_dtype=False,
    )
    threads(3)
    assert_close(run_forward_backward(torch.float32), single_thread_results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("momentum", [0.5, None])
def test_eval_matches_training_after_statistics_converge(momentum):
    norm, input = QuaternionBatchNorm(8, momentum=momentum), make_correlated_input(64, 16, 16)
    for _ in range(25):
        expected = norm(input)
    state = copy.deepcopy(norm.state_dict())
    assert_close(norm.eval()(input[:1]), expected[:1], rtol=1e-3, atol=1e-3)
    assert_close(norm.state_dict(), state)
    assert_close(norm.running_covariance[0], get_quaternion_samples(input, 0).cov(), rtol=1e-4, atol=1e-4)


def test_state_dict_is_empty_without_affine_or_running_stats():
    norm, input = QuaternionBatchNorm(8, affine=False, track_running_stats=False), make_correlated_input(30)
    assert not norm.state_dict()
    assert_close(norm.eval()(input), 2 * QuaternionBatchNorm(8)(input))


@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_linearly_dependent_components_stay_finite(scale):
    input = (scale * torch.randn(500, 1, 9) * torch.tensor([[1], [0], [0.3], [1.7]])).requires_grad_()
    output = QuaternionBatchNorm(4)(input)
    output.square().sum().backward()
    assert output.abs().max() < 5
    assert input.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_dtypes_keep_float32_statistics(dtype):
    norm, input = (
        QuaternionBatchNorm(4, momentum=1),
        300 * torch.randn(999, 1) * torch.tensor([1, 0.3, 0.7, 1.1]),
    )
    norm(input)
    assert norm.to(dtype).eval()(input.to(dtype)).abs().max() < 10


def test_frozen_statistics_are_not_updated():
    norm, input = QuaternionBatchNorm(8, bias=False), make_correlated_input(9)
    norm.track_running_stats = False
    assert_close(norm(input), QuaternionBatchNorm(8)(input))
    assert not norm.running_mean.any()


def test_norm_supports_memory_formats_autocast_and_empty_batches():
    norm, input = QuaternionBatchNorm(8), make_correlated_input(4, 5, 6)
    assert norm(input[:0]).shape == (0, 8, 5, 6)
    assert norm.num_batches_tracked == 0
    assert norm(input).stride() == input.stride()
    assert norm(input.contiguous()).is_contiguous()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(norm(input.bfloat16()), norm(input.bfloat16().float()).bfloat16())
    assert QuaternionBatchNorm(8, device="meta")(input.to("meta")).shape == input.shape


def test_compile_export_vmap_and_fx_match_eager():
    norm, input = QuaternionBatchNorm(8), make_correlated_input(4, 5, 6)
    norm_copy = copy.deepcopy(norm)
    assert_close(torch.compile(norm_copy, fullgraph=True, backend="aot_eager")(input), norm(input))
    assert_close(norm_copy.state_dict(), norm.state_dict())
    program = torch.export.export(norm.eval(), (input,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_close(program.module()(input[:3]), norm(input[:3]))
    assert_close(torch.vmap(norm)(input[None])[0], norm(input))
    assert_close(torch.fx.symbolic_trace(norm)(input), norm(input))


def test_norm_rejects_invalid_channels_and_input():
    with pytest.raises(ValueError, match="are 4 and 8"):
        QuaternionBatchNorm(6)
    with pytest.raises(ValueError, match=r"shape \(N, 8, ...\)"):
        QuaternionBatchNorm(8)(torch.zeros(2, 4))
    with pytest.raises(ValueError, match="more than 1 value"):
        QuaternionBatchNorm(8)(torch.zeros(1, 8, 1))


@pytest.mark.parametrize("shape", [(9,), (3, 2, 2)])
def test_vectorized_jacobian_and_make_fx_match_eager(shape):
    norm, input = QuaternionBatchNorm(8), make_correlated_input(*shape)
    assert_close(jacobian(norm, input, vectorize=True), jacobian(norm, input), rtol=1e-3, atol=1e-3)
    assert_close(make_fx(norm.eval())(input)(2 * input), norm(2 * input))
