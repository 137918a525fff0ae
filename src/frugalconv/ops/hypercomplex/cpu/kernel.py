"""A GEMM of hypercomplex matrices, computed as the real products of a multiplication scheme.

    result[row, column] = the sum over depth of left[row, depth] * right[depth, column]

Like other GEMMs, it packs blocks of its operands into cache. The scheme's sums of components are fused into
the packing, and its sums of products into the epilogue, so neither needs an intermediate tensor.
"""

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.prefetch import CACHE_LINE_BYTES
from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, Variable, emit_if, emit_loop
from frugalconv.ops.cpu.structs import load_struct
from frugalconv.ops.hypercomplex.cpu.config import (
    TILE_ROWS,
    TILE_VECTORS,
    Block,
    Blocking,
    KernelArguments,
    KernelConfig,
    PlanDescriptor,
    count_blocks,
)
from frugalconv.ops.hypercomplex.cpu.operands import MatrixLayout, make_row_locator
from frugalconv.ops.hypercomplex.cpu.packing import Packer, emit_linear_forms
from frugalconv.ops.window import ceil_div


class _MacroKernel:
    """Emits one thread's loops over the panels and register tiles of a block."""

    def __init__(
        self,
        config: KernelConfig,
        plan: PlanDescriptor[Value],
        arguments: KernelArguments[Value],
        thread: Value,
    ) -> None:
        self.config, self.plan, self.arguments = config, plan, arguments
        self.vector_type = simd.get_float_vector_type(config.bits)
        self.result_layout = load_struct(MatrixLayout, plan.operands, 2)
        # The real products of one tile: [product][row][vector].
        self.products = Pointer(arguments.scratch, self.vector_type) + thread * plan.scratch_size
        self.packer = Packer(config, plan, arguments, self.products + config.scratch_sizes[0])
        self.row_addresses = simd.alloca(INDEX, TILE_ROWS)  # Of the current tile, in the result.

    def emit_block(self, result: Pointer, rows: Block, depth: Block, columns: Block, is_first: Value) -> None:
        """Accumulate the product of one block into `result`. `is_first` marks the first depth block."""
        self.packer.pack_right(depth, columns)
        for row in emit_loop(0, rows.size, self.config.panel_height):
            any_in_bounds = self.packer.pack_left(rows.start + row, rows, depth)
            with emit_if(any_in_bounds | is_first):  # A panel of padding adds zero.
                row_count = simd.minimum(rows.size - row, self.config.panel_height)
                self._emit_panel(result, rows.start + row, row_count, depth, columns, is_first)

    def _emit_panel(
        self,
        result: Pointer,
        first_row: Value,
        row_count: Value,
        depth: Block,
        columns: Block,
        is_first: Value,
    ) -> None:
        width = self.config.panel_width
        panels_per_tap = ceil_div(columns.size, width)
        for panel in emit_loop(0, columns.tap_count * panels_per_tap):
            tap, offset = columns.first_tap + panel // panels_per_tap, panel % panels_per_tap * width
            column, column_count = columns.start + offset, simd.minimum(columns.size - offset, width)
            for row in emit_loop(0, row_count, TILE_ROWS):
                tile_rows = simd.minimum(row_count - row, TILE_ROWS)
                self._emit_row_addresses(result + column, first_row + row, tile_rows, tap)
                for vector_count in range(1, TILE_VECTORS + 1):
                    with emit_if(ceil_div(column_count, self.config.lanes).equals(vector_count)):
                        self._emit_micro_kernel(depth, row, panel, vector_count)
                self._emit_epilogue(tile_rows, column, column_count, is_first)

    def _emit_row_addresses(self, result: Pointer, first_row: Value, row_count: Value, tap: Value) -> None:
        """Store the addresses of a tile's rows in `result`, and queue those rows for prefetching."""
        layout = self.result_layout
        lines = range(0, self.config.panel_width + 1, 8 * CACHE_LINE_BYTES // self.config.bits)
        for row in emit_loop(0, row_count):
            target = result + make_row_locator(layout, first_row + row)(tap).offset
            self.row_addresses[row] = target.address
            components = [target + layout.component_stride * index for index in self.packer.components]
            self.packer.queue.emit_enqueue([component + line for component in components for line in lines])

    def _emit_micro_kernel(self, depth: Block, first_row: Value, panel: Value, vector_count: int) -> None:
        """Compute each real product of a tile in registers, and store it in `products`."""
        packer, zero, vectors = self.packer, simd.make_zero(self.vector_type), range(vector_count)
        for product in emit_loop(0, len(self.config.result_forms)):
            left_form, right_form = (
                Pointer(self.plan.form_indices, INDEX)[product * 2 + side] for side in range(2)
            )
            totals = [[Variable(zero) for _ in vectors] for _ in range(TILE_ROWS)]
            for index in packer.queue.emit_loop(depth.length):
                right_row = [
                    packer.get_right_pointer(depth, panel, right_form, index)[vector] for vector in vectors
                ]
                for row, row_totals in enumerate(totals):
                    element = packer.get_left_pointer(left_form, first_row + row, index)[0]
                    left = simd.broadcast(element, self.vector_type)
                    for total, right in zip(row_totals, right_row, strict=True):
                        total.value = simd.fma(left, right, total.value)
            scale = packer.make_pointer(self.arguments.scales)[product]
            for row, row_totals in enumerate(totals):
                for vector, total in enumerate(row_totals):
                    self.products[(product * TILE_ROWS + row) * TILE_VECTORS + vector] = total.value * scale

    def _emit_epilogue(self, row_count: Value, column: Value, column_count: Value, is_first: Value) -> None:
        """Sum the products into components, and add those to the result, or to the bias if `is_first`."""
        packer, arguments, stride = self.packer, self.arguments, self.result_layout.component_stride
        forms = list(zip(*self.config.result_forms, strict=True))
        bias = packer.make_pointer(arguments.bias) + column
        addend_stride = simd.select(is_first, arguments.bias_component_stride, stride)
        for row in emit_loop(0, row_count):
            target = packer.make_pointer(self.row_addresses[row])
            addend = packer.make_pointer(simd.select(is_first, bias.address, target.address))
            for offset, mask in packer.emit_vector_loop(column_count):
                products = self.products + row * TILE_VECTORS + offset // self.config.lanes
                terms = [products[product * TILE_ROWS * TILE_VECTORS] for product in range(len(forms[0]))]
                # All loads precede the stores: a load stalls on an earlier store to the same cache line.
                addends = [
                    packer.load(addend + offset + addend_stride * index, mask) for index in packer.components
                ]
                for component, value in enumerate(emit_linear_forms(forms, terms)):
                    if self.config.has_gains:
                        gains = packer.make_pointer(arguments.gains)
                        gains += arguments.bias_component_stride * component
                        value *= packer.load(gains + column + offset, mask)
                    pointer = (target + offset + stride * component).bitcast(self.vector_type)
                    pointer.store(mask, value + addends[component])


def emit_gemm_kernel(config: KernelConfig, plan_address: Value, arguments_address: Value) -> None:
    """A task is one block of rows, one block of columns and one split of the depth."""
    plan = load_struct(PlanDescriptor, plan_address)
    arguments = load_struct(KernelArguments, arguments_address)
    next_task, next_thread = (Pointer(arguments_address, INDEX) + field for field in range(2))
    macro_kernel = _MacroKernel(config, plan, arguments, next_thread.fetch_and_increment())
    rows, depth, columns = (load_struct(Blocking, plan.blockings, index) for index in range(3))
    for counter in simd.emit_while(next_task.fetch_and_increment, plan.task_count):
        task = counter * plan.task_stride % plan.task_count
        column_block, row_task = Block(columns, task % count_blocks(columns)), task // count_blocks(columns)
        row_block, split = Block(rows, row_task % count_blocks(rows)), row_task // count_blocks(rows)
        result = macro_kernel.packer.make_pointer(arguments.result) + split * plan.split_stride
        start = split * plan.blocks_per_split
        for index in emit_loop(start, simd.minimum(start + plan.blocks_per_split, count_blocks(depth))):
            macro_kernel.emit_block(result, row_block, Block(depth, index), column_block, index.equals(start))
