"""The CPU back end of the tropical convolution: selects, compiles and launches a kernel."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frugalconv.ops import layout
from frugalconv.ops.cpu import launch
from frugalconv.ops.cpu.compiler import compile_kernel
from frugalconv.ops.cpu.loop_nest import KernelMode
from frugalconv.ops.cpu.plan import Plan, TapConfig
from frugalconv.ops.cpu.target import REGISTER_COUNT
from frugalconv.ops.cpu.tiling import POSITION_MULTIPLE
from frugalconv.ops.tropical.cpu.adder import AdderMode, emit_adder_input_gradient_kernel
from frugalconv.ops.tropical.cpu.backward import count_register_taps, emit_backward_kernel, get_scratch_sizes
from frugalconv.ops.tropical.cpu.forward import emit_forward_kernel
from frugalconv.ops.tropical.cpu.register_tile import KernelConfig
from frugalconv.ops.tropical.form import TropicalForm, TropicalSettings


def convolve(settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor], output: Tensor) -> None:
    call = _PreparedCall(settings, input, parameters, "forward")
    result = output if output.dtype == call.input.dtype else torch.empty_like(output, dtype=call.input.dtype)
    call.run_forward(result, return_indices=False)
    if result is not output:
        output.copy_(result)


def convolve_int16(
    settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor], output: Tensor
) -> bool:
    """Convolve dense float32 `input` with `parameters` packed for `Int16RegisterTile`.

    Return False, leaving `output` incomplete, if `input` has NaN or a value whose square overflows.
    """
    plan = launch.get_plan(input, parameters[0], settings.groups, settings.window, settings.channels_last)
    kernel = _compile_forward(plan, settings.form, KernelMode(False, False), False, False, int16=True)
    return launch.run_forward(kernel, plan, input, parameters, output, False)


def differentiate(
    settings: TropicalSettings,
    output_gradient: Tensor,
    input: Tensor,
    parameters: Sequence[Tensor],
    input_gradient: Tensor | None,
    parameter_gradients: Sequence[Tensor | None],
) -> None:
    call = _PreparedCall(settings, input, parameters, "backward")
    plan, split_count = call.plan, call.plan.descriptor.split_count
    output_gradient = layout.make_contiguous(output_gradient, settings.channels_last, call.input.dtype)
    tensors = call.input, call.parameters, output_gradient
    if call.form.is_adder:
        assert input_gradient is not None  # The parameter gradients need no kernel.
        kernel = _compile_adder_backward(plan, call.form, call.modes[0], call.channels_last_weights)
        launch.run_backward(kernel, plan, *tensors, None, input_gradient.zero_(), [], 0)
        return
    arg_extremum = None
    if call.form.reduction != "sum":
        arg_extremum = torch.empty_like(output_gradient)
        call.run_forward(arg_extremum, return_indices=True)

    split_gradients = []
    if any(gradient is not None for gradient in parameter_gradients):  # The kernel computes all or none.
        split_gradients = [
            parameter.new_empty(split_count, *parameter.shape)
            if gradient is None or split_count > 1
            else gradient
            for parameter, gradient in zip(parameters, parameter_gradients, strict=True)
        ]
    output_mask = input_gradient is not None, bool(split_gradients)
    for mode in call.modes:
        for accumulator in split_gradients if input_gradient is None else (input_gradient, *split_gradients):
            accumulator.zero_()
        kernel, size = _compile_backward(plan, call.form, mode, call.channels_last_weights, *output_mask)
        if launch.run_backward(kernel, plan, *tensors, arg_extremum, input_gradient, split_gradients, size):
            break

    for split_gradient, gradient in zip(split_gradients, parameter_gradients, strict=False):
        if gradient is not None and split_gradient is not gradient:
            torch.sum(split_gradient, 0, out=gradient)


class _PreparedCall:
    """The plan of one call, and its tensors made dense and cast to the parameters' dtype."""

    def __init__(
        self, settings: TropicalSettings, input: Tensor, parameters: Sequence[Tensor], direction: str
    ) -> None:
        weight, self.form = parameters[0], settings.form
        self.input = layout.make_contiguous(input, settings.channels_last, weight.dtype)
        self.channels_last_weights = not weight.is_contiguous() and layout.is_channels_last(weight)
        self.parameters = [
            layout.make_contiguous(tensor, self.channels_last_weights and tensor.dim() > 2, tensor.dtype)
            for tensor in parameters
        ]
        self.plan = launch.get_plan(
            self.input, weight, settings.groups, settings.window, settings.channels_last, direction
        )
        # The fast kernel runs first; the NaN-safe one runs only if a range check fails.
        self.modes = [KernelMode(nan_safe, settings.neutral) for nan_safe in (False, True)]
        if self.form.is_adder:
            self.modes = [AdderMode(nan_safe=True, neutral_padding=False)]

    def run_forward(self, result: Tensor, return_indices: bool) -> None:
        for mode in self.modes:
            kernel = _compile_forward(self.plan, self.form, mode, self.channels_last_weights, return_indices)
            if launch.run_forward(kernel, self.plan, self.input, self.parameters, result, return_indices):
                break


def _build_config(
    plan: Plan,
    form: TropicalForm,
    mode: KernelMode,
    channels_last: bool,
    max_cells: int,
    max_columns: int | None,
) -> KernelConfig:
    """Choose a register tile of at most `max_cells` windows and `max_columns` output channels."""
    if len(form.extremes[0]) == 2 and plan.taps.unroll_count != 1:  # Two extrema need twice the registers.
        max_cells //= 2
    rows = math.gcd(plan.descriptor.position_count, POSITION_MULTIPLE)
    columns = math.gcd(plan.descriptor.out_per_group, max_columns or max(2, max_cells // rows), max_cells)
    rows = min(rows, max_cells // columns)
    return KernelConfig(form, plan.shape.bits, mode, plan.taps, channels_last, rows, columns)


@functools.lru_cache(maxsize=256)
def _compile_forward(
    plan: Plan,
    form: TropicalForm,
    mode: KernelMode,
    channels_last: bool,
    return_indices: bool,
    int16: bool = False,
) -> int:
    max_cells, max_columns = REGISTER_COUNT // 4, None
    if int16 and plan.descriptor.position_count > 16:  # Integer latencies are lower, so small tiles suffice.
        max_cells, max_columns = (8, 1) if len(form.extremes[0]) == 2 else (4, 2)
    config = _build_config(plan, form, mode, channels_last, max_cells, max_columns)
    return compile_kernel(emit_forward_kernel, config._replace(int16=int16), return_indices)


@functools.lru_cache(maxsize=256)
def _compile_adder_backward(plan: Plan, form: TropicalForm, mode: KernelMode, channels_last: bool) -> int:
    rows = 1 if plan.descriptor.position_count % POSITION_MULTIPLE else REGISTER_COUNT // 8
    config = KernelConfig(form, plan.shape.bits, mode, TapConfig(0, 1), channels_last, rows, 2)
    return compile_kernel(emit_adder_input_gradient_kernel, config)


@functools.lru_cache(maxsize=256)
def _compile_backward(
    plan: Plan, form: TropicalForm, mode: KernelMode, channels_last: bool, *output_mask: bool
) -> tuple[int, int]:
    """Return the kernel and its extra scratch size in vectors. `output_mask` is (input, parameters)."""
    descriptor = plan.descriptor
    max_cells = REGISTER_COUNT // 4 if form.reduction == "sum" else 4
    max_columns = 1 if REGISTER_COUNT < 32 and count_register_taps(plan.taps) > 3 else 2
    config = _build_config(plan, form, mode, channels_last, max_cells, max_columns)
    routing_rows = 1 if plan.taps.unroll_count > 1 else config.tile_rows
    sizes = get_scratch_sizes(config, descriptor, min(descriptor.in_chunk_size, descriptor.in_per_group))
    return compile_kernel(emit_backward_kernel, config, routing_rows, *output_mask), sum(sizes)
