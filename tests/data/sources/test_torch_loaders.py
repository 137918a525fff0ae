import logging
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision.datasets import ImageFolder

import frugalconv as fc
from frugalconv.data import UNSPLIT, load_manifest

# Each sample's values equal its index.
DATASET = TensorDataset(torch.arange(30.0).view(30, 1, 1).repeat(1, 1, 4), torch.arange(30) % 3)


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return iter(DATASET)

    def __len__(self):
        return len(DATASET)


class UnsizedDataset(Dataset):
    def __getitem__(self, index):
        return DATASET[index]


class ScalingLoader(DataLoader):
    def __iter__(self):
        return ((2 * inputs, targets) for inputs, targets in super().__iter__())


class EvenSampler(SequentialSampler):
    def __iter__(self):
        return iter(range(0, len(self), 2))


def collate_as_list(items):
    return items


def read_indices(split):
    """Return the index in `DATASET` of each sample, after checking that it has that sample's label."""
    indices = split.samples[np.arange(len(split.samples))][:, 0, 0].astype(int)
    np.testing.assert_array_equal(split.targets, indices % 3)
    return indices.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 7, "shuffle": True},
        {"sampler": SubsetRandomSampler([20, 4, 9])},
        {"sampler": SubsetRandomSampler(torch.tensor([20, 4, 9]))},
        {"sampler": [20, 4, 9]},
        {"sampler": np.array([20, 4, 9])},
        {"sampler": range(5, 11)},
        {"sampler": SequentialSampler([20, 4, 9])},  # It yields 0, 1 and 2.
        {"sampler": RandomSampler(range(8))},
        {"batch_sampler": BatchSampler(SubsetRandomSampler([20, 4, 9]), 2, drop_last=False)},
    ],
)
def test_manifest_has_the_samples_that_the_loader_yields(options):
    loader = DataLoader(DATASET, **options)
    expected = sorted(int(index) for inputs, _ in loader for index in inputs[:, 0, 0])
    rng_state = torch.get_rng_state()
    assert read_indices(load_manifest(loader, "classify").splits[UNSPLIT]) == expected
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_loaders_are_accepted_in_dict_tuple_and_test_data():
    expected = {"train": list(range(18)), "test": list(range(18, 30))}
    train, test = (DataLoader(DATASET, sampler=SubsetRandomSampler(indices)) for indices in expected.values())
    for data, test_data in [
        ({"train": train, "test": test}, None),
        ({"train": Subset(DATASET, range(18)), "test": test}, None),
        ((train, test), None),
        (train, test),
    ]:
        splits = load_manifest(data, "classify", test_data).splits
        assert {name: read_indices(split) for name, split in splits.items()} == expected


def test_batching_options_drop_no_samples_and_are_logged(caplog):
    caplog.set_level(logging.INFO, "frugalconv")
    manifest = load_manifest(DataLoader(DATASET, batch_size=7, drop_last=True), "classify")
    assert read_indices(manifest.splits[UNSPLIT]) == list(range(30))
    assert "replaces its batch_size=7" in caplog.text


def test_sampler_subset_keeps_class_names(make_class_directories):
    dataset = ImageFolder(make_class_directories(splits=["train"]) / "train")
    manifest = load_manifest(DataLoader(dataset, sampler=SubsetRandomSampler([0, 29])), "classify")
    assert list(manifest.class_names.values()) == ["ant", "bee", "élan"]
    assert manifest.splits[UNSPLIT].targets.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (StreamingDataset(), "IterableDataset (StreamingDataset)"),
        (DataLoader(StreamingDataset()), "IterableDataset (StreamingDataset)"),
        (DataLoader(UnsizedDataset(), sampler=[0, 1]), "without __len__ (UnsizedDataset)"),
        (ScalingLoader(DATASET), "custom __iter__ (ScalingLoader)"),
        (DataLoader(DATASET, batch_size=None), "batch_size=None"),
        (DataLoader(DATASET, batch_sampler=[[0, 1], [2, 3]]), "batch_sampler=list"),
        (DataLoader(DATASET, collate_fn=collate_as_list), "collate_fn=collate_as_list"),
        (DataLoader(DATASET, sampler=WeightedRandomSampler([1] * 30, 30)), "sampler=WeightedRandomSampler"),
        (DataLoader(DATASET, sampler=DistributedSampler(DATASET, 2, 0)), "sampler=DistributedSampler"),
        (DataLoader(DATASET, sampler=EvenSampler(DATASET)), "sampler=EvenSampler"),
        (DataLoader(DATASET, sampler=RandomSampler(DATASET, replacement=True)), "replacement=True"),
        (DataLoader(DATASET, sampler=RandomSampler(DATASET, num_samples=5)), "num_samples=5"),
        (DataLoader(DATASET, sampler=[1, 1, 2]), "repeated indices"),
        (DataLoader(DATASET, sampler=[0, 30]), "from 0 to 29; got [ 0 30]"),
        (DataLoader(DATASET, sampler=[]), "one or more integer indices"),
        (DataLoader(DATASET, sampler=np.arange(30) < 5), "integer indices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_loader_option_is_rejected_by_name(data, message):
    with pytest.raises(fc.UsageError, match=re.escape(message)):
        load_manifest({"train": DATASET, "val": data}, "classify")


@pytest.mark.usefixtures("temporary_cwd")
def test_training_on_loaders_equals_training_on_subsets():
    def train_model(data):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
        return fc.train(model, data, epochs=1, batch_size=4, device="cpu", progress=False)

    ranges = {"train": range(18), "val": range(18, 24), "test": range(24, 30)}
    loaders = {
        name: DataLoader(DATASET, 5, sampler=SubsetRandomSampler(rows)) for name, rows in ranges.items()
    }
    expected = train_model({name: Subset(DATASET, rows) for name, rows in ranges.items()})
    actual = train_model(loaders)
    assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert fc.evaluate(actual, loaders["test"], model=actual.model)["test"] == actual.metrics["test"]
