"""Parity of the tropical CPU kernels with the reference implementation."""

import pytest
import torch

from tests.marks import mark_slow_unless
from tests.ops.parity import (
    TROPICAL_FORMS,
    assert_matches_reference,
    convolve_case,
    make_fixed_case,
    make_random_adder_case,
    make_random_case,
    make_tensors,
    run_case,
)


@pytest.fixture(autouse=True)
def _fill_empty_tensors_with_nan():
    """In deterministic mode torch.empty returns NaN, which exposes elements that no kernel wrote."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("seed", mark_slow_unless(lambda seed: seed < 24, range(90)))
def test_random_geometries_match_reference(seed):
    assert_matches_reference(make_random_case(seed))


@pytest.mark.parametrize("seed", mark_slow_unless(lambda seed: seed < 8, range(40)))
def test_nan_and_infinities_match_reference(seed):
    assert_matches_reference(make_random_case(seed, values=["special"], kernels=[(3, 3), (26,)]))


@pytest.mark.parametrize("seed", mark_slow_unless(lambda seed: seed < 40, range(500)))
def test_adder_matches_reference(seed):
    assert_matches_reference(make_random_adder_case(seed, scale=1 + (seed > 250)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 3000))
def test_large_random_geometries_match_reference(seed):
    assert_matches_reference(make_random_case(seed, values=["ties", "normal", "special"], scale=1 + seed % 2))


@pytest.mark.parametrize("form", TROPICAL_FORMS)
@pytest.mark.parametrize("values", ["ties", "special"])
def test_all_forms_match_reference(form, values):
    for seed in range(6):
        assert_matches_reference(make_fixed_case(form, size=(12, 16), batch=5, values=values, seed=seed))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            {"size": (16, 16), "batch": 5, "group_in": 40, "group_out": 150}, id="several channel chunks"
        ),
        pytest.param(
            {"size": (150, 170), "batch": 1, "group_in": 1, "group_out": 2}, id="image split across threads"
        ),
        pytest.param({"size": (2, 2), "batch": 1, "group_in": 70, "group_out": 24}, id="few positions"),
        pytest.param({"size": (33, 33), "dilation": 12, "padding": 12}, id="large dilation"),
        pytest.param({"size": (3, 1), "kernel": (3, 1), "batch": 1}, id="one padded column"),
        pytest.param({"size": (20, 20), "stride": 5}, id="stride exceeds kernel"),
        pytest.param({"size": (5000,), "kernel": 80, "group_in": 1}, id="80 taps"),
        pytest.param({"size": (40, 40), "kernel": 31, "batch": 1}, id="961 taps"),
        pytest.param({"size": (9, 9), "groups": 5, "group_in": 7, "group_out": 6}, id="groups across chunks"),
    ],
)
@pytest.mark.parametrize("form", ["compound", "minplus_max", "adder"])
def test_plan_edge_cases_match_reference(form, options):
    assert_matches_reference(make_fixed_case(form, **options))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("size", "batch", "group_in", "stride"),
    [((1, 1), 32, 19, 1), ((1, 1), 131, 19, 1), ((2, 3), 77, 1, 1), ((2, 2), 50, 3, 2), ((5, 6), 700, 2, 1)],
)
def test_tiles_spanning_several_images_match_reference(size, batch, group_in, stride, channels_last):
    sizes = {"size": size, "batch": batch, "group_in": group_in, "group_out": 24, "stride": stride}
    assert_matches_reference(make_fixed_case("compound", channels_last=channels_last, **sizes))


@pytest.mark.parametrize("tensor_name", ["input", "weight0", "max_gain", "bias"])
def test_single_requested_gradient_matches_reference(tensor_name):
    assert_matches_reference(make_fixed_case("parallel"), gradient_names=[tensor_name])


def test_input_near_overflow_keeps_gain_gradient_finite():
    case = make_fixed_case("compound", size=(5, 5), padding=0, stride=2, group_in=1)
    tensors, upstream = make_tensors(case)
    tensors["input"][0, 0, 0, 0] = 3e38
    gain = tensors["min_gain"].requires_grad_()
    assert torch.autograd.grad(convolve_case(case, tensors), gain, upstream)[0].isfinite().all()


@pytest.mark.parametrize("form", TROPICAL_FORMS)
def test_backward_passes_gradcheck(form):
    case = make_fixed_case(
        form, size=(4, 5), stride=(1, 2), group_in=2, group_out=2, values="normal", dtype=torch.float64
    )
    tensors, _ = make_tensors(case)
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(
        lambda *args: convolve_case(case, dict(zip(tensors, args, strict=True))), leaves
    )


@pytest.mark.parametrize(
    "options",
    [
        {"size": (90, 90), "batch": 1, "group_in": 1},
        {"size": (14, 14), "batch": 9, "group_in": 40, "group_out": 100},
        {"size": (14, 14), "batch": 9, "groups": 12, "group_in": 3, "group_out": 6},
    ],
)
def test_results_are_bitwise_identical_across_runs_and_thread_counts(options, threads):
    case = make_fixed_case("compound", values="normal", **options)
    runs = []
    for thread_count in (1, 2, 2, 3, 8):
        threads(thread_count)
        runs.append(run_case(case))
        assert torch.get_num_threads() == thread_count
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)
