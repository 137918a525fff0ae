"""Which modules of a model the tools treat as indivisible."""

from torch import nn

from frugalconv.families.registry import get_layer_rules
from frugalconv.nn.base import ConvGeometry


def is_leaf_module(module: nn.Module) -> bool:
    """Return whether tracing records `module` as one call: it is composite, or holds no layer to replace."""
    if get_layer_rules(module).is_composite:
        return True
    return not isinstance(module, nn.Sequential) and not any(
        isinstance(submodule, ConvGeometry) or get_layer_rules(submodule).freeze is not None
        for submodule in module.modules()
        if submodule is not module
    )


def find_composite_submodules(model: nn.Module) -> set[str]:
    """Return the paths of the modules inside composite layers."""
    return {
        submodule_path
        for path, layer in model.named_modules(remove_duplicate=False)
        if get_layer_rules(layer).is_composite
        for submodule_path, _ in layer.named_modules(prefix=path, remove_duplicate=False)
        if submodule_path != path
    }
