"""Flattening and comparing model outputs."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def collect_tensors(value: Any, ancestor_ids: frozenset[int] = frozenset()) -> list[Tensor]:
    """Return the tensors of a model's output in order, from containers, dataclasses and other objects."""
    if isinstance(value, Tensor):
        return [value]
    if id(value) in ancestor_ids or callable(value):
        return []
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = list(value)
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        items = [getattr(value, name, None) for name in names]
    return [tensor for item in items for tensor in collect_tensors(item, ancestor_ids | {id(value)})]


def compute_max_relative_error(actual: Any, expected: Any) -> float:
    """Return the largest absolute error in any tensor, divided by that expected tensor's largest magnitude.

    It is infinite if the shapes differ. Non-finite elements count as 0.
    """
    actual_tensors, expected_tensors = collect_tensors(actual), collect_tensors(expected)
    if [tensor.shape for tensor in actual_tensors] != [tensor.shape for tensor in expected_tensors]:
        return math.inf
    max_error = 0.0
    for pair in zip(actual_tensors, expected_tensors, strict=True):
        values, reference = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in pair)
        if reference.numel():
            error = (values - reference).abs().max() / reference.abs().max().clamp_min(1e-6)
            max_error = max(max_error, error.item())
    return max_error
