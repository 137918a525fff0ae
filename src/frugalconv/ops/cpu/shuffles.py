"""Cross-lane operations on a matrix of `lanes` vectors: transpose and horizontal sums."""

from frugalconv.ops.cpu import simd
from frugalconv.ops.cpu.simd import Pointer, Value, emit_if, emit_loop


def _emit_butterfly(upper: Value, lower: Value, distance: int) -> tuple[Value, Value]:
    """Swap the off-diagonal blocks of each 2×2 matrix of blocks that are `distance` lanes wide."""
    lanes = upper.type.count
    upper_indices = [lanes + lane - distance if lane & distance else lane for lane in range(lanes)]
    lower_indices = [index + distance for index in upper_indices]
    return simd.shuffle(upper, lower, upper_indices), simd.shuffle(upper, lower, lower_indices)


def emit_transpose(rows: list[Value]) -> list[Value]:
    rows = list(rows)
    for level in range(len(rows).bit_length() - 1):
        distance = 1 << level
        for row in range(len(rows)):
            if not row & distance:
                rows[row], rows[row + distance] = _emit_butterfly(rows[row], rows[row + distance], distance)
    return rows


def emit_horizontal_sum_kernel(bits: int, totals: Value, vectors: Value, count: Value) -> None:
    """For each `i < count`, add the lanes of `vectors[i]` to `totals[i]`, and zero `vectors[i]`."""
    vector_type = simd.get_float_vector_type(bits)
    lanes = vector_type.count
    for start in emit_loop(0, count, lanes):
        source = Pointer(vectors, vector_type) + start
        rows = [source[row] for row in range(lanes)]
        while len(rows) > 1:
            distance = lanes // len(rows)
            pairs = [_emit_butterfly(rows[row], rows[row + 1], distance) for row in range(0, len(rows), 2)]
            rows = [upper + lower for upper, lower in pairs]
        for row in range(lanes):
            source[row] = 0
        target = (Pointer(totals, vector_type.element) + start).bitcast(vector_type)
        with emit_if(count - start >= lanes):
            target[0] += rows[0]
        with emit_if(count - start < lanes):
            mask = simd.emit_lane_mask(vector_type, count - start)
            target.store(mask, target.load(mask, rows[0]) + rows[0])
