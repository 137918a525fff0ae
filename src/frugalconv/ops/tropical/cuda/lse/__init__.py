"""The tropical convolution on tensor cores: launches the kernels. `tile.py` gives the method.

The device decides for each input channel whether the error bound is small enough, so the host never waits.
Both the tensor-core and the exact kernels are always launched, and each skips the other's channels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frugalconv.ops.tropical.cuda import exact, packing
from frugalconv.ops.tropical.cuda.config import get_gradient_mask
from frugalconv.ops.tropical.cuda.lse import staging
from frugalconv.ops.tropical.cuda.lse.backward import compute_input_gradient, compute_parameter_gradients
from frugalconv.ops.tropical.cuda.lse.config import plan_kernel
from frugalconv.ops.tropical.cuda.lse.forward import compute_output
from frugalconv.ops.tropical.cuda.lse.prepare import prepare_weight_factors
from frugalconv.ops.tropical.cuda.tile import ChannelSelection
from frugalconv.ops.tropical.form import TropicalSettings
from frugalconv.ops.tropical.tensor_cores import Workspace


def convolve(
    settings: TropicalSettings,
    input: Tensor,
    parameters: Sequence[Tensor],
    bias: Tensor | None,
    output: Tensor,
    workspace: Workspace,
) -> None:
    """Fill `output`, and the `workspace` that `differentiate` needs."""
    layouts = staging.get_staged_layout(input.shape), staging.get_staged_layout(output.shape)
    selection, pitch = ChannelSelection(workspace.scales, workspace.statistics), layouts[1].channel_stride
    abs_max, padded_rows = workspace.statistics.zero_()[4:], workspace.factors.shape[2]
    staging.stage_tensor(input, workspace.input, channel_abs_max=abs_max)
    arguments = exact.KernelArguments(
        "forward", settings, workspace.input, parameters, len(input), *layouts, selection=selection
    )
    shape = arguments.counts.group_out, arguments.counts.group_in, arguments.kernel_config.rows

    coefficients = arguments.packed.new_empty(input.shape[1], 2 * workspace.factors.shape[1] + 1, padded_rows)
    plan = plan_kernel(prepare_weight_factors, settings, *shape)
    operands = (
        arguments.packed,
        abs_max,
        *selection,
        workspace.factors,
        workspace.scaled_factors,
        coefficients,
    )
    plan.launch((input.shape[1],), operands, padded_rows)

    plan = plan_kernel(compute_output, settings, *shape)
    grid, split_channels = plan.split_channels(pitch)
    partial_sums = arguments.packed.new_empty(grid[1] + arguments.count_splits(), output.shape[1], pitch)
    operands = (
        workspace.input,
        *selection,
        workspace.factors,
        coefficients,
        workspace.window_table,
        input.new_empty(input.shape[1], workspace.factors.shape[1], pitch),
        partial_sums,
    )
    plan.launch(grid, operands, arguments.batch * arguments.plane, split_channels, padded_rows, *layouts)
    arguments.launch_forward(None, partial_sums[grid[1] :])
    staging.unstage_sum(partial_sums, output, bias, selection=selection, first_exact=grid[1])


def differentiate(
    settings: TropicalSettings,
    output_gradient: Tensor,
    input_shape: Sequence[int],
    parameters: Sequence[Tensor],
    workspace: Workspace,
    input_gradient: Tensor | None,
    parameter_gradients: Sequence[Tensor | None],
) -> None:
    """Fill the gradients that are not None."""
    layouts = staging.get_staged_layout(input_shape), staging.get_staged_layout(output_gradient.shape)
    selection, pitch = ChannelSelection(workspace.scales, workspace.statistics), layouts[1].channel_stride
    mask = get_gradient_mask(settings.form, input_gradient, parameter_gradients)
    for_parameters, padded_rows = mask.for_weights or mask.for_gains, workspace.factors.shape[2]
    # The kernels' quotients need most of bfloat16's exponent range. float16 gradients are within the rest.
    is_bfloat16 = output_gradient.dtype == torch.bfloat16
    abs_max = torch.linalg.vector_norm(output_gradient, math.inf) if is_bfloat16 else None
    gradient = output_gradient.new_empty(output_gradient.shape[1], pitch)
    staging.stage_tensor(output_gradient, gradient, abs_max=abs_max)

    arguments = exact.KernelArguments(
        "backward", settings, workspace.input, parameters, input_shape[0], *layouts, mask, selection
    )
    shape = arguments.counts.group_out, arguments.counts.group_in, arguments.kernel_config.rows
    staged_gradient = (
        arguments.packed.new_zeros(1, *workspace.input.shape) if mask.for_input else arguments.packed
    )
    packed_gradient = arguments.launch_backward(gradient, staged_gradient)
    if input_gradient is not None:
        plan = plan_kernel(compute_input_gradient, settings, *shape)
        grid, split_channels = plan.split_channels(pitch)
        operands = (
            workspace.input,
            *selection,
            workspace.factors,
            workspace.scaled_factors if settings.form.has_gains else workspace.factors,
            workspace.window_table,
            gradient,
            staged_gradient,
        )
        plan.launch(grid, operands, split_channels, padded_rows, *layouts)
        staging.unstage_sum(staged_gradient, input_gradient, abs_max=abs_max)
    if for_parameters:
        plan = plan_kernel(compute_parameter_gradients, settings, *shape, mask.for_gains)
        grid, split_tiles = plan.split_columns(pitch)
        operands = (
            workspace.input,
            workspace.scales,
            workspace.factors,
            arguments.packed,
            workspace.window_table,
            gradient,
            packed_gradient,
        )
        plan.launch(grid, operands, split_tiles, padded_rows, *layouts)
        packing.unpack_gradients(packed_gradient, settings.groups, parameters, parameter_gradients, abs_max)
