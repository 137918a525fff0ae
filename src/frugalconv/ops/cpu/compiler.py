"""JIT compilation of kernels with Numba, and their disk cache."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from frugalconv.ops.cpu.simd import INDEX, Pointer, Value, builder

KernelEmitter = Callable[..., None]

_SIGNATURE = numba.void(numba.types.CPointer(numba.int64))
_emitters: dict[str, tuple[KernelEmitter, tuple[Hashable, ...]]] = {}
_compiled_kernels: dict[str, Any] = {}  # Keeps the machine code alive.


@functools.cache
def compile_kernel(emitter: KernelEmitter, *constants: Hashable) -> int:
    """Return the address of `emitter(*constants, *arguments)`, compiled to `void f(int64_t *arguments)`."""
    digest = hashlib.sha256(repr((emitter.__module__, constants, _hash_sources())).encode()).hexdigest()
    name = f"{emitter.__name__.removeprefix('emit_')}_{digest[:16]}"

    def run_kernel(frame: Any) -> None:
        _emit_kernel_body(name, frame)

    # One cache file per kernel: Numba's shared index files are unsafe with concurrent processes.
    run_kernel.__qualname__ = name
    with global_compiler_lock:
        if name not in _compiled_kernels:
            _emitters[name] = emitter, constants
            try:
                _compiled_kernels[name] = numba.cfunc(_SIGNATURE, cache=True)(run_kernel)
            except (RuntimeError, OSError):  # No cache directory is writable.
                _compiled_kernels[name] = numba.cfunc(_SIGNATURE)(run_kernel)
    return _compiled_kernels[name].address


@functools.cache
def _hash_sources() -> str:
    """Hash all of `ops/` for the cache key. Numba invalidates its cache only when this file changes."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _emit_kernel_body(_: Any, name: Any, frame: Any) -> Any:
    emitter, constants = _emitters[name.literal_value]
    argument_count = len(inspect.signature(emitter).parameters) - len(constants)

    def generate_code(context: Any, ir_builder: Any, _: Any, values: Any) -> Any:
        builder.set(ir_builder)
        arguments = Pointer(Value(values[1]), INDEX)
        emitter(*constants, *(arguments[index] for index in range(argument_count)))
        return context.get_dummy_value()

    return numba.void(name, frame), generate_code
