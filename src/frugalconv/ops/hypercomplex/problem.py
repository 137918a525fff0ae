"""The algebra and shapes of a convolution, as the CPU kernel takes them."""

from typing import NamedTuple

from frugalconv.ops.hypercomplex.algebra import (
    MultiplicationScheme,
    get_cayley_dickson_scheme,
    get_circulant_scheme,
)
from frugalconv.ops.window import Window

# Tensor roles, in the order of a scheme's fields and of the operator's arguments.
INPUT, WEIGHT, OUTPUT = range(3)
CHANNEL_AXES = 1, 2, 1  # Indexed by role. The kernel requires that axis to be innermost.


class HypercomplexProblem(NamedTuple):
    n: int
    circulant: bool  # True for a vectormap, False for a Cayley-Dickson algebra.
    batch: int
    in_channels: int  # Both channel counts are per component.
    out_channels: int
    size: tuple[int, ...]
    window: Window

    def get_scheme(self) -> MultiplicationScheme:
        return get_circulant_scheme(self.n) if self.circulant else get_cayley_dickson_scheme(self.n)

    def get_size_3d(self) -> tuple[int, ...]:
        return (1,) * (3 - len(self.size)) + self.size

    def get_shape(self, role: int) -> tuple[int, ...]:
        if role == WEIGHT:
            return self.n, self.out_channels, self.in_channels, *self.window.kernel
        if role == INPUT:
            return self.batch, self.n * self.in_channels, *self.size
        return self.batch, self.n * self.out_channels, *self.window.get_output_size(self.size)
