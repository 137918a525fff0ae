from pathlib import Path

import numpy as np
import pytest
import soundfile
from torch import nn

from frugalconv import UsageError
from frugalconv.data import DATASET_REGISTRY, load_manifest
from frugalconv.models import MODEL_REGISTRY
from frugalconv.models.spec import ModelSpec
from frugalconv.training.arguments import parse_train_arguments
from frugalconv.training.distributed import init_distributed
from frugalconv.training.preparation import prepare_data


@pytest.fixture(autouse=True)
def _write_clips(temporary_cwd):
    for index in range(20):
        Path(f"clips/{index % 2}").mkdir(parents=True, exist_ok=True)
        soundfile.write(f"clips/{index % 2}/{index}.wav", np.full(800, index / 20), 8000)


def prepare(model, data="clips", **settings):
    return prepare_data(parse_train_arguments(model, data, **settings), init_distributed("cpu"))


@pytest.mark.parametrize(
    ("model", "settings", "expected_shape"),
    [
        ("lenet", {}, (1, 32, 32)),
        ("resnet18", {}, (1, 32, 32)),
        ("resnet18", {"mel_bands": 40, "mel_hop_ms": 10, "size": 8000}, (1, 40, 101)),
        ("timm/test_vit", {"mel_hop_ms": 2}, (1, 32, 64)),
        ("lenet", {"front_end": "waveform"}, (1, 800)),
        ("lenet", {"recipe": "lenet_1d"}, (1, 800)),
        ("lenet", {"recipe": "lenet_urbansound8k"}, (1, 800)),
        ("lenet", {"recipe": "lenet_1d", "front_end": "log_mel"}, (1, 32, 32)),
        (nn.Identity(), {}, (1, 800)),
        (nn.Identity(), {"front_end": "log_mel"}, (32, 32)),
    ],
)
def test_input_shape_follows_model_and_settings(model, settings, expected_shape):
    assert prepare(model, **settings).splits["train"].samples.shape[1:] == expected_shape


@pytest.mark.parametrize(("package", "expected_shape"), [(None, (32, 32)), ("user", (1, 800))])
def test_only_builtin_1d_model_gets_bands_as_channels(monkeypatch, package, expected_shape):
    spec = ModelSpec(lambda _, shape: nn.Conv1d(shape[0], 2, 1), (1, 100), "plain", package=package)
    monkeypatch.setitem(MODEL_REGISTRY, "net", spec)
    assert prepare("net").input_spec.in_shape == expected_shape


def test_timm_model_that_rejects_the_shape_gets_its_default_size(monkeypatch):
    monkeypatch.setattr("frugalconv.training.front_end.DEFAULT_BAND_COUNT", 24)  # The patch size is 16.
    assert prepare("timm/test_vit").splits["train"].samples.shape[1:] == (1, 160, 160)


def test_builtin_dataset_keeps_waveform_only_for_lenet(monkeypatch):
    spec = type(DATASET_REGISTRY["speech-commands"])(lambda schema: load_manifest("clips", "classify"))
    monkeypatch.setitem(DATASET_REGISTRY, "speech-commands", spec)
    assert prepare("lenet", "speech-commands").input_spec.in_shape == (1, 800)
    assert prepare("resnet18", "speech-commands").input_spec.in_shape == (1, 32, 32)


def test_spectrogram_is_standardized_and_not_flipped_unless_overridden():
    assert prepare("lenet").recipe.standardize
    assert not prepare("lenet", standardize=False).recipe.standardize
    assert not prepare("lenet", recipe="cifar").recipe.flip
    assert prepare("lenet", recipe="cifar", flip=True).recipe.flip


def test_inapplicable_settings_are_errors(make_npz):
    with pytest.raises(UsageError, match="mel_bands=40 needs front_end='log_mel'"):
        prepare("lenet", front_end="waveform", mel_bands=40)
    with pytest.raises(UsageError, match="photometric=true is for pixel values"):
        prepare("lenet", photometric=True)
    with pytest.raises(UsageError, match="front_end='log_mel' is for audio files"):
        prepare("lenet", make_npz(), front_end="log_mel")
