"""The CPU kernels, which read contiguous and channels-last tensors in place.

A *column* is one vector wide and has constant coefficients. In channels-last its lanes are different
quaternion channels; otherwise they are positions of one. A *block* is `BLOCK_STEPS` vectors of every column.
"""

from collections.abc import Iterator
from itertools import product
from typing import Generic, NamedTuple, TypeVar

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, Variable, emit_loop, fma
from frugalconv.ops.cpu.structs import load_struct
from frugalconv.ops.window import ceil_div

T = TypeVar("T")
type _InnerLoop = Iterator[tuple[list[Value], Value]]  # Yields the four components' offsets and a lane mask.

BLOCK_STEPS = 32


class KernelArguments(NamedTuple, Generic[T]):
    quaternion_count: T
    position_count: T  # Per image; in channels-last, of the whole batch.
    column_count: T
    block_count: T
    task_count: T
    input: T
    other: T  # The output of the affine kernel, or the second operand of the products kernel.
    coefficients: T  # Vectors: [column][component][coefficient].
    sums: T  # Vectors: [task][column][4][5].


def emit_affine_kernel(bits: int, channels_last: bool, next_task: Value, arguments_address: Value) -> None:
    """Each component has six coefficients: its center, a row of the 4×4 matrix, and a shift."""
    arguments, vector_type = load_struct(KernelArguments, arguments_address), simd.get_float_vector_type(bits)
    for _, column, inner_loop in _emit_loop_nest(arguments, vector_type, channels_last, next_task):
        table = Pointer(arguments.coefficients, vector_type) + column * 24
        for offsets, mask in inner_loop:
            components = _load_centered(arguments.input, offsets, mask, [table[6 * row] for row in range(4)])
            for row, offset in enumerate(offsets):
                total = table[6 * row + 5]
                for index, component in enumerate(components):
                    total = fma(table[6 * row + 1 + index], component, total)
                output = Pointer(arguments.other, vector_type.element) + offset
                output.bitcast(vector_type).store(mask, total)


def emit_products_kernel(bits: int, channels_last: bool, next_task: Value, arguments_address: Value) -> None:
    """Each component has two coefficients: its centers in `input` and in `other`."""
    arguments, vector_type = load_struct(KernelArguments, arguments_address), simd.get_float_vector_type(bits)
    for task, column, inner_loop in _emit_loop_nest(arguments, vector_type, channels_last, next_task):
        table = Pointer(arguments.coefficients, vector_type) + column * 8
        totals = {cell: Variable(simd.make_zero(vector_type)) for cell in product(range(4), range(5))}
        for offsets, mask in inner_loop:
            left, right = (
                _load_centered(tensor, offsets, mask, [table[2 * row + side] for row in range(4)])
                for side, tensor in enumerate((arguments.input, arguments.other))
            )
            for (row, index), total in totals.items():
                total.value = (
                    total.value + left[row] if index == 4 else fma(left[row], right[index], total.value)
                )
        sums = Pointer(arguments.sums, vector_type) + (task * arguments.column_count + column) * len(totals)
        for index, total in enumerate(totals.values()):
            sums[index] += total.value


def _load_centered(tensor: Value, offsets: list[Value], mask: Value, centers: list[Value]) -> list[Value]:
    """Load each component minus its center. Lanes outside `mask` are zero."""
    vector_type = centers[0].type
    return [
        (Pointer(tensor, vector_type.element) + offset).bitcast(vector_type).load(mask, center) - center
        for offset, center in zip(offsets, centers, strict=True)
    ]


def _emit_loop_nest(
    arguments: KernelArguments[Value], vector_type: simd.Type, channels_last: bool, next_task: Value
) -> Iterator[tuple[Value, Value, _InnerLoop]]:
    """Yield the task, the column, and the loop over that column's vectors in one block."""
    quaternion_count, position_count, column_count, block_count, task_count, *_ = arguments
    lanes = vector_type.count
    step = 1 if channels_last else lanes
    blocks_per_image = ceil_div(position_count, BLOCK_STEPS * step)

    def emit_inner_loop(block: Value, column: Value) -> _InnerLoop:
        image, start = block // blocks_per_image, block % blocks_per_image * (BLOCK_STEPS * step)
        for position in emit_loop(start, simd.minimum(start + BLOCK_STEPS * step, position_count), step):
            if channels_last:
                offset, stride = position * quaternion_count * 4 + column * lanes, quaternion_count
                remaining = quaternion_count - column * lanes
            else:
                offset = (image * quaternion_count * 4 + column) * position_count + position
                stride, remaining = quaternion_count * position_count, position_count - position
            mask = simd.emit_lane_mask(vector_type, simd.minimum(remaining, lanes))
            yield [offset + stride * component for component in range(4)], mask

    for task in simd.emit_while(Pointer(next_task, INDEX).fetch_and_increment, task_count):
        for block in emit_loop(task * block_count // task_count, (task + 1) * block_count // task_count):
            for column in emit_loop(0, column_count):
                yield task, column, emit_inner_loop(block, column)
