"""The adder convolution: its forward micro-kernel, and the kernel for its input gradient."""

from itertools import product

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.loop_nest import ChannelBlock, KernelMode, LoopNest
from frugalconv.ops.cpu.simd import Pointer, Value, Variable, emit_barrier, emit_if, emit_loop, select
from frugalconv.ops.tropical.cpu.register_tile import Cell, KernelConfig, RegisterTile


class AdderMode(KernelMode):
    """L1 distances propagate NaN and infinities natively, so one kernel without sentinels suffices."""

    @property
    def uses_output_sentinel(self) -> bool:
        return False


def emit_l1_distances(
    tile: RegisterTile,
    windows: list[Pointer],
    out_channel: Value,
    channel: Value,
    totals: dict[Cell, Variable],
) -> None:
    """Subtract from `totals` the L1 distance between each window and its weights, for one input channel."""
    for tap in tile.emit_tap_loop(0, tile.tap_count):
        weights = tile.load_weights(tile.nest.parameters[0], out_channel, channel, tap)
        for cell, input, weight in tile.load_tap_operands(windows, weights, tap):
            totals[cell].value = emit_barrier(tile.subtract(totals[cell].value, simd.fabs(input - weight)))


def emit_adder_input_gradient_kernel(
    config: KernelConfig, state: Value, arguments: Value, parameters: Value
) -> None:
    """The register tile's columns are (input channel, tap) pairs; it reduces over output channels."""
    nest = LoopNest(config.bits, config.mode, 1, state, arguments, parameters)
    tile = RegisterTile(config, nest)
    for block in nest.emit_backward_loops(has_input_gradient=True, has_auxiliary=False):
        for position in emit_loop(0, nest.plan.position_count, config.tile_rows):
            for first_pair in emit_loop(0, block.in_count * tile.tap_count, config.tile_columns):
                _emit_micro_kernel(tile, block, position, first_pair)


def _emit_micro_kernel(tile: RegisterTile, block: ChannelBlock, position: Value, first_pair: Value) -> None:
    plan, weight, last_pair = tile.plan, tile.nest.parameters[0], block.in_count * tile.tap_count - 1
    pair_indices = [simd.minimum(first_pair + column, last_pair) for column in tile.columns]
    pairs = [(index // tile.tap_count, index % tile.tap_count) for index in pair_indices]

    def get_slot_pointer(buffer: Pointer, row: int, column: int) -> Pointer:
        channel, tap = pairs[column]
        window = buffer + channel * plan.in_plane_size + tile.load_window_offset(position + row)
        return tile.get_tap_pointer(window, tap)

    inputs = {cell: get_slot_pointer(block.input, *cell)[0] for cell in tile.cells}
    totals = {cell: Variable(tile.zero) for cell in tile.cells}
    for out_index in emit_loop(0, block.out_count):
        weights = [
            tile.load_weights(weight, block.out_start + out_index, block.in_start + channel, tap)[0]
            for channel, tap in pairs
        ]
        upstream = [block.output[out_index * plan.out_plane_size + position + row] for row in tile.rows]
        for cell in tile.cells:
            slope = tile.subtract(weights[cell.column], inputs[cell])
            slope = select(slope > 1, 1, slope)  # Unlike `clamp`, this propagates NaN, at the same cost.
            slope = select(slope < -1, -1, slope)
            totals[cell].value = simd.fma(upstream[cell.row], slope, totals[cell].value)
    for column, row in product(tile.columns, tile.rows):
        with emit_if(first_pair + column <= last_pair):
            get_slot_pointer(block.input_gradient, row, column)[0] += totals[Cell(row, column)].value
