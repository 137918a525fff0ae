"""The forward kernel, which also computes an adder layer's input gradient."""

import triton
import triton.language as tl

from frugalconv.ops.tropical.cuda.adder import add_terms
from frugalconv.ops.tropical.cuda.tile import compute_window_extrema, is_selected, load_gains, locate_tile


@triton.jit(do_not_specialize=["positions", "split_stride"])
def forward(
    input: tl.tensor,
    packed: tl.tensor,
    bias_or_input: tl.tensor,
    output: tl.tensor,
    selection: tl.tuple,
    positions: tl.int64,
    split_stride: tl.int64,
    inputs: tl.tuple,
    outputs: tl.tuple,
    counts: tl.tuple,
    V: tl.constexpr,
) -> None:
    """A program computes one tile, over one split-K range of input channels. Each split has its own output.

    `bias_or_input` is the bias or, if `V.for_input`, the layer's input in the layout of `output`.
    With a `selection`, it sums only the channels that the tensor-core kernels leave out.
    """
    if selection is not None:  # noqa: SIM102
        if tl.load(selection.exact_count) == 0:
            return
    input_offset, origin, parameter_offset, output_offset, channel, store_mask = locate_tile(
        positions, inputs, outputs, counts, V
    )
    split, split_size = tl.program_id(1), tl.cdiv(counts.group_in, tl.num_programs(1))
    first = (split * split_size).to(tl.int64)
    input += input_offset + first * inputs.channel_stride
    packed += parameter_offset + first * (V.slots * V.rows)
    output += output_offset + split * split_stride

    result = tl.zeros((V.rows, V.columns), packed.dtype.element_ty)
    layer_input = (
        tl.load(bias_or_input + output_offset, store_mask, other=0).to(result.dtype)
        if V.for_input
        else result
    )
    if V.reduction != "sum":
        result += float("inf") if V.reduction == "min" else float("-inf")
    for index in range(tl.minimum(split_size, counts.group_in - split * split_size)):
        if V.is_adder:
            result = add_terms(result, (input, origin, packed, counts.taps), layer_input, inputs, V)
        elif is_selected(selection, tl.program_id(0) % counts.tiles, first + index, counts, V):
            result = _reduce_extrema(result, (input, origin, packed, counts.taps), inputs, V)
        input += inputs.channel_stride
        packed += V.slots * V.rows
    if bias_or_input is not None and not V.for_input:
        bias = tl.where(split == 0, tl.load(bias_or_input + channel), 0)
        result = bias - result if V.is_adder else bias + result
    tl.store(output, result, store_mask)


@triton.jit
def _reduce_extrema(result: tl.tensor, windows: tl.tuple, inputs: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Reduce one input channel's window extrema into `result`."""
    input, origin, packed, taps = windows
    for weight in tl.static_range(V.weights):
        low, high, _totals = compute_window_extrema(
            (input, origin, packed + weight * V.taps * V.rows, taps), inputs, V
        )
        if V.has_gains:
            min_gain, max_gain = load_gains(packed, V)
            if V.minima[weight]:
                result += min_gain * low
            if V.maxima[weight]:
                result += max_gain * high
        else:
            extreme = low if V.minima[weight] else high
            if V.reduction == "sum":
                result += extreme
            elif V.reduction == "min":
                result = tl.minimum(result, extreme, tl.PropagateNan.ALL)
            else:
                result = tl.maximum(result, extreme, tl.PropagateNan.ALL)
    return result
