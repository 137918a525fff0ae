"""Memory formats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frugalconv._torch_compat import is_func_transform_active

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(tensor: Tensor, batch_axis: int = 0) -> bool:
    """Return whether the channel axis is innermost, ignoring the axes before `batch_axis`.

    The strides decide, as they do for nn.Conv: with one channel, a tensor is contiguous in both formats.
    """
    strides = tensor.stride()[batch_axis:]
    return len(strides) in _CHANNELS_LAST and strides[1] == 1 and max(strides[2:]) > 1


def _get_memory_format(dims: int, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[dims] if channels_last else torch.contiguous_format


def make_contiguous(tensor: Tensor, channels_last: bool, dtype: torch.dtype) -> Tensor:
    """Return `tensor` as a dense tensor of `dtype` in the given format, copying only if necessary."""
    tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
    if channels_last and is_func_transform_active():  # vmap supports only the contiguous format.
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous(memory_format=_get_memory_format(tensor.dim(), channels_last))


def allocate_tensor(shape: Sequence[int], like: Tensor, channels_last: bool) -> Tensor:
    memory_format = _get_memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
