"""Finding the batch norms that can be folded into the layer before them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from frugalconv.families.common.folding import is_foldable_batch_norm
from frugalconv.families.registry import get_layer_rules
from frugalconv.families.structure import is_leaf_module
from frugalconv.introspection.graph import find_single_consumers


def find_foldable_batch_norms(
    model: nn.Module, input_shapes: Mapping[str, torch.Size], attribute_reads: Mapping[str, set[str]]
) -> dict[str, str]:
    """Map the path of a layer in `input_shapes` to the path of the batch norm that it can absorb."""
    norm_paths = {}
    for path, consumer_path in find_single_consumers(model, is_leaf_module).items():
        layer = model.get_submodule(path)
        if (
            path in input_shapes
            and not attribute_reads[consumer_path]
            and is_foldable_batch_norm(model.get_submodule(consumer_path))
            and get_layer_rules(layer).can_fold_batch_norm(layer, input_shapes[path])
        ):
            norm_paths[path] = consumer_path
    return norm_paths


class FusedLinearBatchNorm(nn.Sequential):
    """A linear layer with a folded batch norm. On 3-D input that norm would have applied to another axis."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 2:
            raise ValueError(
                f"the model was optimized for input of shape (N, features), got {tuple(input.shape)}"
            )
        return super().forward(input)
