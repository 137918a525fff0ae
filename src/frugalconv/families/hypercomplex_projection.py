"""Least-squares projection of a dense weight onto a hypercomplex layer's parameters."""

import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.nn.hypercomplex import Hypercomplex
from frugalconv.ops.hypercomplex.algebra import get_fixed_rule


@torch.no_grad()
def project_dense_weight(layer: Hypercomplex, dense_weight: Tensor) -> None:
    """Set the parameters of `layer` to the nearest approximation of `dense_weight`."""
    n = layer.n
    blocks = _split_component_blocks(dense_weight.cpu().double(), n, layer.groups)
    if layer.algebra == "phm":  # A sum of n Kronecker products is a block matrix of rank n.
        assert layer.rule is not None
        padded = F.pad(blocks, (0, max(0, n - blocks.shape[1])))
        rule = torch.linalg.svd(padded, full_matrices=False).U.T[:n]
        layer.rule.copy_(rule.view(n, n, n))
    else:
        rule = get_fixed_rule(layer.signs is not None, n, blocks.dtype, blocks.device)
        rule = (rule if layer.signs is None else rule * layer.signs.cpu()).flatten(1)
    # The rows of `rule` are orthogonal, so the components are independent projections.
    layer.weight.copy_((rule @ blocks / rule.square().sum(1, keepdim=True)).view(layer.weight.shape))


def _split_component_blocks(weight: Tensor, n: int, groups: int) -> Tensor:
    """Return `weight` with one row per (output component, input component), as (n * n, -1).

    A dense group is one contiguous range of channels, but a hypercomplex group has a range in every
    component. Where only the hypercomplex group connects two channels, the dense weight is zero.
    """
    out_channels, group_in_channels = weight.shape[:2]
    range_length = group_in_channels // n
    output_index = torch.arange(out_channels, device="cpu").view(n, 1, -1, 1)
    component_index = torch.arange(n, device="cpu").view(-1, 1, 1)
    group_index = output_index % (out_channels // n) // (out_channels // n // groups)
    range_start = (component_index * groups + group_index) * range_length
    input_index = range_start + torch.arange(range_length, device="cpu")
    column = input_index - output_index // (out_channels // groups) * group_in_channels
    is_connected = (column >= 0) & (column < group_in_channels)
    rows = weight.reshape(out_channels, group_in_channels, -1)
    taps = rows[output_index, column.clamp(0, group_in_channels - 1)]
    return (taps * is_connected[..., None]).reshape(n * n, -1)
