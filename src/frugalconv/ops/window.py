"""The geometry of a window that slides over 1 to 3 dimensions."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Size = int | Sequence[int]

LINEAR_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
PADDING_MODES = (*LINEAR_PADDING_MODES, "neutral")


class Window(NamedTuple):
    """Window geometry, with one entry per spatial axis. `before` and `after` are the padding."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def get_span(self) -> tuple[int, ...]:
        """Return the dilated kernel size."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def get_output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(size, *self, strict=True)
        return tuple([(n + before + after - d * (k - 1) - 1) // s + 1 for n, k, s, d, before, after in axes])

    def to_3d(self) -> "Window":
        """Return the window with axes of size 1 prepended, up to three axes."""
        ones, zeros = (1,) * (3 - len(self.kernel)), (0,) * (3 - len(self.kernel))
        kernel, stride, dilation, before, after = self
        return Window(ones + kernel, ones + stride, ones + dilation, zeros + before, zeros + after)

    def drop_padding(self) -> "Window":
        zeros = (0,) * len(self.kernel)
        return Window(self.kernel, self.stride, self.dilation, zeros, zeros)

    def crop_to_outputs(self, size: Sequence[int], outputs: Sequence[range]) -> tuple["Window", list[slice]]:
        """Return the window and the slices of an input of `size` that produce exactly `outputs`."""
        region, before, after = [], [], []
        for axis, output_range in enumerate(outputs):
            start = output_range.start * self.stride[axis] - self.before[axis]
            stop = output_range[-1] * self.stride[axis] - self.before[axis] + self.get_span()[axis]
            input_slice = slice(*(min(max(end, 0), size[axis]) for end in (start, stop)))
            region.append(input_slice)
            before.append(min(max(-start, 0), stop - start))
            after.append(stop - start - before[-1] - (input_slice.stop - input_slice.start))
        return self._replace(before=tuple(before), after=tuple(after)), region

    def pad_input(self, input: Tensor, mode: str = "constant", value: float | None = None) -> Tensor:
        pairs = list(zip(self.before, self.after, strict=True))
        return F.pad(input, [amount for pair in reversed(pairs) for amount in pair], mode, value)

    def unfold_input(self, input: Tensor) -> Tensor:
        """Zero-pad `(..., *size)` and return its windows, `(..., *output_size, taps)`."""
        dims = len(self.kernel)
        windows = self.pad_input(input)
        for axis, span in enumerate(self.get_span()):
            windows = windows.unfold(input.dim() - dims + axis, span, self.stride[axis])
            windows = windows[..., :: self.dilation[axis]]
        return windows.flatten(-dims)


NO_WINDOW = Window((), (), (), (), ())  # The geometry of a linear layer.


def make_window(dims: int, kernel_size: Size, stride: Size, padding: Size | str, dilation: Size) -> Window:
    """Validate the geometry arguments of nn.Conv, and expand them to `dims` axes."""
    zeros = (0,) * dims
    window = Window(
        _expand_to_axes("kernel_size", kernel_size, dims, minimum=1),
        _expand_to_axes("stride", stride, dims, minimum=1),
        _expand_to_axes("dilation", dilation, dims, minimum=1),
        zeros,
        zeros,
    )
    if not isinstance(padding, str):
        before = after = _expand_to_axes("padding", padding, dims, minimum=0)
    elif padding == "valid":
        before = after = zeros
    elif padding != "same":
        raise ValueError(f"padding must be 'same', 'valid', an integer or {dims} of them, got {padding!r}")
    elif window.stride != (1,) * dims:
        raise ValueError(f"padding='same' needs stride=1, got stride={stride}")
    else:
        before = tuple((span - 1) // 2 for span in window.get_span())
        after = tuple(span // 2 for span in window.get_span())
    return Window(window.kernel, window.stride, window.dilation, before, after)


def _expand_to_axes(name: str, value: Size, dims: int, minimum: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, dims) or not all(is_integer(v) and v >= minimum for v in values):
        raise ValueError(f"{name} must be an integer of at least {minimum}, or {dims} of them, got {value!r}")
    return tuple(int(v) for v in values) * (dims // len(values))


def ceil_div(numerator: Any, denominator: Any) -> Any:
    return (numerator + denominator - 1) // denominator


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, Integral))


def make_validated_window(
    kernel: Sequence[int],
    stride: Size,
    padding: Size | str,
    dilation: Size,
    padding_mode: str,
    size: Sequence[int],
) -> Window:
    """Return the window, validated for `size`. Cached: validation is slower than a small convolution."""
    arguments = (kernel, stride, padding, dilation, padding_mode, size)
    if not torch.compiler.is_compiling():
        with suppress(TypeError):  # Lists and symbolic sizes cannot be hashed.
            return _build_window_cached(*arguments)
    return _build_window(*arguments)


def _build_window(
    kernel: Sequence[int],
    stride: Size,
    padding: Size | str,
    dilation: Size,
    padding_mode: str,
    size: Sequence[int],
) -> Window:
    check_padding_mode(padding_mode)
    window = make_window(len(kernel), kernel, stride, padding, dilation)
    check_input_size(window, size, padding_mode)
    return window


_build_window_cached: Callable[..., Window] = lru_cache(maxsize=1024, typed=True)(_build_window)


def check_addressable(window: Window, size: Sequence[int]) -> None:
    """Raise if the padded positions of one channel would overflow the kernels' 32-bit offsets."""
    if math.prod(map(sum, zip(size, window.before, window.after, strict=True))) >= 2**30:
        raise ValueError(f"input must have under 2^30 padded positions per channel, got size {tuple(size)}")


def check_padding_mode(padding_mode: str, modes: tuple[str, ...] = PADDING_MODES) -> None:
    if padding_mode not in modes:
        raise ValueError(f"padding_mode must be one of {modes}, got {padding_mode!r}")


def check_input_size(window: Window, size: Sequence[int], padding_mode: str) -> None:
    """Raise if an input of `size` is too small for the kernel, or for the padding in `padding_mode`."""
    for axis, (length, output_length) in enumerate(zip(size, window.get_output_size(size), strict=True)):
        if length < 1 or output_length < 1:
            raise ValueError(
                f"input of size {tuple(size)} is too small: with padding {window.before} it must be at "
                f"least the dilated kernel size {window.get_span()}"
            )
        padding = window.after[axis]
        if (padding_mode == "reflect" and padding >= length) or (
            padding_mode == "circular" and padding > length
        ):
            raise ValueError(
                f"padding {window.after} is too wide for padding_mode={padding_mode!r} on input of size "
                f"{tuple(size)}: 'reflect' requires padding < size, and 'circular' padding <= size"
            )
        if padding_mode == "neutral" and _has_window_outside_input(window, axis, length):
            raise ValueError(
                f"padding_mode='neutral' requires every window to overlap the input, but with padding "
                f"{window.before} on input of size {tuple(size)} a window lies wholly in the padding"
            )


def _has_window_outside_input(window: Window, axis: int, length: int) -> bool:
    stride, dilation, before = window.stride[axis], window.dilation[axis], window.before[axis]
    span = window.get_span()[axis]
    last_start = (length + before + window.after[axis] - span) // stride * stride - before
    # A window can lie before or after the input, or its dilated taps can skip a short input.
    skips_input = dilation > length and any(
        start % dilation >= length for start in range(-before, min(0, last_start + 1), stride)
    )
    return before >= span or last_start >= length or skips_input
