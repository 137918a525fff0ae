"""Parses and validates the models to compare: names with settings, modules and factories."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from frugalconv.data import DATA_KEYS
from frugalconv.errors import UsageError
from frugalconv.introspection import copy_module, unwrap_module
from frugalconv.models import create_model, find_model
from frugalconv.runs.model_building import get_option_names, is_builtin_model
from frugalconv.runs.recipe import RECIPE_KEYS, check_setting_names, parse_recipe
from frugalconv.training.arguments import to_python_scalar
from frugalconv.training.setting_parser import parse_setting

ModelSource = str | nn.Module | Callable[[int, tuple[int, ...]], nn.Module]
Models = ModelSource | Iterable[ModelSource] | Mapping[str, ModelSource]

# The parameters of `fc.train` that a comparison passes on.
_TRAIN_KEYWORDS = [
    *("test_data", "task", "recipe", "max_steps", "init", "pretrained", "convert"),
    *("loss_fn", "callbacks", "num_workers"),
]


@dataclass(frozen=True)
class Candidate:
    """One model of a comparison, with its keyword arguments for `fc.train`."""

    label: str
    source: ModelSource  # A name here has no ":key=value" suffix.
    settings: dict[str, Any]

    def build_module(self, num_classes: int, in_shape: tuple[int, ...]) -> nn.Module:
        """Return a copy of the source module, or of the source factory's result."""
        assert not isinstance(self.source, str)
        module = self.source if isinstance(self.source, nn.Module) else self.source(num_classes, in_shape)
        if not isinstance(module, nn.Module):
            raise UsageError(f"the factory must return an nn.Module, got {type(module).__name__}")
        # A factory's result may contain the user's modules too, such as a pretrained backbone.
        return copy_module(unwrap_module(module))


def parse_candidates(models: Models, shared_settings: dict[str, Any]) -> list[Candidate]:
    """Give each model the `shared_settings` that it accepts, and validate all before any run starts."""
    shared_settings = {key: to_python_scalar(value) for key, value in shared_settings.items()}
    candidates, known_keys = [], list[str]()
    for label, source in _assign_labels(models).items():
        name, overrides = None, {}
        if isinstance(source, str):
            name, *assignments = (part.strip() for part in source.split(":"))
            source, overrides = name, dict(map(parse_setting, assignments))
        model_keys, conversion_keys = get_option_names(name, (shared_settings | overrides).get("convert"))
        accepted_keys = [*RECIPE_KEYS, *DATA_KEYS, *_TRAIN_KEYWORDS, *model_keys, *conversion_keys]
        check_setting_names(overrides, accepted_keys)
        settings = {key: value for key, value in shared_settings.items() if key in accepted_keys}
        candidates.append(Candidate(label, source, settings | overrides))
        _validate_candidate(candidates[-1], model_keys)
        known_keys += accepted_keys
    if not candidates:
        raise UsageError("models is empty: pass at least one name, nn.Module or factory")
    check_setting_names(shared_settings, list(dict.fromkeys(known_keys)))
    return candidates


def infer_task(candidates: list[Candidate]) -> str:
    """Return the one task of the named models and `task` settings; by default "classify"."""
    tasks = {find_model(item.source).task for item in candidates if isinstance(item.source, str)}
    tasks |= {str(item.settings["task"]) for item in candidates if item.settings.get("task")}
    if len(tasks) > 1:
        raise UsageError(
            f"the models have different tasks ({', '.join(sorted(tasks))}): run one comparison for each task"
        )
    return tasks.pop() if tasks else "classify"


def _assign_labels(models: Models) -> dict[str, ModelSource]:
    """Label a string with itself, and other models with their class or function name, numbered if taken."""
    if isinstance(models, Mapping):
        for label in models:
            if not isinstance(label, str) or not label.strip():
                raise UsageError(f"the keys of models must be non-empty strings, got {label!r}")
        return dict(models)
    # An nn.Sequential is iterable, but is one model.
    is_collection = isinstance(models, Iterable) and not isinstance(models, str | nn.Module)
    sources: list[Any] = list(models) if is_collection else [models]  # type: ignore[arg-type]
    names = {source for source in sources if isinstance(source, str)}
    labelled: dict[str, ModelSource] = {}
    for source in sources:
        if isinstance(source, str):
            labelled[source] = source
        elif not any(source is other for other in labelled.values()):
            label = base_label = _get_default_label(source)
            numbers = count(2)
            while label in names or label in labelled:
                label = f"{base_label}-{next(numbers)}"
            labelled[label] = source
    return labelled


def _get_default_label(source: object) -> str:
    if isinstance(source, partial):
        return _get_default_label(source.func)
    if isinstance(source, nn.Module):
        return type(unwrap_module(source)).__name__
    return getattr(source, "__name__", type(source).__name__).strip("<>")  # "<lambda>" becomes "lambda".


def _validate_candidate(candidate: Candidate, model_keys: list[str]) -> None:
    """Validate the recipe overrides, and a built-in model's options or a factory's signature."""
    source, settings = candidate.source, candidate.settings
    options = {key: settings[key] for key in model_keys if key in settings}
    try:
        parse_recipe({key: settings[key] for key in RECIPE_KEYS if key in settings})
        if isinstance(source, str):
            if options and is_builtin_model(source, options) and not settings.get("init"):
                with torch.device("meta"):
                    create_model(source, **options)
        elif not isinstance(source, nn.Module):
            _check_factory_signature(source)
    except UsageError as error:
        raise UsageError(f"{candidate.label}: {error}") from error


def _check_factory_signature(factory: Callable[..., nn.Module]) -> None:
    try:
        inspect.signature(factory).bind("num_classes", "in_shape")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"a model must be a name, an nn.Module or a factory build(num_classes, in_shape): {error}"
        ) from error
