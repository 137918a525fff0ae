import logging

import pytest
import torch

from frugalconv.training.arguments import parse_train_arguments
from frugalconv.training.distributed import DistributedContext
from frugalconv.training.preparation import prepare_data


def resolve_recipe(model, data, **settings):
    arguments = parse_train_arguments(model, data, **settings)
    return prepare_data(arguments, DistributedContext(torch.device("cpu"))).recipe


def test_default_recipe_mirrors_only_named_datasets(make_npz, caplog):
    with caplog.at_level(logging.INFO, "frugalconv"):
        assert not resolve_recipe("resnet18", make_npz()).flip
        assert resolve_recipe("resnet18", "digits").flip
    assert [line for line in caplog.messages if line.startswith("augmentation")] == [
        "augmentation: crop_padding=4",
        "augmentation: crop_padding=4, flip",
    ]


@pytest.mark.parametrize("settings", [{"flip": True}, {"recipe": "cifar"}])
def test_explicit_flip_is_kept(make_npz, settings):
    assert resolve_recipe("resnet18", make_npz(), **settings).flip


def test_multichannel_signals_are_standardized_unless_the_user_sets_it(tmp_path):
    signals, single_channel = (
        torch.utils.data.TensorDataset(torch.rand(10, channels, 96), torch.arange(10) % 2)
        for channels in (6, 1)
    )
    (recipe := tmp_path / "raw.toml").write_text("standardize = false")
    assert resolve_recipe("lenet", signals).standardize
    assert resolve_recipe("lenet", signals, recipe="plain").standardize
    assert not resolve_recipe("lenet", signals, standardize=False).standardize
    assert not resolve_recipe("lenet", signals, recipe=recipe).standardize
    assert not resolve_recipe("lenet", single_channel).standardize
