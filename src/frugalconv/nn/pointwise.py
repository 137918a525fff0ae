"""The narrow, strided 1×1 convolution of the built-in models."""

from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.ops.pointwise import needs_subsampling, subsample_input


class SubsamplingConv2d(nn.Conv2d):
    """An unpadded 1×1 `nn.Conv2d` that applies its stride by slicing. `ops.pointwise` gives the reason."""

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(subsample_input(input, self.stride), self.weight, self.bias, groups=self.groups)


def is_unsafe_in_channels_last(layer: nn.Module) -> bool:
    """Return whether training `layer` on the CPU in channels-last can corrupt memory."""
    return (
        isinstance(layer, nn.Conv2d)
        and not isinstance(layer, SubsamplingConv2d)
        and needs_subsampling(layer.weight.shape[1], layer.kernel_size, layer.stride)
    )
