import pytest
import torch


@pytest.fixture
def randomize_batch_norms():
    """Return a function that gives a model's batch norms random statistics, and scales of both signs."""

    def randomize(model):
        for norm in model.modules():
            if isinstance(norm, torch.nn.modules.batchnorm._BatchNorm):
                for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
                    tensor.uniform_(-1, 1)
                norm.running_var.uniform_(0.5, 2)
        return model.eval()

    return randomize
