"""A Triton kernel for linear combinations of a tensor's components, in one pass over memory."""

import functools
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from frugalconv.ops.cuda_launcher import Launcher
from frugalconv.ops.window import ceil_div

_BLOCK = 512


@dataclass(frozen=True)
class Coefficients:
    """A matrix that is a compile-time constant, so that its zeros and ones cost nothing."""

    matrix: tuple[tuple[float, ...], ...]
    rows: int
    columns: int


@triton.constexpr_function
def _get_coefficient(coefficients: Coefficients, row: int, column: int) -> float:
    return float(coefficients.matrix[row][column])


@triton.jit(do_not_specialize=["vector_count", "run_vectors"])
def combine_components(
    input: tl.tensor,
    output: tl.tensor,
    vector_count: tl.int32,
    run_vectors: tl.int32,
    M: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `output[outer, row, run] = sum of M[row, column] * input[outer, column, run]` in float32."""
    index, run_length = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), run_vectors * VECTOR
    mask, start, within = index < vector_count * VECTOR, index // run_length * run_length, index % run_length
    components = ()
    for column in tl.static_range(M.columns):
        components += (
            tl.load(input + start * M.columns + column * run_length + within, mask).to(tl.float32),
        )
    for row in tl.static_range(M.rows):
        total = tl.zeros((BLOCK,), tl.float32)
        for column in tl.static_range(M.columns):
            if _get_coefficient(M, row, column) != 0:
                total += _get_coefficient(M, row, column) * components[column]
        tl.store(output + start * M.rows + row * run_length + within, total, mask)


def combine_into(
    output: Tensor, input: Tensor, matrix: tuple[tuple[float, ...], ...], run_length: int
) -> None:
    """Fill `output` from dense `input`, in which components alternate every `run_length` elements."""
    _get_launcher(matrix, input.numel() // len(matrix[0]), run_length, input.device)(input, output)


@functools.lru_cache(maxsize=1024)
def _get_launcher(
    matrix: tuple[tuple[float, ...], ...], count: int, run_length: int, device: torch.device
) -> Launcher:
    vector, coefficients = math.gcd(run_length, 4), Coefficients(matrix, len(matrix), len(matrix[0]))
    scalars = count // vector, run_length // vector, coefficients, vector, _BLOCK
    return Launcher(combine_components, (ceil_div(count, _BLOCK),), *scalars)
