"""The back end for devices without kernels, run on the CPU."""

import pytest

from benchmarks.measure import measure_peak_bytes
from frugalconv.ops.tropical import chunked, dispatch
from tests.ops.parity import (
    assert_matches_reference,
    make_fixed_case,
    make_random_adder_case,
    make_random_case,
    run_case,
)


@pytest.fixture(autouse=True)
def _use_chunked_backend(monkeypatch):
    monkeypatch.setattr(dispatch, "_import_backend", lambda device: chunked)


@pytest.mark.parametrize("seed", range(45))
def test_small_chunks_match_reference(monkeypatch, seed):
    monkeypatch.setattr(chunked, "MAX_TERMS", [60, 400, 3000][seed % 3])
    assert_matches_reference(make_random_case(seed, values=["ties", "special"], scale=0))


@pytest.mark.parametrize("seed", range(6))
def test_adder_chunks_match_reference(monkeypatch, seed):
    monkeypatch.setattr(chunked, "MAX_TERMS", 400)
    assert_matches_reference(make_random_adder_case(seed, scale=0))


@pytest.mark.parametrize("options", [{"batch": 8, "size": (24, 24)}, {"batch": 1, "size": (2, 2400)}])
def test_peak_memory_is_bounded(monkeypatch, options):
    monkeypatch.setattr(chunked, "MAX_TERMS", 2**19)
    case = make_fixed_case("compound", group_in=16, group_out=32, **options)
    assert measure_peak_bytes(lambda: run_case(case)) < 12 * 2**20  # All terms at once would take 85 MB.
