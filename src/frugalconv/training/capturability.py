"""Whether replaying a model's kernels from a CUDA graph is equivalent to running its Python code."""

import torch
from torch import nn

from frugalconv._torch_compat import BatchNormBase, has_global_module_hooks, has_gradient_hooks, has_hooks

_TORCH_LAYER_FILES = (
    *("activation", "batchnorm", "channelshuffle", "container", "conv", "dropout", "flatten", "instancenorm"),
    *("linear", "module", "normalization", "padding", "pixelshuffle", "pooling", "upsampling"),
)
# Their forward passes have no Python side effect, host random number or data-dependent control flow.
_STATIC_PACKAGES = (
    "frugalconv.nn.",
    "frugalconv.models.",
    *(f"torch.nn.modules.{name}." for name in _TORCH_LAYER_FILES),
    *(f"torchvision.models.{name}." for name in ("efficientnet", "mobilenetv2", "resnet", "segmentation")),
    "torchvision.ops.misc.",
    "torchvision.ops.stochastic_depth.",
    "segmentation_models_pytorch.base.modules.",
    "segmentation_models_pytorch.decoders.unet.",
)


def is_capturable(model: nn.Module) -> bool:
    """Return whether a step runs only code that is known to be static.

    Observing other code cannot prove that: it may count its calls, and branch at the thousandth.
    """
    # Anomaly detection reads gradients on the host, and an enclosing autocast caches weights across steps.
    if has_global_module_hooks() or torch.is_anomaly_enabled() or torch.is_autocast_enabled("cuda"):
        return False
    return all(map(_is_static_module, model.modules())) and all(map(_is_plain_parameter, model.parameters()))


def _is_static_module(module: nn.Module) -> bool:
    # A cumulative average reads num_batches_tracked on the host.
    if isinstance(module, BatchNormBase) and module.momentum is None:
        return False
    # Callable attributes include a replaced `forward`, and the result of `module.compile()`.
    code = [type(module), *filter(callable, vars(module).values())]
    return not has_hooks(module) and all(
        f"{getattr(item, '__module__', '')}.".startswith(_STATIC_PACKAGES) for item in code
    )


def _is_plain_parameter(parameter: nn.Parameter) -> bool:
    return type(parameter) is nn.Parameter and not has_gradient_hooks(parameter)
