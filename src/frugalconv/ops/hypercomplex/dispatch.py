"""Selects the algorithm for a layer: by measured time in eager CUDA calls, otherwise by estimated cost."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from frugalconv._torch_compat import is_func_transform_active
from frugalconv.ops import backend, layout
from frugalconv.ops.hypercomplex import algebra, autotune, custom_op, grouped_conv, reference
from frugalconv.ops.window import Window, ceil_div

_KERNEL_MAX_N = 16
_CAYLEY_DICKSON_PRODUCTS = {n: len(algebra.get_cayley_dickson_scheme(n).scales) for n in (2, 4, 8, 16)}
# Costs per element, in multiply-adds. Fitted to timings of random layers, then biased towards expansion.
_STAGING_COST, _EXPANSION_COST, _TRANSPOSE_COST, _READ_COST = 12, 128, 80, 8
_LANES = 16
# Below this many multiply-adds launch overhead dominates on a GPU, and it is lowest for the expanded weight.
_AUTOTUNE_MIN_COST = 2**30


def hypercomplex_conv(
    input: Tensor,
    weight: Tensor,
    rule: Tensor | None,
    signs: Tensor | None,
    bias: Tensor | None,
    window: Window,
    groups: int,
    channels_last: bool,
) -> Tensor:
    """Convolve a batch with `rule`, with a vectormap's `signs`, or if both are None by Cayley-Dickson."""
    # Traced and transformed tensors must not be stored in a cache.
    is_eager = (
        type(input) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and not (backend.is_compiling_or_jit_tracing() or is_func_transform_active())
    )
    compute = functools.partial(_run_algorithm, window, groups, channels_last, is_eager)
    operands, algorithm = (input, weight, rule, signs, bias), "expanded"
    # An exported graph must run at every size and in every runtime, so it always expands the weight.
    if (
        not (backend.needs_reference() or backend.is_counting())
        and (is_eager or not backend.is_exporting_or_jit_tracing())
        and groups == 1
        and input.numel() > 0
    ):
        if is_eager and backend.can_use_triton(input):
            algorithm = _select_algorithm_by_timing(compute, operands, window, channels_last)
        else:
            products = _count_kernel_products(input, weight.shape[0], signs) if rule is None else 0
            select = _select_algorithm_cached if is_eager else _select_algorithm
            algorithm = select(input.shape, weight.shape, window, products, channels_last)
    return compute(algorithm, *operands)


def _run_algorithm(
    window: Window,
    groups: int,
    channels_last: bool,
    use_cache: bool,
    algorithm: str,
    input: Tensor,
    weight: Tensor,
    rule: Tensor | None,
    signs: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    if algorithm == "kernel":
        return layout.make_contiguous(
            custom_op.convolve(input, weight, signs, bias, window), channels_last, input.dtype
        )
    if algorithm == "grouped":
        return grouped_conv.convolve(input, weight, bias, window, channels_last, _get_compute_dtype(input))
    rule = get_algebra_rule(weight, rule, signs, use_cache=use_cache)
    if algorithm == "pairwise":
        output = reference.convolve_pairwise(input, weight, rule, bias, window)
    else:
        output = reference.convolve_expanded(input, weight, rule, bias, window, groups, channels_last)
    return layout.make_contiguous(output, channels_last, output.dtype)


def _get_compute_dtype(input: Tensor) -> torch.dtype:
    device = input.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype


def _select_algorithm_by_timing(
    compute: Callable[..., Tensor], operands: tuple[Any, ...], window: Window, channels_last: bool
) -> str:
    input, weight, rule, signs, _ = operands
    is_cayley_dickson, dtype = rule is None and signs is None, _get_compute_dtype(input)
    problem = input.shape, weight.shape, window, dtype, is_cayley_dickson
    algorithms = _list_gpu_algorithms(*problem)
    if len(algorithms) == 1:
        return algorithms[0]
    key = problem, input.device, input.dtype, input.stride(), weight.dtype, weight.stride(), channels_last
    return autotune.select_algorithm(key, algorithms, compute, operands)


@functools.lru_cache(maxsize=1024)
def _list_gpu_algorithms(
    input_shape: torch.Size,
    weight_shape: torch.Size,
    window: Window,
    dtype: torch.dtype,
    is_cayley_dickson: bool,
) -> tuple[str, ...]:
    """Return the algorithms to time, starting with the default."""
    algorithms = ["expanded"]
    if (
        weight_shape[0] * math.prod(weight_shape) * (_count_positions(input_shape, window) + _EXPANSION_COST)
        >= _AUTOTUNE_MIN_COST
    ):
        if is_cayley_dickson and grouped_conv.is_supported(input_shape, weight_shape, window, dtype):
            algorithms.append("grouped")
        if _select_algorithm(input_shape, weight_shape, window, 0, True) == "pairwise":
            algorithms.append("pairwise")
    return tuple(algorithms)


def get_algebra_rule(
    weight: Tensor, rule: Tensor | None, signs: Tensor | None, use_cache: bool = False
) -> Tensor:
    """Return `rule`, or build the fixed rule. It is not a buffer, since `to_empty` would erase that."""
    if rule is not None:
        return rule
    get_rule = _get_fixed_rule_cached if use_cache else algebra.get_fixed_rule
    fixed = get_rule(signs is not None, int(weight.shape[0]), weight.dtype, weight.device)
    return fixed if signs is None else fixed * signs


def _count_kernel_products(input: Tensor, n: int, signs: Tensor | None) -> int:
    """Return the CPU kernel's real products per hypercomplex product, or 0 if it does not apply."""
    if not (input.is_cpu and input.dtype in (torch.float32, torch.float64) and 1 < n <= _KERNEL_MAX_N):
        return 0
    if torch.is_autocast_enabled("cpu") or is_func_transform_active():
        return 0
    if signs is None:
        return _CAYLEY_DICKSON_PRODUCTS[n]
    return 0 if signs.requires_grad and torch.is_grad_enabled() else n * n


def _count_positions(input_shape: torch.Size, window: Window) -> int:
    return input_shape[0] * math.prod(window.get_output_size(input_shape[2:]))


def _estimate_kernel_cost(positions: int, weight_shape: torch.Size, products: int) -> int:
    _, out_channels, in_channels, *kernel = weight_shape
    depth, columns = (
        math.prod(kernel) * ceil_div(in_channels, _LANES) * _LANES,
        ceil_div(out_channels, _LANES) * _LANES,
    )
    return products * positions * (depth * columns + _STAGING_COST * (depth + columns))


def _select_algorithm(
    input_shape: torch.Size, weight_shape: torch.Size, window: Window, products: int, channels_last: bool
) -> str:
    n, out_channels, in_channels, *kernel = weight_shape
    positions, taps = _count_positions(input_shape, window), math.prod(kernel)
    cost = _estimate_kernel_cost(positions, weight_shape, products)
    if kernel and not channels_last:
        cost += _TRANSPOSE_COST * (math.prod(input_shape) + positions * n * out_channels)
    if products and cost < n * n * out_channels * in_channels * taps * (positions + _EXPANSION_COST):
        return "kernel"
    has_few_positions = positions <= min(_EXPANSION_COST, out_channels // 3, in_channels * taps // 3)
    return "pairwise" if n > 1 and has_few_positions else "expanded"


def estimate_kernel_speedup(
    input_shape: torch.Size, weight_shape: torch.Size, window: Window, is_vectormap: bool
) -> float:
    """Estimate the kernel's speedup over a real layer, both with packed weights and in channels-last."""
    n, out_channels, in_channels, *kernel = weight_shape
    products = n * n if is_vectormap else _CAYLEY_DICKSON_PRODUCTS.get(n)
    positions = _count_positions(input_shape, window)
    if not products or not 1 < n <= _KERNEL_MAX_N:
        return 0
    real_cost = n * n * out_channels * in_channels * math.prod(kernel) * (positions + _READ_COST)
    return real_cost / _estimate_kernel_cost(positions, weight_shape, products)


def get_product_fraction(input_shape: torch.Size, weight_shape: torch.Size, window: Window) -> float:
    """Return the fraction of the n² products that a channels-last Cayley-Dickson layer computes on a CPU."""
    n = weight_shape[0]
    products = _CAYLEY_DICKSON_PRODUCTS.get(n, 0)
    uses_kernel = _select_algorithm(input_shape, weight_shape, window, products, True) == "kernel"
    return products / n**2 if uses_kernel else 1


_select_algorithm_cached = functools.lru_cache(maxsize=1024)(_select_algorithm)


# Created outside inference mode, so that autograd can save the cached tensor in a later training step.
_get_fixed_rule_cached = functools.lru_cache(maxsize=64)(torch.inference_mode(False)(algebra.get_fixed_rule))
