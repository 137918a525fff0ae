"""The hypercomplex CPU kernel, an implicit GEMM. The entry points are in `passes.py`."""
