"""Runs a compiled kernel on torch's OpenMP threads.

Torch's OpenMP workers spin between operators, so any other thread pool would compete with them for cores.
Numba's `prange` can use them, but it resets torch's thread count, may load a second runtime, and aborts after
a fork or on concurrent calls. Kernels are therefore passed directly to the OpenMP runtime that torch loaded.
"""

import ctypes
import functools
import os
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from frugalconv._torch_compat import EXTENSION_MODULE_PATH
from frugalconv.ops.backend import IMPORTING_PROCESS

_KERNEL_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# GNU's entry point, which LLVM's and Intel's runtimes export too, except on Windows.
_openmp_parallel = getattr(ctypes.CDLL(EXTENSION_MODULE_PATH), "GOMP_parallel", None)
if _openmp_parallel is not None:
    _openmp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _openmp_parallel.restype = None


def get_max_threads() -> int:
    # OpenMP's worker threads do not exist after a fork, so a parallel region would deadlock.
    return torch.get_num_threads() if os.getpid() == IMPORTING_PROCESS else 1


@functools.lru_cache(maxsize=1)
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return the fallback pool, used without OpenMP. Starting threads takes longer than a small kernel."""
    return ThreadPoolExecutor(thread_count)


def run_kernel(kernel: int, thread_count: int, *arguments: int | Iterable[int]) -> list[Any]:
    """Call `kernel` with the same arguments on up to `thread_count` threads, without the GIL.

    An iterable is passed as the address of an int64 array. Return the arguments, as modified by the kernel.
    """
    buffers = [value if isinstance(value, int) else array("q", value) for value in arguments]
    words = [value if isinstance(value, int) else value.buffer_info()[0] for value in buffers]
    frame = (ctypes.c_int64 * len(words))(*words)
    if thread_count == 1:
        _KERNEL_PROTOTYPE(kernel)(frame)
    elif _openmp_parallel is not None:
        _openmp_parallel(kernel, frame, thread_count, 0)
    else:
        list(_get_thread_pool(get_max_threads()).map(_KERNEL_PROTOTYPE(kernel), [frame] * thread_count))
    return buffers
