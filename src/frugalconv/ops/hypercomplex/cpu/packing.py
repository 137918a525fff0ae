"""Packs blocks of the GEMM operands into scratch memory, as the scheme's linear forms of their components."""

from collections.abc import Callable, Iterator, Sequence

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.prefetch import PrefetchQueue
from frugalconv.ops.cpu.shuffles import emit_transpose
from frugalconv.ops.cpu.simd import Pointer, Value, Variable, emit_if, emit_loop
from frugalconv.ops.cpu.structs import load_struct
from frugalconv.ops.hypercomplex.algebra import LinearForm
from frugalconv.ops.hypercomplex.cpu.config import (
    TILE_VECTORS,
    Block,
    KernelArguments,
    KernelConfig,
    PlanDescriptor,
)
from frugalconv.ops.hypercomplex.cpu.operands import MatrixLayout, RowLocation, make_row_locator
from frugalconv.ops.window import ceil_div

type _Destination = Callable[[int, Value], Pointer]  # Maps a form's index and a channel to packed memory.


def emit_linear_forms(forms: Sequence[LinearForm], terms: Sequence[Value]) -> list[Value]:
    """Sum `terms` pairwise with each form's signs. LLVM's CSE turns that into a fast Hadamard transform."""

    def emit_signed_sum(signed_terms: list[tuple[int, Value]]) -> tuple[int, Value]:
        if len(signed_terms) == 1:
            return signed_terms[0]
        half = len(signed_terms) // 2
        left_sign, left = emit_signed_sum(signed_terms[:half])
        right_sign, right = emit_signed_sum(signed_terms[half:])
        return left_sign, left + right if left_sign == right_sign else left - right

    sums = (emit_signed_sum([pair for pair in zip(form, terms, strict=True) if pair[0]]) for form in forms)
    return [value if sign > 0 else value * -1 for sign, value in sums]


class Packer:
    """While it packs one block, it queues the next block's addresses for prefetching."""

    def __init__(
        self,
        config: KernelConfig,
        plan: PlanDescriptor[Value],
        arguments: KernelArguments[Value],
        scratch: Pointer,
    ) -> None:
        self.config, self.plan, self.arguments = config, plan, arguments
        self.vector_type, self.lanes, self.queue = scratch.type, config.lanes, PrefetchQueue()
        self.components = range(config.component_count)
        self.left_layout, self.right_layout = (
            load_struct(MatrixLayout, plan.operands, side) for side in (0, 1)
        )
        _, transpose_size, left_size = config.scratch_sizes
        self.transposed = scratch
        self.packed_left = (scratch + transpose_size).bitcast(self.vector_type.element)
        self.packed_right = scratch + (transpose_size + left_size)

    def make_pointer(self, address: Value) -> Pointer:
        return Pointer(address, self.vector_type.element)

    def emit_vector_loop(self, count: Value) -> Iterator[tuple[Value, Value | None]]:
        """Yield the offset of each vector of `count` elements, with a mask for a partial last vector."""
        tail_start = count & -self.lanes
        for offset in emit_loop(0, tail_start, self.lanes):
            yield offset, None
        with emit_if(tail_start < count):
            yield tail_start, simd.emit_lane_mask(self.vector_type, count - tail_start)

    def load(self, source: Pointer, mask: Value | None) -> Value:
        return source.bitcast(self.vector_type).load(mask, simd.make_zero(self.vector_type))

    def get_left_pointer(self, form: Value | int, row: Value | int, index: Value) -> Pointer:
        height, stride = self.config.panel_height, self.config.left_row_stride
        row_stride, depth_stride = (1, height) if self.config.left_transposed else (stride, 1)
        return self.packed_left + form * (height * stride) + row * row_stride + index * depth_stride

    def get_right_pointer(self, depth: Block, panel: Value, form: Value | int, index: Value) -> Pointer:
        """The depth is padded by 1, to avoid cache set conflicts between the forms."""
        matrix_index = panel * len(self.config.right_forms) + form
        return self.packed_right + (matrix_index * (depth.length + 1) + index) * TILE_VECTORS

    def _make_left_destination(self, row: Value | int, index: Value) -> _Destination:
        """Channels are contiguous, whether they are the rows or the depth."""
        return lambda form, channel: self.get_left_pointer(form, row, index) + channel

    def _make_right_destination(self, depth: Block, first_panel: Value | int, index: Value) -> _Destination:
        width = self.config.panel_width
        return lambda form, column: (
            self.get_right_pointer(depth, column // width + first_panel, form, index)
            + column % width // self.lanes
        )

    def _pack_row(
        self,
        is_left: bool,
        location: RowLocation,
        first_channel: Value,
        channel_count: Value,
        prefetch_distance: Value | int,
        destination: _Destination,
    ) -> None:
        if is_left:
            address, layout, forms = self.arguments.left, self.left_layout, self.config.left_forms
        else:
            address, layout, forms = self.arguments.right, self.right_layout, self.config.right_forms
        base, stride = self.make_pointer(address) + location.offset + first_channel, layout.component_stride
        source = self.make_pointer(simd.select(location.in_bounds, base.address, self.plan.zeros))
        source_stride = simd.select(location.in_bounds, stride, 0)
        for channel, mask in self.emit_vector_loop(channel_count):
            self.queue.emit_enqueue(
                [base + prefetch_distance + channel + stride * index for index in self.components]
            )
            components = [
                self.load(source + channel + source_stride * index, mask) for index in self.components
            ]
            for form, value in enumerate(emit_linear_forms(forms, components)):
                destination(form, channel).bitcast(self.vector_type)[0] = value

    def pack_left(self, first_row: Value, rows: Block, depth: Block) -> Value:
        """Pack one panel of the left operand. Return whether any of it is in bounds."""
        height = self.config.panel_height
        if self.config.left_transposed:
            row_count = simd.minimum(rows.max_index + 1 - first_row, height)
            for index in emit_loop(0, depth.size):
                location = make_row_locator(self.left_layout, depth.start + index)(depth.first_tap)
                destination = self._make_left_destination(0, index)
                self._pack_row(True, location, first_row, row_count, 2 * height - 1, destination)
            return simd.broadcast(1, simd.BOOL)
        any_in_bounds = Variable(simd.make_zero(simd.BOOL))
        for row in emit_loop(0, height):
            locate_row, locate_next = (
                make_row_locator(self.left_layout, simd.minimum(first_row + row + offset, rows.max_index))
                for offset in (0, height)
            )
            for tap in emit_loop(0, depth.tap_count):
                location = locate_row(depth.first_tap + tap)
                destination = self._make_left_destination(row, tap * depth.size)
                distance = locate_next(depth.first_tap + tap).offset - location.offset
                self._pack_row(True, location, depth.start, depth.size, distance, destination)
                any_in_bounds.value |= location.in_bounds
        return any_in_bounds.value

    def pack_right(self, depth: Block, columns: Block) -> None:
        """Pack all panels of the right operand. At most one of `depth` and `columns` has several taps."""
        panels_per_tap = ceil_div(columns.size, self.config.panel_width)
        for depth_tap in emit_loop(0, depth.tap_count):
            if self.config.right_transposed:
                self._pack_right_transposed(depth, depth_tap, columns)
                continue
            for index in emit_loop(0, depth.size):
                locate_row, locate_next = (
                    make_row_locator(
                        self.right_layout, simd.minimum(depth.start + index + offset, depth.max_index)
                    )
                    for offset in (0, depth.size)
                )
                for column_tap in emit_loop(0, columns.tap_count):
                    tap = depth.first_tap + depth_tap + columns.first_tap + column_tap
                    location, first_panel = locate_row(tap), column_tap * panels_per_tap
                    destination = self._make_right_destination(
                        depth, first_panel, depth_tap * depth.size + index
                    )
                    distance = locate_next(tap).offset - location.offset
                    self._pack_row(False, location, columns.start, columns.size, distance, destination)

    def _pack_right_transposed(self, depth: Block, tap: Value, columns: Block) -> None:
        """Only weights are transposed, so the rows have a constant stride and are never padding."""
        layout, lanes = self.right_layout, self.lanes
        for column in emit_loop(0, columns.size, lanes):
            base = self.make_pointer(self.arguments.right)
            base += make_row_locator(layout, columns.start + column)(depth.first_tap + tap).offset
            last_row = simd.minimum(columns.size - column, lanes) - 1
            for index, mask in self.emit_vector_loop(depth.size):
                for component in emit_loop(0, len(self.components)):
                    origin = base + depth.start + index + component * layout.component_stride
                    rows = [
                        origin + simd.minimum(last_row, row) * layout.position_stride for row in range(lanes)
                    ]
                    self.queue.emit_enqueue([row + depth.length for row in rows])
                    for offset, value in enumerate(emit_transpose([self.load(row, mask) for row in rows])):
                        self.transposed[component * lanes + offset] = value
                for lane in emit_loop(0, simd.minimum(depth.size - index, lanes)):
                    destination = self._make_right_destination(depth, 0, tap * depth.size + index + lane)
                    components = [self.transposed[lane + component * lanes] for component in self.components]
                    for form, value in enumerate(emit_linear_forms(self.config.right_forms, components)):
                        destination(form, column)[0] = value
