"""Copying, unwrapping and tracing any torch model, without modifying it."""

from frugalconv.introspection.model_calls import call_model, wrap_forward_errors
from frugalconv.introspection.module_copy import copy_for_inference, copy_module, unwrap_module
from frugalconv.introspection.outputs import collect_tensors, compute_max_relative_error

__all__ = [
    "call_model",
    "collect_tensors",
    "compute_max_relative_error",
    "copy_for_inference",
    "copy_module",
    "unwrap_module",
    "wrap_forward_errors",
]
