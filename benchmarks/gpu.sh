#!/bin/sh
# The GPU tests, then the GPU benchmarks, from a plain checkout with no network. docs/gpu.md lists the packages.
set -eu
cd "$(dirname "$0")/.."
export PYTHONPATH="src${PYTHONPATH:+:$PYTHONPATH}"
export FRUGALCONV_EXPERIMENTAL_GPU=1
python="${PYTHON:-python3}"
"$python" -c 'import sys, torch, triton; torch.cuda.is_available() or sys.exit("torch finds no CUDA device")'
# Most of the tests' time is compilation, which runs on the CPU.
"$python" -m pytest --quiet --numprocesses auto --maxprocesses 16 \
    tests/ops/test_*_cuda.py tests/ops/test_tropical_tensor_cores.py tests/training/test_cuda.py
for benchmark in gpu gpu_blocks gpu_training; do
    "$python" -m "benchmarks.$benchmark"
done
