"""Which models a CUDA graph may replay. These tests also cover the private hook tables that are read."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

import frugalconv as fc
from frugalconv.training.capturability import is_capturable
from frugalconv.training.cuda_graphs import reset_gradient_accumulators


def build_model():
    return nn.Sequential(fc.nn.CompoundConv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, 2))


def ignore_call(*_):
    return None


class UserLinear(nn.Linear):
    pass


@pytest.mark.parametrize("name", ["lenet_compound", "resnet18_compound_ii", "mobilenetv2_compound", "rcrn"])
def test_builtin_models_are_capturable(name):
    with torch.device("meta"):
        assert is_capturable(fc.create_model(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", fc.list_models())
def test_every_builtin_model_is_capturable(name):
    with torch.device("meta"):
        assert is_capturable(fc.create_model(name))


@pytest.mark.parametrize(
    "modify",
    [
        lambda model: model.append(UserLinear(2, 2)),
        lambda model: model.append(nn.BatchNorm1d(2, momentum=None)),
        lambda model: model.append(nn.Embedding(2, 2, max_norm=1)),
        lambda model: setattr(model[3], "forward", ignore_call),
        lambda model: nn.utils.parametrizations.weight_norm(model[3]),
        lambda model: model[3].register_forward_pre_hook(ignore_call),
        lambda model: model[3].register_forward_hook(ignore_call),
        lambda model: model[3].register_full_backward_pre_hook(ignore_call),
        lambda model: model[3].register_full_backward_hook(ignore_call),
        lambda model: model[3].weight.register_hook(ignore_call),
        lambda model: model[3].weight.register_post_accumulate_grad_hook(ignore_call),
    ],
)
def test_unknown_code_prevents_capture(modify):
    model = build_model()
    assert is_capturable(model)
    modify(model)
    assert not is_capturable(model)


def test_global_hook_prevents_capture():
    with torch_module.register_module_forward_hook(ignore_call):
        assert not is_capturable(build_model())


def test_reset_replaces_referenced_gradient_accumulators():
    def get_accumulator():
        return torch.autograd.graph.get_gradient_edge(model.weight).node

    model = nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)
    accumulator, storage = get_accumulator(), (model.weight.data_ptr(), model.weight.stride())
    assert get_accumulator() is accumulator
    reset_gradient_accumulators(model)
    assert get_accumulator() is not accumulator
    assert (model.weight.data_ptr(), model.weight.stride()) == storage
