"""Finds the stored runs that `resume=True` may continue, before the data is read.

They affect how it is read: renamed files regain their stored order, and a run of formats 1 to 3 keeps its
stored reading (see `prepare_data`). `RunDirectory.open` then compares the whole config.
"""

import glob
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from frugalconv.data import Array, DataSchema, DatasetSplits, resolve_source
from frugalconv.errors import UsageError
from frugalconv.runs.config import RunConfig
from frugalconv.runs.directory import CONFIG_FILE, RunDirectory, list_runs_newest_first
from frugalconv.runs.options import RunOptions
from frugalconv.runs.recipe import parse_recipe
from frugalconv.training.arguments import TrainArguments
from frugalconv.training.distributed import DistributedContext


class StoredRun(NamedTuple):
    directory: RunDirectory
    config: RunConfig
    is_candidate: bool  # False if the arguments alone show that it is another run on the same source.

    @property
    def is_legacy(self) -> bool:
        return self.config.data_schema.version == 1

    def read_source_hashes(self) -> Array | None:
        with suppress(UsageError):  # Training can continue without a damaged record.
            if record := self.directory.read_sample_record():
                return record.source_hashes
        return None


def find_stored_runs(arguments: TrainArguments, options: RunOptions) -> list[StoredRun]:
    """Return the run at `out`, or else the runs on the same source: candidates first, from the newest."""
    if not options.resume:
        return []
    if options.output_directory is not None:
        directory = RunDirectory(options.output_directory)
        return (
            [StoredRun(directory, directory.read_config(), True)] if directory.has_file(CONFIG_FILE) else []
        )
    source, runs = resolve_source(arguments.data), []
    for directory in list_runs_newest_first(options.parent_directory, f"*-{glob.escape(Path(source).stem)}*"):
        with suppress(UsageError):  # Another run may be damaged, or have a later format.
            if (config := directory.read_config()).data.source == source:
                runs.append(StoredRun(directory, config, _matches_arguments(config, arguments)))
    return sorted(runs, key=lambda run: not run.is_candidate)


def _matches_arguments(config: RunConfig, arguments: TrainArguments) -> bool:
    """A necessary condition, which saves preparing the data for the runs of other models and seeds."""
    name, overrides = arguments.model_name, parse_recipe(arguments.recipe_overrides).to_dict()
    stored_settings = config.recipe.to_dict()
    return (
        (config.model.name, config.seed) == (name and name.lower(), arguments.seed)
        and all(overrides.get(key) == stored_settings.get(key) for key in arguments.recipe_overrides)
        and (
            config.data_schema.version > 1 or (arguments.data_schema == DataSchema() and not arguments.folds)
        )
    )


def restore_stored_order(
    dataset: DatasetSplits, runs: Sequence[StoredRun], context: DistributedContext
) -> DatasetSplits:
    """Return `dataset` in the order of the first of `runs` that has the same files, whatever their names."""
    for run in runs if dataset.has_files else []:
        restored = dataset.restore_file_order(context.run_on_rank_zero(run.read_source_hashes))
        if restored and restored.compute_fingerprint() == run.config.data.fingerprint:
            return restored
    return dataset
