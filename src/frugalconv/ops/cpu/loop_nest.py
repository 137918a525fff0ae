"""The outer loop nests of a windowed operator, forward and backward.

The loops claim tasks, stage their operands and scatter the results. An operator supplies the loop body: the
micro-kernel for one `ChannelBlock`. `launch.py` is the host side.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.plan import PlanDescriptor
from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, emit_call, emit_if, emit_loop, maximum, minimum
from frugalconv.ops.cpu.staging import RangeCheck, emit_fill, get_padding_sentinel
from frugalconv.ops.cpu.structs import load_struct
from frugalconv.ops.window import ceil_div

T = TypeVar("T")


class KernelMode(NamedTuple):
    nan_safe: bool  # If False, the kernel sets `out_of_range` and stops when a `RangeCheck` fails.
    neutral_padding: bool  # Padding is staged as the sentinel rather than as zero.

    @property
    def uses_output_sentinel(self) -> bool:
        """Whether lanes without an output hold the sentinel. A zero gradient times infinity would be NaN."""
        return self.nan_safe or self.neutral_padding


class SharedState(NamedTuple, Generic[T]):
    """The counters and the flag that all threads of one launch write."""

    next_task: T
    next_thread: T
    out_of_range: T


class KernelArguments(NamedTuple, Generic[T]):
    plan: T  # The address of the PlanDescriptor.
    task_count: T
    task_channels: T
    scratch: T
    scratch_size: T  # In vectors per thread.
    input: T
    output: T  # In the backward pass, the output gradient.
    # Backward pass only.
    auxiliary: T = 0  # type: ignore[assignment]  # An optional tensor with the layout of the output.
    input_gradient: T = 0  # type: ignore[assignment]
    first_split: T = 0  # type: ignore[assignment]
    split_stride: T = 0  # type: ignore[assignment]
    scatter_add_kernel: T = 0  # type: ignore[assignment]
    horizontal_sum_kernel: T = 0  # type: ignore[assignment]


class ParameterDescriptor(NamedTuple, Generic[T]):
    """A dense parameter tensor, which kernels read in place."""

    address: T
    size: T
    gradient: T  # The address of a contiguous tensor of shape (split_count, size).


class ChannelBlock(NamedTuple):
    """The staged channels of one group. Each pointer is to the first channel."""

    input: Pointer
    input_gradient: Pointer
    in_start: Value  # Relative to the group, as the parameters are indexed.
    in_count: Value
    output: Pointer
    auxiliary: Pointer
    out_start: Value
    out_count: Value
    split: Value


def get_buffer_sizes(plan: PlanDescriptor[Any], has_input_gradient: bool, has_auxiliary: bool) -> list[Any]:
    """Return the vector counts of the input, output, input-gradient and auxiliary staging buffers."""
    in_size = plan.in_chunk_size * plan.in_plane_size + 1  # With the dummy slot.
    out_size = plan.out_chunk_size * plan.out_plane_size + 1
    return [in_size, out_size, in_size if has_input_gradient else 0, out_size if has_auxiliary else 0]


class LoopNest:
    """Emits the loops that one thread runs."""

    def __init__(
        self,
        bits: int,
        mode: KernelMode,
        parameter_count: int,
        state: Value,
        arguments: Value,
        parameters: Value,
    ) -> None:
        self.vector_type, self.mode = simd.get_float_vector_type(bits), mode
        self.zero = simd.make_zero(self.vector_type)
        self.arguments: KernelArguments[Value] = load_struct(KernelArguments, arguments)
        self.plan: PlanDescriptor[Value] = load_struct(PlanDescriptor, self.arguments.plan)
        self.parameters: list[ParameterDescriptor[Value]] = [
            load_struct(ParameterDescriptor, parameters, index) for index in range(parameter_count)
        ]
        self._state = SharedState(*(Pointer(state, INDEX) + field for field in range(3)))
        thread = self._state.next_thread.fetch_and_increment()
        scratch = Pointer(self.arguments.scratch, self.vector_type)
        self._scratch = scratch + thread * self.arguments.scratch_size
        # A NaN-safe kernel writes the flag to a dummy location.
        self._out_of_range = simd.alloca(INDEX) if mode.nan_safe else self._state.out_of_range

    def allocate_scratch(self, vector_count: Value | int) -> Pointer:
        buffer, self._scratch = self._scratch, self._scratch + vector_count
        return buffer

    def make_pointer(self, address: Value) -> Pointer:
        """Return a pointer to the scalar elements at `address`."""
        return Pointer(address, self.vector_type.element)

    def is_sentinel(self, staged: Value) -> Value:
        return staged.bitcast_to_int().equals(get_padding_sentinel(self.vector_type).bitcast_to_int())

    def emit_forward_loops(self, use_auxiliary: bool) -> Iterator[ChannelBlock]:
        """A task is a tile block and a range of output channels. `use_auxiliary` outputs that buffer."""
        plan = self.plan
        self._allocate_buffers(has_input_gradient=False, has_auxiliary=use_auxiliary)
        result = self._auxiliary if use_auxiliary else self._output
        for tile_block, task_start, task_stop in self._emit_task_loop(plan.out_channels):
            self._emit_input_padding()
            for out_start in emit_loop(task_start, task_stop, plan.out_chunk_size):
                out_stop = minimum(out_start + plan.out_chunk_size, task_stop)
                in_range = _map_channel_range(out_start, out_stop, plan.out_per_group, plan.in_per_group)
                yield from self._emit_input_loops(tile_block, *in_range, out_start, out_stop, tile_block)
                chunk = self.arguments.output, out_start, out_stop - out_start, result.address
                emit_call(plan.scatter_kernel, plan.output_descriptor, tile_block, *chunk)

    def emit_backward_loops(self, has_input_gradient: bool, has_auxiliary: bool) -> Iterator[ChannelBlock]:
        """A task is a split of the tile blocks and a range of input channels."""
        plan, arguments = self.plan, self.arguments
        self._allocate_buffers(has_input_gradient, has_auxiliary)
        gathers = [(arguments.output, self._output)]
        if has_auxiliary:
            gathers.append((arguments.auxiliary, self._auxiliary))
        use_sentinel, chunk_size = self.mode.uses_output_sentinel, plan.out_chunk_size
        padding = get_padding_sentinel(self.vector_type) if use_sentinel else self.zero
        flags = int(use_sentinel), simd.alloca(INDEX).address  # The range check's result is ignored.
        for index, task_start, task_stop in self._emit_task_loop(plan.in_channels):
            split = arguments.first_split + index * arguments.split_stride
            start, stop = _map_channel_range(task_start, task_stop, plan.in_per_group, plan.out_per_group)
            first_block = split * plan.tile_block_count // plan.split_count
            for tile_block in emit_loop(first_block, (split + 1) * plan.tile_block_count // plan.split_count):
                self._emit_input_padding()
                for _, buffer in gathers:
                    emit_fill(buffer, chunk_size * plan.out_plane_size, padding)
                # Chunks are aligned to `chunk_size`, so the summation order is independent of the task size.
                for chunk_start in emit_loop(start - start % chunk_size, stop, chunk_size):
                    out_start, out_stop = maximum(chunk_start, start), minimum(chunk_start + chunk_size, stop)
                    for tensor, buffer in gathers:
                        chunk = tensor, out_start, out_stop - out_start, buffer.address
                        emit_call(plan.gather_kernel, plan.output_descriptor, tile_block, *chunk, *flags)
                    in_range = _map_channel_range(out_start, out_stop, plan.out_per_group, plan.in_per_group)
                    in_range = maximum(in_range[0], task_start), minimum(in_range[1], task_stop)
                    yield from self._emit_input_loops(tile_block, *in_range, out_start, out_stop, split)

    def _allocate_buffers(self, has_input_gradient: bool, has_auxiliary: bool) -> None:
        sizes = get_buffer_sizes(self.plan, has_input_gradient, has_auxiliary)
        buffers = [self.allocate_scratch(size) + 1 for size in sizes]
        self._input, self._output, self._input_gradient, self._auxiliary = buffers
        self._has_input_gradient = has_input_gradient

    def _emit_task_loop(self, channels: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each task's outer index and channel range. A task range-checks a slice of each parameter."""
        task_count, task_channels = self.arguments.task_count, self.arguments.task_channels
        range_count = ceil_div(channels, task_channels)
        for task in simd.emit_while(self._state.next_task.fetch_and_increment, task_count):
            range_check = RangeCheck(self.vector_type)
            for parameter in self.parameters:
                start, stop = (parameter.size * index // task_count for index in (task, task + 1))
                range_check.accumulate_array(self.make_pointer(parameter.address) + start, stop - start)
            range_check.store_flag(self._out_of_range)
            start = task % range_count * task_channels
            with emit_if(self._state.out_of_range[0].equals(0)):
                yield task // range_count, start, minimum(start + task_channels, channels)

    def _emit_input_padding(self) -> None:
        """Fill the input buffer once per tile block: padding is in the same slots for every channel."""
        padding = get_padding_sentinel(self.vector_type) if self.mode.neutral_padding else self.zero
        emit_fill(self._input, self.plan.in_chunk_size * self.plan.in_plane_size, padding)

    def _emit_input_loops(
        self,
        tile_block: Value,
        in_start: Value,
        in_stop: Value,
        out_start: Value,
        out_stop: Value,
        split: Value,
    ) -> Iterator[ChannelBlock]:
        """Emit the loops over chunks of input channels, and over the groups in each chunk."""
        plan, arguments = self.plan, self.arguments
        for start in emit_loop(in_start, in_stop, plan.in_chunk_size):
            stop = minimum(start + plan.in_chunk_size, in_stop)
            chunk = arguments.input, start, stop - start, self._input.address
            flags = int(self.mode.neutral_padding), self._out_of_range.address
            emit_call(plan.gather_kernel, plan.input_descriptor, tile_block, *chunk, *flags)
            if self._has_input_gradient:
                emit_fill(self._input_gradient, (stop - start) * plan.in_plane_size, self.zero)

            for group in emit_loop(start // plan.in_per_group, (stop - 1) // plan.in_per_group + 1):
                in_channel = maximum(start, group * plan.in_per_group)
                out_channel = maximum(out_start, group * plan.out_per_group)
                in_offset = (in_channel - start) * plan.in_plane_size
                out_offset = (out_channel - out_start) * plan.out_plane_size
                yield ChannelBlock(
                    input=self._input + in_offset,
                    input_gradient=self._input_gradient + in_offset,
                    in_start=in_channel - group * plan.in_per_group,
                    in_count=minimum(stop, (group + 1) * plan.in_per_group) - in_channel,
                    output=self._output + out_offset,
                    auxiliary=self._auxiliary + out_offset,
                    out_start=out_channel,
                    out_count=minimum(out_stop, (group + 1) * plan.out_per_group) - out_channel,
                    split=split,
                )

            if self._has_input_gradient:
                chunk = arguments.input_gradient, start, stop - start, self._input_gradient.address
                emit_call(arguments.scatter_add_kernel, plan.input_descriptor, tile_block, *chunk)


def _map_channel_range(
    start: Value, stop: Value, group_size: Value, other_size: Value
) -> tuple[Value, Value]:
    """Map input channels `[start, stop)` to the output channels of their groups, or the reverse."""
    return start // group_size * other_size, ((stop - 1) // group_size + 1) * other_size
