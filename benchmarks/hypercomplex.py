"""Hypercomplex layers and models, beside real ones and beside what public implementations do."""

import copy
import re
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import frugalconv as fc
from benchmarks import cases, layers, measure, table
from frugalconv.cost import measure_median_seconds
from frugalconv.nn.hypercomplex import Hypercomplex

_FORMATS = {"channels-last": torch.channels_last, "contiguous": torch.contiguous_format}
_TASKS = measure.make_forward_task, measure.make_backward_task


class RebuildingLayer(nn.Module):
    """A layer that makes its dense weight on each call: by torch.cat, or for PHM by Kronecker products."""

    def __init__(self, layer: Hypercomplex) -> None:
        super().__init__()
        self.layer = layer
        # One parameter a component, as those implementations have: slices of one would slow their backward.
        self.parts = nn.ParameterList(part.detach().clone() for part in layer.weight)
        del layer.weight

    def forward(self, input: Tensor) -> Tensor:
        layer, parts = self.layer, list(self.parts)
        if layer.algebra == "phm":
            return F.linear(input, sum(map(torch.kron, layer.rule, parts)), layer.bias)
        if layer.algebra == "quaternion":
            r, i, j, k = parts
            ni, nj, nk = -i, -j, -k
            blocks = [(r, ni, nj, nk), (i, r, nk, j), (j, k, r, ni), (k, nj, i, r)]
        else:
            components = range(layer.n)
            blocks = [[layer.signs[a, b] * parts[b - a] for b in components] for a in components]
        dense = torch.cat([torch.cat(row, 1) for row in blocks])
        return F.conv2d(input, dense, layer.bias, layer.stride, layer.padding)


def replace_with_rebuilding_layers(model: nn.Module) -> nn.Module:
    container = nn.Sequential(copy.deepcopy(model))
    for name, layer in list(container.named_modules()):
        if isinstance(layer, Hypercomplex):
            container.set_submodule(name, RebuildingLayer(layer))
    return container[0]


def report_algebras(pattern: str) -> None:
    kinds = "Quaternion", "Complex", "Octonion", "Vectormap", "PHM"
    title = "Times as fast as nn.Conv, in channels-last: forward / forward + backward"
    table.print_header(title, "case", "nn.Conv, ms", *kinds)
    for case in cases.filter_cases(cases.HYPERCOMPLEX_CASES, pattern):
        conv, *ours = layers.time_against_conv(
            case, [layers.build_layer(kind, case) for kind in kinds], channels_last=True
        )
        cells = []
        for kind, times in zip(kinds, ours, strict=True):
            has_targets = kind == "Quaternion" and case in cases.QUATERNION_TARGET_CASES
            ratios = zip(conv, times, cases.QUATERNION_TARGETS if has_targets else (0, 0), strict=True)
            cells.append(
                " / ".join(
                    table.format_ratio(real / seconds, target, at_least=True)
                    for real, seconds, target in ratios
                )
            )
        table.print_row(case.name, table.format_milliseconds(*conv), *cells)


def _collect_model_layers() -> dict[str, tuple[nn.Module, torch.Size]]:
    """Return the distinct layers and their input shapes. Deeper models only repeat them."""
    layers_by_name = {}

    def record_layer(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        shape = inputs[0].shape[1:]
        window = f" {layer.kernel_size} /{layer.stride[0]}" if len(shape) > 1 else ""
        name = f"{layer.algebra} {'x'.join(map(str, shape))} to {layer.n * layer.weight.shape[1]}{window}"
        layers_by_name[name] = layer, shape

    for model in map(fc.create_model, ("qphm35", "vphm35", "shnn35")):
        hooks = [
            module.register_forward_pre_hook(record_layer)
            for module in model.modules()
            if isinstance(module, Hypercomplex)
        ]
        model.eval()(torch.zeros(1, 3, 32, 32))
        for hook in hooks:
            hook.remove()
    return layers_by_name


def report_shapes(pattern: str) -> None:
    settings = list(product((1, 32), _FORMATS))
    title = "Each layer of the models. Time ÷ that with rebuilding: forward / forward + backward"
    table.print_header(title, "layer", *(f"{batch}, {name}" for batch, name in settings))
    for name, (layer, shape) in _collect_model_layers().items():
        if not re.search(pattern, name):
            continue
        cells = []
        for batch, format_name in settings:
            memory_format = _FORMATS[format_name] if len(shape) > 1 else torch.contiguous_format
            input = torch.randn(batch, *shape).to(memory_format=memory_format)
            pair = layer.to(memory_format=memory_format), replace_with_rebuilding_layers(layer)
            times = [
                measure_median_seconds([task(module, input) for module in pair], 5, 0.02) for task in _TASKS
            ]
            cells.append(
                " / ".join(
                    table.format_ratio(ours / peer, cases.REBUILDING_LAYER_TARGET) for ours, peer in times
                )
            )
        table.print_row(name, *cells)


def report_models(pattern: str) -> None:
    columns = "ms", "÷ rebuilding", "÷ resnet50_w120"
    table.print_header(
        "Whole models on 32×32 images. Speed, as a multiple", "model", "batch", "format", "pass", *columns
    )
    settings = [(1, name, measure.make_forward_task) for name in _FORMATS] + [
        (32, "channels-last", task) for task in _TASKS
    ]
    real = fc.create_model("resnet50_w120")
    for name in (name for name in ("qphm50", "shnn50", "vphm50") if re.search(pattern, name)):
        model = fc.create_model(name)
        for batch, format_name, task in settings:
            input, training = (
                torch.randn(batch, 3, 32, 32).to(memory_format=_FORMATS[format_name]),
                task is measure.make_backward_task,
            )
            candidates = [
                module.train(training).to(memory_format=_FORMATS[format_name])
                for module in (model, replace_with_rebuilding_layers(model), real)
            ]
            ours, peer, dense = measure_median_seconds(
                [task(module, input) for module in candidates], 5 if batch == 1 else 2, 0.1
            )
            target = cases.REBUILDING_MODEL_TARGET if batch == 1 and name != "vphm50" else 0
            ratios = table.format_ratio(peer / ours, target, at_least=True), f"{dense / ours:.2f}"
            table.print_row(
                name,
                str(batch),
                format_name,
                "step" if training else "forward",
                table.format_milliseconds(ours),
                *ratios,
            )
