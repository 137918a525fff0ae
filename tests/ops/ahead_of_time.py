"""Compiles the Triton kernels that a call would launch, without needing a GPU."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from frugalconv.ops.tropical import cuda, dispatch, tensor_cores


@contextmanager
def capture_compilations(capability):
    """Yields a list that gains each compiled kernel. Arguments are specialised as in a real launch."""
    kernels = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps a cache for each device.
        get_current_stream=lambda device: 0,
    )

    def compile_only(kernel, grid):
        return lambda *args, **kwargs: kernels.append(kernel.warmup(*args, grid=grid, **kwargs))

    with ExitStack() as stack:
        # No kernel runs, so the argmin offsets are uninitialized.
        stack.enter_context(mock.patch.object(torch.Tensor, "index_put_"))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(triton.JITFunction, "__getitem__", compile_only))
        stack.enter_context(mock.patch.object(dispatch, "_import_backend", return_value=cuda))
        stack.enter_context(mock.patch.object(tensor_cores, "is_cuda_backend_selected", return_value=True))
        yield kernels


def inspect_binary(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True, stderr=subprocess.DEVNULL
        )


def get_resource_usage(kernel):
    """Registers, and bytes of stack and local memory, where spills go."""
    usage = inspect_binary(kernel, "-res-usage")
    return {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}


def has_register_spills(kernel):
    """A stack frame alone proves nothing: LLVM can leave an unused variable in it."""
    usage = get_resource_usage(kernel)
    return bool(usage["STACK"] or usage["LOCAL"]) and "STL" in inspect_binary(kernel, "-sass")
