"""Gather and scatter kernels between a tensor and a thread's staging buffer, `[channel][slot][lane]`.

Each step transposes a square matrix of `lanes` tiles by `lanes` consecutive elements. Padding, stride and
memory format are thus handled in cache, without a separate pass over the tensor. Slot -1 of a buffer is a
dummy, for the elements that no tap reads.
"""

from collections.abc import Iterator

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.addressing import AxisDescriptor, TensorDescriptor
from frugalconv.ops.cpu.shuffles import emit_transpose
from frugalconv.ops.cpu.simd import INDEX, INT32, Pointer, Value, Variable, emit_if, emit_loop, select
from frugalconv.ops.cpu.structs import load_struct
from frugalconv.ops.cpu.target import VECTOR_BYTES

# By bit width, a NaN payload that no arithmetic produces. It marks padding where zero cannot.
_PADDING_SENTINEL_BITS = {32: 0x7FD1_5EA5, 64: 0x7FFD_15EA_5ED0_0001}


def get_padding_sentinel(vector_type: simd.Type) -> Value:
    int_type = simd.make_zero(vector_type).bitcast_to_int().type
    return simd.broadcast(_PADDING_SENTINEL_BITS[simd.get_bit_width(int_type)], int_type).bitcast(vector_type)


def emit_fill(target: Pointer, count: Value, value: Value) -> None:
    for index in emit_loop(0, count):
        target[index] = value


class RangeCheck:
    """Detects NaN, infinities, and values whose sums could overflow, by a non-finite sum of squares."""

    def __init__(self, vector_type: simd.Type) -> None:
        self._accumulators = [Variable(simd.make_zero(vector_type)) for _ in range(4)]

    def accumulate_vector(self, vector: Value) -> None:
        accumulator = self._accumulators.pop(0)  # Round-robin, to break the dependency chain.
        accumulator.value = simd.fma(vector, vector, accumulator.value)
        self._accumulators.append(accumulator)

    def accumulate_array(self, elements: Pointer, count: Value) -> None:
        vector_type = self._accumulators[0].value.type
        vectors, lanes = elements.bitcast(vector_type), vector_type.count
        unrolled_count = count // (4 * lanes) * 4
        for index in emit_loop(0, unrolled_count, 4):
            for offset in range(4):
                self.accumulate_vector(vectors[index + offset])
        for start in emit_loop(unrolled_count * lanes, count, lanes):
            mask, zero = simd.emit_lane_mask(vector_type, count - start), simd.make_zero(vector_type)
            self.accumulate_vector((elements + start).bitcast(vector_type).load(mask, zero))

    def store_flag(self, out_of_range: Pointer) -> None:
        first, *others = (accumulator.value for accumulator in self._accumulators)
        with emit_if((sum(others, first) * 0).is_nan().any()):
            out_of_range[0] = 1


def emit_gather_kernel(
    bits: int,
    descriptor: Value,
    tile_block: Value,
    tensor: Value,
    first_channel: Value,
    channel_count: Value,
    buffer: Value,
    use_sentinel: Value,
    out_of_range: Value,
) -> None:
    """Padding becomes the sentinel or zero. Slots that are padding in every lane are not written."""
    vector_type = simd.get_float_vector_type(bits)
    zero = simd.make_zero(vector_type)
    padding = select(use_sentinel > 0, get_padding_sentinel(vector_type), 0)
    range_check = RangeCheck(vector_type)
    arguments = descriptor, tile_block, tensor, first_channel, channel_count, buffer
    for row_pointers, masks, slots in _emit_matrix_loop(vector_type, *arguments):
        rows = []
        for pointer, mask in zip(row_pointers, masks, strict=True):
            row = simd.emit_barrier(pointer.load(mask, zero))
            range_check.accumulate_vector(row)
            rows.append(row if mask is None else simd.emit_barrier(select(mask, row, padding)))
        for slot, column in zip(slots, emit_transpose(rows), strict=True):
            slot[0] = column
    range_check.store_flag(Pointer(out_of_range, INDEX))


def emit_scatter_kernel(
    bits: int,
    accumulate: bool,
    descriptor: Value,
    tile_block: Value,
    tensor: Value,
    first_channel: Value,
    channel_count: Value,
    buffer: Value,
) -> None:
    vector_type = simd.get_float_vector_type(bits)
    zero = simd.make_zero(vector_type)
    Pointer(buffer, vector_type)[-1] = zero
    arguments = descriptor, tile_block, tensor, first_channel, channel_count, buffer
    for row_pointers, masks, slots in _emit_matrix_loop(vector_type, *arguments):
        rows = emit_transpose([simd.emit_barrier(slot[0]) for slot in slots])
        for row, pointer, mask in zip(rows, row_pointers, masks, strict=True):
            pointer.store(mask, row + pointer.load(mask, zero) if accumulate else row)


def _emit_matrix_loop(
    vector_type: simd.Type,
    descriptor_address: Value,
    tile_block: Value,
    tensor: Value,
    first_channel: Value,
    channel_count: Value,
    buffer: Value,
) -> Iterator[tuple[Iterator[Pointer], Iterator[Value | None], Iterator[Pointer]]]:
    """Yield, for each matrix, its row pointers into `tensor`, its row masks and its slots in `buffer`.

    The iterators are lazy, so that each address is computed just before its use and is never spilled.
    """
    lanes, int_type = vector_type.count, simd.replace_element_type(vector_type, INT32)
    mask_type = simd.replace_element_type(vector_type, simd.BOOL)
    descriptor = load_struct(TensorDescriptor, descriptor_address)
    base = Pointer(tensor, vector_type.element) + first_channel * descriptor.channel_stride
    tile_offsets = Pointer(descriptor.tile_offsets, INDEX) + tile_block * lanes
    # Loading a lane from memory is cheaper than extracting it from a register.
    bitmasks, slot_offsets = (simd.alloca(INT32, lanes).emit_barrier() for _ in range(2))

    def emit_row_pointers(offset: Value) -> Iterator[Pointer]:
        current = (base + offset).emit_barrier()
        prefetched = (base + offset + descriptor.prefetch_distance).emit_barrier()
        for lane in range(lanes):
            tile_offset = tile_offsets[lane]
            (prefetched + tile_offset).prefetch()
            yield (current + tile_offset).bitcast(vector_type)

    def emit_slot_pointers() -> Iterator[Pointer]:
        for column in range(lanes):
            yield Pointer(buffer + slot_offsets[column].sign_extend(INDEX), vector_type)

    for offset, slots, in_bounds in _emit_axis_loops(int_type, descriptor, tile_block, channel_count):
        slot_offsets.bitcast(int_type)[0] = simd.maximum(slots, -1) * VECTOR_BYTES
        bitmasks.bitcast(int_type)[0] = in_bounds
        needs_masks = (~in_bounds.equals(2**lanes - 1)).any()
        with emit_if(~needs_masks):  # Masked loads and stores are slow without AVX-512.
            yield emit_row_pointers(offset), iter([None] * lanes), emit_slot_pointers()
        with emit_if(needs_masks):
            masks = (bitmasks[lane].truncate(lanes).bitcast(mask_type) for lane in range(lanes))
            yield emit_row_pointers(offset), masks, emit_slot_pointers()


def _emit_axis_loops(
    int_type: simd.Type, descriptor: TensorDescriptor[Value], tile_block: Value, channel_count: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield, for each matrix, its offset, its columns' slots and each row's bitmask of in-bounds elements."""
    axes = [load_struct(AxisDescriptor, descriptor.axes, dim) for dim in range(4)]
    sizes = [select(axis.size > 0, axis.size, channel_count).truncate(32) for axis in axes]
    origins = [Pointer(axis.origins, int_type)[tile_block] for axis in axes]
    starts = [Pointer(axis.bounds, INDEX)[tile_block * 2] for axis in axes]
    stops = [
        select(axis.size > 0, Pointer(axis.bounds, INDEX)[tile_block * 2 + 1], channel_count) for axis in axes
    ]

    def emit_axis_loop(
        dim: int, offset: Value, base_slot: Value, in_bounds: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        slots = Pointer(axes[dim].slots, INT32)
        for index in emit_loop(starts[dim], stops[dim], 1 if dim < 3 else int_type.count):
            coordinate = origins[dim] + index.truncate(32)
            if dim < 3:
                with emit_if(slots[index] >= 0):
                    inner_mask = select((coordinate >= 0) & (coordinate < sizes[dim]), in_bounds, 0)
                    inner_offset = offset + index * axes[dim].stride
                    yield from emit_axis_loop(dim + 1, inner_offset, base_slot + slots[index], inner_mask)
            else:
                column_slots = (slots + index).bitcast(int_type)[0]
                with emit_if((column_slots >= 0).any()):
                    # Stopping at the end of the footprint avoids a data race on other threads' elements.
                    remaining = simd.broadcast(sizes[3], int_type) - coordinate
                    end = simd.minimum(remaining, (stops[3] - index).truncate(32))
                    row_mask = _emit_low_bits(end) & ~_emit_low_bits(simd.make_zero(int_type) - coordinate)
                    yield offset + index, column_slots + base_slot, in_bounds & row_mask

    return emit_axis_loop(0, simd.make_zero(INDEX), simd.make_zero(INT32), simd.broadcast(-1, int_type))


def _emit_low_bits(bit_counts: Value) -> Value:
    return (simd.broadcast(1, bit_counts.type) << simd.clamp(bit_counts, 0, bit_counts.type.count)) - 1
