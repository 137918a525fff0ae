"""Resolves a user's `data` argument, and dispatches to the source that builds its manifest."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from frugalconv.data.formats import tables
from frugalconv.data.manifest import UNSPLIT, DatasetManifest
from frugalconv.data.paths import get_suffix
from frugalconv.data.schema import DATA_KEYS, DataSchema
from frugalconv.data.sources.arrays import build_array_file_manifest
from frugalconv.data.sources.directories import build_directory_manifest
from frugalconv.data.sources.manifest_files import detect_manifest_file
from frugalconv.data.sources.registry import DATASET_REGISTRY
from frugalconv.data.sources.tables import build_table_manifest
from frugalconv.data.sources.torch_datasets import build_torch_manifest, remap_class_indices
from frugalconv.errors import UsageError, suggest_close_match

Data = Any  # A dataset name, a path, a torch Dataset or DataLoader, or a dict or tuple of those by split.

TORCH_DATASET_SOURCE = "Dataset"  # Stored as the source of a Python object, which a run cannot reload.
_TASK_NAMES = {"classify": "classification", "segment": "segmentation", "upscale": "super-resolution"}
_COLUMN_SETTINGS = {"label_column", "group_column", "ignore_columns"}
_TABLE_SETTINGS = {"feature_columns", "header", "decimal", "window", "hop"}
_SETTINGS_BY_LAYOUT = {
    "tables": {*_COLUMN_SETTINGS, *_TABLE_SETTINGS, "class_level", "label_case"},
    "a CSV manifest": {*_COLUMN_SETTINGS, "label_case", "mask_orientation"},
    "arrays": {"channel_axis", "ignore_columns"},
    "a torch Dataset": {"channel_axis"},
    "images": {"class_level", "label_case", "mask_orientation"},
    "audio": {"class_level", "label_case"},
}

_log = logging.getLogger("frugalconv")


def resolve_source(data: Data) -> str:
    """Return a registered dataset name, an absolute path or `TORCH_DATASET_SOURCE`. `./mnist` is a path."""
    if not isinstance(data, str | os.PathLike):
        return TORCH_DATASET_SOURCE
    path = Path(data).expanduser()
    names = {_normalize_name(name): name for name in DATASET_REGISTRY}
    if isinstance(data, str) and (name := names.get(_normalize_name(data))):
        if not path.exists():
            return name
        if not DATASET_REGISTRY[name].requires_manual_download:
            _log.warning("using the built-in dataset %s; to use the local directory, pass ./%s", name, data)
            return name
    if not path.exists():
        raise UsageError(
            f"{str(data)!r} is neither a path that exists nor the name of a dataset."
            f"{suggest_close_match(str(data), DATASET_REGISTRY)} `frugalconv datasets` lists the names."
        )
    return str(path.resolve())


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def load_manifest(
    data: Data, task: str, test_data: Data = None, schema: DataSchema | None = None
) -> DatasetManifest:
    """List the samples of `data`. If `test_data` is given, its test or only split is the test split."""
    schema = schema or DataSchema()
    if test_data is None:
        manifest = _build_manifest(data, task, schema)
        layouts = [_get_layout(data, manifest)]
    else:
        manifest, layouts = _load_with_test_data(data, task, test_data, schema)
    if schema.version == 1:
        return replace(manifest, groups={})  # Those releases held out splits without regard to groups.
    if schema.layout is not None:  # A stored run's settings apply to a later source only where they can.
        return manifest
    _check_settings_apply(resolve_source(data), layouts, schema)
    return replace(manifest, schema=manifest.schema.model_copy(update={"layout": layouts[0]}))


def _get_layout(data: Data, manifest: DatasetManifest) -> str:
    if resolve_source(data) in DATASET_REGISTRY:
        return "a built-in dataset"
    if manifest.schema.manifest_columns:
        return "a CSV manifest"
    return "a torch Dataset" if manifest.kind == "tensors" else manifest.kind


def _check_settings_apply(source: str, layouts: list[str], schema: DataSchema) -> None:
    for key in schema.model_dump(include=set(DATA_KEYS), exclude_defaults=True):
        supporting_layouts = [layout for layout, keys in _SETTINGS_BY_LAYOUT.items() if key in keys]
        if set(layouts).isdisjoint(supporting_layouts):
            raise UsageError(
                f"{key}={getattr(schema, key)!r} applies only to {' or '.join(supporting_layouts)}, but "
                f"{source} is read as {layouts[0]}: remove the setting"
            )


def _load_with_test_data(
    data: Data, task: str, test_data: Data, schema: DataSchema
) -> tuple[DatasetManifest, list[str]]:
    """Return the combined manifest, and the layout of each of the two sources."""
    test_source = resolve_source(test_data)
    manifest = _build_manifest(data, task, schema, Path(test_source))
    test_manifest = _build_manifest(test_data, task, manifest.schema)
    test_splits = test_manifest.splits
    test_name = next(iter(test_splits)) if len(test_splits) == 1 else "test"
    if (test := test_splits.get(test_name)) is None:
        raise UsageError(f"test_data={test_source!r} has the splits {list(test_splits)}, but no test split")
    if test_manifest.kind != manifest.kind:
        raise UsageError(f"test_data contains {test_manifest.kind}, but data contains {manifest.kind}")
    if "test" not in test_splits and test_source == resolve_source(data) != TORCH_DATASET_SOURCE:
        raise UsageError(f"test_data equals data ({test_source}): omit it to hold out a test split")
    if manifest.kind == "tensors" and task == "classify":
        test_classes, train_classes = test_manifest.class_names.values(), manifest.class_names.values()
        test = remap_class_indices(test, list(test_classes), list(train_classes))
    layouts = [_get_layout(data, manifest), _get_layout(test_data, test_manifest)]
    manifest = assign_unsplit_to_train(manifest)
    fields: dict[str, Any] = {"splits": manifest.splits | {"test": test}}
    for key in ("groups", "recordings"):
        fields[key] = {name: value for name, value in getattr(manifest, key).items() if name != "test"}
        if test_name in getattr(test_manifest, key):
            fields[key]["test"] = getattr(test_manifest, key)[test_name]
    return replace(manifest, **fields), layouts


def download_dataset(data: Data) -> None:
    """Download `data` if it names a built-in dataset that is not cached."""
    if spec := DATASET_REGISTRY.get(resolve_source(data)):
        spec.load_manifest(DataSchema())


def assign_unsplit_to_train(manifest: DatasetManifest) -> DatasetManifest:
    fields: dict[str, Any] = {
        key: {"train" if name == UNSPLIT else name: value for name, value in getattr(manifest, key).items()}
        for key in ("splits", "groups", "recordings")
    }
    return replace(manifest, **fields)


def _build_manifest(
    data: Data, task: str, schema: DataSchema, test_path: Path | None = None
) -> DatasetManifest:
    source = resolve_source(data)
    if source == TORCH_DATASET_SOURCE:
        return build_torch_manifest(data, task, schema)
    if spec := DATASET_REGISTRY.get(source):
        if spec.task != task:
            raise UsageError(
                f"{source} is for {_TASK_NAMES[spec.task]}, and the model for {_TASK_NAMES[task]}"
            )
        manifest = spec.load_manifest(DataSchema(version=schema.version))
        # The settings do not affect a built-in dataset, but they may apply to `test_data`.
        update = schema.model_dump(include={*DATA_KEYS, "version", "layout", "manifest_columns"})
        return replace(manifest, schema=manifest.schema.model_copy(update=update))
    path = Path(source)
    if path.is_dir():
        return build_directory_manifest(path, task, schema, test_path)
    if manifest_of_files := detect_manifest_file(path, task, schema):
        return manifest_of_files
    if task != "classify":
        raise UsageError(
            f"{_TASK_NAMES[task]} requires a directory of images or a CSV manifest of them, but {path} is "
            "neither"
        )
    if get_suffix(path) in (*tables.SUFFIXES, ".txt"):
        return build_table_manifest({UNSPLIT: [path]}, schema)
    if get_suffix(path) in (".xlsx", ".xls", ".ods"):
        raise UsageError(f'{path} is a spreadsheet workbook: save it as "CSV UTF-8"')
    return build_array_file_manifest(path, schema)
