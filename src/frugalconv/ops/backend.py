"""Conditions that decide between an operator's kernels and its plain-PyTorch reference."""

import functools
import importlib.util
import logging
import os
import shutil
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from frugalconv._torch_compat import (
    get_dispatch_mode_count,
    has_storage,
    is_forward_ad_active,
    is_func_transform_active,
    mark_constant_result,
)

IMPORTING_PROCESS = os.getpid()  # Recorded here because the kernels may first be imported after a fork.

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _ThreadMode(threading.local):
    reference = False
    counting = False


_thread_mode = _ThreadMode()


def needs_reference() -> bool:
    """Return whether the reference is requested, or required.

    torch cannot differentiate a custom operator in forward mode, or in a compiled `torch.func` transform.
    """
    compiled_transform = torch.compiler.is_compiling() and is_func_transform_active()
    return _thread_mode.reference or is_forward_ad_active() or compiled_transform


def is_eager_tensor(tensor: torch.Tensor) -> bool:
    """Return whether a kernel may read `tensor` by address: nothing traces or transforms it."""
    if is_compiling_or_jit_tracing() or type(tensor) not in _PLAIN_TYPES:
        return False
    if needs_reference() or is_func_transform_active() or get_dispatch_mode_count():
        return False
    return has_storage(tensor) and not tensor.is_neg()


def is_eager_cpu_tensor(tensor: torch.Tensor) -> bool:
    return is_eager_tensor(tensor) and tensor.is_cpu


def can_use_triton(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` has a dtype and device that Triton kernels support, and nothing traces it."""
    if not is_eager_tensor(tensor) or is_counting() or tensor.dtype not in _KERNEL_DTYPES:
        return False
    return is_experimental_gpu_enabled() and select_backend(tensor.device.type) == "cuda"


def are_kernel_operands(tensors: Iterable[Any], device: torch.device) -> bool:
    """Return whether every element of `tensors` is a contiguous plain tensor of a supported dtype."""
    return all(
        type(tensor) in _PLAIN_TYPES
        and tensor.dtype in _KERNEL_DTYPES
        and tensor.device == device
        and tensor.is_contiguous()
        for tensor in tensors
    )


def is_experimental_gpu_enabled() -> bool:
    """Return whether to use the GPU paths that have been tested only without a GPU."""
    return os.environ.get("FRUGALCONV_EXPERIMENTAL_GPU") == "1"


@mark_constant_result
def select_backend(device: str) -> str:
    """Return the name of the back-end module for the device type `device`."""
    if device == "cuda" and _is_triton_available():
        return "cuda"
    return "cpu" if device == "cpu" else "chunked"


@functools.cache
def _is_triton_available() -> bool:
    if reason := _get_triton_unavailable_reason():
        logging.getLogger("frugalconv").warning("GPU layers use the slower plain-PyTorch path: %s", reason)
    return reason is None


def _get_triton_unavailable_reason() -> str | None:
    if torch.version.hip is not None:  # ROCm GPUs are "cuda" devices too.
        return "the Triton kernels are for NVIDIA GPUs, and torch is built for ROCm"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    # Triton builds its driver module from C on first use, and searches for a compiler in this order.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc or clang, or set CC to one"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "Triton needs Python.h: install Python's development headers"
    if torch.cuda.is_available() and (capability := torch.cuda.get_device_capability()) < (8, 0):
        return f"Triton needs compute capability 8.0, and the GPU has {capability[0]}.{capability[1]}"
    return None


def is_compiling_or_jit_tracing() -> bool:
    """Return whether torch is compiling, or JIT tracing as `torch.onnx.export(dynamo=False)` does."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_exporting_or_jit_tracing() -> bool:
    """Return whether the traced graph may later run with other shapes, or in another runtime."""
    return _is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


@mark_constant_result
def _is_exporting() -> bool:
    """Evaluate `is_exporting()` eagerly: in torch 2.11, `torch.compile` traces it as True."""
    return torch.compiler.is_exporting()


def is_exporting_onnx() -> bool:
    return is_exporting_or_jit_tracing() and torch.onnx.is_in_onnx_export()


def is_counting() -> bool:
    return _thread_mode.counting


def reference_backend() -> AbstractContextManager[None]:
    """Run layers in plain PyTorch instead of their kernels.

    This is much slower, but has derivatives of every order. Only the calling thread is affected.

    Returns:
        A context manager. Run the forward pass inside it.
    """
    return _set_thread_mode(True, _thread_mode.counting)


def enable_counting() -> AbstractContextManager[None]:
    """Make this thread's layers countable: unfused, with the tropical convolution as one operator."""
    return _set_thread_mode(False, True)


@contextmanager
def _set_thread_mode(reference: bool, counting: bool) -> Iterator[None]:
    previous = _thread_mode.reference, _thread_mode.counting
    _thread_mode.reference, _thread_mode.counting = reference, counting
    try:
        yield
    finally:
        _thread_mode.reference, _thread_mode.counting = previous
