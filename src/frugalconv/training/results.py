"""The files of a finished run: weights, plots and metrics."""

from torch import nn

from frugalconv.data import Split
from frugalconv.runs.checkpoint import TrainerState, get_best_epoch
from frugalconv.runs.directory import CHECKPOINT_FILE, METRICS_FILE, WEIGHTS_FILE, RunDirectory
from frugalconv.tasks import Task
from frugalconv.tasks.base import EvaluationOutputs
from frugalconv.training import plots


def write_results(
    run_directory: RunDirectory,
    task: Task,
    model: nn.Module,
    state: TrainerState,
    test_split: Split,
    outputs_by_split: dict[str, EvaluationOutputs],
) -> None:
    """Write metrics.json last, since it marks the run as finished."""
    history, best_epoch = state.history, get_best_epoch(state.history, task.primary_metric)
    run_directory.write_tensors(WEIGHTS_FILE, state.best_state_dict)
    run_directory.write_history(history)
    run_directory.write_bytes("curves.png", plots.plot_curves(history, task.primary_metric, best_epoch))
    for name, content in task.render_plots(model, test_split, outputs_by_split["test"]).items():
        run_directory.write_bytes(name, content)
    metrics = {name: task.compute_metrics(outputs) for name, outputs in outputs_by_split.items()}
    totals = {
        "kept_epoch": best_epoch,
        "epochs": len(history),
        "steps": history[-1]["steps"],
        "train_seconds": sum(row["seconds"] for row in history),
    }
    run_directory.write_json(METRICS_FILE, metrics | totals)
    (run_directory.path / CHECKPOINT_FILE).unlink()
