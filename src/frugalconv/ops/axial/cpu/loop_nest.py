"""The loops over heads, lines and query positions, and the addressing of their staged operands.

Each vector lane holds one line, so the embedding table is broadcast and no shuffles are needed.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, Variable, emit_loop
from frugalconv.ops.cpu.structs import load_struct
from frugalconv.ops.window import ceil_div

T = TypeVar("T")

SUM_COUNT = 6  # The vectors that a task accumulates: two for each of the three logit terms.
# Offsets in a head's channels, in units of the query width. The value is two units wide.
QUERY, KEY, VALUE = 0, 1, 2


class KernelArguments(NamedTuple, Generic[T]):
    head_count: T
    width: T  # The number of query channels.
    length: T
    line_count: T
    span: T
    tasks_per_head: T
    scratch: T
    projected: T
    table: T
    factors: T  # Per head: the scales of the logit terms, or the gradients of their moments.
    output: T  # In the backward pass, the output gradient.
    sums: T
    projected_gradient: T
    table_gradient: T  # Partial sums per task and lane.


def get_scratch_sizes(arguments: KernelArguments[Any]) -> list[Any]:
    """Return the vector counts of a head's input, gradient and output, then of five rows over the window."""
    return [arguments.length * arguments.width * 4] * 3 + [arguments.span] * 5


class LoopNest:
    """Emits the loops that one thread runs. Staging buffers have the layout `[position][channel][lane]`."""

    def __init__(self, bits: int, unroll_count: int, counters: Value, arguments: Value) -> None:
        self.vector_type, self.unroll_count = simd.get_float_vector_type(bits), unroll_count
        self.arguments: KernelArguments[Value] = load_struct(KernelArguments, arguments)
        self.zero, self._next_task = simd.make_zero(self.vector_type), Pointer(counters, INDEX)
        sizes, thread = get_scratch_sizes(self.arguments), (self._next_task + 1).fetch_and_increment()
        scratch = Pointer(self.arguments.scratch, self.vector_type) + thread * sum(sizes[1:], sizes[0])
        buffers = accumulate(sizes[:-1], Pointer.__add__, initial=scratch)
        self.input, self.gradient, self.output, self.weights, self.weight_gradients, *self.terms = buffers
        self._channels = self.arguments.width * 4

    def emit_query_loop(self, uses_values: bool, backward: bool) -> Iterator[None]:
        """Loop over the query positions of all tasks. Without `uses_values`, stage only queries and keys."""
        arguments, lanes = self.arguments, self.vector_type.count
        block_count, split_count = ceil_div(arguments.line_count, lanes), arguments.tasks_per_head
        channel_count = arguments.width * (4 if uses_values else 2)
        for task in simd.emit_while(self._next_task.fetch_and_increment, arguments.head_count * split_count):
            self._task, self._head, split = task, task // split_count, task % split_count
            first_block = block_count * split // split_count
            for block in emit_loop(first_block, block_count * (split + 1) // split_count):
                self._first_line = block * lanes
                self._emit_copy(arguments.projected, self._head, self.input, channel_count, store=False)
                if backward:
                    for slot in emit_loop(0, arguments.length * self._channels):
                        self.gradient[slot] = 0
                    if uses_values:
                        self._emit_output_copy(store=False)
                for self._position in emit_loop(0, arguments.length):
                    start = simd.maximum(self._position - arguments.span // 2, 0)
                    self._window_start = simd.minimum(start, arguments.length - arguments.span)
                    yield
                if backward:
                    self._emit_copy(
                        arguments.projected_gradient, self._head, self.gradient, channel_count, store=True
                    )
                elif uses_values:
                    self._emit_output_copy(store=True)

    def _emit_output_copy(self, store: bool) -> None:
        width = self.arguments.width * 2
        for half in range(2):
            head = self.arguments.head_count * half + self._head
            self._emit_copy(self.arguments.output, head, self.output + width * half, width, store, width)

    def _emit_copy(
        self,
        tensor: Value,
        head: Value,
        buffer: Pointer,
        channel_count: Value,
        store: bool,
        head_channels: Value | None = None,
    ) -> None:
        """Load the first `channel_count` channels of `head` into `buffer`, or `store` them from it."""
        length, line_count = self.arguments.length, self.arguments.line_count
        first_channel = head * (self._channels if head_channels is None else head_channels)
        mask = simd.emit_lane_mask(self.vector_type, line_count - self._first_line)
        for channel in emit_loop(0, channel_count):
            for position in emit_loop(0, length):
                offset = ((first_channel + channel) * length + position) * line_count + self._first_line
                pointer = (Pointer(tensor, self.vector_type.element) + offset).bitcast(self.vector_type)
                if store:
                    pointer.store(mask, buffer[position * self._channels + channel])
                else:
                    buffer[position * self._channels + channel] = pointer.load(mask, self.zero)

    def emit_window_loop(self) -> Iterator[Value]:
        return emit_loop(0, self.arguments.span)

    def emit_channel_loop(self, width_multiple: int) -> Iterator[list[Value]]:
        """Loop over `width_multiple` times the query width, `unroll_count` channels per iteration."""
        for start in emit_loop(0, self.arguments.width * width_multiple, self.unroll_count):
            yield [start + offset for offset in range(self.unroll_count)]

    def make_accumulators(self, count: int) -> list[Variable]:
        return [Variable(self.zero) for _ in range(count)]

    def add_to_sums(self, accumulators: list[Variable]) -> None:
        for index, total in enumerate(accumulators):
            Pointer(self.arguments.sums, self.vector_type)[self._task * SUM_COUNT + index] += total.value

    def load_factors(self, count: int) -> list[Value]:
        factors = Pointer(self.arguments.factors, self.vector_type.element) + self._head * count
        return [simd.broadcast(factors[index], self.vector_type) for index in range(count)]

    def get_query_slot(self, buffer: Pointer, part: int, channel: Value) -> Pointer:
        """Return a pointer to a channel at the query position. `part` is an offset such as `KEY`."""
        return buffer + self._position * self._channels + self.arguments.width * part + channel

    def get_window_slot(self, buffer: Pointer, part: int, channel: Value, tap: Value) -> Pointer:
        return buffer + (self._window_start + tap) * self._channels + self.arguments.width * part + channel

    def _get_table_index(self, part: int, channel: Value, tap: Value) -> Value:
        """The table has the layout `[relative position][channel]`. Keys use the negated relative position."""
        offset, center = self._position - self._window_start - tap, self.arguments.span - 1
        row = center - offset if part == KEY else center + offset
        return row * self._channels + self.arguments.width * part + channel

    def load_embedding(self, part: int, channel: Value, tap: Value) -> Value:
        table = Pointer(self.arguments.table, self.vector_type.element)
        return simd.broadcast(table[self._get_table_index(part, channel, tap)], self.vector_type)

    def get_embedding_gradient_slot(self, part: int, channel: Value, tap: Value) -> Pointer:
        start = self._task * (self.arguments.span * 2 - 1) * self._channels
        table = Pointer(self.arguments.table_gradient, self.vector_type) + start
        return table + self._get_table_index(part, channel, tap)
