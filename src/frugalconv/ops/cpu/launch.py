"""The host side of `LoopNest` kernels: partitions the work, allocates scratch memory and starts threads."""

import functools
import math
from collections.abc import Sequence
from itertools import chain, zip_longest

import torch
from torch import Tensor

from frugalconv.ops.cpu import shuffles, staging, threads
from frugalconv.ops.cpu.compiler import compile_kernel
from frugalconv.ops.cpu.loop_nest import KernelArguments, ParameterDescriptor, SharedState, get_buffer_sizes
from frugalconv.ops.cpu.plan import OUT_CHANNEL_MULTIPLE, Plan, build_plan_cached
from frugalconv.ops.cpu.target import VECTOR_BYTES
from frugalconv.ops.cpu.tiling import ConvShape, round_up
from frugalconv.ops.window import Window, ceil_div

_MIN_WORK_PER_THREAD = 8_000  # The approximate cost of waking a thread, in vector operations.
# A tile spans several images if each has at most this many output positions. Otherwise weight loads would
# dominate the forward pass, and weight-gradient reductions the backward pass.
_MAX_SMALL_IMAGE_POSITIONS = {"forward": 12, "backward": 36}


def get_plan(
    input: Tensor,
    weight: Tensor,
    groups: int,
    window: Window,
    channels_last: bool,
    direction: str = "forward",
) -> Plan:
    batch, in_channels, *size = input.shape
    is_pointwise = max(window.kernel + window.stride) == 1 and max(window.before + window.after) == 0
    if is_pointwise:  # One flattened row is staged faster.
        size, window = [math.prod(size)], Window((1,), (1,), (1,), (0,), (0,))
    max_positions = _MAX_SMALL_IMAGE_POSITIONS[direction]
    if batch_is_spatial := len(size) < 3 and math.prod(window.get_output_size(size)) <= max_positions:
        batch, size = 1, [batch, *[1] * (2 - len(size)), *size]
    sizes = batch, in_channels, weight.shape[0], groups, (1,) * (3 - len(size)) + tuple(size)
    bits = 8 * input.element_size()
    return build_plan_cached(ConvShape(*sizes, window.to_3d(), channels_last, bits, batch_is_spatial))


def run_forward(
    kernel: int, plan: Plan, input: Tensor, parameters: Sequence[Tensor], output: Tensor, use_auxiliary: bool
) -> bool:
    """Write `output`, from the auxiliary buffer if `use_auxiliary`. Return False if a range check failed."""
    descriptor, thread_count = plan.descriptor, _choose_thread_count(plan)
    out_channels, block_count = descriptor.out_channels, descriptor.tile_block_count
    multiple = plan.shape.lanes if plan.shape.channels_last and out_channels > 32 else OUT_CHANNEL_MULTIPLE
    range_count, task_channels = _partition_channels(
        out_channels, descriptor.out_chunk_size, multiple, block_count, thread_count
    )
    scratch_size = sum(get_buffer_sizes(descriptor, False, use_auxiliary))
    scratch = _allocate_scratch(thread_count, scratch_size)
    schedule = plan.address, block_count * range_count, task_channels
    arguments = KernelArguments(
        *schedule, scratch.data_ptr(), scratch_size, input.data_ptr(), output.data_ptr()
    )
    descriptors = [_describe_parameter(parameter, None) for parameter in parameters]
    return _run_tasks(kernel, thread_count, arguments, descriptors)


def run_backward(
    kernel: int,
    plan: Plan,
    input: Tensor,
    parameters: Sequence[Tensor],
    output_gradient: Tensor,
    auxiliary: Tensor | None,
    input_gradient: Tensor | None,
    split_gradients: Sequence[Tensor],
    extra_scratch_size: int,
) -> bool:
    """Accumulate into `input_gradient` and `split_gradients`. Return False if a range check failed."""
    descriptor, thread_count, bits = plan.descriptor, _choose_thread_count(plan), plan.shape.bits
    buffer_sizes = get_buffer_sizes(descriptor, input_gradient is not None, auxiliary is not None)
    scratch_size = sum(buffer_sizes) + extra_scratch_size
    scratch = _allocate_scratch(thread_count, scratch_size)
    descriptors = [_describe_parameter(*pair) for pair in zip_longest(parameters, split_gradients)]
    color_count, scatter_add = 1, 0
    if input_gradient is not None:
        color_count = descriptor.color_count
        scatter_add = compile_kernel(staging.emit_scatter_kernel, bits, True)
    multiple = plan.shape.lanes if descriptor.in_channels > 32 else 1
    for color in range(color_count):
        split_count = ceil_div(descriptor.split_count - color, color_count)
        range_count, task_channels = _partition_channels(
            descriptor.in_channels, descriptor.in_chunk_size, multiple, split_count, thread_count
        )
        arguments = KernelArguments(
            plan.address,
            split_count * range_count,
            task_channels,
            scratch.data_ptr(),
            scratch_size,
            input.data_ptr(),
            output_gradient.data_ptr(),
            _get_address(auxiliary),
            _get_address(input_gradient),
            first_split=color,
            split_stride=color_count,
            scatter_add_kernel=scatter_add,
            horizontal_sum_kernel=compile_kernel(shuffles.emit_horizontal_sum_kernel, bits),
        )
        if not _run_tasks(kernel, thread_count, arguments, descriptors):
            return False
    return True


def _choose_thread_count(plan: Plan) -> int:
    return min(threads.get_max_threads(), 1 + plan.operation_count // _MIN_WORK_PER_THREAD)


@functools.lru_cache(maxsize=1024)
def _partition_channels(
    channels: int, chunk_size: int, multiple: int, tasks_per_range: int, thread_count: int
) -> tuple[int, int]:
    """Return the count and width of the channel ranges that balance the load. Each range restages data."""
    widths = {round_up(ceil_div(channels, count), multiple) for count in range(1, 4 * thread_count + 1)}

    def estimate_makespan(width: int) -> float:
        full_count, tail_width = divmod(channels, width)
        full_cost, tail_cost = (count + 2 * ceil_div(count, chunk_size) for count in (width, tail_width))
        max_cost = full_cost if full_count else tail_cost
        mean_load = tasks_per_range * (full_count * full_cost + tail_cost) / thread_count
        wave_count = ceil_div(tasks_per_range * max(full_count, 1), thread_count)
        # The last term favours small tasks, which let other threads compensate for a delayed one.
        return max(mean_load, wave_count * max_cost) + max_cost / 16

    width = min(sorted(widths, reverse=True), key=estimate_makespan)
    return ceil_div(channels, width), width


def _allocate_scratch(thread_count: int, vector_count: int) -> Tensor:
    return torch.empty(thread_count * vector_count * VECTOR_BYTES, dtype=torch.uint8, device="cpu")


def _get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _describe_parameter(parameter: Tensor, gradient: Tensor | None) -> ParameterDescriptor[int]:
    size = parameter.numel() if parameter.is_floating_point() else 0  # Size 0 skips the range check.
    return ParameterDescriptor(parameter.data_ptr(), size, _get_address(gradient))


def _run_tasks(
    kernel: int,
    thread_count: int,
    arguments: KernelArguments[int],
    parameters: list[ParameterDescriptor[int]],
) -> bool:
    thread_count = min(thread_count, arguments.task_count)
    state, *_ = threads.run_kernel(kernel, thread_count, SharedState(0, 0, 0), arguments, chain(*parameters))
    return not SharedState(*state).out_of_range
