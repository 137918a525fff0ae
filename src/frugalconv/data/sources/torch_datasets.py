"""Manifests of torch Datasets of (input, target) pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from frugalconv.data.formats.arrays import FULL_SCALES
from frugalconv.data.formats.axes import (
    SPATIAL_AXES,
    build_ambiguity_error,
    build_axes,
    has_stored_roles,
    move_channels_first,
    store_axes,
)
from frugalconv.data.formats.masks import IGNORE_INDEX
from frugalconv.data.labels import MAX_CLASSES, build_label_mapping
from frugalconv.data.lazy_array import Array, LazyArray, iterate_chunks, map_samples, read_all_rows
from frugalconv.data.manifest import (
    UNSPLIT,
    DatasetManifest,
    Split,
    check_splits_match,
    map_indices_to_class_names,
)
from frugalconv.data.paths import SPLIT_ALIASES
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.torch_loaders import unwrap_data_loader
from frugalconv.errors import UsageError


def build_torch_manifest(data: Any, task: str, schema: DataSchema) -> DatasetManifest:
    """Samples are read again for every batch, so that a Dataset's random transforms stay random."""
    if task not in ("classify", "segment"):
        raise UsageError("super-resolution requires a directory of images, not a Dataset or DataLoader")
    datasets = {
        name: unwrap_data_loader(source) if isinstance(source, DataLoader) else source
        for name, source in _group_by_split(data).items()
    }
    splits = {name: _build_split(dataset, task) for name, dataset in datasets.items()}
    train_dataset = datasets.get("train", next(iter(datasets.values())))
    classes = list(map(str, getattr(train_dataset, "classes", [])))
    if task == "classify" and classes:
        for name, dataset in datasets.items():
            split_classes = list(map(str, getattr(dataset, "classes", classes)))
            splits[name] = remap_class_indices(splits[name], split_classes, classes)
    chunks = (chunk for split in splits.values() for chunk in iterate_chunks(split.targets))
    class_indices = {int(index) for chunk in chunks for index in np.unique(chunk)}
    if task == "segment":
        class_indices.discard(IGNORE_INDEX)
    limit = MAX_CLASSES if task == "classify" else IGNORE_INDEX
    if not class_indices or not 0 <= min(class_indices) <= max(class_indices) < limit:
        raise UsageError(f"a Dataset's targets must be class indices from 0 to {limit - 1:,}")
    if len(classes) <= max(class_indices):
        classes = _build_default_classes(max(class_indices) + 1)
    full_scales = {name: FULL_SCALES.get(split.samples.dtype.name, 1.0) for name, split in splits.items()}
    check_splits_match("the Datasets", "full scale, which their dtype determines", full_scales)
    full_scale = full_scales.popitem()[1]
    class_names = map_indices_to_class_names(classes)
    return _apply_axes(DatasetManifest("tensors", splits, class_names, {"full_scale": full_scale}, schema))


def _apply_axes(manifest: DatasetManifest) -> DatasetManifest:
    """A Dataset's inputs are channels-first, unless `channel_axis` is set. It counts the batch as axis 0."""
    schema, source = manifest.schema, "the Dataset's inputs"
    shape = manifest.splits.get("train", next(iter(manifest.splits.values()))).samples.shape
    if (
        schema.channel_axis is None
        and len(shape) > 2
        and not has_stored_roles(schema)
        and _seems_channels_last(shape)
    ):
        raise build_ambiguity_error(source, shape)
    if schema.channel_axis is None and len(shape) - 2 not in SPATIAL_AXES:
        raise UsageError(
            f"a Dataset must return inputs of shape (C, L), (C, H, W) or (C, D, H, W), got {shape[1:]}; "
            "for inputs without a channel axis, set channel_axis='none'"
        )
    axes = build_axes(source, shape, 1 if schema.channel_axis is None else schema.channel_axis)
    splits = manifest.splits
    if not axes.startswith("NC"):
        convert_batch = partial(_to_contiguous_channels_first, axes=axes)
        splits = {
            name: Split(map_samples(samples, convert_batch), targets)
            for name, (samples, targets) in splits.items()
        }
    return replace(manifest, splits=splits, schema=store_axes(schema, axes, shape))


def _seems_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether the last axis is far shorter than the first, except in square feature maps."""
    is_feature_map = len(shape) > 3 and shape[-1] == shape[-2]
    return shape[-1] <= 16 and shape[1] > 4 * shape[-1] and not is_feature_map


def _to_contiguous_channels_first(batch: Array, axes: str) -> Array:
    return np.ascontiguousarray(move_channels_first(batch, axes))


def remap_class_indices(split: Split, classes: list[str], run_classes: list[str]) -> Split:
    """Convert targets from indices into `classes` to indices into `run_classes`, if both have real names.

    An ImageFolder numbers only the classes that it contains, so the indices of two can differ.
    """
    if classes == run_classes:
        return split
    targets = read_all_rows(split.targets)
    if all(names != _build_default_classes(len(names)) for names in (classes, run_classes)):
        mapping = build_label_mapping("the Dataset", classes, np.unique(targets), run_classes)
        return split._replace(targets=mapping[targets])
    if targets.max() >= len(run_classes):
        raise UsageError(f"the Dataset has the class {targets.max()}, which the run was not trained on")
    return split


def _build_default_classes(class_count: int) -> list[str]:
    return list(map(str, range(class_count)))


def _group_by_split(data: Any) -> dict[str, Any]:
    if isinstance(data, Mapping):
        if not data or any(name not in SPLIT_ALIASES for name in data):
            raise UsageError(f"the keys of data must be among 'train', 'val' and 'test'; got {list(data)}")
        return {SPLIT_ALIASES[name]: dataset for name, dataset in data.items()}
    if isinstance(data, Sequence) and len(data) in (2, 3) and isinstance(data[0], Dataset | DataLoader):
        return dict(zip(("train", "test") if len(data) == 2 else ("train", "val", "test"), data, strict=True))
    return {UNSPLIT: data}


def _build_split(dataset: Any, task: str) -> Split:
    if hasattr(dataset, "to_csv"):
        raise UsageError("data cannot be a DataFrame: save it with to_csv, and pass the path of the file")
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) and type(dataset).__getitem__ is Dataset.__getitem__:
        raise UsageError(
            f"data cannot be an IterableDataset ({type(dataset).__name__}): use a map-style Dataset"
        )
    if not (is_indexable and len(dataset)):
        raise UsageError(
            f"data must be a name, a path, or a non-empty Dataset or DataLoader; got {type(dataset).__name__}"
        )
    reader = _PairReader(dataset, task)
    samples, targets = (
        LazyArray(len(dataset), reader.read_inputs),
        LazyArray(len(dataset), reader.read_targets),
    )
    return Split(samples, np.concatenate(list(iterate_chunks(targets))) if task == "classify" else targets)


class _PairReader:
    """Keeps the items of the last input batch, so that its masks have the same random crops and flips."""

    def __init__(self, dataset: Any, task: str) -> None:
        self._dataset, self._task = dataset, task
        self._cached_indices: list[int] = []
        self._cached_items: list[Any] = []

    def read_inputs(self, indices: Array) -> Array:
        index_list = indices.tolist()
        self._cached_indices, self._cached_items = index_list, [self._dataset[index] for index in index_list]
        return _stack_field(self._cached_items, 0)

    def read_targets(self, indices: Array) -> Array:
        index_list, items = indices.tolist(), self._cached_items
        if index_list != self._cached_indices:
            items = [self._dataset[index] for index in index_list]
        self._cached_indices, self._cached_items = [], []
        batch = _stack_field(items, 1)
        size = batch.shape[-2:] if self._task == "segment" else ()
        if batch.dtype.kind not in "biu" or batch[0].size != np.prod(size) or batch.ndim <= len(size):
            expected = "an integer mask" if self._task == "segment" else "one integer"
            raise UsageError(
                f"a Dataset's target must be {expected}, got {batch.dtype} of shape {batch.shape[1:]}"
            )
        return batch.astype(np.int64).reshape((-1, 1, *size) if size else -1)


def _stack_field(items: list[Any], field_index: int) -> Array:
    try:
        return np.stack([_to_numpy(item[field_index]) for item in items])
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise UsageError(
            f"a Dataset must return (input, target) pairs of constant shape ({error})"
        ) from error


def _to_numpy(value: Any) -> Array:
    if isinstance(value, Image.Image):
        return np.moveaxis(np.atleast_3d(np.asarray(value)), 2, 0)
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
