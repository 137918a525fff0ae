"""The Triton kernels compiled ahead of time, in a process without the interpreter. No GPU is needed."""

import json

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("experimental_gpu")


EXACT_KERNELS = {"forward", "backward", "scatter_to_arg_extremum", "copy_parameters"}
TENSOR_CORE_KERNELS = {"compute_output", "compute_input_gradient", "compute_parameter_gradients"}
STAGING_KERNELS = {"copy_to_staged", "sum_from_staged", "prepare_weight_factors"}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("exhaustive", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_kernels_compile_and_exact_ones_do_not_spill(python, capability, exhaustive):
    script = f"from tests.ops.compile_sweep import print_spills; print_spills({capability}, {exhaustive})"
    spills = json.loads(python(script, timeout=3600, TRITON_INTERPRET="0"))
    assert {
        label.rpartition(": ")[2] for label in spills
    } == EXACT_KERNELS | TENSOR_CORE_KERNELS | STAGING_KERNELS
    spilling = [label for label, has_spills in spills.items() if has_spills]
    assert [label for label in spilling if not label.startswith("tensor cores")] == []


@pytest.mark.parametrize("count", [2, pytest.param(150, marks=pytest.mark.slow)])
def test_random_geometries_compile(python, count):
    """The compiler is stricter than the interpreter, and turns sizes of 1 into constants."""
    script = f"""
import torch
from tests.ops.ahead_of_time import capture_compilations, get_resource_usage
from tests.ops.parity import make_random_case, run_case
with capture_compilations(90) as kernels:
    for seed in range({count}):
        torch.use_deterministic_algorithms(seed % 3 == 0)
        run_case(make_random_case(seed))
print(len(kernels), sum(get_resource_usage(kernel)["STACK"] for kernel in kernels))
"""
    assert python(script, timeout=1800, TRITON_INTERPRET="0") == f"{5 * count} 0"


def test_another_batch_size_compiles_nothing(python):
    script = """
from tests.ops.ahead_of_time import capture_compilations
from tests.ops.parity import make_fixed_case, run_case
from tests.ops.compile_sweep import TENSOR_CORE_GEOMETRIES, WIDE
counts, approximated = [], TENSOR_CORE_GEOMETRIES["3x3"]
with capture_compilations(90) as kernels:
    for form, options in ("compound", WIDE), ("minplus_max", WIDE), ("compound", approximated):
        for batch in (1, 2, 16, 17, 300):
            run_case(make_fixed_case(form, batch=batch, **options))
            counts.append(len({kernel.hash for kernel in kernels}))
print(*(len(set(counts[start : start + 5])) for start in (0, 5, 10)))
"""
    assert python(script, TRITON_INTERPRET="0") == "1 1 1"


def test_min_max_rate_kernel_is_not_optimized_away(python):
    script = """
import torch
from benchmarks import gpu
from tests.ops.ahead_of_time import capture_compilations, inspect_binary
with capture_compilations(90) as kernels:
    gpu.repeat_comparisons[(1,)](torch.zeros(4096), 100, gpu.LANES, gpu.ROUNDS)
print(inspect_binary(kernels[0], "-sass").count("FMNMX") * 128 >= 4 * gpu.LANES * gpu.ROUNDS)
"""
    assert python(script, TRITON_INTERPRET="0") == "True"
