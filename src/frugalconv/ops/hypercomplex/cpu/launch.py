"""The host side of the GEMM kernel: cache blocking, task partitioning and the launch."""

import math
from collections.abc import Sequence
from itertools import count, product, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frugalconv.ops.cpu import threads
from frugalconv.ops.cpu.compiler import compile_kernel
from frugalconv.ops.cpu.structs import TablePool
from frugalconv.ops.cpu.target import VECTOR_BYTES
from frugalconv.ops.cpu.tiling import round_up
from frugalconv.ops.hypercomplex.algebra import LinearForm
from frugalconv.ops.hypercomplex.cpu.config import (
    MAX_DEPTH,
    Blocking,
    KernelArguments,
    KernelConfig,
    PlanDescriptor,
    count_blocks,
)
from frugalconv.ops.hypercomplex.cpu.kernel import emit_gemm_kernel
from frugalconv.ops.hypercomplex.cpu.operands import MatrixLayout
from frugalconv.ops.window import ceil_div

_MAX_PACKED_RIGHT_VECTORS = 8448  # About half of the L2 cache that is typical for the vector width.
_MAX_BLOCK_ROWS = 1024  # A task's result is updated for each depth block, so it should stay in cache.
_NOMINAL_TASK_COUNT = 16  # A constant, so that results do not depend on the thread count.
_MIN_CYCLES_PER_THREAD = 10_000  # The approximate cost of waking a thread.


class GemmShape(NamedTuple):
    tables: TablePool
    operands: tuple[MatrixLayout[int], MatrixLayout[int], MatrixLayout[int]]  # Left, right and result.
    rows: int
    depth: tuple[int, int]  # (tap count, size), as is `columns`.
    columns: tuple[int, int]


class _Schedule(NamedTuple):
    rows: Blocking[int]
    columns: Blocking[int]
    split_count: int
    blocks_per_split: int
    task_count: int
    task_cycles: int  # An estimate.
    packed_right_vectors: int


def _compute_blocking(tap_count: int, size: int, max_length: int, multiple: int) -> Blocking[int]:
    """Return even blocks of up to `max_length` elements, with `block_size` rounded up to `multiple`."""
    max_length = max(max_length // multiple, 1) * multiple
    block_size = round_up(ceil_div(size, ceil_div(size, max_length)), multiple)
    max_taps = max_length // block_size if block_size >= size else 1
    return Blocking(tap_count, size, ceil_div(tap_count, ceil_div(tap_count, max_taps)), block_size)


def _select_schedule(
    shape: GemmShape, config: KernelConfig, depth: Blocking[int], thread_count: int
) -> _Schedule:
    depth_length, width, height = depth.block_taps * depth.block_size, config.panel_width, config.panel_height
    packed_column_size = len(config.right_forms) * (depth_length + 1)
    max_columns = _MAX_PACKED_RIGHT_VECTORS // packed_column_size * config.lanes
    blocks_per_split = count_blocks(depth)
    # Split-K: a weight gradient is often too small to partition, and cheap to copy.
    if config.left_transposed:
        column_block_count = count_blocks(_compute_blocking(*shape.columns, max_columns, width))
        max_split_count = max(_NOMINAL_TASK_COUNT // column_block_count, 1)
        blocks_per_split = max(ceil_div(blocks_per_split, max_split_count), min(blocks_per_split, 4))
    split_count = ceil_div(count_blocks(depth), blocks_per_split)

    def build_schedule(rows: Blocking[int], columns: Blocking[int]) -> _Schedule:
        column_count = columns.block_taps * columns.block_size
        cost = len(config.result_forms) * rows.block_size * column_count // 2
        cost += 3 * len(config.left_forms) * rows.block_size  # Packing.
        cost += (7 if config.right_transposed else 3) * len(config.right_forms) * column_count
        cycles = cost // config.lanes * blocks_per_split * depth_length
        task_count = count_blocks(rows) * count_blocks(columns) * split_count
        right_vectors = packed_column_size * column_count // config.lanes
        return _Schedule(rows, columns, split_count, blocks_per_split, task_count, cycles, right_vectors)

    divisors = [
        divisor for divisor in (1, 2, 3, 4, 6, 8, 16, 32, thread_count) if divisor <= 4 * thread_count
    ]
    padded_rows = round_up(shape.rows, height)
    padded_columns = shape.columns[0] * round_up(shape.columns[1], width)
    row_blockings = {
        _compute_blocking(1, shape.rows, min(_MAX_BLOCK_ROWS, padded_rows // divisor), height)
        for divisor in divisors
    }
    column_blockings = {
        _compute_blocking(*shape.columns, min(max_columns, padded_columns // divisor), width)
        for divisor in divisors
    }
    # Small tasks repack more often, but let other threads compensate for a delayed one.
    return min(
        starmap(build_schedule, product(row_blockings, column_blockings)),
        key=lambda schedule: schedule.task_cycles * (ceil_div(schedule.task_count, thread_count) + 1 / 8),
    )


class GemmLauncher:
    """The compiled kernel and the plan for one GEMM shape."""

    def __init__(
        self,
        shape: GemmShape,
        forms: Sequence[tuple[LinearForm, ...]],
        scales: Sequence[float],
        transposed: tuple[bool, bool],
        dtype: torch.dtype,
        max_threads: int,
        has_gains: bool = False,
    ) -> None:
        left_forms, right_forms = (tuple(dict.fromkeys(side)) for side in forms[:2])
        config = KernelConfig(8 * dtype.itemsize, left_forms, right_forms, forms[2], *transposed, has_gains)
        depth = _compute_blocking(*shape.depth, MAX_DEPTH, 1)
        schedule = _select_schedule(shape, config, depth, max_threads)
        task_count = schedule.task_count
        # Adjacent blocks of a weight gradient have cache lines in common; striding avoids false sharing.
        strides = count(task_count * 3 // 8 + 1 if config.left_transposed else 1)
        task_stride = next(stride for stride in strides if math.gcd(stride, task_count) == 1)
        scratch_size = sum(config.scratch_sizes) + schedule.packed_right_vectors

        self.kernel = compile_kernel(emit_gemm_kernel, config)
        self.split_count, self.column_count = schedule.split_count, shape.columns[1]
        total_cycles = task_count * schedule.task_cycles
        self.thread_count = min(max_threads, task_count, 1 + total_cycles // _MIN_CYCLES_PER_THREAD)
        self.scratch_bytes = self.thread_count * scratch_size * VECTOR_BYTES
        self.tables = tables = shape.tables
        self.zeros = tables.add([0] * max(MAX_DEPTH, self.column_count))
        self.scales = tables.add(scales, np.float32 if config.bits == 32 else np.float64)
        form_indices = zip(map(left_forms.index, forms[0]), map(right_forms.index, forms[1]), strict=True)
        plan = PlanDescriptor(
            tables.add(np.array(shape.operands)),
            tables.add((schedule.rows, depth, schedule.columns)),
            tables.add(list(form_indices)),
            self.zeros,
            schedule.blocks_per_split,
            config.component_count * shape.operands[2].component_stride,
            task_count,
            task_stride,
            scratch_size,
        )
        self.plan = tables.add(plan)

    def run_gemm(
        self,
        left: Tensor,
        right: Tensor,
        result: Tensor,
        bias: Tensor | None,
        scales: Tensor | None,
        gains: Tensor | None = None,
    ) -> None:
        """`scales` overrides the scheme's scales. `gains` requires `bias`."""
        target = result if self.split_count == 1 else result.new_empty(self.split_count, result.numel())
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device="cpu")
        operands = left.data_ptr(), right.data_ptr(), target.data_ptr()
        bias_fields = (self.zeros, 0) if bias is None else (bias.data_ptr(), self.column_count)
        gains_address = 0 if gains is None else gains.data_ptr()
        scales_address = self.scales if scales is None else scales.data_ptr()
        arguments = KernelArguments(
            0, 0, *operands, *bias_fields, gains_address, scales_address, scratch.data_ptr()
        )
        threads.run_kernel(self.kernel, self.thread_count, self.plan, arguments)
        if self.split_count > 1:
            torch.sum(target, 0, out=result.as_strided([result.numel()], [1]))
