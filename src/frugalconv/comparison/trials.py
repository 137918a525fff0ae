"""A trial trains one candidate on one dataset with one seed, and optionally one fold."""

import copy
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frugalconv.comparison.candidates import Candidate
from frugalconv.cost import Cost, profile
from frugalconv.data import Data
from frugalconv.errors import DivergenceError, UsageError
from frugalconv.families.registry import CONVERSIONS, get_conversion_spec, is_builtin_conversion
from frugalconv.families.rules import ConversionSpec
from frugalconv.models import MODEL_REGISTRY, find_model
from frugalconv.models.spec import ModelSpec
from frugalconv.runs.directory import RunDirectory, load
from frugalconv.runs.model_building import set_memory_format
from frugalconv.runs.options import RunOptions
from frugalconv.training.api import run_training
from frugalconv.training.arguments import ModelFactory, parse_train_arguments

_logger = logging.getLogger("frugalconv")


@dataclass(frozen=True)
class Trial:
    """Everything that a worker process needs to train one run."""

    candidate: Candidate
    task: str
    dataset_label: str
    data: Data
    seed: int
    registered_models: dict[str, ModelSpec]  # From `find_registered_models`.
    registered_conversions: dict[str, ConversionSpec]  # From `find_registered_conversions`.
    folds: int | None = None
    fold: int | None = None

    def __str__(self) -> str:
        description = f"{self.candidate.label} on {self.dataset_label}, seed {self.seed}"
        return description if self.fold is None else f"{description}, fold {self.fold}"

    @property
    def can_reuse_run(self) -> bool:
        """Whether the stored config identifies the run. It records neither user code nor a Dataset."""
        settings = self.candidate.settings
        has_user_code = (
            not isinstance(self.candidate.source, str)
            or self.registered_models
            or self.registered_conversions
            or settings.get("loss_fn") is not None
            or settings.get("callbacks")
        )
        sources = self.data, settings.get("test_data")
        return not has_user_code and all(isinstance(source, str | os.PathLike | None) for source in sources)


def find_registered_models(candidate: Candidate) -> dict[str, ModelSpec]:
    """Return the specs from `fc.register_model` that `candidate` uses, as its model or its backbone."""
    if not isinstance(candidate.source, str):
        return {}
    specs = {candidate.source.lower(): (spec := find_model(candidate.source))}
    if spec.is_builtin and "backbone" in spec.options:
        backbone = candidate.settings.get("backbone")
        if backbone is None and (init := candidate.settings.get("init")):
            init_config = RunDirectory(init).read_config()
            is_classifier = init_config.task == "classify"
            backbone = init_config.model.name if is_classifier else init_config.model.options.get("backbone")
        if isinstance(backbone, str):
            specs[backbone.lower()] = find_model(backbone)
    return {name: spec for name, spec in specs.items() if name in MODEL_REGISTRY and not spec.is_builtin}


def find_registered_conversions(candidate: Candidate) -> dict[str, ConversionSpec]:
    """Return the spec from `fc.register_conversion` that `candidate` uses, directly or through `init`."""
    kind = candidate.settings.get("convert")
    if kind is None and (init := candidate.settings.get("init")):
        conversion = RunDirectory(init).read_config().model.conversion
        kind = conversion.kind if conversion else None
    return {} if kind is None or is_builtin_conversion(kind) else {kind.lower(): get_conversion_spec(kind)}


def run_trial(trial: Trial, options: RunOptions) -> Path | None:
    """Train or reuse the trial's run, and return its directory; None if training diverged."""
    _logger.info("%s", trial)
    # A worker process starts with only the built-in registrations.
    MODEL_REGISTRY.update(trial.registered_models)
    CONVERSIONS.update(trial.registered_conversions)
    candidate = trial.candidate
    model: str | ModelFactory
    if isinstance(candidate.source, str):
        model = candidate.source
    else:
        model = ModelFactory(
            re.sub(r"\W+", "_", candidate.label).strip("_")[:50] or "model", candidate.build_module
        )
    settings: dict[str, Any] = candidate.settings | {"task": trial.task, "seed": trial.seed}
    settings |= {"folds": trial.folds, "fold": trial.fold}
    try:
        # A callback's state, such as a best metric, must not carry over to the next trial.
        settings["callbacks"] = copy.deepcopy(settings.get("callbacks", ()))
    except TypeError as error:
        raise UsageError(
            f"callbacks are copied for each run, so they must support deepcopy: {error}"
        ) from error
    # Two candidates can resolve to the same config, and so to the same run: the second waits for the lock.
    options = replace(options, resume=trial.can_reuse_run, wait_for_lock=True)
    try:
        return run_training(parse_train_arguments(model, trial.data, **settings), options).path
    except DivergenceError as error:  # The report still covers the other trials.
        _logger.warning("%s: %s", trial, error)
        return None
    except UsageError as error:
        raise UsageError(f"{trial}: {error}") from error


def profile_trained_model(candidate: Candidate, run_directory: RunDirectory) -> Cost:
    """Return the operation counts and CPU latency of the model that `run_directory` stores."""
    config = run_directory.read_config()
    module: nn.Module | None = None
    if not isinstance(candidate.source, str):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # The architecture may depend on the seed.
            module = candidate.build_module(max(1, len(config.classes)), config.model.in_shape).cpu()
    model = set_memory_format(load(run_directory.path, module), config.model)
    return profile(model, config.model.in_shape, latency=True)
