"""Base classes of the layers that take the arguments of `nn.Conv`."""

import math
from typing import Any, ClassVar

import torch
from torch import nn

from frugalconv.nn.checks import check_channels, check_dtype, check_positive_integer
from frugalconv.nn.docstrings import expand_docstring
from frugalconv.ops.window import PADDING_MODES, Size, check_padding_mode, make_window


class ConvGeometry(nn.Module):
    """Validates and stores the geometry arguments of `nn.Conv`.

    It does not subclass `nn.Conv`, because tools would treat it as a linear map and fold it incorrectly.
    """

    dims: ClassVar[int]
    padding_modes: ClassVar[tuple[str, ...]] = PADDING_MODES
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        padding: Size | str,
        dilation: Size,
        groups: int,
        padding_mode: str,
    ) -> None:
        super().__init__()
        check_positive_integer("in_channels", in_channels)
        check_positive_integer("out_channels", out_channels)
        check_positive_integer("groups", groups)
        check_padding_mode(padding_mode, self.padding_modes)
        window = make_window(self.dims, kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = int(in_channels), int(out_channels), int(groups)
        self.kernel_size, self.stride, self.dilation = window.kernel, window.stride, window.dilation
        self.padding = padding if isinstance(padding, str) else window.before
        self.padding_mode = padding_mode

    @property
    def geometry(self) -> tuple[Any, ...]:
        """`(stride, padding, dilation, groups, padding_mode)`, which follow `bias` in `nn.functional`."""
        return self.stride, self.padding, self.dilation, self.groups, self.padding_mode

    def extra_repr(self) -> str:
        ones, zeros = (1,) * self.dims, (0,) * self.dims
        defaults = {"padding": zeros, "dilation": ones, "groups": 1, "padding_mode": "zeros"}
        parts = [
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        ]
        parts += [
            f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]
        ]
        if self.bias is None:
            parts.append("bias=False")
        return ", ".join(parts)


@expand_docstring
class ConvLike(ConvGeometry):
    """Base class of a layer with the arguments and parameters of `nn.Conv`.

    A subclass sets `dims` to 1, 2 or 3 and defines `forward`. Each name in `weight_names` is a parameter of
    shape `(out_channels, in_channels / groups, *kernel_size)`.

    Args:
        {channel_args}
        {geometry_args}
        bias: Whether to add a learned bias.
        {tropical_padding_mode_arg}
        {factory_args}
    """

    weight_names: ClassVar[tuple[str, ...]] = ("weight",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        check_channels("in_channels", in_channels, groups)
        check_channels("out_channels", out_channels, groups)
        check_dtype("dtype", dtype or torch.get_default_dtype())

        def make_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        for name in self.weight_names:
            self.register_parameter(
                name, make_parameter(out_channels, in_channels // groups, *self.kernel_size)
            )
        self.register_parameter("bias", make_parameter(out_channels) if bias else None)
        ConvLike.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Initialize the weights and the bias as `nn.Conv` does."""
        bound = (self.in_channels // self.groups * math.prod(self.kernel_size)) ** -0.5
        for name in self.weight_names:
            self._init_weight(getattr(self, name), bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def _init_weight(self, weight: torch.Tensor, bound: float) -> None:
        nn.init.uniform_(weight, -bound, bound)
