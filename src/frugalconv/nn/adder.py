"""AdderNet's convolution (Chen et al.) and its adaptive gradient scaling."""

import math

import torch
from torch import Tensor, nn

from frugalconv.nn import functional, init
from frugalconv.nn.base import ConvLike
from frugalconv.nn.docstrings import document_subclasses
from frugalconv.ops.window import LINEAR_PADDING_MODES


class AdderConv(ConvLike):
    """A {dims}-D adder convolution: the negative L1 distance between each window and the weight.

    For output channel `o`, input channels `c` and window taps `t`::

        output[o] = bias[o] - sum(abs(input[c, t] - weight[o, c, t]) for c, t)

    The output is large and negative, so a batch norm must follow. The gradients are AdderNet's surrogates:
    `input - weight` for the weight, and `clip(weight - input, -1, 1)` for the input. `weight` has shape
    `(out_channels, in_channels / groups, *kernel_size)`. See also `scale_adder_gradients`.

    Args:
        {channel_args}
        {geometry_args}
        bias: Whether to add a learned bias.
        {padding_mode_arg}
        {factory_args}

    {conv_shapes}
    """

    padding_modes = LINEAR_PADDING_MODES
    weight: nn.Parameter

    def _init_weight(self, weight: Tensor, bound: float) -> None:
        """Use N(0, 1), the scale of the batch-normalized input that the weight is subtracted from."""
        init.normal_(weight)

    def forward(self, input: Tensor) -> Tensor:
        return functional.adder_conv(input, self.weight, self.bias, *self.geometry)


class AdderConv1d(AdderConv):
    dims = 1


class AdderConv2d(AdderConv):
    dims = 2


class AdderConv3d(AdderConv):
    dims = 3


document_subclasses(AdderConv)


@torch.no_grad()
def scale_adder_gradients(model: nn.Module, eta: float = 0.2) -> None:
    """Rescale each adder weight's gradient in place to the L2 norm `eta * sqrt(weight.numel())`.

    Call it between `backward()` and `optimizer.step()`. `fc.train` does so.

    Args:
        model: The module whose adder convolutions are updated. Other gradients are unchanged.
        eta: The root mean square of each rescaled gradient.
    """
    for layer in model.modules():
        if isinstance(layer, AdderConv) and (gradient := layer.weight.grad) is not None:
            norm = torch.linalg.vector_norm(
                gradient, dtype=torch.promote_types(gradient.dtype, torch.float32)
            )
            gradient.copy_(gradient / norm.clamp_min(1e-12) * (eta * math.sqrt(gradient.numel())))
