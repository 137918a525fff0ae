"""Validation of the `algebra` and `n` arguments of hypercomplex layers."""

from torch import Tensor

from frugalconv.errors import suggest_close_match
from frugalconv.nn.checks import check_cayley_dickson, check_components
from frugalconv.ops.window import is_integer

type Algebra = str | int | Tensor

ALGEBRA_DIMENSIONS = {"real": 1, "complex": 2, "quaternion": 4, "octonion": 8, "sedenion": 16}
_DEFAULT_N = {"vectormap": 3, "phm": 4}


def resolve_algebra(algebra: Algebra | None, n: int | None) -> tuple[str, int]:
    """Return the algebra's name and dimension."""
    if isinstance(algebra, str) and algebra.lower() in _DEFAULT_N:
        n = _DEFAULT_N[algebra.lower()] if n is None else n
        check_components("n", n)
        return algebra.lower(), int(n)
    if isinstance(algebra, Tensor):
        if algebra.dim() != 3 or len(set(algebra.shape)) > 1 or algebra.is_complex():
            raise ValueError(
                f"a tensor algebra must be real with shape (n, n, n), "
                f"got {algebra.dtype} with shape {tuple(algebra.shape)}"
            )
        check_components("algebra.shape[0]", len(algebra))
        name, dimension = "custom", len(algebra)
    elif isinstance(algebra, str) and algebra.lower() in ALGEBRA_DIMENSIONS:
        name, dimension = algebra.lower(), ALGEBRA_DIMENSIONS[algebra.lower()]
    elif algebra is not None and is_integer(algebra):
        dimension = int(algebra)
        check_cayley_dickson("algebra", dimension)
        name = next(
            (name for name in ALGEBRA_DIMENSIONS if ALGEBRA_DIMENSIONS[name] == dimension), "cayley_dickson"
        )
    else:
        names = [*ALGEBRA_DIMENSIONS, *_DEFAULT_N]
        raise ValueError(
            f"algebra must be one of {', '.join(names)}, a power of 2, or a tensor of shape (n, n, n); "
            f"got {algebra!r}.{suggest_close_match(str(algebra), names)}"
        )
    if n not in (None, dimension):
        raise ValueError(f"algebra {name!r} has n={dimension}, got n={n!r}; 'vectormap' and 'phm' take any n")
    return name, dimension
