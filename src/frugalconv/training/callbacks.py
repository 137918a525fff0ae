"""`fc.callbacks`: hooks into the training loop, early stopping and TensorBoard logging."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from frugalconv.errors import UsageError
from frugalconv.runs.config import RunConfig
from frugalconv.tasks import TASK_REGISTRY

if TYPE_CHECKING:
    from frugalconv.training.trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "TensorBoard"]


class Callback:
    """Base class for `fc.train(callbacks=)`. Override the hooks that you need.

    Under torchrun, every process calls every hook. A callback's own state is not saved: when a run is
    resumed, `trainer.history` holds the earlier epochs.

    The `trainer` argument has these attributes:
        model: The module that is being trained, without a DDP wrapper.
        optimizer: Its optimizer. The schedule overwrites the learning rate at each step.
        config: The contents of config.json, as attributes.
        history: The rows of history.csv so far, as dicts.
        run_path: The run directory.
        rank: The process's rank under torchrun, or 0.
        should_stop: Set it to True, in any process, to finish the run after the current epoch.
    """

    def check_config(self, config: RunConfig) -> None:
        """Raise `fc.UsageError` if the callback cannot work. Called before the run directory is created.

        Args:
            config: The run's configuration.
        """

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called before the first epoch, or when a run is resumed, after its checkpoint is loaded.

        Args:
            trainer: The running trainer.
        """

    def on_epoch_begin(self, trainer: "Trainer", epoch: int) -> None:
        """Called before an epoch's first step, with the model in training mode.

        Args:
            trainer: The running trainer.
            epoch: The epoch number, from 1.
        """

    def on_step_end(self, trainer: "Trainer", step: int, loss: Tensor) -> None:
        """Called after each optimizer step.

        Args:
            trainer: The running trainer.
            step: The number of steps of the run so far.
            loss: The mean loss of this process's samples: a detached scalar on the training device.
        """

    def on_epoch_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after an epoch's validation, and before its checkpoint.

        Args:
            trainer: The running trainer.
            metrics: A copy of the epoch's row of history.csv, such as `epoch`, `train_loss` and `val_loss`.
        """

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last epoch or after an error, before the best weights are restored and tested.

        Args:
            trainer: The running trainer.
        """


class EarlyStopping(Callback):
    """Finish the run when a metric has stopped improving. It reads only the history, so it resumes exactly.

    Args:
        patience: The number of consecutive epochs without improvement that ends the run.
        monitor: "val_loss", "train_loss", or by default the task's validation metric: "val_accuracy",
            "val_miou" or "val_psnr". A loss is minimized, and a metric is maximized.
        min_delta: A change must exceed this amount to count as an improvement.
    """

    def __init__(self, patience: int = 5, monitor: str | None = None, min_delta: float = 0.0) -> None:
        if not isinstance(patience, int | np.integer) or patience < 1:
            raise UsageError(f"patience must be a positive number of epochs, got {patience!r}")
        if not isinstance(min_delta, int | float) or not 0 <= min_delta < math.inf:
            raise UsageError(f"min_delta must be a number from 0 up, got {min_delta!r}")
        self.patience = patience
        self.monitor = monitor
        self.min_delta = min_delta

    def check_config(self, config: RunConfig) -> None:
        column, valid_columns = (
            self._get_column(config),
            [_get_primary_column(config), "val_loss", "train_loss"],
        )
        if column not in valid_columns:
            raise UsageError(f"monitor must be one of {', '.join(valid_columns)}, got {column!r}")
        if column.startswith("val_") and "val" not in config.data.sample_counts:
            raise UsageError(
                f"early stopping monitors {column}, but has no validation split: set validation_share=0.1"
            )

    def on_train_begin(self, trainer: "Trainer") -> None:
        self._stop_on_plateau(trainer)

    def on_epoch_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        self._stop_on_plateau(trainer)

    def _get_column(self, config: RunConfig) -> str:
        return self.monitor or _get_primary_column(config)

    def _stop_on_plateau(self, trainer: "Trainer") -> None:
        column = self._get_column(trainer.config)
        sign = -1 if column.endswith("loss") else 1
        best_value, best_epoch = -math.inf, 0
        for epoch, row in enumerate(trainer.history, 1):
            if sign * row[column] > best_value + self.min_delta:
                best_value, best_epoch = sign * row[column], epoch
        if len(trainer.history) - best_epoch >= self.patience:
            trainer.should_stop = True


class TensorBoard(Callback):
    """Log the columns of history.csv as TensorBoard scalars, by epoch. Only rank 0 writes.

    Args:
        log_directory: The directory for event files. By default, `tensorboard` in the run directory.
    """

    def __init__(self, log_directory: str | Path | None = None) -> None:
        self.log_directory = log_directory
        self._writer: Any = None

    def check_config(self, config: RunConfig) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise UsageError("TensorBoard logging needs the tensorboard package: pip install tensorboard")

    def on_train_begin(self, trainer: "Trainer") -> None:
        from torch.utils.tensorboard import SummaryWriter

        if trainer.rank == 0:
            directory = Path(self.log_directory or trainer.run_path / "tensorboard").expanduser()
            # The history is logged again: `purge_step` hides all earlier events, of which some may be
            # missing or later than the checkpoint that is being resumed.
            self._writer = SummaryWriter(str(directory), purge_step=1)
            for row in trainer.history:
                self._log_row(row)

    def on_epoch_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        if self._writer is not None:
            self._log_row(metrics)

    def _log_row(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "epoch":
                self._writer.add_scalar(name, value, row["epoch"])
        self._writer.flush()

    def on_train_end(self, trainer: "Trainer") -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


def _get_primary_column(config: RunConfig) -> str:
    return f"val_{TASK_REGISTRY[config.task].primary_metric}"


def build_callbacks(user_callbacks: Sequence[Callback], config: RunConfig) -> list[Callback]:
    """Return the user's callbacks and those that the recipe enables, after checking them against `config`."""
    callbacks = list(user_callbacks)
    if config.recipe.early_stopping_patience:
        callbacks.append(EarlyStopping(config.recipe.early_stopping_patience))
    if config.recipe.tensorboard:
        callbacks.append(TensorBoard())
    for callback in callbacks:
        callback.check_config(config)
    return callbacks


def is_builtin_callback(callback: Callback) -> bool:
    """Return whether `callback` is known not to modify the model and not to need `on_step_end`."""
    return type(callback) in (EarlyStopping, TensorBoard)
