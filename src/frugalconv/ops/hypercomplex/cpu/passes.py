"""A convolution and its two gradients, each as a GEMM of the other two tensors.

result    rows                depth                 columns
output    output positions    taps × in-channels    out-channels
input     input positions     taps × out-channels   in-channels
weight    out-channels        output positions      taps × in-channels
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from frugalconv.ops.cpu import threads
from frugalconv.ops.cpu.structs import TablePool
from frugalconv.ops.hypercomplex.cpu.config import TILE_ROWS
from frugalconv.ops.hypercomplex.cpu.launch import GemmLauncher, GemmShape
from frugalconv.ops.hypercomplex.cpu.operands import (
    AxisAccess,
    build_activation_layout,
    build_packed_weight_layout,
    build_weight_layout,
)
from frugalconv.ops.hypercomplex.problem import INPUT, OUTPUT, WEIGHT, HypercomplexProblem
from frugalconv.ops.window import ceil_div

_MAX_SMALL_IMAGE_POSITIONS = 256
# By the result's role: the roles of the left and right operands, and whether each is transposed.
_OPERANDS = {
    OUTPUT: ((INPUT, WEIGHT), (False, True)),
    INPUT: ((OUTPUT, WEIGHT), (False, False)),
    WEIGHT: ((OUTPUT, INPUT), (True, False)),
}


def run_pass(
    problem: HypercomplexProblem,
    result_role: int,
    tensors: Sequence[Tensor],
    bias: Tensor | None,
    signs: Tensor | None,
) -> None:
    """Compute `tensors[result_role]` from the other two. All are dense, with channels innermost."""
    result, (left, right) = tensors[result_role], _OPERANDS[result_role][0]
    launchers = _build_launchers(problem, result_role, result.dtype, threads.get_max_threads())
    if result_role == INPUT and len(launchers) < math.prod(problem.window.stride):
        result.zero_()  # A phase without taps has no launcher.
    for launcher in launchers:
        launcher.run_gemm(tensors[left], tensors[right], result, bias, signs)


@functools.lru_cache(maxsize=512)
def _build_launchers(
    problem: HypercomplexProblem, result_role: int, dtype: torch.dtype, max_threads: int
) -> list[GemmLauncher]:
    roles, transposed = _OPERANDS[result_role]
    scheme = problem.get_scheme()
    forms = [scheme[:3][role] for role in (*roles, result_role)]
    shapes = (
        _build_phase_gemms(problem) if result_role == INPUT else [_build_im2col_gemm(problem, result_role)]
    )
    return [GemmLauncher(shape, forms, scheme.scales, transposed, dtype, max_threads) for shape in shapes]


def convolve_packed(
    problem: HypercomplexProblem,
    input: Tensor,
    weight: Tensor,
    gains: Tensor,
    bias: Tensor,
    signs: Tensor | None,
    output: Tensor,
) -> None:
    """`weight` has shape (n, *kernel, in / n, out / n), so that packing it needs no transpose."""
    launcher = _build_packed_launcher(problem, output.dtype, threads.get_max_threads())
    launcher.run_gemm(input, weight, output, bias, signs, gains)


@functools.lru_cache(maxsize=512)
def _build_packed_launcher(
    problem: HypercomplexProblem, dtype: torch.dtype, max_threads: int
) -> GemmLauncher:
    scheme, shape = problem.get_scheme(), _build_im2col_gemm(problem, OUTPUT)
    weight = build_packed_weight_layout(shape.tables, *shape.depth, problem.out_channels)
    shape = shape._replace(operands=(shape.operands[0], weight, shape.operands[2]))
    return GemmLauncher(shape, scheme[:3], scheme.scales, (False, False), dtype, max_threads, has_gains=True)


def _select_line_axis(problem: HypercomplexProblem) -> int:
    """Use the batch axis for small padded images: a panel's rows then skip the same padded taps."""
    is_padded = max(problem.window.after, default=0) > 0
    is_small = math.prod(problem.size) <= _MAX_SMALL_IMAGE_POSITIONS
    return 0 if is_padded and is_small and problem.batch >= TILE_ROWS else 3


def _build_im2col_gemm(problem: HypercomplexProblem, result_role: int) -> GemmShape:
    """Describe the GEMM of the output or of the weight gradient."""
    n, in_channels, out_channels = problem.n, problem.in_channels, problem.out_channels
    window, input_size, tables = problem.window.to_3d(), problem.get_size_3d(), TablePool()
    output_size, tap_count = window.get_output_size(input_size), math.prod(window.kernel)
    batch = AxisAccess(problem.batch, problem.batch)
    axes = zip(input_size, output_size, *window[:4], strict=True)
    input_axes = [
        AxisAccess(size, length, stride, [tap * dilation - padding for tap in range(kernel)])
        for size, length, kernel, stride, dilation, padding in axes
    ]
    output_axes = map(AxisAccess, output_size, output_size)
    line_axis = _select_line_axis(problem) if result_role == OUTPUT else 3
    input = build_activation_layout(tables, [batch, *input_axes], line_axis, n, in_channels, tap_count)
    output = build_activation_layout(tables, [batch, *output_axes], line_axis, n, out_channels, tap_count)
    taps = list(map(range, window.kernel))
    weight = build_weight_layout(tables, (n, out_channels, *window.kernel, in_channels), taps)
    positions, patch = problem.batch * math.prod(output_size), (tap_count, in_channels)
    if result_role == OUTPUT:
        return GemmShape(tables, (input, weight, output), positions, patch, (1, out_channels))
    return GemmShape(tables, (output, input, weight), out_channels, (1, positions), patch)


class _Phase(NamedTuple):
    """Input positions that are congruent modulo the stride. All receive gradients through the same taps."""

    input: AxisAccess
    taps: list[int]
    output: AxisAccess


def _iterate_phases(
    size: int, output_size: int, kernel: int, stride: int, dilation: int, padding: int
) -> Iterator[_Phase]:
    for phase in range(min(stride, size)):
        length = ceil_div(size - phase, stride)
        if taps := [tap for tap in range(kernel) if (phase + padding - tap * dilation) % stride == 0]:
            starts = [(phase + padding - tap * dilation) // stride for tap in taps]
            input_axis = AxisAccess(size, length, stride, [phase])
            yield _Phase(input_axis, taps, AxisAccess(output_size, length, 1, starts))


def _build_phase_gemms(problem: HypercomplexProblem) -> Iterator[GemmShape]:
    """Describe the GEMMs of the input gradient, one for each phase of the stride."""
    n, in_channels, out_channels = problem.n, problem.in_channels, problem.out_channels
    batch, line_axis = AxisAccess(problem.batch, problem.batch), _select_line_axis(problem)
    window, size = problem.window.to_3d(), problem.get_size_3d()
    for phases in product(*map(_iterate_phases, size, window.get_output_size(size), *window[:4])):
        input_axes, taps, output_axes = zip(*phases, strict=True)
        tap_count, tables = math.prod(map(len, taps)), TablePool()
        operands = (
            build_activation_layout(tables, [batch, *output_axes], line_axis, n, out_channels, tap_count),
            build_weight_layout(tables, (n, out_channels, *window.kernel, in_channels), taps),
            build_activation_layout(tables, [batch, *input_axes], line_axis, n, in_channels, 1),
        )
        positions = problem.batch * math.prod(axis.length for axis in input_axes)
        yield GemmShape(tables, operands, positions, (tap_count, out_channels), (1, in_channels))
