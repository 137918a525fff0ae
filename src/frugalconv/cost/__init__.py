"""A model's parameter count, operation counts, memory and latency."""

from frugalconv.cost.latency import measure_median_seconds
from frugalconv.cost.profiler import Cost, LayerCost, profile

__all__ = ["Cost", "LayerCost", "measure_median_seconds", "profile"]
