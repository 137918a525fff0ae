"""Argument and input validation for every layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frugalconv.ops.window import is_integer

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_FLOAT_DTYPES = (torch.float32, torch.float64, *_HALF_DTYPES)
_MAX_COMPONENTS = 256  # An algebra's rule has n³ elements.


def check_positive_integer(name: str, value: int) -> None:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_channels(name: str, channels: int, groups: int) -> None:
    check_positive_integer("groups", groups)
    check_positive_integer(name, channels)
    if channels % groups:
        raise ValueError(f"{name} must be a multiple of groups={groups}, got {channels}")


def check_multiple(name: str, channels: int, multiple: int, multiple_label: str) -> None:
    check_positive_integer(name, channels)
    if channels % multiple:
        lower = channels - channels % multiple
        upper = lower + multiple
        nearest = f"counts are {lower} and {upper}" if lower else f"count is {upper}"
        raise ValueError(
            f"{name} must be a multiple of {multiple_label}, got {channels}: the nearest valid {nearest}"
        )


def check_components(name: str, n: int) -> None:
    if not is_integer(n) or not 1 <= n <= _MAX_COMPONENTS:
        raise ValueError(f"{name} must be an integer from 1 to {_MAX_COMPONENTS}, got {n!r}")


def check_cayley_dickson(name: str, n: int) -> None:
    check_components(name, n)
    if n & (n - 1):
        raise ValueError(
            f"{name} must be a power of 2 in a Cayley-Dickson algebra, got {n}; vectormap and PHM take any n"
        )


def check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, got {dtype}")


def check_input(input: Tensor, dims: int, channels: int) -> None:
    check_tensor("input", input)
    if input.dim() not in (dims + 1, dims + 2) or input.shape[-dims - 1] != channels:
        size = ("L", "H, W", "D, H, W")[dims - 1]
        raise ValueError(
            f"input must have {channels} channels, in shape (N, {channels}, {size}) or ({channels}, {size}), "
            f"got {tuple(input.shape)}"
        )
    check_dtype("input", input.dtype)


def check_shape_and_device(name: str, parameter: Tensor, shape: Sequence[int], input: Tensor) -> None:
    check_tensor(name, parameter)
    if parameter.shape != shape:
        raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}, got {tuple(parameter.shape)}")
    if parameter.device != input.device:
        raise ValueError(
            f"input is on {input.device} but {name} is on {parameter.device}: move one with .to()"
        )


def validate_and_cast_parameter(name: str, parameter: Tensor, shape: Sequence[int], input: Tensor) -> Tensor:
    """Validate `parameter` and return it in the compute dtype: float64 for float64 input, else float32."""
    check_shape_and_device(name, parameter, shape, input)
    compute_dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    if parameter.dtype == compute_dtype:
        return parameter
    if input.dtype in _HALF_DTYPES and parameter.dtype in _HALF_DTYPES:
        return parameter.float()
    raise TypeError(f"input is {input.dtype} but {name} is {parameter.dtype}: convert one with .to()")
