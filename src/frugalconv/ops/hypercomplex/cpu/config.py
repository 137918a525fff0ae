"""The GEMM kernel's compile-time constants, and the structs that it receives at run time."""

from typing import Generic, NamedTuple

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.simd import Value
from frugalconv.ops.cpu.target import REGISTER_COUNT, VECTOR_BYTES
from frugalconv.ops.hypercomplex.algebra import LinearForm
from frugalconv.ops.hypercomplex.cpu.operands import T
from frugalconv.ops.window import ceil_div

TILE_ROWS, TILE_VECTORS = (8, 2) if REGISTER_COUNT == 32 else (4, 3)  # MR and NR / lanes, in BLIS's terms.
MAX_DEPTH = 128  # The depth of a packed block: KC.


class KernelConfig(NamedTuple):
    """An operand's channels are its second index, or its first if it is transposed."""

    bits: int
    left_forms: tuple[LinearForm, ...]  # Deduplicated, as are `right_forms`.
    right_forms: tuple[LinearForm, ...]
    result_forms: tuple[LinearForm, ...]  # One for each real product.
    left_transposed: bool
    right_transposed: bool
    has_gains: bool = False  # A factor for each column of the result, with the layout of the bias.

    @property
    def component_count(self) -> int:
        return len(self.left_forms[0])

    @property
    def lanes(self) -> int:
        return 8 * VECTOR_BYTES // self.bits

    @property
    def panel_height(self) -> int:
        """The number of rows in a packed panel of the left operand."""
        return max(TILE_ROWS, self.lanes) if self.left_transposed else TILE_ROWS

    @property
    def panel_width(self) -> int:
        """The number of columns in a packed panel of the right operand, and in a register tile."""
        return TILE_VECTORS * self.lanes

    @property
    def left_row_stride(self) -> int:
        """One vector of padding absorbs a row's last full-width store, and avoids cache set conflicts."""
        return MAX_DEPTH + self.lanes

    @property
    def scratch_sizes(self) -> tuple[int, int, int]:
        """The vector counts of a tile's real products, the transpose buffer and the packed left panel."""
        return (
            len(self.result_forms) * TILE_ROWS * TILE_VECTORS,
            self.component_count * self.lanes,
            len(self.left_forms) * self.panel_height * self.left_row_stride // self.lanes,
        )


class Blocking(NamedTuple, Generic[T]):
    """A GEMM dimension of extent `tap_count` × `size`, in blocks of `block_taps` × `block_size`."""

    tap_count: T
    size: T
    block_taps: T
    block_size: T


def count_blocks(blocking: Blocking[T]) -> T:
    return ceil_div(blocking.tap_count, blocking.block_taps) * ceil_div(blocking.size, blocking.block_size)


class Block:
    """The run-time bounds of block `index` of a `Blocking`."""

    def __init__(self, blocking: Blocking[Value], index: Value) -> None:
        blocks_per_tap = ceil_div(blocking.size, blocking.block_size)
        self.first_tap = index // blocks_per_tap * blocking.block_taps
        self.start = index % blocks_per_tap * blocking.block_size
        self.tap_count = simd.minimum(blocking.tap_count - self.first_tap, blocking.block_taps)
        self.size = simd.minimum(blocking.size - self.start, blocking.block_size)
        self.length = self.tap_count * self.size
        self.max_index = blocking.size - 1  # Over the whole dimension.


class PlanDescriptor(NamedTuple, Generic[T]):
    """The arguments that depend only on the shapes."""

    operands: T  # Table of MatrixLayout: left, right and result.
    blockings: T  # Table of Blocking: rows, depth and columns.
    form_indices: T  # Table [product][2]: indices into `left_forms` and `right_forms`.
    zeros: T
    blocks_per_split: T  # Split-K: each split of the depth accumulates into a private copy of the result.
    split_stride: T
    task_count: T
    task_stride: T  # Coprime with `task_count`.
    scratch_size: T  # In vectors per thread.


class KernelArguments(NamedTuple, Generic[T]):
    """The arguments that change from call to call."""

    next_task: T
    next_thread: T
    left: T
    right: T
    result: T
    bias: T  # The initial value of each row of the result.
    bias_component_stride: T
    gains: T
    scales: T
    scratch: T
