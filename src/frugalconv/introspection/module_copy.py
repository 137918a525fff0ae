"""Unwrapping and deep-copying a model."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from frugalconv._torch_compat import get_uncompiled_module
from frugalconv.errors import UsageError
from frugalconv.introspection.references import get_plain_attributes, map_references


def check_is_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def unwrap_module(model: Any) -> nn.Module:
    """Return the module inside any `torch.compile` and data-parallel wrappers."""
    check_is_module(model)
    if (original := get_uncompiled_module(model)) is not None:
        return unwrap_module(original)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(model.module)
    return model


def copy_module(model: nn.Module, device: str | None = None, share_parameters: bool = False) -> nn.Module:
    """Return a deep copy, on `device` if one is given.

    Unlike `copy.deepcopy`, it accepts non-leaf tensors, shares attributes that cannot be copied (locks, open
    files), and makes hooks and wrapped `forward` functions refer to the copy instead of the original.
    """
    tensor_memo: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        if nn.parameter.is_lazy(tensor):
            continue
        if isinstance(tensor, nn.Parameter):
            detached = _detach_tensor(tensor, device, force_copy=not share_parameters)
            tensor_memo[id(tensor)] = nn.Parameter(detached, tensor.requires_grad)
        else:
            tensor_memo[id(tensor)] = _detach_tensor(tensor, device, force_copy=True)
    with _DetachingCopyMode(device):
        try:
            memo = dict(tensor_memo)
            duplicate = copy.deepcopy(model, memo)
        except TypeError:
            memo = tensor_memo | _find_uncopyable_attributes(model)
            duplicate = copy.deepcopy(model, memo)
    for module in duplicate.modules():
        for name, value in get_plain_attributes(module).items():
            vars(module)[name] = map_references(value, lambda target: memo.get(id(target), target), set())
    return duplicate


def copy_for_inference(
    model: nn.Module, device: str | None = None, share_parameters: bool = False
) -> nn.Module:
    """Return a copy in eval mode, with frozen parameters."""
    duplicate = copy_module(model, device, share_parameters)
    duplicate.eval()  # Not chained: an overridden `train` method often returns None.
    return duplicate.requires_grad_(False)


def _detach_tensor(tensor: Tensor, device: str | None, force_copy: bool) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().to(device, copy=force_copy)


class _DetachingCopyMode(TorchFunctionMode):
    """Lets `deepcopy` copy tensors with a `grad_fn`, which a model may store at any depth."""

    def __init__(self, device: str | None) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__:
            return _detach_tensor(args[0], self._device, force_copy=True)
        return function(*args, **kwargs or {})


def _find_uncopyable_attributes(model: nn.Module) -> dict[int, Any]:
    members = {id(member): member for member in chain(model.modules(), model.parameters())}
    uncopyable = {}
    for module in model.modules():
        for value in get_plain_attributes(module).values():
            try:
                copy.deepcopy(value, dict(members))
            except TypeError:
                uncopyable[id(value)] = value
    return uncopyable
