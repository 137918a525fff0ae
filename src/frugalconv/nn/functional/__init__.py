"""Functional forms of the layers. The weight's shape selects 1-D, 2-D or 3-D.

From `bias` on, convolutions take the arguments of `torch.nn.functional.conv2d`, and then a `padding_mode`.
"""

from frugalconv.nn.functional.hypercomplex import hypercomplex_conv, hypercomplex_linear
from frugalconv.nn.functional.tropical import adder_conv, compound_conv, parallel_conv, tropical_conv

__all__ = [
    "adder_conv",
    "compound_conv",
    "hypercomplex_conv",
    "hypercomplex_linear",
    "parallel_conv",
    "tropical_conv",
]
