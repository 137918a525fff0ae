"""The SIMD features of Numba's compilation target: the host CPU, unless NUMBA_CPU_FEATURES is set."""

from numba.core.registry import cpu_target

_triple, _, _feature_list = cpu_target.target_context.codegen().magic_tuple()
_features = _feature_list.split(",")

X86 = _triple.startswith("x86")
AVX512 = "+avx512f" in _features
X86_FMA = "+fma" in _features
VECTOR_BYTES = 64 if AVX512 else 32 if "+avx" in _features else 16
REGISTER_COUNT = 16 if X86 and not AVX512 else 32
