"""Passes structs and tables from Python to kernels. A struct is a named tuple of int64 fields."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from frugalconv.ops.cpu.simd import INDEX, Pointer, Value

Struct = TypeVar("Struct")


class TablePool:
    """Keeps alive the arrays whose addresses are passed to kernels."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray[Any, Any]] = []

    def add(self, values: ArrayLike, dtype: type = np.int64) -> int:
        """Store `values` contiguously, and return their address."""
        self._arrays.append(np.ascontiguousarray(values, dtype))
        return self._arrays[-1].ctypes.data


def load_struct(struct_type: Callable[..., Struct], address: Value, index: int = 0) -> Struct:
    """Emit loads of the fields of element `index` of the struct array at `address`."""
    field_count = len(struct_type._fields)  # type: ignore[attr-defined]
    fields = Pointer(address, INDEX) + index * field_count
    return struct_type(*(fields[field] for field in range(field_count)))
