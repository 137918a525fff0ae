"""The base class of frozen convolutions, and the conditions for using one."""

from typing import Any

import torch
from torch import Tensor, nn

import frugalconv.nn
from frugalconv.nn.base import ConvGeometry
from frugalconv.nn.checks import check_input
from frugalconv.ops import layout
from frugalconv.ops.window import Window, make_validated_window


def is_builtin_layer(layer: nn.Module) -> bool:
    """Return whether `layer` is of a class in `fc.nn`. A user's subclass may compute something else."""
    return type(layer) is getattr(frugalconv.nn, type(layer).__name__, None)


def is_cpu_kernel_operand(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


class FrozenConv(ConvGeometry):
    """Calls a CPU kernel directly, without torch's dispatcher, on weights in the kernel's layout."""

    bias: Any

    def __init__(self, layer: Any) -> None:
        object.__setattr__(self, "dims", layer.dims)
        super().__init__(layer.in_channels, layer.out_channels, layer.kernel_size, *layer.geometry)

    def forward(self, input: Tensor) -> Tensor:
        check_input(input, self.dims, self.in_channels)
        if not input.is_cpu or input.dtype != self.bias.dtype:
            raise TypeError(
                f"input must be {self.bias.dtype} on the CPU, as in example_input; "
                f"got {input.dtype} on {input.device}"
            )
        is_batched, padding_mode = input.dim() > self.dims + 1, self.padding_mode
        batch = input if is_batched else input[None]
        window = make_validated_window(
            self.kernel_size, self.stride, self.padding, self.dilation, padding_mode, batch.shape[2:]
        )
        channels_last = layout.is_channels_last(batch)
        if padding_mode not in ("zeros", "neutral"):
            batch, window = window.pad_input(batch, padding_mode), window.drop_padding()
        output = self._convolve_batch(batch, window, channels_last)
        return output if is_batched else output[0]

    def _convolve_batch(self, batch: Tensor, window: Window, channels_last: bool) -> Tensor:
        raise NotImplementedError
