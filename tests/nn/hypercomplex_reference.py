"""Reference hypercomplex arithmetic, written directly from the definitions."""

import functools

import torch
from torch.nn import functional as F


def compute_conjugate(number):
    return torch.cat([number[:1], -number[1:]])


def multiply_cayley_dickson(left, right):
    if len(left) == 1:
        return left * right
    (p, q), (r, s) = left.chunk(2), right.chunk(2)
    return torch.cat(
        [
            multiply_cayley_dickson(p, r) - multiply_cayley_dickson(compute_conjugate(s), q),
            multiply_cayley_dickson(s, p) + multiply_cayley_dickson(q, compute_conjugate(r)),
        ]
    )


@functools.cache
def _compute_basis_products(n, b):
    """Return the matrix whose column m is the product of basis elements m and b."""
    return multiply_cayley_dickson(torch.eye(n), torch.eye(n)[:, b : b + 1])


def compute_weight_block(weight, a, b, rule=None, signs=None):
    """Return the real weight from input component b to output component a."""
    n = len(weight)
    if signs is not None:
        return signs[a, b] * weight[(b - a) % n]
    coefficients = _compute_basis_products(n, b)[a].tolist() if rule is None else rule[:, a, b]
    return sum(coefficient * component for coefficient, component in zip(coefficients, weight, strict=True))


def compute_convolution(input, weight, bias, *geometry, rule=None, signs=None):
    """Sum n² real convolutions. `geometry` is `(stride, padding, dilation, groups)`."""
    n, conv = len(weight), getattr(F, f"conv{input.dim() - 2}d")
    outputs = [
        sum(
            conv(component, compute_weight_block(weight, a, b, rule, signs), None, *geometry)
            for b, component in enumerate(input.chunk(n, 1))
        )
        for a in range(n)
    ]
    output = torch.cat(outputs, 1)
    return output if bias is None else output + bias.view(-1, *[1] * (input.dim() - 2))
