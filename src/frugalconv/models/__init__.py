"""Models by name. A family is one module, which registers its models when it is imported here."""

# `list_models` follows this order. `segmentation` must follow the classifiers, whose options it collects.
# isort: off
import frugalconv.models.lenet
import frugalconv.models.tropical_resnet
import frugalconv.models.inverted_residual
import frugalconv.models.hypercomplex_resnet
import frugalconv.models.axial_resnet
import frugalconv.models.rcn
import frugalconv.models.mobilenet
import frugalconv.models.squeezenext
import frugalconv.models.cmt
import frugalconv.models.tiny
import frugalconv.models.segmentation
import frugalconv.models.upscalers  # noqa: F401

# isort: on
from frugalconv.models.registry import (
    MODEL_REGISTRY,
    create_model,
    describe_models,
    find_model,
    list_models,
    register_model,
)

__all__ = ["MODEL_REGISTRY", "create_model", "describe_models", "find_model", "list_models", "register_model"]
