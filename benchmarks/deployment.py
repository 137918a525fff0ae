"""Optimised models, integer layers and ONNX Runtime."""

import copy
import re
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

import frugalconv as fc
from benchmarks import measure, table
from benchmarks.cases import (
    INT16_CASES,
    INT16_TARGETS,
    OPTIMIZED_BYTES_TARGET,
    OPTIMIZED_MODELS,
    OPTIMIZED_TARGETS,
)
from benchmarks.hypercomplex import replace_with_rebuilding_layers
from frugalconv.cost import measure_median_seconds
from frugalconv.deploy.onnx_export import open_session, run_session


def _make_tasks_for_both_formats(model: nn.Module, images: Tensor) -> list[measure.Task]:
    formats = torch.contiguous_format, torch.channels_last
    return [
        measure.make_forward_task(
            copy.deepcopy(model).to(memory_format=memory_format), images.to(memory_format=memory_format)
        )
        for memory_format in formats
    ]


def _count_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def report_optimized(pattern: str) -> None:
    title = "fc.optimize, as times as fast as eval mode in its faster memory format"
    table.print_header(
        title, "model", "input", "ms", "times as fast", "bytes ÷ model's", "÷ rebuilding", "÷ resnet50_w120"
    )
    for (name, shape), batch in product(OPTIMIZED_MODELS.items(), (1, 32)):
        if not re.search(pattern, name):
            continue
        model, images = fc.create_model(name, in_shape=shape).eval(), torch.randn(batch, *shape)
        fast, targets = fc.optimize(model, images), OPTIMIZED_TARGETS.get(name, ()) if batch == 1 else ()
        tasks = [partial(fast, images), *_make_tasks_for_both_formats(model, images)]
        if targets:
            real = fc.optimize(fc.create_model("resnet50_w120"), images)
            tasks += [
                *_make_tasks_for_both_formats(replace_with_rebuilding_layers(model), images),
                partial(real, images),
            ]
        ours, *others = measure_median_seconds(tasks, 3, 0.15)
        ratios = [min(others[2:4]), others[4]] if targets else []
        table.print_row(
            name,
            "x".join(map(str, images.shape)),
            table.format_milliseconds(ours),
            table.format_ratio(min(others[:2]) / ours, 1, at_least=True),
            table.format_ratio(_count_bytes(fast) / _count_bytes(model), OPTIMIZED_BYTES_TARGET),
            *(
                [
                    table.format_ratio(seconds / ours, target, at_least=True)
                    for seconds, target in zip(ratios, targets, strict=True)
                ]
                or ["", ""]
            ),
        )


def report_int16(_: str) -> None:
    table.print_header(
        "int16 time ÷ float32 nn.Conv2d's, conversions included", "input", "nn.Conv2d, ms", *INT16_TARGETS
    )
    for batch, channels, side in INT16_CASES:
        images = torch.randn(batch, channels, side, side)
        layers = [getattr(fc.nn, f"{kind}Conv2d")(channels, channels, 3, padding=1) for kind in INT16_TARGETS]
        tasks = [partial(fc.optimize(layer, images, "int16"), images) for layer in layers]
        *ours, first, second = measure_median_seconds(
            tasks + _make_tasks_for_both_formats(nn.Conv2d(channels, channels, 3, padding=1), images)
        )
        ratios = [
            table.format_ratio(seconds / min(first, second), target)
            for seconds, target in zip(ours, INT16_TARGETS.values(), strict=True)
        ]
        table.print_row(
            "x".join(map(str, images.shape)), table.format_milliseconds(min(first, second)), *ratios
        )


def report_onnx(_: str) -> None:
    table.print_header("One sample in ONNX Runtime", "model", "ms", "fc.optimize, ms", "÷ the first's")
    layers = {
        "nn.Conv2d": nn.Conv2d,
        "min-plus-sum": fc.nn.MinPlusSumConv2d,
        "compound": fc.nn.CompoundConv2d,
    }
    groups = [
        ({f"{name} 64": layer(64, 64, 3, padding=1) for name, layer in layers.items()}, (64, 32, 32)),
        ({name: fc.create_model(name) for name in ("resnet18", "resnet18_compound")}, (3, 32, 32)),
    ]
    for models, shape in groups:
        images, first = torch.randn(1, *shape), None
        for name, model in models.items():
            with tempfile.TemporaryDirectory() as temporary_directory:
                session = open_session(fc.export_onnx(model, Path(temporary_directory, "model.onnx"), images))
            tasks = [partial(run_session, session, (images,)), partial(fc.optimize(model, images), images)]
            seconds = measure_median_seconds(tasks)
            first = first or seconds[0]
            table.print_row(name, *map(table.format_milliseconds, seconds), f"{seconds[0] / first:.1f}")
