"""The resumable training state, stored as one safetensors file."""

import json
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from frugalconv.runs.directory import CHECKPOINT_FILE, RunDirectory


@dataclass(frozen=True)
class TrainerState:
    """The state after an epoch. Learning rates and random seeds are derived from the epoch index."""

    state_dict: dict[str, Tensor] = field(default_factory=dict)
    best_state_dict: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    scaler_state: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    should_stop: bool = False  # A callback has ended training early.


def get_best_epoch(history: list[dict[str, float]], primary_metric: str) -> int:
    """Return the 1-based epoch with the best validation metric, then loss; without validation, the last."""
    if "val_loss" not in history[-1]:
        return len(history)
    return int(max(history, key=lambda row: (row[f"val_{primary_metric}"], -row["val_loss"]))["epoch"])


def save_checkpoint(run_directory: RunDirectory, state: TrainerState) -> None:
    groups = {"weights": state.state_dict, "kept": state.best_state_dict}
    groups |= {str(index): moments for index, moments in state.optimizer_state.items()}
    tensors = {f"{prefix}/{key}": tensor for prefix, group in groups.items() for key, tensor in group.items()}
    metadata = {"history": json.dumps(state.history), "scaler": json.dumps(state.scaler_state)}
    if state.should_stop:
        metadata["should_stop"] = "true"
    run_directory.write_tensors(CHECKPOINT_FILE, tensors, **metadata)


def load_checkpoint(run_directory: RunDirectory) -> TrainerState:
    """Return the stored state, or the initial state if the run has no checkpoint."""
    if not run_directory.has_file(CHECKPOINT_FILE):
        return TrainerState()
    tensors, metadata = run_directory.read_tensors(CHECKPOINT_FILE)
    with run_directory.wrap_read_errors(CHECKPOINT_FILE):
        groups: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            prefix, _, key = name.partition("/")
            groups.setdefault(prefix, {})[key] = tensor
        return TrainerState(
            state_dict=groups.pop("weights", {}),
            best_state_dict=groups.pop("kept", {}),
            optimizer_state={int(index): moments for index, moments in groups.items()},
            scaler_state=json.loads(metadata.get("scaler", "{}")),
            history=json.loads(metadata["history"]),
            should_stop="should_stop" in metadata,
        )
