"""`TrainArguments`: the validated arguments of `fc.train`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from frugalconv.data import DATA_KEYS, Data, DataSchema, parse_data_settings
from frugalconv.errors import UsageError
from frugalconv.models import find_model
from frugalconv.runs.config import MAX_FOLDS
from frugalconv.runs.model_building import get_option_names, has_user_code
from frugalconv.runs.recipe import RECIPE_KEYS, check_setting_names
from frugalconv.tasks import TASK_REGISTRY
from frugalconv.tasks.base import LossFunction
from frugalconv.training.callbacks import Callback
from frugalconv.training.init_checkpoint import InitCheckpoint, load_init_checkpoint

_MAX_WORKERS = 256


@dataclass(frozen=True)
class ModelFactory:
    """An unregistered model for `fc.compare`, built after seeding. Its run is stored like a module's."""

    label: str  # Begins the name of the run directory.
    build: Callable[[int, tuple[int, ...]], nn.Module]  # build(num_classes, in_shape)


@dataclass(frozen=True, kw_only=True)
class TrainArguments:
    """A field with a default is a keyword of `fc.train`. To add one, add it here and to that function."""

    model: str | nn.Module | ModelFactory
    data: Data
    task: str
    init: InitCheckpoint | None
    model_options: dict[str, Any]  # Those of the model and those of its conversion.
    recipe_overrides: dict[str, Any]
    data_schema: DataSchema
    test_data: Data = None
    recipe: str | Path | None = None
    max_steps: int | None = None
    seed: int = 0
    folds: int | None = None
    fold: int | None = None
    pretrained: bool = False
    convert: str | None = None
    loss_fn: LossFunction | None = None
    callbacks: Sequence[Callback] = ()
    num_workers: int | None = None

    def __post_init__(self) -> None:
        if self.max_steps is not None and (not isinstance(self.max_steps, int) or self.max_steps < 1):
            raise UsageError(f"max_steps must be a positive integer, got {self.max_steps!r}")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise UsageError(f"seed must be an integer from 0 to below 2^63, got {self.seed!r}")
        check_folds(self.folds, self.test_data)
        if (self.folds, self.fold) != (None, None) and (
            type(self.fold) is not int or not 0 <= self.fold < (self.folds or 0)
        ):
            raise UsageError(
                f"fold must be an integer from 0 to below folds, got fold={self.fold!r} and "
                f"folds={self.folds!r}; compare trains every fold"
            )
        workers = self.num_workers
        if workers is not None and (type(workers) is not int or not 0 <= workers <= _MAX_WORKERS):
            raise UsageError(f"num_workers must be an integer from 0 to {_MAX_WORKERS}, got {workers!r}")
        if self.loss_fn is not None and (not callable(self.loss_fn) or isinstance(self.loss_fn, type)):
            raise UsageError(
                f"loss_fn must be a function of (output, targets) or a module such as nn.CrossEntropyLoss(), "
                f"got {self.loss_fn!r}"
            )
        if not isinstance(self.callbacks, list | tuple) or not all(
            isinstance(callback, Callback) for callback in self.callbacks
        ):
            raise UsageError(
                f"callbacks must be a list of fc.callbacks.Callback instances, got {self.callbacks!r}"
            )

    @property
    def model_name(self) -> str | None:
        return self.model if isinstance(self.model, str) else None

    @property
    def module_devices(self) -> set[torch.device]:
        """The devices of a user's module, on which a conversion initializes its layers."""
        if not isinstance(self.model, nn.Module):
            return set()
        return {parameter.device for parameter in self.model.parameters()}

    @property
    def uses_timm_weights(self) -> bool:
        """A registered model may have a `pretrained` option too, but has no timm metadata."""
        return self.pretrained and not has_user_code(self.model_name, self.model_options)


def parse_train_arguments(
    model: str | nn.Module | ModelFactory,
    data: Data,
    *,
    task: str | None = None,
    init: str | Path | None = None,
    **keywords: Any,
) -> TrainArguments:
    """Validate the keywords of `fc.train`, and sort its settings into model options and recipe overrides."""
    if not isinstance(model, str | nn.Module | ModelFactory):
        raise UsageError(f"model must be a name or a torch.nn.Module, got {type(model).__name__}")
    task = _resolve_task(model, task)
    settings = {key: to_python_scalar(value) for key, value in keywords.items()}
    keyword_names = [field.name for field in fields(TrainArguments) if hasattr(TrainArguments, field.name)]
    arguments = TrainArguments(
        model=model,
        data=data,
        task=task,
        init=None if init is None else load_init_checkpoint(init, task),
        model_options={},
        recipe_overrides={},
        data_schema=parse_data_settings({key: settings.pop(key) for key in DATA_KEYS if key in settings}),
        **{key: settings.pop(key) for key in keyword_names if key in settings},
    )
    return _apply_settings(arguments, settings)


def check_folds(folds: int | None, test_data: Data) -> None:
    if folds is None:
        return
    if type(folds) is not int or not 2 <= folds <= MAX_FOLDS:
        raise UsageError(f"folds must be an integer from 2 to {MAX_FOLDS}, got {folds!r}")
    if test_data is not None:
        raise UsageError(f"folds={folds} cannot go with test_data: each fold is the test split of its run")


def to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, as hyperparameter sweeps produce. Other values are returned unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def _resolve_task(model: str | nn.Module | ModelFactory, task: str | None) -> str:
    if task is not None and task not in TASK_REGISTRY:
        raise UsageError(f"task must be one of {', '.join(map(repr, TASK_REGISTRY))}, got {task!r}")
    if not isinstance(model, str):
        return task or "classify"
    model_task = find_model(model).task
    if task not in (None, model_task):
        raise UsageError(f"the task of {model} is {model_task!r}, not {task!r}")
    return model_task


def _apply_settings(arguments: TrainArguments, settings: dict[str, Any]) -> TrainArguments:
    name, convert, init = arguments.model_name, arguments.convert, arguments.init
    if init:
        inherited_options, stored_convert = init.get_inherited_options(name)
        if arguments.pretrained:
            raise UsageError(
                f"init={str(init.path)!r} sets all weights, so it cannot go with pretrained=True"
            )
        if convert and convert.lower() != stored_convert:
            raise UsageError(
                f"init={str(init.path)!r} cannot go with convert={convert!r}: the conversion that it "
                f"passes on is {stored_convert!r}"
            )
        settings, convert = inherited_options | settings, stored_convert
    model_keys, conversion_keys = get_option_names(name, convert)
    if arguments.pretrained:
        if "pretrained" not in model_keys:
            raise UsageError(
                f"{name or 'your module'} has no pretrained weights: only models named timm/NAME have"
            )
        settings = settings | {"pretrained": True}
    option_keys = model_keys + conversion_keys
    check_setting_names(settings, RECIPE_KEYS + DATA_KEYS + option_keys)
    for key in settings:
        if key in option_keys and key in RECIPE_KEYS:
            raise UsageError(
                f"{key} is both a recipe setting and an option of {name or convert}: rename the option, or "
                "set the recipe's value in a recipe file"
            )
    return replace(
        arguments,
        convert=convert,
        model_options={key: value for key, value in settings.items() if key in option_keys},
        recipe_overrides={key: value for key, value in settings.items() if key not in option_keys},
    )
