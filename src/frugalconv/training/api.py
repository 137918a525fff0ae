"""`fc.train`, and the steps of a training run in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frugalconv.data import Data
from frugalconv.runs.directory import WEIGHTS_FILE, RunDirectory
from frugalconv.runs.model_building import set_memory_format
from frugalconv.runs.options import RunOptions
from frugalconv.tasks import create_task
from frugalconv.tasks.base import LossFunction, get_model_device
from frugalconv.training.arguments import TrainArguments, parse_train_arguments
from frugalconv.training.callbacks import Callback, build_callbacks
from frugalconv.training.distributed import init_distributed
from frugalconv.training.losses import build_training_loss
from frugalconv.training.preparation import get_run_name, prepare_training
from frugalconv.training.random_state import preserve_random_state
from frugalconv.training.trainer import Trainer
from frugalconv.utils.memory import wrap_allocation_errors


@dataclass(frozen=True)
class Run:
    """A finished training run. It is accepted wherever the path of a run directory is.

    Attributes:
        path: The run directory.
        metrics: The contents of metrics.json, such as `metrics["test"]["accuracy"]`.
        model: The model with the best epoch's weights, in eval mode.
    """

    path: Path
    metrics: dict[str, Any]
    model: nn.Module

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    model: str | nn.Module,
    data: Data,
    *,
    test_data: Data = None,
    task: str | None = None,
    recipe: str | Path | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    folds: int | None = None,
    fold: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    init: str | Path | None = None,
    pretrained: bool = False,
    convert: str | None = None,
    loss_fn: LossFunction | None = None,
    callbacks: Sequence[Callback] = (),
    num_workers: int | None = None,
    device: str | torch.device = "auto",
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a model, evaluate it once on the test split, and store the run.

    Args:
        model: A model name, or a module, which is trained in place. A module maps `(N, C, *size)` to logits
            `(N, classes)`, to logits `(N, classes, H, W)` or to an image `(N, 1, H, W)`, depending on `task`.
        data: A dataset name, a path, a Dataset or DataLoader, or a dict of those by split.
        test_data: Test data. By default, the test split of `data`, or 20% of its samples.
        task: For a module: "classify" (the default), "segment" or "upscale".
        recipe: A recipe name or TOML file. By default, the model's recipe.
        max_steps: Stop after this many optimizer steps.
        seed: Seeds the initial weights, the sample order, augmentation and dropout.
        folds: With `fold`, the number of cross-validation folds of the training split.
        fold: The fold that is the test split, counted from 0. `fc.compare(folds=)` trains all of them.
        out: The run directory. By default, a new directory in `runs/`.
        resume: Continue the run that has the same arguments, if there is one.
        init: A run directory to take the initial weights from.
        pretrained: Start from the pretrained weights of a timm model.
        convert: A kind of `fc.convert`, applied before training.
        loss_fn: Replaces the training loss. `loss_fn(output, targets)` returns the batch mean as a scalar.
            `targets` are class indices `(N,)`, masks `(N, H, W)` with 255 ignored, or images `(N, 1, H, W)`.
        callbacks: Instances of `fc.callbacks.Callback`, whose hooks the training loop calls.
        num_workers: The number of DataLoader processes that read files or a Dataset and apply per-image
            augmentations. With None or 0, the training process does this.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        progress: Whether to print progress to standard error.
        **settings: Recipe overrides (`epochs=5`), and options of the model (`width=2`) or `convert` (`n=4`).
            These say how `data` is read, and are stored in the run:

            - `label_column`: the name or number of a table's label column.
            - `group_column`: the column, such as a patient or speaker, whose values each stay in one split.
            - `ignore_columns`: a list of columns that are not features.
            - `channel_axis`: the array axis that holds channels, or "none".
            - `window`, `hop`: cut a recording with one row for each time step into samples of `window` rows,
              which start `hop` rows apart.

    Returns:
        The `Run`, with its `path`, `metrics` and `model`.
    """
    arguments = parse_train_arguments(
        model,
        data,
        test_data=test_data,
        task=task,
        recipe=recipe,
        max_steps=max_steps,
        seed=seed,
        folds=folds,
        fold=fold,
        init=init,
        pretrained=pretrained,
        convert=convert,
        loss_fn=loss_fn,
        callbacks=callbacks,
        num_workers=num_workers,
        **settings,
    )
    options = RunOptions(device=device, progress=progress, output_directory=out, resume=resume)
    return run_training(arguments, options)


@wrap_allocation_errors("raise micro_batches, or use a smaller batch_size, size or width")
def run_training(arguments: TrainArguments, options: RunOptions) -> Run:
    """Every step that can reject the arguments comes before the run directory is created."""
    context = init_distributed(options.device)
    with preserve_random_state(context.device, *arguments.module_devices):
        data, model, config = prepare_training(arguments, options, context)
        original_device = get_model_device(model)
        task = create_task(config)
        loss = build_training_loss(arguments.loss_fn, task, data.splits["train"], context.device)
        callbacks = build_callbacks(arguments.callbacks, config)
        directory_manager = RunDirectory.open(config, options, get_run_name(arguments, config))
        with context.enter_on_rank_zero(directory_manager) as run_directory:
            if not context.run_on_rank_zero(run_directory.is_finished):
                trainer = Trainer(model, task, data, config, loss, callbacks, arguments, options, context)
                trainer.fit(run_directory)
            metrics = context.run_on_rank_zero(run_directory.read_metrics)
            state_dict = context.run_on_rank_zero(run_directory.read_weights)
    with run_directory.wrap_read_errors(WEIGHTS_FILE, must_exist=False):
        model.load_state_dict(state_dict)
    model.zero_grad()
    set_memory_format(model, config.model, torch.contiguous_format).to(original_device).eval()
    return Run(run_directory.path, metrics, model)
