"""Replaces the convolutions and linear layers of any model with those of a registered kind."""

from frugalconv.conversion.api import convert, convert_layers

__all__ = ["convert", "convert_layers"]
