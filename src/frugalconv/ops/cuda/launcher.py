"""Launches Triton kernels with little host overhead."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

Operand = Tensor | tuple[Tensor, ...] | None


@functools.lru_cache(maxsize=1024)  # Triton keeps a cache entry for each distinct object.
def _mark_constant(config: Any) -> Any:
    """Wrap each field of a dataclass in `tl.constexpr`, which Triton 3.6 requires of loop bounds."""
    return dataclasses.replace(config, **{name: tl.constexpr(value) for name, value in vars(config).items()})


def _is_config(value: Any) -> bool:
    return dataclasses.is_dataclass(value)


class Launcher:
    """A kernel bound to its grid and its trailing scalar arguments, for use on one device.

    Triton derives a cache key from every argument on every launch. With the scalars fixed, only the dtypes
    and alignments of the tensors can select another binary, so later launches call the binary directly.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *scalars: Any, **options: int) -> None:
        self._kernel, self._grid = kernel, (*grid, 1, 1)[:3]
        self._scalars = [_mark_constant(value) if _is_config(value) else value for value in scalars]
        # Fused multiply-adds are explicit because Triton 3.10 disables them by default.
        self._options = {"num_stages": 1, "enable_fp_fusion": True, **options}
        self._runners: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *operands: Operand) -> None:
        """Launch on the current stream of the device of `operands[0]`, which must be a tensor."""
        signature: list[Any] = []
        for operand in operands:
            for tensor in operand if isinstance(operand, tuple) else (operand,):
                signature += (None,) if tensor is None else (tensor.dtype, tensor.data_ptr() % 16)
        key = tuple(signature)
        with torch.cuda.device_of(operands[0]):
            if runner := self._runners.get(key):
                runner(*operands, *self._scalars)
            # The interpreter returns no binary.
            elif binary := self._kernel[self._grid](*operands, *self._scalars, **self._options):
                self._runners[key] = binary[self._grid]


@functools.lru_cache(maxsize=4096)
def _get_launcher(
    kernel: Any, device: torch.device, grid: tuple[int, ...], *scalars: Any, **options: int
) -> Launcher:
    return Launcher(kernel, grid, *scalars, **options)


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], operands: tuple[Any, ...], scalars: tuple[Any, ...], **options: int
) -> None:
    """Launch `kernel(*operands, *scalars)` through a cached `Launcher`."""
    _get_launcher(kernel, operands[0].device, grid, *scalars, **options)(*operands)
