"""The rules by which each layer family is converted, counted, frozen, quantized and trained.

A family's module registers its rules when it is imported. The tools look them up in `registry`.
"""

from frugalconv.families import adder, attention, dense, hypercomplex, rcn, registry, tropical  # noqa: F401

registry.mark_conversions_builtin()
