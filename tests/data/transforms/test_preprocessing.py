import torch
from torch.testing import assert_close

from frugalconv.data import Preprocessing


def test_fit_statistics_standardizes_all_but_constant_channels():
    samples = torch.randint(256, (50, 3, 4, 5), dtype=torch.uint8).numpy()
    samples[:, 1] = 77
    batch = Preprocessing(255).fit_statistics(samples)(samples, torch.device("cpu"))
    assert_close(batch.mean((0, 2, 3)), torch.zeros(3))
    assert_close(batch.std((0, 2, 3), correction=0), torch.tensor([1.0, 0, 1]))
