"""The adder form's arithmetic, for its output and for its input's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from frugalconv.ops.cuda.window import locate_tap
from frugalconv.ops.tropical.cuda.tile import load_slot
from frugalconv.ops.window import Window


def transpose_convolution(
    window: Window, groups: int, output_gradient: Tensor, weight: Tensor, size: torch.Size
) -> tuple[Window, Tensor, Tensor]:
    """Express the input gradient as a stride-1 convolution, which is deterministic without atomics."""
    dims, dilated_gradient = len(size), output_gradient
    if max(window.stride) > 1:
        lengths = [
            (count - 1) * step + 1
            for count, step in zip(dilated_gradient.shape[2:], window.stride, strict=True)
        ]
        dilated_gradient = dilated_gradient.new_zeros(*dilated_gradient.shape[:2], *lengths)
        dilated_gradient[tuple(slice(None, None, step) for step in (1, 1, *window.stride))] = output_gradient
    before = tuple(span - 1 - padding for span, padding in zip(window.get_span(), window.before, strict=True))
    after = tuple(
        n + padding - dilated_size
        for n, padding, dilated_size in zip(size, window.before, dilated_gradient.shape[2:], strict=True)
    )
    # Bounds are checked only if before + after > 0. Ensure that for negative padding (cropping) too.
    after = tuple(
        max(end, 1 - start) if start or end else 0 for start, end in zip(before, after, strict=True)
    )
    transposed_weight = (
        weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, 2 + dims)))
    )
    return (
        Window(window.kernel, (1,) * dims, window.dilation, before, after),
        dilated_gradient,
        transposed_weight,
    )


@triton.jit
def add_terms(
    result: tl.tensor, windows: tl.tuple, layer_input: tl.tensor, inputs: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Add one input channel's terms. `layer_input` is used only for the input gradient (`V.for_input`)."""
    if V.unrolled:
        for tap in tl.static_range(V.taps):
            result += _compute_term(tap, windows, layer_input, inputs, V)
    else:
        for tap in range(0, windows[3]):
            result += _compute_term(tap, windows, layer_input, inputs, V)
    return result


@triton.jit
def _compute_term(
    tap: tl.tensor, windows: tl.tuple, layer_input: tl.tensor, inputs: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    input, origin, packed, _taps = windows
    offset, inside = locate_tap(tap, origin, inputs, V)
    weight = load_slot(packed, tap, V)
    value = tl.load(input + offset, inside, other=0).to(weight.dtype)
    if V.for_input:
        slope = tl.minimum(weight - layer_input, 1, tl.PropagateNan.ALL)
        return value * tl.maximum(slope, -1, tl.PropagateNan.ALL)
    else:
        return tl.abs(value - weight)
