"""An int16 model as one safetensors file, for other hardware. docs/deployment.md specifies the format."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from frugalconv.deploy.optimization import OptimizedModel
from frugalconv.deploy.quantization import find_quantized_layers
from frugalconv.introspection.model_calls import observe_inputs

_FORMAT = "frugalconv-int16/1"


@torch.no_grad()
def serialize_int16_model(
    model: OptimizedModel,
    sample: Tensor,
    metadata: Mapping[str, Any],
    extra_tensors: Mapping[str, Tensor] | None = None,
) -> bytes:
    """Return the file's content, with test vectors for `sample`."""
    layers = find_quantized_layers(model.model)
    layer_inputs: dict[str, Tensor] = {}
    with observe_inputs(layers, lambda path, input: layer_inputs.update({path: input.clone()})):
        tensors = {"test.input": sample, "test.output": model(sample), **(extra_tensors or {})}
    for key, tensor in model.model.state_dict().items():
        if key.rpartition(".")[0] not in layers:
            tensors[key] = tensor
    descriptions = {}
    for path, layer in layers.items():
        descriptions[path], layer_tensors = layer.export_integers(layer_inputs[path])
        tensors |= {f"{path}.{name}": tensor for name, tensor in layer_tensors.items()}
    header = {"format": _FORMAT, "structure": repr(model.model)}
    header |= {key: json.dumps(value) for key, value in {"layers": descriptions, **metadata}.items()}
    contiguous = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    return safetensors.torch.save(contiguous, header)
