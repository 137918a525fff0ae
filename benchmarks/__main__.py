"""Prints speed and memory as Markdown. A `!` marks a figure over its target. Run it on an idle machine."""

import argparse
import importlib
import os
import sys

_MODULES = {
    "layers": ("speed", "memory", "formula"),
    "hypercomplex": ("algebras", "shapes", "models"),
    "sweep": ("odd", "norms", "families"),
    "deployment": ("optimized", "int16", "onnx"),
    **{name: (name,) for name in ("attention", "rivals", "training", "inputs", "commands")},
}
PARTS = {part: module for module, parts in _MODULES.items() for part in parts}
_ENVIRONMENT = {
    # glibc keeps freed memory. Otherwise page faults come and go, and can double either side's time.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "KINETO_LOG_LEVEL": "6",  # Silences the memory profiler.
}
_AVX2 = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", default="", help="a regular expression for the cases' names")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="limit our kernels and torch's to AVX2")
    arguments = parser.parse_args()
    environment = _ENVIRONMENT | (_AVX2 if arguments.avx2 else {})
    if not environment.items() <= os.environ.items():  # These are read as a process starts.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | environment)

    import torch

    from frugalconv.ops.cpu.target import VECTOR_BYTES

    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {arguments.threads} threads, {8 * VECTOR_BYTES}-bit vectors")
    for part in arguments.parts:
        getattr(importlib.import_module(f"benchmarks.{PARTS[part]}"), f"report_{part}")(arguments.cases)


main()
