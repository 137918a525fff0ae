"""Frozen tropical convolutions for the CPU, in floating point and in int16."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv._torch_compat import get_buffer_dict
from frugalconv.families.common.frozen_conv import FrozenConv
from frugalconv.families.rules import QuantizedLayer
from frugalconv.ops import layout, tropical
from frugalconv.ops.tropical.form import FORMS, TropicalSettings
from frugalconv.ops.tropical.quantization import QuantizedParameters
from frugalconv.ops.window import Window, check_addressable, make_window


class FrozenTropicalConv(FrozenConv):
    def __init__(
        self, layer: Any, form: str, weights: list[Tensor], gains: list[Tensor], bias: Tensor
    ) -> None:
        super().__init__(layer)
        gain_names = ["min_gain", "max_gain"] if gains else []
        self.form, self._names = form, [*layer.weight_names, *gain_names, "bias"]
        for name, tensor in zip(self._names, [*weights, *gains, bias], strict=True):
            self.register_buffer(name, tensor.detach().contiguous())

    def _convolve_batch(self, batch: Tensor, window: Window, channels_last: bool) -> Tensor:
        check_addressable(window, batch.shape[2:])
        shape = len(batch), self.out_channels, *window.get_output_size(batch.shape[2:])
        output = layout.allocate_tensor(shape, batch, channels_last)
        if len(batch):
            form = FORMS[self.form].simplify_reduction(self.in_channels // self.groups)
            has_neutral_padding = self.padding_mode == "neutral" and max(window.after) > 0
            settings = TropicalSettings(form, window, self.groups, has_neutral_padding, channels_last)
            buffers = get_buffer_dict(self)
            self._run_kernel(settings, batch, [buffers[name] for name in self._names], output)
        return output

    def _run_kernel(
        self, settings: TropicalSettings, batch: Tensor, parameters: list[Any], output: Tensor
    ) -> None:
        from frugalconv.ops.tropical import cpu  # Numba is slow to import.

        cpu.convolve(settings, batch, parameters, output)

    def extra_repr(self) -> str:
        return f"{self.form}, {super().extra_repr()}"


def _interleave_channel_pairs(tensor: Tensor) -> Tensor:
    """Reshape (out, in, ...) to (out, ceil(in / 2), taps, 2): a vector lane holds two input channels."""
    flat = tensor.reshape(*tensor.shape[:2], -1)
    return F.pad(flat, (0, 0, 0, flat.shape[1] % 2)).unflatten(1, (-1, 2)).mT


class Int16TropicalConv(FrozenTropicalConv, QuantizedLayer):
    """Row 0 of `bias` is (input factor, input limit). Every other row is a channel's (scale, bias)."""

    def __init__(self, layer: Any, form: str, quantized: QuantizedParameters) -> None:
        weights = [_interleave_channel_pairs(weight) for weight in quantized.weights]
        gains = [_interleave_channel_pairs(gain) for gain in quantized.gains]
        output_rows = torch.stack([quantized.output_scale, quantized.bias], 1)
        input_row = output_rows.new_tensor([[quantized.input_factor, quantized.input_limit]])
        super().__init__(layer, form, weights, gains, torch.cat([input_row, output_rows]))

    def get_input_range(self) -> tuple[float, int]:
        factor, limit = self.bias[0].tolist()
        return factor, int(limit)

    def export_integers(self, test_input: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        shape, tensors = (self.out_channels, self.in_channels // self.groups), {}
        for name in self._names[:-1]:
            rows = self.get_buffer(name).mT.flatten(1, 2)[:, : shape[1]]
            tensors[name] = rows.reshape(shape if name.endswith("gain") else shape + self.kernel_size)
        # float64 represents every sum exactly.
        weights = [tensor.double() for name, tensor in tensors.items() if name.endswith("weight")]
        gains = [tensor.double() for name, tensor in tensors.items() if name.endswith("gain")]
        factor, limit = self.get_input_range()
        window = make_window(self.dims, self.kernel_size, self.stride, self.padding, self.dilation)
        integers = (test_input * factor).clamp(-limit, limit).round()
        padded = window.pad_input(
            integers.double(), "constant" if self.padding_mode == "zeros" else self.padding_mode
        )
        sums = tropical.tropical_conv(
            self.form, padded, weights, gains, None, window.drop_padding(), self.groups, False, False
        )
        description = {"form": self.form, "groups": self.groups, "padding_mode": self.padding_mode}
        # These keys are part of the file format, so they do not come from the field names of `Window`.
        description |= dict(zip(("kernel", "stride", "dilation", "before", "after"), window, strict=True))
        return description, tensors | {
            "input_factor": torch.tensor(factor),
            "input_limit": torch.tensor(limit, dtype=torch.int16),
            "output_scale": self.bias[1:, 0],
            "bias": self.bias[1:, 1],
            "test_input": integers.short(),
            "test_sums": sums.int(),
        }

    def _run_kernel(
        self, settings: TropicalSettings, batch: Tensor, parameters: list[Any], output: Tensor
    ) -> None:
        from frugalconv.ops.tropical import cpu

        batch = layout.make_contiguous(batch, settings.channels_last, batch.dtype)
        if not cpu.convolve_int16(settings, batch, parameters, output):
            if batch.isnan().any():
                raise ValueError("the input of an int16 layer contains NaN, which integers cannot represent")
            factor, limit = self.get_input_range()
            bound = (limit + 1) / factor
            cpu.convolve_int16(settings, batch.clamp(-bound, bound), parameters, output)
