"""Splits a parametrization between `make test` and `make test-slow`."""

import pytest


def mark_slow_unless(is_default, values):
    return [value if is_default(value) else pytest.param(value, marks=pytest.mark.slow) for value in values]
