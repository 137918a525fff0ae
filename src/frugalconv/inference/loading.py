"""Loads a stored run for inference."""

from pathlib import Path

import torch
from torch import nn

from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import CONFIG_FILE, RunDirectory, load
from frugalconv.runs.model_building import set_memory_format
from frugalconv.tasks import Task, create_task


def load_run(
    run: str | Path, user_module: nn.Module | None, device: torch.device
) -> tuple[RunConfig, Task, nn.Module]:
    """Return the run's config, its task, and its model on `device` in the fastest memory format."""
    run_directory = RunDirectory(run)
    config = run_directory.read_config()
    with run_directory.wrap_read_errors(CONFIG_FILE):
        task = create_task(config)
    return config, task, set_memory_format(load(run, user_module).to(device), config.model)
