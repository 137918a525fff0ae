"""Every private torch API that the library uses. `tests/test_torch_compat.py` tests each of them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

BatchNormBase = nn.modules.batchnorm._BatchNorm
ConvBase = nn.modules.conv._ConvNd

EXTENSION_MODULE_PATH = torch._C.__file__
PARAMETERS_ATTRIBUTE = "_parameters"
MEMBER_ATTRIBUTES = ("_modules", PARAMETERS_ATTRIBUTE, "_buffers")
CONV_FORWARD_METHOD = "_conv_forward"

_HOOK_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")

is_func_transform_active = torch._C._are_functorch_transforms_active
get_dispatch_mode_count = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def mark_constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, without importing the compiler, which takes a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def get_uncompiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None if `module` is not one."""
    return getattr(module, "_orig_mod", None)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has hooks. If so it must be called, not only read for its weights."""
    return any(
        (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    )


def has_global_module_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOK_KINDS)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    """Return the module's own buffers, which is faster than `nn.Module.__getattr__`."""
    return module._buffers


def get_explicit_padding(conv: ConvBase) -> Sequence[int]:
    """Return the `F.pad` amounts that `conv` applies if its padding mode is not "zeros"."""
    return conv._reversed_padding_repeated_twice


def pack_onednn_weight(weight: Tensor, geometry: Sequence[Any], input_shape: list[int]) -> Tensor:
    """Reorder `weight` for `convolve_onednn_packed`. `geometry` is (padding, stride, dilation, groups)."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def convolve_onednn_packed(
    input: Tensor, packed_weight: Tensor, bias: Tensor | None, geometry: Sequence[Any]
) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise.default(
        input, packed_weight, bias, *geometry, "none", [], ""
    )


def run_scan(
    step: Callable[..., list[Tensor]], carries: list[Tensor], rows: list[Tensor], shared: tuple[Tensor, ...]
) -> Any:
    """Call the scan operator directly: `scan` would trace `step` with Dynamo, which cannot nest it."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, carries, rows, shared)
