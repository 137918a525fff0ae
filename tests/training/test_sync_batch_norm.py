import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import frugalconv as fc
from frugalconv.runs.directory import RunDirectory
from frugalconv.training.sync_batch_norm import synchronize_batch_norms

pytestmark = pytest.mark.usefixtures("temporary_cwd")


class BatchNormWithActivation(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input).relu()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(3, momentum=None), (4, 3)),
        (BatchNormWithActivation(3), (4, 3, 2, 5)),
        (nn.BatchNorm3d(3, affine=False, track_running_stats=False), (4, 3, 2, 2, 2)),
    ],
)
def test_two_ranks_with_equal_samples_match_one_doubled_batch(layer, shape, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: tensor.mul_(2))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference, input, gradient = (
        copy.deepcopy(layer),
        torch.randn(shape, requires_grad=True),
        torch.randn(shape),
    )
    expected = reference(torch.cat([input, input]))
    expected_gradients = torch.autograd.grad(
        expected, [input, *reference.parameters()], torch.cat([gradient] * 2)
    )
    with synchronize_batch_norms(layer):
        actual = layer(input)
        assert_close(layer.state_dict(), reference.state_dict())
        recomputed = checkpoint(layer, input, use_reentrant=False)
        actual_gradients = torch.autograd.grad(recomputed, [input, *layer.parameters()], 2 * gradient)
    assert_close(actual, expected[:4])
    assert_close(actual_gradients, expected_gradients)
    monkeypatch.setattr(torch.distributed, "all_reduce", None)
    assert_close(layer(input), reference(input))  # The hooks are gone.


def test_quaternion_batch_norm_is_rejected(make_npz):
    model = nn.Sequential(nn.Flatten(), fc.nn.QuaternionBatchNorm(256), nn.Linear(256, 3))
    with pytest.raises(fc.UsageError, match="sync_batch_norm=true does not support '1'"):
        fc.train(model, make_npz(), sync_batch_norm=True)
    assert not Path("runs").exists()


TRAIN_SCRIPT = """
import sys, torch, frugalconv as fc
from torch import nn

for sync in (True, False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(784, 3))
    settings = {"epochs": 2, "batch_size": 25, "optimizer": "sgd", "learning_rate": 0.05, "device": "cpu"}
    fc.train(model, "data.npz", out=f"{sys.argv[1]}-{sync}", sync_batch_norm=sync, **settings)
"""


@pytest.mark.slow
def test_two_ranks_match_single_process(make_npz):
    make_npz()
    Path("script.py").write_text(TRAIN_SCRIPT)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    torchrun += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    for command in (f"{torchrun} script.py two", "script.py one"):
        subprocess.run([sys.executable, *command.split()], check=True, timeout=300)
    expected, synchronized, unsynchronized = (
        RunDirectory(name).read_weights() for name in ("one-False", "two-True", "two-False")
    )
    assert_close(synchronized, expected)
    assert not torch.allclose(unsynchronized["0.weight"], expected["0.weight"], atol=1e-4)
