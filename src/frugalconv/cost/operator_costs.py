"""Operation counts of torch's elementwise, reduction, pooling and normalization operators."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from frugalconv.families.rules import Counts, scale_counts

Formula = Callable[..., Counts]  # Takes the operator's first output, then its arguments.

# These move, select or create values, and do no arithmetic.
_FREE_OPERATOR_NAMES = """
_local_scalar_dense _reshape_alias _to_copy _unsafe_index _unsafe_view arange bernoulli cat channel_shuffle
clone col2im constant_pad_nd copy dropout embedding empty empty_like empty_permuted empty_strided fill flip
full full_like gather im2col index index_put index_select lift_fresh masked_fill native_dropout neg new_empty
new_empty_strided new_full new_ones new_zeros ones ones_like pixel_shuffle pixel_unshuffle repeat roll
scalar_tensor select_scatter slice_scatter squeeze stack transpose tril triu unsafe_chunk unsafe_split
as_strided unsqueeze where zero zeros zeros_like
reflection_pad{0}d replication_pad{0}d upsample_nearest{0}d _upsample_nearest_exact{0}d
"""
FREE_OPERATORS = {name for dims in (1, 2, 3) for name in _FREE_OPERATOR_NAMES.format(dims).split()}


def _make_elementwise_formula(**counts: int) -> Formula:
    return lambda output, *_, **__: scale_counts(output.numel(), **counts)


def _count_reduction(count_name: str, output: Tensor, input: Tensor, *_: Any, **__: Any) -> Counts:
    return Counter({count_name: max(input.numel() - output.numel(), 0)})


def _count_mean(output: Tensor, input: Tensor, *_: Any, **__: Any) -> Counts:
    return _count_reduction("additions", output, input) + Counter(multiplications=output.numel())


def _count_pool_taps(dims: int, kernel_size: list[int]) -> int:
    return math.prod(kernel_size * (dims // len(kernel_size)))


def _count_average_pool(dims: int, output: Tensor, _: Tensor, kernel_size: list[int], *__: Any) -> Counts:
    taps = _count_pool_taps(dims, kernel_size)
    return scale_counts(output.numel(), additions=taps - 1, multiplications=1 if taps > 1 else 0)


def _count_max_pool(dims: int, output: Tensor, _: Tensor, kernel_size: list[int], *__: Any) -> Counts:
    return scale_counts(output.numel(), comparisons=_count_pool_taps(dims, kernel_size) - 1)


def _count_adaptive_pool(output: Tensor, input: Tensor, _: Any, is_average: bool) -> Counts:
    axes = zip(input.shape, output.shape, strict=True)
    # Adjacent windows overlap by at most one element.
    taps = math.prod(in_size + out_size - math.gcd(in_size, out_size) for in_size, out_size in axes)
    if is_average:
        return Counter(additions=taps - output.numel(), multiplications=output.numel())
    return Counter(comparisons=taps - output.numel())


def _count_standardization(output: Tensor, weight: Any, bias: Any) -> Counts:
    """Count the mean, the deviations, the variance and the scaling, then any weight and bias."""
    multiplications, additions = 2 if weight is None else 3, 3 if bias is None else 4
    return scale_counts(output.numel(), multiplications=multiplications, additions=additions)


def _count_batch_norm(output: Tensor, _: Tensor, weight: Any, bias: Any, *args: Any) -> Counts:
    if any(argument is True for argument in args):  # training=True: it has no running statistics.
        return _count_standardization(output, weight, bias)
    return scale_counts(output.numel(), multiplications=1, additions=1)


def _count_add(output: Tensor, *_: Any, alpha: float = 1) -> Counts:
    return scale_counts(output.numel(), additions=1, multiplications=0 if abs(alpha) == 1 else 1)


def _count_power(output: Tensor, _: Any, exponent: Any) -> Counts:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        return scale_counts(output.numel(), multiplications=int(exponent) - 1)
    return scale_counts(output.numel(), exponentials=1)


def _count_clamp(output: Tensor, _: Tensor, *bounds: Any) -> Counts:
    return scale_counts(output.numel(), comparisons=sum(bound is not None for bound in bounds))


def _count_min_max(output: Tensor, input: Tensor, other: Any = None, *_: Any, **__: Any) -> Counts:
    is_elementwise = isinstance(other, Tensor)
    return Counter(comparisons=output.numel() if is_elementwise else input.numel() - output.numel())


_count_comparison = _make_elementwise_formula(comparisons=1)
_count_exponential = _make_elementwise_formula(exponentials=1)

_FORMULAS_BY_NAMES: dict[str, Formula] = {
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training": _count_batch_norm,
    "native_layer_norm": lambda output, _, __, weight, bias, ___: _count_standardization(
        output, weight, bias
    ),
    "native_group_norm": lambda output, _, weight, bias, *__: _count_standardization(output, weight, bias),
    "add sub rsub": _count_add,
    "mul div reciprocal": _make_elementwise_formula(multiplications=1),
    "pow": _count_power,
    "relu abs sign threshold clamp_min clamp_max maximum minimum eq ne lt le gt ge": _count_comparison,
    "hardtanh": _make_elementwise_formula(comparisons=2),
    "clamp": _count_clamp,
    "leaky_relu _prelu_kernel": _make_elementwise_formula(comparisons=1, multiplications=1),
    "hardsigmoid": _make_elementwise_formula(comparisons=2, additions=1, multiplications=1),
    "hardswish": _make_elementwise_formula(comparisons=2, additions=1, multiplications=2),
    "exp expm1 log log1p sqrt rsqrt sin cos erf tanh sigmoid silu gelu elu mish softplus": _count_exponential,
    "_softmax _safe_softmax _log_softmax": _count_exponential,
    "sum": partial(_count_reduction, "additions"),
    "mean": _count_mean,
    "amax amin argmax argmin": partial(_count_reduction, "comparisons"),
    "max min": _count_min_max,
    "_adaptive_avg_pool2d _adaptive_avg_pool3d": partial(_count_adaptive_pool, is_average=True),
    "adaptive_max_pool2d adaptive_max_pool3d": partial(_count_adaptive_pool, is_average=False),
    **{f"avg_pool{dims}d": partial(_count_average_pool, dims) for dims in (2, 3)},
    **{f"max_pool{dims}d max_pool{dims}d_with_indices": partial(_count_max_pool, dims) for dims in (2, 3)},
    **{
        f"upsample_{name}": _make_elementwise_formula(multiplications=taps, additions=taps - 1)
        for name, taps in {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16}.items()
    },
}
FORMULAS = {name: formula for names, formula in _FORMULAS_BY_NAMES.items() for name in names.split()}
