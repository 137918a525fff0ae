"""The tropical kernels beside cuDNN, the compiled formula and the GPU's limit."""

import copy
import math
import os
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from benchmarks import measure, table
from benchmarks.cases import (
    GPU_AUTOCAST_CASES,
    GPU_CASES,
    GPU_CUDNN_TARGET,
    GPU_FORMULA_TARGET,
    GPU_PAIR_RATE_TARGET,
    GPU_RATE_TARGET,
    GPU_TENSOR_CORE_TARGET,
    Case,
)
from benchmarks.layers import UnfoldedCompoundConv, build_layer
from frugalconv.cost import measure_median_seconds
from frugalconv.ops.tropical.tensor_cores import SWITCH

DEVICE = "cuda"
LANES, ROUNDS = 1024, 8
_EXTREME_COUNTS = {"MinPlusSum": 1, "MinPlusMax": 1, "Compound": 2, "Parallel": 2}


@triton.jit
def repeat_comparisons(values, repeats, LANES: tl.constexpr, ROUNDS: tl.constexpr):
    """Execute 4 × LANES × ROUNDS × repeats minima and maxima, and nothing else."""
    pointers = values + tl.arange(0, LANES)
    a, b, c, d = (
        tl.load(pointers),
        tl.load(pointers + LANES),
        tl.load(pointers + 2 * LANES),
        tl.load(pointers + 3 * LANES),
    )
    for _ in range(repeats):
        for _round in tl.static_range(ROUNDS):
            a, b, c, d = tl.minimum(a, b), tl.maximum(b, c), tl.minimum(c, d), tl.maximum(d, a)
    total = a + b + c + d
    tl.store(pointers, total, total != total)


def time_task(task: measure.Task, calls: int = 20) -> float:
    """Return the wall-clock seconds of one of several consecutive calls, so host time counts too."""

    def run_calls() -> None:
        for _ in range(calls):
            task()
        torch.cuda.synchronize()

    return measure_median_seconds([run_calls], rounds=2)[0] / calls


def time_graph(task: measure.Task) -> float:
    task()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        task()
    return time_task(graph.replay)


def time_layer(layer: nn.Module, input: Tensor, calls: int = 20) -> tuple[float, float]:
    return time_task(measure.make_forward_task(layer, input), calls), time_task(
        measure.make_backward_task(layer, input), calls
    )


def measure_min_max_rate(programs: int = 8192, repeats: int = 256) -> float:
    values = torch.rand(4 * LANES, device=DEVICE)
    seconds = time_task(lambda: repeat_comparisons[(programs,)](values, repeats, LANES, ROUNDS), calls=4)
    return programs * repeats * 4 * LANES * ROUNDS / seconds


def time_cudnn(case: Case, input: Tensor, dtype: torch.dtype) -> list[float]:
    """Return cuDNN's forward and step seconds in its faster memory format."""
    conv = build_layer("", case).to(DEVICE, dtype)
    times = [
        time_layer(
            copy.deepcopy(conv).to(memory_format=memory_format), input.to(dtype, memory_format=memory_format)
        )
        for memory_format in (torch.contiguous_format, torch.channels_last)
    ]
    return list(map(min, *times))


def make_input(case: Case) -> Tensor:
    return torch.randn(case.batch, case.in_channels, *case.size, device=DEVICE)


def report_exact_kernels() -> None:
    rate = measure_min_max_rate()
    columns = "layer", "ms", "fraction of min/max rate", "T pairs/s", "cuDNN float32, ms"
    title = f"Exact kernels in float32, forward / forward + backward. Min/max rate: {rate / 1e12:.1f} T/s"
    table.print_header(title, "case", *columns)
    for case in GPU_CASES:
        input, has_targets = make_input(case), case.target_multiplier == 1
        cudnn = table.format_milliseconds(*time_cudnn(case, input, torch.float32))
        for kind, extremum_count in _EXTREME_COUNTS.items():
            layer = build_layer(kind, case).to(DEVICE)
            forward, step = time_layer(layer, input)
            taps = math.prod(layer.kernel_size)
            extreme_rate = layer(input).numel() * case.in_channels // case.groups * extremum_count / forward
            cells = (
                table.format_milliseconds(forward, step),
                table.format_ratio(
                    extreme_rate * (taps - 1) / rate, GPU_RATE_TARGET * has_targets, at_least=True
                ),
                table.format_ratio(
                    extreme_rate * taps / 1e12, GPU_PAIR_RATE_TARGET * has_targets, at_least=True
                ),
            )
            table.print_row(case.name, kind, *cells, cudnn)


def report_tensor_cores() -> None:
    columns = "exact, ms", "tensor cores, ms", "in a CUDA graph", "speed-up", "cuDNN float32 / bfloat16, ms"
    title = "A compound layer's forward + backward under bfloat16 autocast, channels-last"
    table.print_header(title, "case", *columns, "time ÷ cuDNN float32's")
    for case in GPU_AUTOCAST_CASES:
        input, has_targets = make_input(case), case.target_multiplier == 1
        cudnn = [time_cudnn(case, input, dtype)[1] for dtype in (torch.float32, torch.bfloat16)]
        layer = build_layer("Compound", case).to(DEVICE, memory_format=torch.channels_last)
        with torch.autocast(DEVICE, torch.bfloat16):
            step = measure.make_backward_task(
                layer, input.to(torch.bfloat16, memory_format=torch.channels_last)
            )
            with mock.patch.dict(os.environ, {SWITCH: "0"}):
                exact = time_task(step)
            with mock.patch.dict(os.environ, {SWITCH: "1"}):
                eager, replayed = time_task(step), time_graph(step)
        table.print_row(
            case.name,
            *map(table.format_milliseconds, (exact, eager, replayed)),
            table.format_ratio(exact / eager, GPU_TENSOR_CORE_TARGET * has_targets, at_least=True),
            table.format_milliseconds(*cudnn),
            table.format_ratio(eager / cudnn[0], GPU_CUDNN_TARGET if has_targets else math.inf),
        )


def report_formula() -> None:
    case = GPU_CASES[0]
    layer, input = build_layer("Compound", case).to(DEVICE), make_input(case)
    formula, kernels = (
        time_layer(torch.compile(UnfoldedCompoundConv(layer)), input, calls=1),
        time_layer(layer, input),
    )
    title = "Compound by unfolding, under torch.compile: forward / forward + backward"
    table.print_header(title, "case", "ms", "step ÷ the exact kernels'")
    ratio = table.format_ratio(formula[1] / kernels[1], GPU_FORMULA_TARGET, at_least=True)
    table.print_row(case.name, table.format_milliseconds(*formula), ratio)


def main() -> None:
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    report_exact_kernels()
    report_tensor_cores()
    report_formula()


if __name__ == "__main__":
    main()
