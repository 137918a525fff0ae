"""`frugalconv profile`: builds or loads a model, and counts its cost."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from frugalconv.cost import Cost, profile
from frugalconv.cost.profiler import check_latency_memory
from frugalconv.errors import UsageError
from frugalconv.models import find_model
from frugalconv.runs.config import ModelConfig
from frugalconv.runs.directory import CONFIG_FILE, RunDirectory, load
from frugalconv.runs.model_building import (
    build_meta_model,
    build_model_and_config,
    get_option_names,
    is_builtin_model,
    set_memory_format,
)
from frugalconv.runs.recipe import check_setting_names


def profile_name_or_run(
    name_or_run: str,
    in_shape: Sequence[int] | None,
    num_classes: int | None,
    latency: bool,
    convert: str | None,
    options: dict[str, Any],
) -> tuple[Cost, tuple[int, ...]]:
    """Return the cost of a named model or a run's model, and the input shape that it applies to."""
    run_directory = RunDirectory(name_or_run)
    has_front_end = False
    is_path = "/" in name_or_run and not name_or_run.lower().startswith("timm/")
    if is_path or run_directory.has_file(CONFIG_FILE):
        if options or num_classes or convert:
            raise UsageError(f"--set, --classes and --convert need a model name, but {name_or_run} is a run")
        config, model = run_directory.read_config(), load(run_directory.path)
        model_config, has_front_end = config.model, config.preprocessing.log_mel is not None
    else:
        model, model_config = _build_named_model(
            name_or_run, in_shape, num_classes or 10, latency, convert, options
        )
    shape = tuple(in_shape or model_config.in_shape)
    cost = profile(set_memory_format(model, model_config), shape, latency)
    if has_front_end:
        cost = replace(cost, uncounted={"log-mel front end": 1, **cost.uncounted})
    return cost, shape


def _build_named_model(
    name: str,
    in_shape: Sequence[int] | None,
    num_classes: int,
    latency: bool,
    convert: str | None,
    options: dict[str, Any],
) -> tuple[nn.Module, ModelConfig]:
    """Build on the meta device where possible: counting operations needs no weights."""
    model_keys, conversion_keys = get_option_names(name, convert)
    check_setting_names(options, model_keys + conversion_keys)
    shape = find_model(name).in_shape if in_shape is None else tuple(in_shape)
    if latency and (meta_model := build_meta_model(name, num_classes, shape, convert, options)):
        # Latency is measured on a copy, so the parameters are allocated twice.
        check_latency_memory(2 * sum(parameter.nbytes for parameter in meta_model.parameters()), "cpu")
    with torch.device("meta" if is_builtin_model(name, options) and not latency else "cpu"):
        return build_model_and_config(name, num_classes, shape, convert, options)
