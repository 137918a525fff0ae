"""Launches the exact kernels, on tensors that are already in the layout that they read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frugalconv.ops.cuda.launcher import launch_kernel
from frugalconv.ops.cuda.window import ConvDimensions, Layout
from frugalconv.ops.tropical.cuda import config, packing
from frugalconv.ops.tropical.cuda.arg_extremum import scatter_to_arg_extremum
from frugalconv.ops.tropical.cuda.backward import backward
from frugalconv.ops.tropical.cuda.forward import forward
from frugalconv.ops.tropical.cuda.schedule import compute_launch_schedule, get_split_k_count
from frugalconv.ops.tropical.cuda.tile import ChannelSelection
from frugalconv.ops.tropical.form import TropicalSettings
from frugalconv.ops.window import ceil_div

# Without an explicit register limit, the assembler picks a lower one and spills to meet it.
_OPTIONS = {"num_warps": 1, "maxnreg": 255}
_NO_GRADIENTS = config.GradientMask()


class KernelArguments:
    """The arguments that all exact kernels share: the input, packed parameters and sizes."""

    def __init__(
        self,
        kernel: config.KernelName,
        settings: TropicalSettings,
        input: Tensor,
        parameters: Sequence[Tensor],
        batch: int,
        inputs: Layout,
        outputs: Layout,
        mask: config.GradientMask = _NO_GRADIENTS,
        selection: ChannelSelection | None = None,
    ) -> None:
        """`settings.channels_last` is set only for a depthwise layer."""
        weight, groups = parameters[0], settings.groups
        group_in, group_out = weight.shape[1], weight.shape[0] // groups
        self.kernel_config = kernel_config = config.select_config(
            kernel, settings, group_out, weight.dtype == torch.float64, mask
        )
        self.set_count = 1 if kernel_config.has_group_per_row else groups
        self.packed = packing.pack_parameters(parameters, self.set_count, kernel_config.rows)
        self.batch, self.plane = batch, outputs.depth * outputs.height * outputs.width
        self.counts = ConvDimensions(
            groups, group_in, group_out, tiles=len(self.packed), taps=kernel_config.taps
        )
        self._tile_count = self.counts.tiles * ceil_div(batch * self.plane, kernel_config.columns)
        self._input, self._layouts, self._selection = input, (inputs, outputs), selection

    def count_splits(self) -> int:
        return get_split_k_count(self.kernel_config, self.counts, self._tile_count)

    def launch_forward(self, bias_or_input: Tensor | None, partial_sums: Tensor) -> None:
        """Fill `partial_sums`, whose first axis has `count_splits()` entries."""
        grid, sizes = (self._tile_count, len(partial_sums)), (self.batch * self.plane, partial_sums.stride(0))
        self._launch(forward, grid, (bias_or_input, partial_sums, self._selection), *sizes)

    def launch_backward(self, gradient: Tensor, input_gradient: Tensor) -> Tensor:
        """Add to `input_gradient`, and return the packed gradient of the parameters."""
        if self.kernel_config.reduction != "sum":
            return self._scatter_to_arg_extremum(gradient, input_gradient)
        kernel_config, packed = self.kernel_config, self.packed
        # Copies of the parameters' gradient may take as much memory as the activations.
        max_copies = max(1, (gradient.numel() + self._input.numel()) // packed.numel())
        program_count, buffer_count, *partition = compute_launch_schedule(
            kernel_config, self.counts, self.batch, self.plane, max_copies
        )
        for_parameters = kernel_config.for_weights or kernel_config.for_gains
        sums = packed.new_zeros(buffer_count, *packed.shape) if for_parameters else packed[None]
        copy_stride = packed.numel() if kernel_config.deterministic else 0
        operands = gradient, input_gradient, sums, self._selection
        self._launch(backward, (program_count,), operands, self.batch, *partition, copy_stride)
        return sums.sum(0) if len(sums) > 1 else sums[0]

    def _scatter_to_arg_extremum(self, gradient: Tensor, input_gradient: Tensor) -> Tensor:
        kernel_config, positions, grid = self.kernel_config, self.batch * self.plane, (self._tile_count,)
        sums = torch.zeros_like(self.packed) if kernel_config.for_weights else self.packed
        if not kernel_config.deterministic:
            self._launch(scatter_to_arg_extremum, grid, (gradient, input_gradient, sums), positions)
            return sums

        offsets = [torch.empty_like(gradient, dtype=torch.int64) for _ in range(2)]
        self._launch(scatter_to_arg_extremum, grid, (gradient, *offsets), positions)
        if kernel_config.for_input:
            _scatter_add_deterministic(input_gradient, offsets[0], gradient)
        if kernel_config.for_weights:
            _scatter_add_deterministic(sums, offsets[1], gradient)
        return sums

    def _launch(self, kernel: Any, grid: tuple[int, ...], operands: tuple[Any, ...], *sizes: int) -> None:
        scalars = *sizes, *self._layouts, self.counts, self.kernel_config
        launch_kernel(kernel, grid, (self._input, self.packed, *operands), scalars, **_OPTIONS)


def _scatter_add_deterministic(total: Tensor, offsets: Tensor, gradient: Tensor) -> None:
    """In deterministic mode torch sorts the offsets, and sums in that order."""
    masked_gradient = gradient.to(total.dtype).masked_fill(offsets < 0, 0)
    total.as_strided([total.numel()], [1]).index_put_(
        (offsets.clamp_(min=0),), masked_gradient, accumulate=True
    )
