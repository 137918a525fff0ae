"""Reduces a torch DataLoader to the samples that it yields.

Splitting, sharding and resuming need random access to samples, so the DataLoader is never iterated. Any
option that would make its batches differ from the selected samples of its Dataset is rejected.
"""

import logging
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from frugalconv.errors import UsageError

_SAMPLER_ALTERNATIVES = {
    "WeightedRandomSampler": "to balance classes, set class_weights in the recipe",
    "DistributedSampler": "under torchrun, frugalconv shards the samples itself",
}

_log = logging.getLogger("frugalconv")


def unwrap_data_loader(loader: DataLoader[Any]) -> Any:
    """Return the subset of `loader.dataset` that its sampler selects, with any `classes` attribute."""
    dataset, batch_sampler = loader.dataset, loader.batch_sampler
    if isinstance(dataset, IterableDataset):
        raise _build_error(f"an IterableDataset ({type(dataset).__name__})", "use a map-style Dataset")
    if not hasattr(dataset, "__len__"):
        raise _build_error(f"a Dataset without __len__ ({type(dataset).__name__})", "define it")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise _build_error(f"a custom __iter__ ({type(loader).__name__})", "move its logic into the Dataset")
    if batch_sampler is None:
        raise _build_error("batch_size=None", "use a Dataset that returns single samples, and any batch_size")
    if type(batch_sampler) is not BatchSampler:
        raise _build_error(
            f"batch_sampler={type(batch_sampler).__name__}", "remove it; the recipe sets batch_size"
        )
    if loader.collate_fn is not default_collate:
        name = getattr(loader.collate_fn, "__name__", type(loader.collate_fn).__name__)
        raise _build_error(f"collate_fn={name}", "move its logic into the Dataset's __getitem__")
    # With batch_sampler=..., loader.sampler is an unused default that covers the entire Dataset.
    subset: Any = Subset(dataset, _get_sampler_indices(batch_sampler.sampler, dataset))
    if hasattr(dataset, "classes"):
        subset.classes = dataset.classes
    _log.info(
        "using the %d samples of a DataLoader; the recipe's batch_size replaces its batch_size=%d",
        len(subset),
        batch_sampler.batch_size,
    )
    return subset


def _get_sampler_indices(sampler: Any, dataset: Any) -> list[int]:
    """Return the sorted indices of one epoch, without consuming random numbers."""
    name = type(sampler).__name__
    # Types are compared exactly, since a subclass can yield any indices.
    if type(sampler) is RandomSampler and (sampler.replacement or len(sampler) != len(sampler.data_source)):
        raise _build_error(
            f"sampler=RandomSampler(replacement={sampler.replacement}, num_samples={len(sampler)})",
            "use shuffle=True, or a SubsetRandomSampler for a fixed subset",
        )
    if type(sampler) in (SequentialSampler, RandomSampler):
        indices = np.arange(len(sampler))
    elif type(sampler) is SubsetRandomSampler:
        indices = np.asarray(sampler.indices)
    elif type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor):
        indices = np.asarray(sampler)
    else:
        alternative = _SAMPLER_ALTERNATIVES.get(name, "to select samples, use a SubsetRandomSampler")
        raise _build_error(f"sampler={name}", f"remove it; {alternative}")
    is_integer_vector = indices.ndim == 1 and indices.size > 0 and indices.dtype.kind in "iu"
    if not (is_integer_vector and 0 <= indices.min() <= indices.max() < len(dataset)):
        raise UsageError(
            f"a DataLoader's sampler ({name}) must yield one or more integer indices from 0 to "
            f"{len(dataset) - 1}; got {np.array2string(indices, threshold=8)}"
        )
    if len(unique_indices := np.unique(indices)) < len(indices):
        raise _build_error(
            f"repeated indices in sampler={name}", "they could leak into a held-out split; remove them"
        )
    return unique_indices.tolist()


def _build_error(option: str, fix: str) -> UsageError:
    return UsageError(f"a DataLoader with {option} is not supported: {fix}")
