"""The residual 1-D convolution (RCN) block."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv._torch_compat import has_hooks
from frugalconv.nn.checks import check_dtype, check_input, check_positive_integer
from frugalconv.nn.docstrings import expand_docstring
from frugalconv.ops.rcn import dispatch, reference
from frugalconv.ops.window import LINEAR_PADDING_MODES, Size, Window, check_padding_mode, make_window


@expand_docstring
class RCNBlock(nn.Module):
    """A block of residual depthwise 1-D convolutions, which replaces a convolution and its batch norm.

    It computes::

        for axis in spatial_axes:
            x = x + batch_norm(depthwise_conv1d(x, axis))
        output = average_pool(x, stride)

    Args:
        channels: The number of input and output channels.
        kernel_size: One integer for a 2-D block, or one for each of 1 to 3 spatial axes.
        stride: The size and stride of the final average pooling.
        padding: With `"same"`, the output size is `ceil(size / stride)`. With any other `nn.Conv` padding,
            the result is cropped or zero-padded to the size that `nn.Conv` gives.
        dilation: The spacing between the taps of each convolution.
        {padding_mode_arg}
        norm: Whether a batch norm follows each convolution.
        {factory_args}

    Shape:
        - Input: `(N, channels, *size)` or `(channels, *size)`.
        - Output: `(N, channels, *output_size)` or `(channels, *output_size)`.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | str = "same",
        dilation: Size = 1,
        padding_mode: str = "zeros",
        norm: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dims = dims = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if not 1 <= dims <= 3:
            raise ValueError(f"kernel_size must be an integer, or 1 to 3 of them, got {kernel_size!r}")
        check_positive_integer("channels", channels)
        check_padding_mode(padding_mode, LINEAR_PADDING_MODES)
        check_dtype("dtype", dtype or torch.get_default_dtype())
        same = make_window(dims, kernel_size, 1, "same", dilation)
        requested = make_window(dims, kernel_size, 1, padding, dilation)
        self.channels, self.stride = channels, make_window(dims, 1, stride, 0, 1).stride
        # The padding beyond "same". Negative values crop.
        before = tuple(map(operator.sub, requested.before, same.before))
        after = tuple(map(operator.sub, requested.after, same.after))
        self._margins = same._replace(before=before, after=after) if any(before + after) else None

        conv, batch_norm = dispatch.SUBMODULE_TYPES[dims]
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        for axis in range(dims):
            kernel = [length if index == axis else 1 for index, length in enumerate(same.kernel)]
            options = {"padding_mode": padding_mode, "device": device, "dtype": dtype}
            self.convs.append(
                conv(channels, channels, kernel, 1, "same", same.dilation, channels, False, **options)
            )
            self.norms.append(batch_norm(channels, device=device, dtype=dtype) if norm else nn.Identity())

    def forward(self, input: Tensor) -> Tensor:
        batch, can_fuse_pool = _add_batch_axis(input, self.dims, self.channels), self._margins is None
        features, stride = dispatch.apply_axis_convolutions(
            batch, self.convs, self.norms, self.stride, can_fuse_pool, self._apply_submodules
        )
        if self._margins is not None:
            features = _pad_margins(features, self._margins.before, self._margins.after)
        return _pool_and_unbatch(features, input, stride)

    def _apply_submodules(self, features: Tensor) -> Tensor:
        if self.is_one_convolution():
            convolve = getattr(F, f"conv{self.dims}d")
            return convolve(
                features, self.compute_merged_weight(), None, 1, "same", self.convs[0].dilation, self.channels
            )
        for conv, norm in zip(self.convs, self.norms, strict=True):
            features = norm(conv(features)) + features
        return features

    def compute_merged_weight(self) -> Any:
        """Return the weight of the equivalent depthwise convolution, if `is_one_convolution()`."""
        return math.prod([get_depthwise_taps(conv.weight) for conv in self.convs])

    def is_one_convolution(self) -> bool:
        """Return whether the block can run as one depthwise convolution: one memory pass instead of four."""
        convs: list[Any] = list(self.convs)
        if not all(isinstance(norm, nn.Identity) for norm in self.norms) or any(
            map(has_hooks, [*convs, *self.norms])
        ):
            return False
        return all(conv.padding_mode == "zeros" and max(conv.kernel_size) in (1, 3, 5) for conv in convs)

    def extra_repr(self) -> str:
        return f"{self.channels}, stride={self.stride}"


def get_depthwise_taps(weight: Any) -> Tensor:
    """Return `weight` plus the identity kernel, so that a "same" convolution also adds its input."""
    padding = [amount for length in weight.shape[:1:-1] for amount in ((length - 1) // 2, length // 2)]
    return weight + F.pad(weight.new_ones([1] * (weight.dim() - 2)), padding)


def _add_batch_axis(input: Tensor, dims: int, channels: int) -> Tensor:
    check_input(input, dims, channels)
    return input if input.dim() == dims + 2 else input[None]


def _pad_margins(features: Tensor, before: tuple[int, ...], after: tuple[int, ...]) -> Tensor:
    if any(sum(axis) < 1 for axis in zip(features.shape[2:], before, after, strict=True)):
        raise ValueError(
            f"input of size {tuple(features.shape[2:])} is smaller than the kernel, even with padding"
        )
    return Window((), (), (), before, after).pad_input(features)


def _pool_and_unbatch(features: Tensor, input: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Pool `features`, and remove the batch axis if `input` had none."""
    features = reference.average_pool(features, stride)
    return features if input.dim() == features.dim() else features[0]


# Symbolic tracing cannot follow the shapes.
torch.fx.wrap("_add_batch_axis")
torch.fx.wrap("_pool_and_unbatch")
torch.fx.wrap("get_depthwise_taps")
torch.fx.wrap("_pad_margins")
