"""Algebras as data.

A *rule* is an (n, n, n) structure tensor: `output[a]` is the sum of `rule[m, a, b] * weight[m] * input[b]`.
"""

import functools
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from frugalconv._torch_compat import mark_constant_result

LinearForm = tuple[int, ...]  # A coefficient of -1, 0 or 1 for each component.


class MultiplicationScheme(NamedTuple):
    """A bilinear algorithm for a rule. Product i, times `outputs[i]`, is added to the output.

    It is `scales[i] * dot(inputs[i], input) * dot(weights[i], weight)`.
    """

    inputs: tuple[LinearForm, ...]
    weights: tuple[LinearForm, ...]
    outputs: tuple[LinearForm, ...]
    scales: tuple[float, ...]


def compute_cayley_dickson_signs(n: int) -> NDArray[Any]:
    """Return `signs` such that unit m times unit b is `signs[m, b]` times unit `m ^ b`."""
    signs = np.ones((1, 1))
    while len(signs) < n:  # (p, q)(r, s) = (pr - s*q, sp + qr*), where * conjugates.
        conjugate = np.where(np.arange(len(signs)), -1, 1)
        signs = np.block([[signs, signs.T], [signs * conjugate, -signs.T * conjugate]])
    return signs


@mark_constant_result
def _compute_multiplication_table(circulant: bool, n: int) -> list[Any]:
    """Return two (n, n) tables: the weight component that maps input b to output a, and its sign."""
    a, b = np.indices((n, n))
    if circulant:
        return np.array([(b - a) % n, np.ones((n, n))], int).tolist()
    return np.array([a ^ b, compute_cayley_dickson_signs(n)[a ^ b, b]], int).tolist()


def get_fixed_rule(circulant: bool, n: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return the unsigned vectormap rule if `circulant`, else the Cayley-Dickson rule for weight * input."""
    table = torch.tensor(_compute_multiplication_table(circulant, n), device=device)
    return ((torch.arange(n, device=device)[:, None, None] == table[0]) * table[1]).to(dtype)


def make_vectormap_signs(n: int) -> NDArray[Any]:
    a, b = np.indices((n, n))
    return np.where((a == 0) | (b == a) | (b == 2 * a % n), 1.0, -1.0)


def _make_unit_form(n: int, index: int) -> LinearForm:
    return tuple(int(component == index) for component in range(n))


@functools.cache
def get_cayley_dickson_scheme(n: int) -> MultiplicationScheme:
    """Return a scheme of 3, 8, 30 or 122 real products for `n` = 2, 4, 8 or 16.

    Apart from its signs the rule is an XOR convolution, which a Hadamard transform computes in n products.
    Each output uses the majority sign of its terms, and one extra product corrects each remaining term.
    """
    signs = compute_cayley_dickson_signs(n)
    majority_signs = [1 if sum(signs[a ^ b, b] for b in range(n)) >= 0 else -1 for a in range(n)]
    hadamard = [tuple((-1) ** (row & column).bit_count() for column in range(n)) for row in range(n)]
    products = [
        (row, row, tuple(h * s for h, s in zip(row, majority_signs, strict=True)), 1 / n) for row in hadamard
    ]
    products += [
        (_make_unit_form(n, b), _make_unit_form(n, a ^ b), _make_unit_form(n, a), -2.0 * majority_signs[a])
        for a, b in product(range(n), repeat=2)
        if signs[a ^ b, b] != majority_signs[a]
    ]
    return MultiplicationScheme(*zip(*products, strict=True))


@functools.cache
def get_circulant_scheme(n: int) -> MultiplicationScheme:
    """Return all n² products, in the row-major order of the vectormap's `signs`."""
    pairs = product(range(n), repeat=2)
    return MultiplicationScheme(
        *zip(
            *(
                (_make_unit_form(n, b), _make_unit_form(n, (b - a) % n), _make_unit_form(n, a), 1.0)
                for a, b in pairs
            ),
            strict=True,
        )
    )
