"""Loads results of `fc.optimize` that an earlier release pickled. A pickle names a class by its module.

The instance attributes of these classes are stored too, so renaming one needs a `__setstate__`.
"""

import pkgutil
import sys
from types import ModuleType

# Under `frugalconv`: each former module, and the current location of the classes that it defined.
_MOVED_CLASSES = {
    "deploy.optimizing": {"Optimized": "deploy.optimization:OptimizedModel"},
    "deploy.folding": {
        "FoldedRCNBlock": "families.rcn:FoldedRCNBlock",
        "OnRows": "deploy.batch_norm_folding:FusedLinearBatchNorm",
        "Scaled": "families.common.folding:ScaledLayer",
    },
    "deploy.packed": {
        "FrozenHypercomplexConv": "families.hypercomplex:FrozenHypercomplexConv",
        "FrozenTropicalConv": "families.tropical_frozen:FrozenTropicalConv",
        "Int16TropicalConv": "families.tropical_frozen:Int16TropicalConv",
        "PackedConv2d": "families.dense:PackedConv2d",
    },
}


def register_released_class_paths() -> None:
    """Add the former modules to `sys.modules`. Unpickling imports their package first, which calls this."""
    for module_name, locations in _MOVED_CLASSES.items():
        module = ModuleType(f"frugalconv.{module_name}")
        for class_name, location in locations.items():
            setattr(module, class_name, pkgutil.resolve_name(f"frugalconv.{location}"))
        sys.modules[module.__name__] = module
