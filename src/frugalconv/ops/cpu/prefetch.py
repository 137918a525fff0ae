"""Software prefetching, interleaved with arithmetic. A burst of prefetches would stall as loads do."""

from collections.abc import Iterator, Sequence

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, Variable, emit_if, emit_loop

CACHE_LINE_BYTES = 64
_CAPACITY = 8192  # When the queue is full, new addresses overwrite the last ones.


class PrefetchQueue:
    def __init__(self) -> None:
        self._addresses = simd.alloca(INDEX, _CAPACITY)
        self._head, self._tail = Variable(simd.make_zero(INDEX)), Variable(simd.make_zero(INDEX))

    def emit_enqueue(self, pointers: Sequence[Pointer]) -> None:
        tail = simd.minimum(self._tail.value, _CAPACITY - len(pointers))
        for index, pointer in enumerate(pointers):
            self._addresses[tail + index] = pointer.address
        self._tail.value = tail + len(pointers)

    def emit_loop(self, stop: Value) -> Iterator[Value]:
        """Emit a loop to `stop` that prefetches one queued address per iteration. Emits the body twice."""
        head = self._head.value
        prefetch_count = simd.maximum(simd.minimum(self._tail.value - head, stop), 0)
        self._head.value = head + prefetch_count
        with emit_if(self._head.value >= self._tail.value):
            self._head.value = self._tail.value = simd.make_zero(INDEX)
        for index in emit_loop(0, prefetch_count):
            Pointer(self._addresses[head + index], INDEX).prefetch()
            yield index
        yield from emit_loop(prefetch_count, stop)
