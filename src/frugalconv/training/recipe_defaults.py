"""Adapts a recipe's defaults to the data. A setting that the user chose is never changed."""

import logging
from dataclasses import fields

from frugalconv.data import DATASET_REGISTRY, Augmentation, InputSpec
from frugalconv.runs.recipe import Recipe
from frugalconv.training.arguments import TrainArguments

# They turn b into d, left into right, and a signal backwards. AutoAugment rotates images and inverts colors.
_LABEL_CHANGING_KEYS = ("flip", "quarter_turns", "auto_augment")

_logger = logging.getLogger("frugalconv")


def adapt_recipe(recipe: Recipe, arguments: TrainArguments, source: str, input_spec: InputSpec) -> Recipe:
    explicit_keys = recipe.model_fields_set if arguments.recipe else arguments.recipe_overrides.keys()
    defaults: dict[str, bool] = {}
    # A super-resolution target is the image itself, so no transform can contradict it.
    if source not in DATASET_REGISTRY and arguments.task != "upscale":
        defaults |= dict.fromkeys(_LABEL_CHANGING_KEYS, False)
    channel_count, *size = input_spec.in_shape
    if len(size) == 1 and channel_count > 1:  # The channels of a signal have different units.
        # `init` weights expect the preprocessing that they were trained with.
        defaults["standardize"] = not arguments.init or arguments.init.config.preprocessing.mean is not None
    return recipe.model_copy(
        update={key: value for key, value in defaults.items() if key not in explicit_keys}
    )


def log_augmentation(recipe: Recipe) -> None:
    settings = [
        key if value is True else f"{key}={list(value) if isinstance(value, tuple) else value}"
        for key in (field.name for field in fields(Augmentation))
        if (value := getattr(recipe, key))
    ]
    _logger.info("augmentation: %s", ", ".join(settings) or "none")
