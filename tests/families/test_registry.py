import pytest
import torch
from torch import nn

import frugalconv as fc


def build_bottleneck(layer, rank=2):
    return nn.Sequential(nn.Linear(layer.in_features, rank), nn.Linear(rank, layer.out_features))


def test_conversion_decorator_registers_options_reason_and_batch_norm():
    register = fc.register_conversion(
        "Bottleneck",
        get_incompatibility_reason=lambda layer, rank=2: (
            "it is narrow" if layer.out_features <= rank else None
        ),
        needs_batch_norm=True,
    )
    assert register(build_bottleneck) is build_bottleneck
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).double().requires_grad_(False)
    converted = fc.convert(model, "bottleneck", rank=3)
    assert (converted[0].conv[0].out_features, type(converted[0].norm)) == (3, nn.BatchNorm1d)
    assert type(converted[1]) is nn.Linear
    assert {(tensor.dtype, tensor.requires_grad) for tensor in converted.parameters()} == {
        (torch.float64, False)
    }
    with pytest.raises(fc.UsageError, match="no option 'n'; its options are: rank"):
        fc.convert(model, "bottleneck", n=3)


@pytest.mark.parametrize(
    ("kind", "build", "keywords", "message"),
    [
        ("PHM", build_bottleneck, {}, "built in and cannot be replaced"),
        ("a:b", build_bottleneck, {}, "kind must be a name"),
        (build_bottleneck, None, {}, "kind must be a name"),
        ("new", "text", {}, r"callable as build\(layer\)"),
        ("new", lambda: None, {}, r"callable as build\(layer\)"),
        ("new", build_bottleneck, {"options": ["n"]}, r"callable as build\(layer, n=\.\.\.\)"),
        ("new", lambda layer, exclude=None: None, {}, "'exclude' is reserved"),
        ("new", build_bottleneck, {"layer_types": nn.ReLU}, "layer_types must be"),
        (
            "new",
            build_bottleneck,
            {"get_incompatibility_reason": lambda layer: None},
            r"reason\(layer, rank=",
        ),
    ],
)
def test_register_conversion_rejects_invalid_arguments(kind, build, keywords, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.register_conversion(kind, build, **keywords)


def test_convert_rejects_builder_that_returns_no_module():
    fc.register_conversion("new", build_bottleneck)
    fc.register_conversion("new", lambda layer: None)
    with pytest.raises(fc.UsageError, match=r"must return a torch\.nn\.Module, got NoneType"):
        fc.convert(nn.Linear(2, 2), "new")


class PythonSort(nn.Module):
    def forward(self, input):
        return torch.tensor(sorted(input.flatten().tolist())).view(input.shape)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.sort, self.linear = PythonSort(), nn.Linear(4, 4)

    def forward(self, input):
        return self.linear(self.sort(input=input)).cumsum(1)


def test_cost_rule_covers_a_layer_that_computes_outside_torch():
    @fc.register_cost_rule(PythonSort)
    def count_sort(layer, inputs, output):
        return {"comparisons": 2 * inputs[0].numel()}

    cost = fc.profile(Wrapper(), (4,))
    assert (cost.comparisons, cost.multiply_adds, cost.uncounted) == (8, 16, {"aten.cumsum": 1})


def test_cost_rule_replaces_the_counts_of_submodules_but_not_of_hooks():
    fc.register_cost_rule(PythonSort, lambda layer, inputs, output: {"comparisons": 100})
    fc.register_cost_rule(Wrapper, lambda layer, inputs, output: {"additions": 7})
    model = Wrapper()
    model.register_forward_hook(lambda layer, inputs, output: output.relu())
    cost = fc.profile(model, (4,))
    assert (cost.additions, cost.comparisons, cost.multiplications) == (7, 4, 0)
    assert (cost.parameters, cost.uncounted) == (20, {})


def test_cost_rule_is_inherited_unless_forward_is_overridden():
    fc.register_cost_rule(nn.ReLU, lambda layer, inputs, output: {"comparisons": 1})
    inherited = type("Inherited", (nn.ReLU,), {})
    overridden = type("Overridden", (nn.ReLU,), {"forward": lambda self, input: input.abs()})
    assert [fc.profile(layer(), (4,)).comparisons for layer in (inherited, overridden)] == [1, 4]


@pytest.mark.parametrize(
    ("layer_class", "rule", "message"),
    [
        (nn.ReLU(), lambda layer, inputs, output: {}, "layer_class must be a subclass"),
        (nn.ReLU, lambda layer: {}, r"callable as rule\(layer, inputs, output\)"),
    ],
)
def test_register_cost_rule_rejects_invalid_arguments(layer_class, rule, message):
    with pytest.raises(fc.UsageError, match=message):
        fc.register_cost_rule(layer_class, rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda layer, inputs, output: 4, "must return a dict"),
        (lambda layer, inputs, output: {"flops": 4}, "must return a dict"),
        (lambda layer, inputs, output: {"additions": -1}, "must return a dict"),
        (lambda layer, inputs, output: {"additions": 0.5}, "must return a dict"),
        (lambda layer, inputs, output: layer.missing, "raised AttributeError"),
    ],
)
def test_profile_reports_a_faulty_cost_rule(rule, message):
    fc.register_cost_rule(nn.ReLU, rule)
    with pytest.raises(fc.UsageError, match=f"the cost rule of ReLU {message}"):
        fc.profile(nn.ReLU(), (4,))
