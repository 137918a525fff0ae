"""Device-resident splits, with the CPU as the device, and DataLoader workers."""

import os
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import frugalconv as fc
from frugalconv.data import lazy_array
from frugalconv.tasks import create_task
from frugalconv.training import batch_loader
from frugalconv.training.arguments import parse_train_arguments
from frugalconv.training.distributed import DistributedContext
from frugalconv.training.memory_budget import MemoryBudget
from frugalconv.training.preparation import build_run_config, prepare_data, prepare_model

CPU = torch.device("cpu")


def prepare_task_and_split(model, source, **settings):
    arguments, context = parse_train_arguments(model, source, **settings), DistributedContext(CPU)
    data = prepare_data(arguments, context)
    config = build_run_config(arguments, data, *prepare_model(arguments, data, context), CPU)
    return create_task(config), data.splits["train"]


def load_batches(task_and_split, monkeypatch, spare_bytes):
    """Return five augmented batches, and whether the last was gathered from a cached split."""
    monkeypatch.setattr(MemoryBudget, "measure_spare_bytes", lambda _: spare_bytes)
    (task, split), batches = task_and_split, []
    loader = batch_loader.BatchLoader(task, split, MemoryBudget(CPU), augment=True, cache_samples=True)
    torch.manual_seed(0)
    order = torch.randperm(len(split.samples)).numpy()
    for staged in loader.stage_batches(order, [slice(start, start + 2) for start in range(0, 10, 2)]):
        batches.append(loader.prepare_batch(staged))
    return batches, len(staged) == 1


def prepare_classifier(data, **settings):
    return prepare_task_and_split(nn.Sequential(nn.Flatten(), nn.Linear(256, 3)), data, **settings)


@pytest.mark.parametrize("case", ["uint8", "uint16", "float32", "spooled", "segment", "upscale"])
def test_cached_batches_equal_streamed_batches(
    case, make_npz, make_striped_images, make_segmentation_dataset, super_resolution_directory, monkeypatch
):
    monkeypatch.setattr(lazy_array, "CHUNK_BYTES", 2000)
    if case == "segment":
        settings = {"task": case, "zoom": [], "shift": 0, "crop_padding": 2, "validation_share": 0}
        task_and_split = prepare_task_and_split(nn.Conv2d(3, 3, 1), make_segmentation_dataset(), **settings)
    elif case == "upscale":
        task_and_split = prepare_task_and_split(nn.Conv2d(1, 1, 1), super_resolution_directory, task=case)
    else:
        if case == "spooled":
            monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 4000)
        images = (
            make_striped_images(60)[0]
            if case in ("uint8", "spooled")
            else (make_striped_images(60)[0] * np.uint16(257)).astype(case)
        )
        task_and_split = prepare_classifier(
            make_npz(train_images=images, test_images=images[:24, ::-1]), flip=True, standardize=True
        )
    expected, is_cached = load_batches(task_and_split, monkeypatch, spare_bytes=0)
    assert not is_cached
    actual, is_cached = load_batches(task_and_split, monkeypatch, spare_bytes=2**30)
    assert is_cached
    assert_close(actual, expected, rtol=0, atol=0)


def test_cache_is_limited_to_half_of_spare_memory(make_npz, monkeypatch):
    task_and_split, split_bytes = prepare_classifier(make_npz()), 60 * (256 + 8)
    assert load_batches(task_and_split, monkeypatch, 2 * split_bytes)[1]
    assert not load_batches(task_and_split, monkeypatch, 2 * split_bytes - 1)[1]


def test_samples_with_random_host_transforms_are_not_cached(make_npz, monkeypatch):
    dataset = torch.utils.data.TensorDataset(torch.rand(30, 1, 16, 16), torch.arange(30) % 3)
    for task_and_split in (
        prepare_classifier(dataset),
        prepare_classifier(make_npz(), shift=0.1),
    ):
        assert not load_batches(task_and_split, monkeypatch, 2**30)[1]


def read_samples(task_and_split, num_workers, seed=0):
    """Return all samples of the split, in order, read two at a time."""
    task, split = task_and_split
    loader = batch_loader.BatchLoader(
        task, split, MemoryBudget(CPU), augment=True, cache_samples=False, num_workers=num_workers
    )
    batches = [slice(start, start + 2) for start in range(0, len(split.samples), 2)]
    return torch.cat(
        [samples for samples, _ in loader.stage_batches(np.arange(len(split.samples)), batches, seed)]
    )


def build_local_dataset(read_sample):
    """Return a Dataset whose class the standard pickler cannot find."""

    class LocalDataset(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return read_sample(index).view(1, 16, 16), index % 3

    return {"train": LocalDataset(), "test": torch.utils.data.Subset(LocalDataset(), range(3))}


requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.mark.parametrize(
    "start_method", [pytest.param("fork", marks=requires_fork), pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_workers_are_used_only_on_request(start_method, monkeypatch):
    monkeypatch.setattr(batch_loader, "_START_METHOD", start_method)
    task_and_split = prepare_classifier(build_local_dataset(lambda _: torch.full([256], float(os.getpid()))))
    assert read_samples(task_and_split, None).unique().tolist() == [os.getpid()]
    worker_pids = read_samples(task_and_split, 2).unique().tolist()
    assert len(set(worker_pids) - {os.getpid()}) == 2


@requires_fork
def test_worker_randomness_depends_on_seed_and_not_on_worker_count():
    dataset = build_local_dataset(lambda _: torch.rand(256) + random.random() + np.random.rand())
    task_and_split = prepare_classifier(dataset)
    expected = read_samples(task_and_split, 1)
    assert len(expected.unique(dim=0)) == 10
    assert torch.equal(read_samples(task_and_split, 2), expected)
    assert not torch.equal(read_samples(task_and_split, 1, seed=1), expected)


@requires_fork
def test_workers_read_spilled_samples_without_a_shared_file_position(make_npz, monkeypatch):
    monkeypatch.setattr(lazy_array, "MAX_IN_MEMORY_BYTES", 4000)
    images = np.random.default_rng(0).integers(0, 256, (600, 16, 16), np.uint8)
    task_and_split = prepare_classifier(make_npz(train_images=images, train_labels=np.arange(600) % 3))
    assert torch.equal(read_samples(task_and_split, 2)[:, 0], torch.from_numpy(images).float())


@requires_fork
def test_usage_error_in_worker_is_one_line():
    parent_pid = os.getpid()

    def read_sample(_):
        if os.getpid() != parent_pid:
            raise fc.UsageError("unreadable sample")
        return torch.zeros(256)

    with pytest.raises(fc.UsageError, match=r"^unreadable sample$"):
        read_samples(prepare_classifier(build_local_dataset(read_sample)), 1)
