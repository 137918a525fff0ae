"""The forward kernel."""

from functools import partial

from frugalconv.ops.cpu.loop_nest import ChannelBlock, LoopNest
from frugalconv.ops.cpu.simd import Pointer, Value, Variable, emit_barrier, emit_loop, select
from frugalconv.ops.tropical.cpu.adder import emit_l1_distances
from frugalconv.ops.tropical.cpu.int16 import Int16RegisterTile
from frugalconv.ops.tropical.cpu.register_tile import GAIN_INDEX, Cell, KernelConfig, RegisterTile


def emit_forward_kernel(
    config: KernelConfig, return_indices: bool, state: Value, arguments: Value, parameters: Value
) -> None:
    """With `return_indices`, the output is the argmin or argmax of the reduction over input channels."""
    nest = LoopNest(config.bits, config.mode, config.form.parameter_count, state, arguments, parameters)
    tile = Int16RegisterTile(config, nest) if config.int16 else RegisterTile(config, nest)
    for block in nest.emit_forward_loops(use_auxiliary=return_indices):
        tile.pack_input(block)
        for out_index in emit_loop(0, block.out_count, config.tile_columns):
            if not config.int16:
                tile.prefetch_weights(block, out_index)
            for position in emit_loop(0, nest.plan.position_count, config.tile_rows):
                _emit_micro_kernel(tile, block, position, out_index, return_indices)


def _emit_micro_kernel(
    tile: RegisterTile, block: ChannelBlock, position: Value, out_index: Value, return_indices: bool
) -> None:
    """Reduce one register tile over the input channels of `block`."""
    form, plan = tile.config.form, tile.plan
    weights, gains, _ = form.split_parameters(tile.nest.parameters)
    slots = {
        cell: (out_index + cell.column) * plan.out_plane_size + position + cell.row for cell in tile.cells
    }
    out_channel, in_stop = block.out_start + out_index, block.in_start + block.in_count

    def load_accumulators(buffer: Pointer, initial: float) -> dict[Cell, Variable]:
        return {cell: Variable(select(block.in_start > 0, buffer[slots[cell]], initial)) for cell in slots}

    totals = load_accumulators(block.output.bitcast(tile.accumulator_type), tile.get_identity())
    arg_extremum = load_accumulators(block.auxiliary, 0) if return_indices else {}
    cursors = [Variable((block.input + tile.load_window_offset(position + row)).address) for row in tile.rows]

    for channel in emit_loop(block.in_start & -tile.channels_per_lane, in_stop, tile.channels_per_lane):
        tile.set_channel_mask(channel, block.in_start, in_stop)
        windows = [Pointer(emit_barrier(cursor.value), tile.operand_type) for cursor in cursors]
        if form.is_adder:
            emit_l1_distances(tile, windows, out_channel, channel, totals)
        for weight, kinds in zip(weights, filter(None, form.extremes), strict=False):
            load_weights = partial(tile.load_weights, weight, out_channel, channel)
            extrema = tile.emit_extrema(kinds, windows, load_weights)
            gain_values = {
                kind: tile.load_gains(gains[GAIN_INDEX[kind]], out_channel, channel)
                for kind in kinds
                if gains
            }
            for (kind, cell), extremum in extrema.items():
                total = totals[cell].value
                if gains:
                    total = tile.accumulate_product(extremum, gain_values[kind][cell.column], total)
                elif form.reduction == "sum":
                    total = tile.accumulate_sum(extremum, total)
                else:
                    if return_indices:
                        is_better = tile.is_better(form.reduction, extremum, total)
                        index = select(is_better, channel.to_float(total.type), arg_extremum[cell].value)
                        arg_extremum[cell].value = emit_barrier(index)
                    total = tile.accumulate_extremum(extremum, total)
                totals[cell].value = emit_barrier(total)
        for cursor, window in zip(cursors, windows, strict=True):
            cursor.value = (window + plan.in_plane_size).address

    for cell, slot in slots.items():
        block.output[slot] = tile.emit_epilogue(
            totals[cell].value, out_channel + cell.column, in_stop.equals(plan.in_per_group)
        )
        if return_indices:
            block.auxiliary[slot] = arg_extremum[cell].value
