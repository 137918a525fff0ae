import random

import numpy as np
import torch

from frugalconv.data import UNSPLIT, load_manifest
from frugalconv.data.sources.torch_identity import compute_dataset_digest


class NoisyDataset(torch.utils.data.Dataset):
    def __init__(self, last_value, draw_noise):
        self.values, self.draw_noise = [*range(99), last_value], draw_noise

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return torch.full((1, 8), self.values[index] + self.draw_noise()), index % 2


def draw_global_noise():
    return random.random() + np.random.random() + torch.rand(()).item()


def build_split(last_value=0, draw_noise=draw_global_noise):
    return load_manifest(NoisyDataset(last_value, draw_noise), "classify").splits[UNSPLIT]


def test_digest_covers_every_sample_despite_random_transforms():
    first, second, changed = (compute_dataset_digest(build_split(value)) for value in (0, 0, 1))
    assert first == second != changed


def test_digest_preserves_random_state():
    def get_random_state():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    split = build_split()
    expected = get_random_state()
    compute_dataset_digest(split)
    assert get_random_state() == expected


def test_dataset_with_own_generator_has_no_digest():
    assert compute_dataset_digest(build_split(draw_noise=np.random.default_rng(0).random)) is None
