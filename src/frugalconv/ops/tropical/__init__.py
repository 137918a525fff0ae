"""The tropical convolution: the minimum or maximum of input plus weight over a window."""

from frugalconv.ops.tropical.dispatch import tropical_conv

__all__ = ["tropical_conv"]
