"""Batch-norm folding, quantization, and export to a frozen torch module, ONNX or safetensors."""

from frugalconv.deploy.pickle_migration import register_released_class_paths

register_released_class_paths()
