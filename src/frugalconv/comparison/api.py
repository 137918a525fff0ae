"""`fc.compare`: trains every combination of model, dataset, fold and seed, and writes a report."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frugalconv.comparison import report
from frugalconv.comparison.candidates import Models, infer_task, parse_candidates
from frugalconv.comparison.process_pool import check_picklable, run_in_process_pool
from frugalconv.comparison.trials import (
    Trial,
    find_registered_conversions,
    find_registered_models,
    profile_trained_model,
    run_trial,
)
from frugalconv.data import Data, download_dataset, resolve_source
from frugalconv.errors import UsageError
from frugalconv.runs.directory import RunDirectory
from frugalconv.runs.options import RunOptions
from frugalconv.tasks import TASK_REGISTRY
from frugalconv.training.arguments import check_folds
from frugalconv.training.distributed import init_distributed

_MAX_SEEDS, _MAX_JOBS = 1000, 256


@dataclass(frozen=True)
class Comparison:
    """The result of `fc.compare`.

    Attributes:
        path: The directory that holds the runs and comparison.md, .csv and .png.
        rows: The rows of the CSV file: one for each dataset and model, then averages across datasets.
        table: The report in Markdown.
        diverged: A description of each run that diverged, and is excluded from `rows`.
    """

    path: Path
    rows: list[dict[str, Any]]
    table: str
    diverged: list[str]


def compare(
    models: Models,
    data: Data | Sequence[str | Path],
    *,
    seeds: int = 1,
    folds: int | None = None,
    jobs: int = 1,
    out: str | Path = "runs/compare",
    device: str | torch.device = "auto",
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Train each model on each dataset with each seed, and report test metrics beside costs.

    Args:
        models: One model, a list of models, or a dict of models by label. A model is a name with optional
            settings (`"rcn26:width=0.5"`), a factory `build(num_classes, in_shape)`, or an `nn.Module`.
            Every run trains a copy, so modules are not modified.
        data: Anything that `fc.train` accepts, or a list of dataset names and paths.
        seeds: The number of seeds, counted from 0. A seed determines sample order, augmentation, dropout
            and initial weights, except that an `nn.Module` always starts from its current weights.
        folds: The number of cross-validation folds. They partition the training split, are stratified, and
            keep each group and each set of duplicates together. Each is the test split of one run for
            every seed; a test split of `data` is not used. Metrics are averaged over seeds, and then
            reported as the mean and standard deviation over folds.
        jobs: The number of parallel runs. Their processes divide this process's CPU threads.
        out: The directory for the runs and the report. A run there with the same config is reused or
            resumed, unless it involves user code: a module, factory, registered model, Dataset, `loss_fn`
            or callback.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`.
        progress: Whether to print training progress to standard error.
        **settings: Arguments of `fc.train`. Each goes to every model that accepts it. Every run gets
            a separate copy of `callbacks`.

    Returns:
        A `Comparison`, with `path`, `rows`, `table` and `diverged`.
    """
    datasets = _label_datasets(data)
    for name, value, max_value in (("seeds", seeds, _MAX_SEEDS), ("jobs", jobs, _MAX_JOBS)):
        if type(value) is not int or not 1 <= value <= max_value:
            raise UsageError(f"{name} must be an integer from 1 to {max_value}, got {value!r}")
    if settings.get("test_data") is not None and len(datasets) > 1:
        raise UsageError(f"test_data requires a single dataset, but data has {len(datasets)}")
    candidates = parse_candidates(models, settings)
    for candidate in candidates:
        check_folds(folds, candidate.settings.get("test_data"))
    task, context = infer_task(candidates), init_distributed(device)
    if jobs > 1 and context.is_torchrun:
        raise UsageError(f"jobs={jobs} cannot be used under torchrun, where all processes train one run")

    trials = [
        Trial(
            candidate,
            task,
            dataset_label,
            datasets[dataset_label],
            seed,
            find_registered_models(candidate),
            find_registered_conversions(candidate),
            folds,
            fold,
        )
        for dataset_label, candidate, fold, seed in product(
            datasets, candidates, range(folds) if folds else [None], range(seeds)
        )
    ]
    options = RunOptions(device=device, progress=progress, parent_directory=RunDirectory(out).path)
    if jobs > 1 and len(trials) > 1:
        run_paths = _run_trials_in_parallel(trials, options, min(jobs, len(trials)))
    else:
        run_paths = [run_trial(trial, options) for trial in trials]
    # Latency is measured only now, when no run competes for the CPU.
    return context.run_on_rank_zero(lambda: _build_comparison(trials, run_paths, RunDirectory(out)))


def _label_datasets(data: Data | Sequence[str | Path]) -> dict[str, Data]:
    """Label each dataset by its file stem, or by its full path if stems collide."""
    is_list = isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)
    datasets = {resolve_source(item): item for item in (data if is_list else [data])}
    if not datasets:
        raise UsageError("data is empty: pass at least one dataset")
    stems = [Path(source).stem for source in datasets]
    return {
        stem if stems.count(stem) == 1 else source: datasets[source]
        for stem, source in zip(stems, datasets, strict=True)
    }


def _run_trials_in_parallel(trials: list[Trial], options: RunOptions, jobs: int) -> list[Path | None]:
    for label, trial in {trial.candidate.label: trial for trial in trials}.items():
        check_picklable((trial.candidate.source, trial.registered_models), f"the model {label!r}")
    for trial in {trial.dataset_label: trial for trial in trials}.values():
        # Download here, or all workers would download to the same directory at once.
        download_dataset(trial.data)
        download_dataset(trial.candidate.settings.get("test_data"))
    calls = [partial(run_trial, trial, replace(options, progress_title=str(trial))) for trial in trials]
    return run_in_process_pool(calls, jobs)


def _build_comparison(
    trials: list[Trial], run_paths: list[Path | None], output_directory: RunDirectory
) -> Comparison:
    """Aggregate the runs over seeds and folds, profile their models, and write the report."""
    finished_runs, diverged = defaultdict(list), []
    for trial, path in zip(trials, run_paths, strict=True):
        if path is None:
            diverged.append(str(trial))
        else:
            finished_runs[trial.dataset_label, trial.candidate.label].append((trial, RunDirectory(path)))
    if not finished_runs:
        raise UsageError("every run diverged: lower learning_rate")

    candidates = {trial.candidate.label: trial.candidate for trial in trials}
    rows, footnotes = [], [f"Excluded because it diverged: {trial}." for trial in diverged]
    for (dataset_label, label), pairs in finished_runs.items():
        runs = [run for _, run in pairs]
        cost = profile_trained_model(candidates[label], runs[-1])
        results = [report.RunResult(trial.seed, trial.fold, run.read_metrics()) for trial, run in pairs]
        summary = report.summarize_runs(results, cost)
        if any("missing_classes" in result.metrics["test"] for result in results):
            footnotes.append(
                f"A test split of {dataset_label} lacks a class, which lowers the macro averages."
            )
        rows.append(
            {"data": dataset_label, "model": label, **summary, "runs": [run.path.name for run in runs]}
        )
        if cost.uncounted:
            footnotes.append(f"The costs of {label} omit these operators: {', '.join(cost.uncounted)}.")
        if isinstance(candidates[label].source, nn.Module) and summary["seeds"] > 1:
            footnotes.append(f"All seeds of {label} start from the same weights; a factory would vary them.")
    rows = report.align_columns(rows)
    rows += report.compute_average_rows(rows)
    primary_metric = TASK_REGISTRY[trials[0].task].primary_metric
    table = report.write_report(output_directory, rows, primary_metric, list(dict.fromkeys(footnotes)))
    return Comparison(output_directory.path, rows, table, diverged)
