"""One test for each private torch API that the library calls, so that a torch upgrade names what changed."""

import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import frugalconv as fc


def test_private_api_in_source_has_a_test_here():
    pattern = r"\b(?:torch|nn|forward_ad)(?:\.\w+)*?\._[A-Za-z]\w*(?:\.\w+)*"
    sources = (path.read_text(encoding="utf-8") for path in Path(fc.__file__).parent.rglob("*.py"))
    used = {name.removesuffix(".default") for source in sources for name in re.findall(pattern, source)}
    assert "torch._C._has_storage" in used
    tests = Path(__file__).read_text(encoding="utf-8")
    assert {name for name in used if name not in tests} == set()


def test_dispatch_mode_and_its_stack_length():
    from torch.utils._python_dispatch import TorchDispatchMode

    operators = []

    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    input = torch.ones(2)
    assert torch._C._len_torch_dispatch_stack() == 0
    with RecordingMode():
        assert torch._C._len_torch_dispatch_stack() == 1
        input.neg()
    assert operators == [torch.ops.aten.neg.default]


def test_functorch_flag_and_storage_query():
    def get_flags(tensor):
        return torch._C._are_functorch_transforms_active(), torch._C._has_storage(tensor)

    flags = []
    torch.vmap(lambda row: flags.append(get_flags(row)) or row)(torch.ones(2, 2))
    assert (get_flags(torch.ones(2)), *flags) == ((False, True), (True, False))


def test_forward_ad_level():
    assert forward_ad._current_level == -1
    with forward_ad.dual_level():
        assert forward_ad._current_level == 0


def test_extension_module_path():
    assert Path(torch._C.__file__).is_file()


def test_pytree_functions():
    from torch.utils._pytree import tree_leaves, tree_map_only

    tree = OrderedDict(first=[1, "text"], second=(2,))
    assert tree_leaves(tree_map_only(int, lambda value: -value, tree)) == [-1, "text", -2]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_packed_convolution_operators():
    input, weight, bias = torch.randn(2, 4, 9, 9), torch.randn(6, 2, 3, 3), torch.randn(6)
    padding, stride, dilation, groups = geometry = [1, 0], [2, 1], [1, 2], 2
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(input.shape))
    assert_close(packed.to_dense(), weight)
    assert_close(
        torch.ops.mkldnn._convolution_pointwise(input, packed, bias, *geometry, "none", [], ""),
        torch.conv2d(input, weight, bias, stride, padding, dilation, groups),
    )


def test_scan_operator():
    from torch._higher_order_ops.scan import scan_op

    def scale_row(carry, row, factor):
        return [carry.clone(), row * factor]

    rows, factor = torch.randn(3, 2), torch.tensor(2.0)
    assert_close(scan_op(scale_row, [torch.zeros(())], [rows], (factor,))[1], rows * factor)


def test_constant_result_marker():
    assert vars(torch.compiler.assume_constant_result(lambda: 0)) == {"_dynamo_marked_constant": True}


def test_compiled_module_exposes_original():
    layer = nn.Linear(1, 1)
    assert torch.compile(layer, backend="eager")._orig_mod is layer


@pytest.mark.parametrize(
    ("method", "attribute"),
    [
        ("register_forward_hook", "_forward_hooks"),
        ("register_forward_pre_hook", "_forward_pre_hooks"),
        ("register_full_backward_hook", "_backward_hooks"),
        ("register_full_backward_pre_hook", "_backward_pre_hooks"),
    ],
)
def test_hook_dictionaries(method, attribute):
    layer = nn.Identity()
    getattr(layer, method)(print)
    assert list(getattr(layer, attribute).values()) == [print]


def test_member_dictionaries():
    model = nn.Sequential(norm := nn.BatchNorm1d(1))
    assert model._modules["0"] is norm
    assert norm._parameters["weight"] is norm.weight
    assert norm._buffers["running_mean"] is norm.running_mean


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("_apply", lambda layer: layer.double()),
        ("_conv_forward", lambda layer: layer(torch.ones(1, 1))),
        ("_save_to_state_dict", lambda layer: layer.state_dict()),
        ("_load_from_state_dict", lambda layer: layer.load_state_dict({}, strict=False)),
    ],
)
def test_overridable_method_is_called(method, call, monkeypatch):
    calls = []
    monkeypatch.setattr(nn.Conv1d, method, lambda *arguments: calls.append(arguments))
    call(nn.Conv1d(1, 1, 1))
    assert len(calls) == 1


def test_convolution_pads_by_stored_amounts():
    layer = nn.Conv2d(1, 1, 1, padding=(1, 2), padding_mode="replicate")
    layer.padding = 0
    assert list(layer._reversed_padding_repeated_twice) == [2, 2, 1, 1]
    assert layer(torch.ones(1, 1, 1)).shape == (1, 3, 5)


def test_layer_base_classes():
    assert all(issubclass(kind, nn.modules.conv._ConvNd) for kind in (nn.Conv1d, nn.ConvTranspose3d))
    assert all(
        issubclass(kind, nn.modules.batchnorm._BatchNorm) for kind in (nn.BatchNorm2d, nn.SyncBatchNorm)
    )
