"""The backward kernel.

Saving each window's argmin or argmax tap would take a byte per input channel of every output, so it is
recomputed. For one input channel and a few output channels, a first pass over the tile computes the extrema,
and a second routes each gradient to the first tap that equals its extremum. Separate passes avoid a long
dependency chain.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce
from itertools import batched, product
from operator import add, or_
from typing import Any

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.loop_nest import ChannelBlock, LoopNest
from frugalconv.ops.cpu.plan import PlanDescriptor, TapConfig
from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, Variable, emit_if, emit_loop, select
from frugalconv.ops.cpu.staging import emit_fill
from frugalconv.ops.cpu.target import AVX512
from frugalconv.ops.tropical.cpu.register_tile import GAIN_INDEX, Cell, KernelConfig, Parameter, RegisterTile
from frugalconv.ops.tropical.form import Extreme

MaskedGradient = tuple[Value | None, Value]  # A mask of None selects all lanes.


def count_register_taps(taps: TapConfig) -> int:
    """Return how many of a window's weight gradients are accumulated in registers: all or none."""
    return taps.unroll_count if taps.unroll_count <= 9 else 0


def get_scratch_sizes(config: KernelConfig, plan: PlanDescriptor[Any], channels: Any) -> list[Any]:
    """Return the vector counts of the active positions, the extrema and each buffer of per-lane sums."""
    form, lanes = config.form, simd.get_float_vector_type(config.bits).count
    parameter_sizes = [channels * plan.tap_count] * len(form.extremes)
    if form.has_gains:
        parameter_sizes += [channels, channels]
    sum_sizes = [plan.out_chunk_size, *(size for size in parameter_sizes for _ in range(config.tile_columns))]
    extrema_size = plan.position_count * config.tile_columns * len(form.extremes[0])
    return [plan.position_count // 2 + 1, extrema_size, *(size + lanes for size in sum_sizes)]


def emit_backward_kernel(
    config: KernelConfig,
    routing_rows: int,
    needs_input_gradient: bool,
    needs_parameter_gradients: bool,
    state: Value,
    arguments: Value,
    parameters: Value,
) -> None:
    """The second pass's tile has `routing_rows` rows. The auxiliary tensor is the arg-extremum channel."""
    form = config.form
    nest = LoopNest(config.bits, config.mode, form.parameter_count, state, arguments, parameters)
    emitter = _BackwardEmitter(config, nest, routing_rows, needs_input_gradient, needs_parameter_gradients)
    for block in nest.emit_backward_loops(needs_input_gradient, has_auxiliary=form.reduction != "sum"):
        for out_index in emit_loop(0, block.out_count, config.tile_columns):
            emitter.extrema_tile.prefetch_weights(block, out_index)
            for channel in emit_loop(0, block.in_count):
                for weight_index in range(len(form.extremes)):
                    active_count = emitter.emit_extrema_pass(block, out_index, channel, weight_index)
                    emitter.emit_routing_pass(block, out_index, channel, weight_index, active_count)
            emitter.flush_lane_sums(block, out_index)
        if needs_parameter_gradients:
            with emit_if(block.in_start.equals(0)):
                emitter.emit_bias_gradient(block)


class _BackwardEmitter:
    """`out_index` and `channel` are the output and input channel, relative to the channel block."""

    def __init__(
        self,
        config: KernelConfig,
        nest: LoopNest,
        routing_rows: int,
        needs_input_gradient: bool,
        needs_parameter_gradients: bool,
    ) -> None:
        self.config, self.form, self.nest, self.plan = config, config.form, nest, nest.plan
        self.needs_input_gradient = needs_input_gradient
        self.extrema_tile = RegisterTile(config, nest)
        self.routing_tile = RegisterTile(config._replace(tile_rows=routing_rows), nest)
        self.weights, self.gains, self.bias = self.form.split_parameters(nest.parameters)

        max_channels = simd.minimum(self.plan.in_chunk_size, self.plan.in_per_group)
        sizes = get_scratch_sizes(config, self.plan, max_channels)
        positions, self._extrema, self._bias_sums, *buffers = map(nest.allocate_scratch, sizes)
        # A min or max over channels selects a given channel at few positions; only those are visited.
        self.active_positions = positions.bitcast(INDEX) if self.form.reduction != "sum" else None
        # Per-lane partial sums of the parameter gradients: [parameter][column] points to [channel][tap].
        self.lane_sums: list[tuple[Pointer, ...]] = []
        if needs_parameter_gradients:
            emit_fill(self._bias_sums, reduce(add, sizes[2:]), nest.zero)
            self.lane_sums = list(batched(buffers, config.tile_columns))

    def _get_extremum_pointer(self, position: Value, column: int, kind: Extreme) -> Pointer:
        kind_count = len(self.form.extremes[0])
        base = self._extrema + (position * self.config.tile_columns + column) * kind_count
        return base + GAIN_INDEX[kind] % kind_count

    def _get_output_slot(self, position: Value, out_index: Value) -> Value:
        return out_index * self.plan.out_plane_size + position

    def _is_arg_extremum(self, block: ChannelBlock, slot: Value, channel: Value) -> Value:
        return block.auxiliary[slot].equals((block.in_start + channel).to_float(self.nest.vector_type))

    def _mask_padding(self, upstream: Value, value: Value, fallback: Value) -> Value:
        """Return `value`, with `fallback` in the lanes where `upstream` is the sentinel."""
        if self.config.mode.uses_output_sentinel:
            return select(self.nest.is_sentinel(upstream), fallback, value)
        return value

    def emit_extrema_pass(
        self, block: ChannelBlock, out_index: Value, channel: Value, weight_index: int
    ) -> Value:
        """Store the extrema and the gain gradients. Return the number of active positions."""
        tile, kinds = self.extrema_tile, self.form.extremes[weight_index]
        channels = block.out_start + out_index, block.in_start + channel
        load_weights = partial(tile.load_weights, self.weights[weight_index], *channels)
        gain_sums = {}
        if self.gains and self.lane_sums:
            gain_sums = {key: Variable(tile.zero) for key in product(kinds, tile.columns)}
        plane, active_count = block.input + channel * self.plan.in_plane_size, Variable(simd.make_zero(INDEX))

        for position in emit_loop(0, self.plan.position_count, self.config.tile_rows):
            slots = {
                cell: self._get_output_slot(position + cell.row, out_index + cell.column)
                for cell in tile.cells
            }
            is_selected = (self._is_arg_extremum(block, slot, channel) for slot in slots.values())
            with emit_if(reduce(or_, is_selected).any()) if self.active_positions else nullcontext():
                windows = [
                    (plane + tile.load_window_offset(position + row)).emit_barrier() for row in tile.rows
                ]
                for (kind, cell), extremum in tile.emit_extrema(kinds, windows, load_weights).items():
                    self._get_extremum_pointer(position + cell.row, cell.column, kind)[0] = extremum
                    if gain_sums:
                        total, upstream = gain_sums[kind, cell.column], block.output[slots[cell]]
                        updated = simd.fma(upstream, extremum, total.value)
                        total.value = self._mask_padding(upstream, updated, total.value)
                if self.active_positions:
                    for row in tile.rows:
                        self.active_positions[active_count.value + row] = position + row
                active_count.value += self.config.tile_rows

        for (kind, column), total in gain_sums.items():
            self.lane_sums[len(self.weights) + GAIN_INDEX[kind]][column][channel] = total.value
        return active_count.value

    def emit_routing_pass(
        self, block: ChannelBlock, out_index: Value, channel: Value, weight_index: int, active_count: Value
    ) -> None:
        """Add each output gradient to the input and weight gradients of its arg-extremum tap."""
        tile, kinds = self.routing_tile, self.form.extremes[weight_index]
        channels = block.out_start + out_index, block.in_start + channel
        load_weights = partial(tile.load_weights, self.weights[weight_index], *channels)
        gains = {
            kind: tile.load_gains(self.gains[GAIN_INDEX[kind]], *channels) for kind in kinds if self.gains
        }
        buffers = self.lane_sums[weight_index] if self.lane_sums else ()
        weight_sums = lane_sums = [buffer + channel * tile.tap_count for buffer in buffers]
        if register_taps := count_register_taps(self.config.taps):  # LLVM promotes these to registers.
            weight_sums = [simd.alloca(self.nest.vector_type, register_taps) for _ in lane_sums]
        for sums, register in product(weight_sums, range(register_taps)):
            sums[register] = 0

        # The rows of a tile are far apart, to avoid store-to-load dependencies between their windows.
        plane_offset, row_stride = channel * self.plan.in_plane_size, active_count // len(tile.rows)
        for index in emit_loop(0, row_stride):
            positions = [index + row_stride * row for row in tile.rows]
            if self.active_positions:
                positions = [self.active_positions[position] for position in positions]
            offsets = [plane_offset + tile.load_window_offset(position) for position in positions]
            windows = [(block.input + offset).emit_barrier() for offset in offsets]
            targets = []
            if self.needs_input_gradient:
                targets = [(block.input_gradient + offset).emit_barrier() for offset in offsets]
            extrema, pending = {}, {}
            for kind, cell in product(kinds, tile.cells):
                slot = self._get_output_slot(positions[cell.row], out_index + cell.column)
                gradient = upstream = block.output[slot]
                if self.gains:
                    gradient = upstream * gains[kind][cell.column]
                if self.active_positions:
                    gradient = select(self._is_arg_extremum(block, slot, channel), gradient, 0)
                pending[kind, cell] = Variable(self._mask_padding(upstream, gradient, tile.zero))
                extrema[kind, cell] = self._get_extremum_pointer(positions[cell.row], cell.column, kind)[0]

            for tap in tile.emit_tap_loop(0, tile.tap_count - 1):
                accumulator = _GradientAccumulator(tile, targets, weight_sums, tap)
                for cell, input, weight in tile.load_tap_operands(windows, load_weights(tap), tap):
                    candidate = input + weight
                    gradients = [
                        self._route_gradient(input, candidate, extrema[kind, cell], pending[kind, cell])
                        for kind in kinds
                    ]
                    accumulator.add_gradients(cell, gradients)
            # The last tap needs no comparison: it receives all pending gradients.
            accumulator = _GradientAccumulator(tile, targets, weight_sums, tile.tap_count - 1)
            for cell in tile.cells:
                gradient = reduce(add, (pending[kind, cell].value for kind in kinds))
                accumulator.add_gradients(cell, [(None, gradient)])

        for buffer, sums in zip(lane_sums, weight_sums, strict=True):
            for register in range(register_taps):
                buffer[register] = sums[register]

    def flush_lane_sums(self, block: ChannelBlock, out_index: Value) -> None:
        for index, buffers in enumerate(self.lane_sums):
            width = self.extrema_tile.tap_count if index < len(self.weights) else 1
            for column, sums in enumerate(buffers):
                start = (block.out_start + out_index + column) * self.plan.in_per_group + block.in_start
                self._reduce_lanes(
                    self.nest.parameters[index], block, start * width, sums, block.in_count * width
                )

    def emit_bias_gradient(self, block: ChannelBlock) -> None:
        for out_index in emit_loop(0, block.out_count):
            total = Variable(self.nest.zero)
            for position in emit_loop(0, self.plan.position_count):
                upstream = block.output[self._get_output_slot(position, out_index)]
                total.value += self._mask_padding(upstream, upstream, self.nest.zero)
            self._bias_sums[out_index] = total.value
        self._reduce_lanes(self.bias, block, block.out_start, self._bias_sums, block.out_count)

    def _reduce_lanes(
        self, parameter: Parameter, block: ChannelBlock, start: Value, sums: Pointer, count: Value
    ) -> None:
        totals = self.nest.make_pointer(parameter.gradient) + block.split * parameter.size + start
        simd.emit_call(self.nest.arguments.horizontal_sum_kernel, totals.address, sums.address, count)

    def _route_gradient(
        self, input: Value, candidate: Value, extremum: Value, pending: Variable
    ) -> MaskedGradient:
        """Return `pending` where `candidate` is the extremum, and zero it there so later ties get none."""
        is_extremum = candidate.equals(extremum)
        if self.config.mode.nan_safe:
            is_nan = candidate.is_nan()
            if self.config.mode.neutral_padding:
                is_nan &= ~self.nest.is_sentinel(input)
            is_extremum |= is_nan
        gradient = pending.value
        pending.value = select(is_extremum, 0, gradient)
        return is_extremum, gradient


class _GradientAccumulator:
    """Accumulates one tap's input and weight gradients. Cells must be added in row-major order."""

    def __init__(
        self, tile: RegisterTile, targets: list[Pointer], weight_sums: list[Pointer], tap: int | Value
    ) -> None:
        self.tile = tile
        self.input_pointers = [tile.get_tap_pointer(target, tap) for target in targets]
        self.weight_pointers = [sums + tap for sums in weight_sums]
        self.weight_totals = [pointer[0] for pointer in self.weight_pointers]

    def add_gradients(self, cell: Cell, gradients: list[MaskedGradient]) -> None:
        tile, (row, column) = self.tile, cell
        if not AVX512:  # Only AVX-512 has masked additions.
            addends = (value if mask is None else select(mask, value, 0) for mask, value in gradients)
            gradients = [(None, reduce(add, addends))]

        def emit_sum(total: Value, emit_add: Callable[[Value, Value], Value]) -> Value:
            for mask, value in gradients:
                updated = emit_add(value, total)
                total = updated if mask is None else select(mask, updated, total)
            return simd.emit_barrier(total)

        # Mixing FMA (`tile.add`) and plain additions fills all four pipes. The assignment was benchmarked.
        in_registers = count_register_taps(tile.config.taps) > 1
        if self.input_pointers:  # Each row is stored before the next is loaded: padding rows alias a window.
            total = self.input_pointers[row][0] if column == 0 else self.input_total
            self.input_total: Value = emit_sum(total, tile.add if in_registers else add)
            if column == tile.columns[-1]:
                self.input_pointers[row][0] = self.input_total
        if self.weight_pointers:
            emit_add = add if in_registers and column > 0 else tile.add
            self.weight_totals[column] = emit_sum(self.weight_totals[column], emit_add)
            if row == tile.rows[-1]:
                self.weight_pointers[column][0] = self.weight_totals[column]
