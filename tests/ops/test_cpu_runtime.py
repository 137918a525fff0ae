"""The CPU kernel runtime: threads, forks, the disk cache and other instruction sets."""

import platform
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

import frugalconv as fc
from frugalconv.ops.cpu import threads as kernel_threads
from tests.ops.parity import assert_matches_reference, make_fixed_case, run_case

TRAINING_STEP = """
import torch, frugalconv as fc
layer = fc.nn.CompoundConv2d(8, 8, 3)
layer(torch.randn(4, 8, 32, 32, requires_grad=True)).sum().backward()
"""
PRINT_CACHE_HITS = """
from frugalconv.ops.cpu import compiler
kernels = compiler._compiled_kernels.values()
print(sum(kernel.cache_hits for kernel in kernels), len(kernels))
"""
LARGE_CASE = make_fixed_case("compound", size=(24, 24), batch=8, group_in=8, group_out=8, values="normal")


def test_concurrent_calls_from_python_threads_give_identical_results():
    expected = run_case(LARGE_CASE)
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(run_case, [LARGE_CASE] * 24):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_kernels_fall_back_to_one_thread_pool_without_openmp(monkeypatch, threads):
    threads(2)
    monkeypatch.setattr(kernel_threads, "_openmp_parallel", None)
    assert_matches_reference(LARGE_CASE)
    monkeypatch.setattr(kernel_threads, "ThreadPoolExecutor", None)  # Later calls must reuse the pool.
    assert_matches_reference(LARGE_CASE)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_kernels_use_torch_thread_count(thread_count, monkeypatch, threads):
    run_kernel = Mock(wraps=kernel_threads.run_kernel)
    monkeypatch.setattr(kernel_threads, "run_kernel", run_kernel)
    threads(thread_count)
    run_case(LARGE_CASE)
    assert max(call.args[1] for call in run_kernel.call_args_list) == thread_count


@pytest.mark.skipif(platform.system() == "Windows", reason="Windows has no fork")
def test_kernels_run_in_forked_data_loader_workers(threads):
    threads(2)
    layer, images = fc.nn.MaxPlusSumConv2d(8, 8, 3).requires_grad_(False), torch.randn(4, 8, 64, 64)
    expected = layer(images)  # The parent's OpenMP threads exist before the fork.
    loader = torch.utils.data.DataLoader(
        images, batch_size=None, collate_fn=layer, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(torch.stack(list(loader)), expected)


@pytest.mark.slow
def test_second_process_loads_all_kernels_from_disk_cache(python, tmp_path):
    (first_hits, kernel_count), second_output = (
        python(TRAINING_STEP + PRINT_CACHE_HITS, NUMBA_CACHE_DIR=str(tmp_path / "cache")).split()
        for _ in range(2)
    )
    assert first_hits == "0"
    assert second_output == [kernel_count, kernel_count]


def test_kernels_compile_without_writable_cache_directory(python):
    # File permissions do not apply to root, so patch the call that Numba uses to probe each directory.
    deny_writes = """
import tempfile
def raise_permission_error(*args, **kwargs):
    raise PermissionError("read-only")
tempfile.TemporaryFile = raise_permission_error
"""
    assert python(deny_writes + TRAINING_STEP + PRINT_CACHE_HITS).split()[0] == "0"


def test_creating_layer_imports_no_slow_modules(python):
    script = """
import sys, frugalconv as fc
fc.nn.CompoundConv2d(3, 3, 3)
slow_modules = {"numba", "torch._dynamo", "pydantic", "sklearn", "matplotlib", "typer"}
print(list(slow_modules & sys.modules.keys()))
"""
    assert python(script) == "[]"


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
@pytest.mark.parametrize(
    ("features", "vector_bytes"), [pytest.param("+avx,+avx2,+fma", "32", marks=pytest.mark.slow), ("", "16")]
)
def test_kernels_match_reference_with_narrower_vectors(python, features, vector_bytes):
    script = """
import torch, frugalconv as fc
from frugalconv.ops.cpu import target
from tests.ops.parity import assert_matches_reference, make_fixed_case
for seed in range(3):
    assert_matches_reference(make_fixed_case("compound", size=(13, 21), batch=3, values="special", seed=seed))
assert_matches_reference(make_fixed_case("minplus_max", kernel=5, channels_last=True, dtype=torch.float64))
layer, input = fc.nn.CompoundConv2d(5, 3, 3), torch.randn(2, 5, 7, 7)
torch.testing.assert_close(fc.optimize(layer, input, "int16")(input), layer(input), rtol=0, atol=0.01)
print(target.VECTOR_BYTES)
"""
    assert python(script, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features) == vector_bytes
