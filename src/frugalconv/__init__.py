"""Cheap convolutional networks for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from frugalconv import nn
    from frugalconv.comparison.api import compare
    from frugalconv.conversion import convert
    from frugalconv.conversion.opentcnn import from_opentcnn
    from frugalconv.cost import profile
    from frugalconv.deploy.onnx_export import export_onnx
    from frugalconv.deploy.optimization import optimize
    from frugalconv.errors import UsageError
    from frugalconv.families.registry import register_conversion, register_cost_rule
    from frugalconv.inference.evaluation import evaluate
    from frugalconv.inference.front_end import load_front_end
    from frugalconv.inference.prediction import predict
    from frugalconv.models import create_model, list_models, register_model
    from frugalconv.ops.backend import reference_backend
    from frugalconv.runs.directory import load
    from frugalconv.training import callbacks
    from frugalconv.training.api import Run, train

__version__ = "0.1.0"

__all__ = [
    "Run",
    "UsageError",
    "callbacks",
    "compare",
    "convert",
    "create_model",
    "evaluate",
    "export_onnx",
    "from_opentcnn",
    "list_models",
    "load",
    "load_front_end",
    "nn",
    "optimize",
    "predict",
    "profile",
    "reference_backend",
    "register_conversion",
    "register_cost_rule",
    "register_model",
    "train",
]

# Imported on first use, so that `frugalconv --help` does not wait for torch, nor a layer for pandas.
_LAZY_IMPORTS = {
    "Run": "training.api",
    "UsageError": "errors",
    "compare": "comparison.api",
    "convert": "conversion",
    "create_model": "models",
    "evaluate": "inference.evaluation",
    "export_onnx": "deploy.onnx_export",
    "from_opentcnn": "conversion.opentcnn",
    "list_models": "models",
    "load": "runs.directory",
    "load_front_end": "inference.front_end",
    "optimize": "deploy.optimization",
    "predict": "inference.prediction",
    "profile": "cost",
    "reference_backend": "ops.backend",
    "register_conversion": "families.registry",
    "register_cost_rule": "families.registry",
    "register_model": "models",
    "train": "training.api",
}
_LAZY_MODULES = {"callbacks": "training.callbacks", "nn": "nn"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"frugalconv.{_LAZY_MODULES[name]}")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'frugalconv' has no attribute {name!r}")
    return getattr(importlib.import_module(f"frugalconv.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
