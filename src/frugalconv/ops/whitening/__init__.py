"""Whitens the four components of each quaternion channel together.

A back end makes two passes over a batch `x`, given a constant `center` of shape (quaternions, 4), which
avoids cancellation. Let `y` be `x - center` with a 1 appended. `sum_products` sums `(x - center) @ y.T` over
the samples, and `apply_affine` returns `matrix @ y`. Both matrices have shape (quaternions, 4, 5).
"""

from frugalconv.ops.whitening.dispatch import compute_moments, transform_input
from frugalconv.ops.whitening.reference import compute_inverse_cholesky

__all__ = ["compute_inverse_cholesky", "compute_moments", "transform_input"]
