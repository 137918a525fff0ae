"""Batches of a split: indexed in memory or on the device, or read by `DataLoader` workers."""

import math
import pickle
import random
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from frugalconv._torch_compat import BatchNormBase
from frugalconv.data import Array, Samples, Split, copy_to_device, iterate_chunks
from frugalconv.errors import UsageError
from frugalconv.runs.recipe import Recipe
from frugalconv.tasks import Task
from frugalconv.training.memory_budget import MemoryBudget
from frugalconv.training.random_state import derive_seed, seed_generators

StagedBatch = tuple[Tensor, ...]  # On the device: indices into the cached split, or else samples and targets.

_BATCHES_BEFORE_CACHING = 2  # These steps measure the model's memory use.
_MAX_QUEUED_COPIES = 4  # Each holds pinned host memory until the GPU has read it.
# Forked workers need neither a main guard nor a picklable Dataset. Elsewhere fork is unsafe or missing.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def split_into_batches(sample_count: int, recipe: Recipe, model: nn.Module, world_size: int) -> list[slice]:
    """Return an epoch's batches. A last batch that is too small is merged into the previous one.

    Each micro-batch of each rank needs one sample, or two if the model has batch norm.
    """
    min_batch_size, causes = world_size * recipe.micro_batches, []
    if any(isinstance(layer, BatchNormBase) for layer in model.modules()):
        min_batch_size *= 2
        causes.append("batch norm")
    if world_size > 1:
        causes.append(f"{world_size} processes")
    if recipe.micro_batches > 1:
        causes.append(f"micro_batches={recipe.micro_batches}")
    if min(recipe.batch_size, sample_count) < min_batch_size:
        subject = "batch_size" if recipe.batch_size < min_batch_size else "the number of training samples"
        raise UsageError(f"with {' and '.join(causes)}, {subject} must be at least {min_batch_size}")
    starts = range(0, sample_count - min_batch_size + 1, recipe.batch_size)
    return list(starmap(slice, pairwise([*starts, sample_count])))


class BatchLoader:
    """Divides loading into `stage_batches`, on the host, and `prepare_batch`, which a CUDA graph can capture.

    Batches have the same values whether or not the split is cached on the device.
    """

    def __init__(
        self,
        task: Task,
        split: Split,
        budget: MemoryBudget,
        *,
        augment: bool,
        cache_samples: bool,
        num_workers: int | None = None,
    ) -> None:
        self._task, self._split, self._augment = task, split, augment
        self._budget, self._device = budget, budget.device
        has_host_transforms = not task.has_constant_samples or (
            augment and task.augmentation.has_per_image_transforms
        )
        is_in_memory = not has_host_transforms and all(isinstance(rows, np.ndarray) for rows in split)
        self._num_workers = None if is_in_memory else num_workers
        self._may_cache = cache_samples and not has_host_transforms
        self._cached_split: list[Tensor] = []
        self._batch_count = 0
        self._queued_copies: deque[torch.cuda.Event] = deque()

    def stage_batches(
        self, order: Array, batches: list[slice], seed: int = 0
    ) -> Generator[StagedBatch, None, None]:
        """Yield each slice of the sample indices in `order`. `seed` is for random transforms in workers."""
        device_order = copy_to_device(order, self._device, torch.int64)
        with closing(self._read_batches(order, batches, seed)) as host_batches:
            for batch in batches:
                if self._batch_count == _BATCHES_BEFORE_CACHING:
                    self._cache_split_if_it_fits()
                self._batch_count += 1
                yield (device_order[batch],) if self._cached_split else self._copy_batch(*next(host_batches))

    def prepare_batch(self, staged: StagedBatch) -> tuple[Tensor, Tensor]:
        """Return the model's inputs and the targets."""
        if self._cached_split:
            samples, targets = (_select_rows(rows, *staged) for rows in self._cached_split)
            samples, targets = samples.float(), targets.to(self._task.target_dtype)
        else:
            samples, targets = staged
        return self._task.prepare_batch(samples, targets, self._augment)

    def _read_batches(self, order: Array, batches: list[slice], seed: int) -> Generator[Any, None, None]:
        if not self._num_workers:  # A DataLoader without workers would only add overhead to each step.
            for batch in batches:
                yield self._task.read_host_batch(self._split, order[batch], self._augment)
            return
        dataset = _BatchDataset(self._task, self._split, order, batches, self._augment, seed)
        for result in _iterate_data_loader(dataset, self._num_workers):
            if isinstance(result, UsageError):
                raise result
            yield tuple(tensor.numpy() for tensor in result)

    def _copy_batch(self, samples: Array, targets: Array) -> StagedBatch:
        staged = self._task.copy_batch_to_device(samples, targets, self._device)
        if self._device.type == "cuda":
            self._queued_copies.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._queued_copies) > _MAX_QUEUED_COPIES:
                self._queued_copies.popleft().synchronize()
        return staged

    def _cache_split_if_it_fits(self) -> None:
        spare_bytes = self._budget.measure_spare_bytes()  # This also records the working set.
        if self._may_cache and spare_bytes > 0:
            split_bytes = sum(math.prod(rows.shape) * rows.dtype.itemsize for rows in self._split)
            if split_bytes <= spare_bytes // 2:  # Other processes may share the GPU.
                self._cached_split = [_copy_rows_to_device(rows, self._device) for rows in self._split]


@dataclass(frozen=True)
class _BatchDataset(Dataset[tuple[Array, Array] | UsageError]):
    """An item is a whole batch, since a split is read with an array of indices."""

    task: Task
    split: Split
    order: Array
    batches: list[slice]
    augment: bool
    seed: int

    def __getitem__(self, index: int) -> tuple[Array, Array] | UsageError:
        seed = derive_seed(self.seed, index)  # By batch, so results do not depend on the number of workers.
        seed_generators(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            return self.task.read_host_batch(self.split, self.order[self.batches[index]], self.augment)
        except UsageError as error:  # If it were raised in a worker, its message would gain a traceback.
            return error


def _iterate_data_loader(dataset: _BatchDataset, num_workers: int) -> Iterator[Any]:
    source: Any = dataset
    if _START_METHOD == "spawn":
        from joblib import wrap_non_picklable_objects

        source = wrap_non_picklable_objects(dataset, keep_wrapper=False)  # A lazy split holds closures.
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=range(len(dataset.batches)),
        num_workers=num_workers,
        multiprocessing_context=_START_METHOD,
        generator=torch.Generator(),  # Otherwise it draws a seed from the run's generator.
    )
    try:
        return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"num_workers={num_workers} needs picklable data on this platform ({error}): use num_workers=0"
        ) from error


def _copy_rows_to_device(rows: Samples, device: torch.device) -> Tensor:
    """Copy in chunks, since `rows` may be larger than host memory."""
    dtype = torch.from_numpy(np.empty(0, rows.dtype)).dtype
    result, start = torch.empty(rows.shape, dtype=dtype, device=device), 0
    for chunk in iterate_chunks(rows):
        result[start : start + len(chunk)] = torch.from_numpy(np.require(chunk, None, ["C", "W"]))
        start += len(chunk)
    return result


def _select_rows(rows: Tensor, indices: Tensor) -> Tensor:
    if rows.dtype == torch.uint16:  # torch's indexing kernels do not cover it.
        return rows.view(torch.int16).index_select(0, indices).view(torch.uint16)
    return rows.index_select(0, indices)
