"""The log-sum-exp form of a tile of windows, which the tensor-core kernels share.

With `sign` 1 for a maximum and -1 for a minimum, `m` the window's extreme input and `v` the kernel's extreme
weight, the extreme of `x + w` is approximated by

    m + v + sign * log2(sum over taps of 2^(sign * scale * (x - m)) * 2^(sign * scale * (w - v))) / scale

For one input channel, that sum is a bfloat16 matrix product of *input factors* and *weight factors*. Its
error is at most `log2(taps) / scale`. Rows are output channels and columns are positions.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from frugalconv.ops.cuda.window import Tiling, get_tap_offset

# `scale` is this over the range of a kernel's weights, so the largest term of a sum is at least 2^-128.
EXPONENT_RANGE = tl.constexpr(128)
# Added to each factor's exponent, so that sums, their reciprocals and the gradients stay normal numbers.
EXPONENT_BIAS = tl.constexpr(40)
# Triton's interpreter has no inline assembly, and multiplies bfloat16 matrices as integers.
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True, eq=False)
class KernelConfig(Tiling):
    padded_taps: int  # The inner dimension of the matrix product.
    row_blocks: int  # Blocks of `rows` that share one computation of the input factors.
    extremum_count: int
    signs: tuple[int, ...]  # For each extreme.
    first_slots: tuple[int, ...]  # Of each extreme's weight, in the packed parameters.
    slots: int
    packed_rows: int
    has_gains: bool
    neutral: bool
    for_gains: bool


@triton.jit
def multiply_matrices(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    if _IS_INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def divide_packed(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Return bfloat16 `numerator` over positive float32 `denominator`, in bfloat16, to within 2%.

    The hardware's reciprocal takes 8 cycles an element. This takes 2.5: a first estimate from the bit
    pattern and one Newton step, on two elements at once.
    """
    if _IS_INTERPRETED:
        return (numerator.to(tl.float32) / denominator).to(tl.bfloat16)
    else:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 denominator, negated, estimate, correction, quotient, two, zero;
            mov.b32 two, 0x40004000;
            mov.b32 zero, 0x80008000;
            prmt.b32 denominator, $2, $3, 0x7632;
            sub.u32 estimate, 0x7ef37ef3, denominator;
            neg.bf16x2 negated, denominator;
            fma.rn.bf16x2 correction, negated, estimate, two;
            fma.rn.bf16x2 quotient, $1, estimate, zero;
            fma.rn.bf16x2 $0, quotient, correction, zero;
            }""",
            "=r,r,r,r",
            [numerator, denominator],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )


@triton.jit
def insert_scheduling_barrier(values: tl.tensor) -> tl.tensor:
    """Return float32 `values`, computed before any later product starts, so their registers can be reused."""
    if _IS_INTERPRETED:
        return values
    else:
        return tl.inline_asm_elementwise("", "=r,0", [values], tl.float32, is_pure=False, pack=1)


@triton.jit
def locate_row_tile(tile: tl.tensor, counts: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Return a tile's group, and its first row within that group."""
    group_tiles = tl.cdiv(counts.group_out, V.rows * V.row_blocks)
    return (tile // group_tiles).to(tl.int64), tile % group_tiles * (V.rows * V.row_blocks)


@triton.jit
def locate_factors(
    channel: tl.tensor, extreme: tl.constexpr, first_row: tl.tensor, padded_rows: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return a block's offsets in the weight factors, which are `[input channel][extreme][row][tap]`."""
    first = ((channel * V.extremum_count + extreme) * padded_rows + first_row) * V.padded_taps
    return first + (tl.arange(0, V.rows)[:, None] * V.padded_taps + tl.arange(0, V.padded_taps)[None, :])


@triton.jit
def locate_coefficients(
    channel: tl.tensor, index: tl.constexpr, padded_rows: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Return the first row's offset in the coefficients, which are `[input channel][index][row]`.

    They are each extreme's coefficient of its sum's bit pattern, then each one's gain, then a constant.
    """
    return (channel * (2 * V.extremum_count + 1) + index) * padded_rows


@triton.jit
def locate_parameters(
    channel: tl.tensor, extreme: tl.constexpr, first_row: tl.tensor, counts: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """Return offsets and masks in the packed parameters: of (row, tap) weights, then of gains."""
    rows, taps = first_row + tl.arange(0, V.rows), tl.arange(0, V.padded_taps)[None, :]
    tiles = channel // counts.group_in * tl.cdiv(counts.group_out, V.packed_rows) + rows // V.packed_rows
    offsets = (tiles * counts.group_in + channel % counts.group_in) * (V.slots * V.packed_rows)
    offsets, exists = offsets + rows % V.packed_rows, rows < counts.group_out
    weight_offsets = offsets[:, None] + (V.first_slots[extreme] + taps) * V.packed_rows
    gain_offsets = offsets + (V.slots - 2 + extreme) * V.packed_rows
    return weight_offsets, exists[:, None] & (taps < V.taps), gain_offsets, exists


@triton.jit
def load_parameters(
    packed: tl.tensor,
    channel: tl.tensor,
    extreme: tl.constexpr,
    first_row: tl.tensor,
    counts: tl.tuple,
    V: tl.constexpr,
) -> tl.tuple:
    """Return an extreme's weights, as (row, tap), and its gains. Both are 0 past the last row."""
    weight_offsets, is_tap, gain_offsets, exists = locate_parameters(channel, extreme, first_row, counts, V)
    gains = tl.load(packed + gain_offsets, exists, other=0) if V.has_gains else tl.where(exists, 1.0, 0.0)
    return tl.load(packed + weight_offsets, is_tap, other=0), gains


@triton.jit
def is_inside(tap_masks: tl.tensor, tap: tl.constexpr) -> tl.tensor:
    return (tap_masks >> tap) & 1 != 0


@triton.jit
def load_window(first_taps: tl.tensor, tap_masks: tl.tensor, inputs: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """Return the input at each tap. Neutral padding is NaN, which `_find_extreme` ignores.

    Triton does not pipeline 2-byte loads, so kernels call this one iteration ahead.
    """
    window = ()
    for tap in tl.static_range(V.taps):
        pointers = first_taps + get_tap_offset(tap, inputs, V)
        values = tl.load(pointers, is_inside(tap_masks, tap), other=float("nan") if V.neutral else 0.0)
        window += (values,)
    return window


@triton.jit
def _find_extreme(window: tl.tuple, sign: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    extreme = window[0].to(tl.float32)
    for tap in tl.static_range(1, V.taps):
        values = window[tap].to(tl.float32)
        extreme = tl.maximum(extreme, values) if sign > 0 else tl.minimum(extreme, values)
    return extreme


@triton.jit
def compute_input_factors(
    window: tl.tuple, scale: tl.tensor, sign: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """Return the float32 factor at each tap, and the window's extreme input."""
    slope, extreme = sign * scale, _find_extreme(window, sign, V)
    intercept = EXPONENT_BIAS - slope * extreme
    factors = ()
    for tap in tl.static_range(V.taps):
        exponent = slope * window[tap].to(tl.float32) + intercept
        if V.neutral:
            exponent = tl.maximum(exponent, -1000.0)  # Turns NaN into a factor of 0.
        factors += (tl.exp2(exponent),)
    return factors, extreme


@triton.jit
def join_taps(vectors: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Return a matrix of (column, tap), padded with zeros. It is assembled within each thread's registers."""
    return _join_strided(vectors, 0, 1, V).reshape(V.columns, V.padded_taps)


@triton.jit
def stack_taps(vectors: tl.tuple, V: tl.constexpr) -> tl.tensor:
    return join_taps(vectors, V).to(tl.bfloat16)


@triton.jit
def _join_strided(vectors: tl.tuple, first: tl.constexpr, step: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    if step < V.padded_taps:
        joined = tl.join(
            _join_strided(vectors, first, 2 * step, V), _join_strided(vectors, first + step, 2 * step, V)
        )
    elif first < V.taps:
        joined = vectors[first]
    else:
        joined = tl.zeros_like(vectors[0])
    return joined


@triton.jit
def extract_tap(matrix: tl.tensor, tap: tl.constexpr) -> tl.tensor:
    """Return one tap's vector from a matrix of (column, tap)."""
    if matrix.shape[1] == 2:
        vector = tl.split(matrix)[tap]
    else:
        halves = tl.split(matrix.reshape(matrix.shape[0], matrix.shape[1] // 2, 2))
        vector = extract_tap(halves[tap % 2], tap // 2)
    return vector
