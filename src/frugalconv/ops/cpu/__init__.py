"""Infrastructure for the CPU kernels: a SIMD code generator, tiling, staging, loop nests and threads."""
