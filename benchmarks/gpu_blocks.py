"""Axial attention, RCN blocks and hypercomplex layers on a GPU, beside their plain PyTorch paths.

Run `python -m benchmarks.gpu_blocks`. Worker processes compile their kernels in parallel, then take turns
to measure.
"""

import multiprocessing
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import frugalconv as fc
from frugalconv.ops.hypercomplex import autotune, dispatch

DEVICE = "cuda"
WORKER_COUNT = 15
SECONDS_PER_ROUND = 0.004
TIMEOUT_SECONDS = 32

Task = Callable[[], object]
Context = Callable[[], AbstractContextManager[Any]]


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    channels_last: bool = True
    context: Context = nullcontext


def force_grouped_scheme() -> AbstractContextManager[Any]:
    return mock.patch.object(dispatch, "_list_gpu_algorithms", return_value=("grouped",))


def make_attention_case(batch: int, channels: int, size: int, axis: str, span: int | None = None) -> Case:
    build = partial(fc.nn.AxialAttention, channels, size, axis, span=span)
    return Case(f"attention {axis}" + (f" span {span}" if span else ""), build, (batch, channels, size, size))


def make_rcn_case(channels: int, size: int, stride: int = 1, channels_last: bool = True) -> Case:
    name = f"rcn stride {stride}" + ("" if channels_last else " contiguous")
    return Case(
        name, partial(fc.nn.RCNBlock, channels, 3, stride), (128, channels, size, size), channels_last
    )


def make_quaternion_cases(in_channels: int, out_channels: int, size: int, kernel: int) -> list[Case]:
    build = partial(
        fc.nn.QuaternionConv2d, in_channels, out_channels, kernel, padding=kernel // 2, bias=False
    )
    case = Case(f"quaternion {kernel}x{kernel} to {out_channels}", build, (128, in_channels, size, size))
    return [case, case._replace(name="  forced to 8 products", context=force_grouped_scheme)]


# Layers of repaa26 on 224-pixel and 32-pixel images, and of rcn26 and qphm26 on 32-pixel images.
CASES = [
    make_attention_case(32, 64, 56, "height"),
    make_attention_case(32, 64, 56, "width", span=7),
    make_attention_case(32, 256, 14, "width"),
    make_attention_case(128, 64, 8, "width"),
    make_attention_case(128, 512, 2, "height"),
    make_rcn_case(120, 32),
    make_rcn_case(240, 32, stride=2),
    make_rcn_case(480, 8),
    make_rcn_case(960, 4),
    make_rcn_case(120, 32, channels_last=False),
    make_rcn_case(480, 8, channels_last=False),
    *make_quaternion_cases(480, 480, 8, 3),
    *make_quaternion_cases(960, 960, 4, 3),
    *make_quaternion_cases(1920, 480, 8, 1),
]
ROWS = [(case, dtype) for case in CASES for dtype in (torch.float32, torch.bfloat16)]


def make_tasks(case: Case, dtype: torch.dtype) -> tuple[Task, Task]:
    """Return an inference pass and a training step, on input of `dtype`."""
    memory_format = torch.channels_last if case.channels_last else torch.contiguous_format
    with torch.device(DEVICE):
        evaluated, trained = (case.build().to(memory_format=memory_format) for _ in range(2))
    evaluated.eval()
    input = torch.randn(case.shape, device=DEVICE, dtype=dtype).contiguous(memory_format=memory_format)
    leaves = [input.requires_grad_(), *trained.parameters()]

    def run_inference() -> None:
        with torch.no_grad():
            evaluated(input)

    def run_step() -> None:
        output = trained(input)
        torch.autograd.grad(output, leaves, output.detach())

    return run_inference, run_step


def measure_microseconds(task: Task) -> float:
    """Return the time of one of several back-to-back calls, in the fastest of three rounds."""

    def time_calls(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            task()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    count = max(2, int(SECONDS_PER_ROUND / time_calls(1)))
    return 1e6 * min(time_calls(count) for _ in range(3))


def capture_graph(task: Task) -> Task:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    task()
    graph.capture_end()
    return graph.replay


@contextmanager
def enter_mode(dtype: torch.dtype, context: Context) -> Iterator[None]:
    with context(), torch.autocast(DEVICE, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
        yield


def iterate_tasks(case: Case, dtype: torch.dtype) -> Iterator[Task]:
    """Yield the plain and then the default path's tasks, each warmed up and within its context."""
    for context in (fc.reference_backend, case.context):
        with enter_mode(dtype, context):
            for task in make_tasks(case, dtype):
                task()
                yield task


def measure_row(case: Case, dtype: torch.dtype) -> str:
    autotune._selections.clear()  # The warm-up's were timed while other workers used the GPU.
    times = [
        (measure_microseconds(task), measure_microseconds(capture_graph(task)))
        for task in iterate_tasks(case, dtype)
    ]
    cells = [
        f"{times[2 + task][mode]:7.0f} /{times[task][mode]:7.0f}" for mode in range(2) for task in range(2)
    ]
    shape, methods = "x".join(map(str, case.shape)), ", ".join(autotune._selections.values())
    return f"{case.name:26}{shape:15}{str(dtype).removeprefix('torch.'):9}{'  '.join(cells)}  {methods}"


def list_kernel_times(case: Case, dtype: torch.dtype) -> str:
    """Return the microseconds of each GPU kernel in a training step."""
    with enter_mode(dtype, case.context):
        step = make_tasks(case, dtype)[1]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    cells = [f"{event.name.split('<')[0].split('::')[-1][:24]}={event.device_time:.0f}" for event in events]
    return f"{case.name} {case.shape} {dtype}: {' '.join(cells)}"


def run_worker(worker: int, barrier: Any, lock: Any, results: Any) -> None:
    """Put (index, line) in `results` for every `WORKER_COUNT`-th row, or a traceback if the row fails."""
    rows = dict(list(enumerate(ROWS))[worker::WORKER_COUNT])
    torch.set_num_threads(1)
    torch.cuda.set_stream(torch.cuda.Stream())  # Graphs cannot be captured on the default stream.
    for row in rows.values():
        with suppress(Exception):  # Raised again, and reported, when the row is measured.
            for _ in iterate_tasks(*row):
                torch.cuda.empty_cache()
    with suppress(threading.BrokenBarrierError):  # One slow worker must not time out the others' rows.
        barrier.wait(timeout=6)
    with lock:
        for index, row in rows.items():
            try:
                results.put((index, measure_row(*row)))
            except Exception:
                results.put((index, f"{row[0].name} failed: {traceback.format_exc()}"))
        torch.cuda.empty_cache()
    with suppress(threading.BrokenBarrierError):
        barrier.wait()
    with lock:
        for index, row in rows.items():
            results.put((len(ROWS) + index, list_kernel_times(*row)))


def main() -> None:
    start, context = time.perf_counter(), multiprocessing.get_context("spawn")
    shared = _, _, results = context.Barrier(WORKER_COUNT), context.Lock(), context.Queue()
    workers = [context.Process(target=run_worker, args=(index, *shared)) for index in range(WORKER_COUNT)]
    for worker in workers:
        worker.start()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Microseconds: frugalconv / plain path."
    )
    columns = "eager inference", "eager step", "graph inference", "graph step"
    print(f"{'layer':26}{'input':15}{'dtype':9}{'  '.join(f'{name:>16}' for name in columns)}  selected")
    lines: dict[int, str] = {}
    with suppress(queue.Empty):
        while len(lines) < 2 * len(ROWS):
            index, lines[index] = results.get(timeout=max(0, start + TIMEOUT_SECONDS - time.perf_counter()))
            if len(lines) in (1, len(ROWS)):
                print(f"{len(lines)} rows at {time.perf_counter() - start:.0f} s")
    for worker in workers:
        worker.kill()
        worker.join()
    for index, (case, _) in enumerate(ROWS):
        print(lines.pop(index, f"{case.name:26}timed out"))
    print("\n".join(lines[index] for index in sorted(lines)))
    print(f"Total: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
