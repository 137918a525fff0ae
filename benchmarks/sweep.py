"""Every family of layers and models, on small and large shapes that nothing was tuned on."""

import torch
from torch import nn

import frugalconv as fc
from benchmarks import cases, layers, measure, table
from benchmarks.rivals import make_training_step
from frugalconv.cost import measure_median_seconds

_KINDS = "MinPlusSum", "MaxPlusMin", "Compound", "Parallel", "Adder", "Quaternion", "Vectormap", "PHM"
_NORMS = [(7, 24, 5, 9), (24, 120, 19, 23), (320, 96, 28, 36), (1, 48, 300, 420), (900, 600)]


def report_odd(pattern: str) -> None:
    title = "Odd shapes. Time ÷ nn.Conv's: forward / forward + backward"
    table.print_header(title, "case", "nn.Conv, ms", *_KINDS, "memory")
    for case in cases.filter_cases(cases.ODD_CASES, pattern):
        kinds = _KINDS if case.groups == 1 and case.in_channels % 12 == 0 else _KINDS[:5]
        built = [layers.build_layer(kind, case) for kind in kinds]
        conv, *ours = layers.time_against_conv(case, built, rounds=2, channels_last=True)
        cells = [f"{forward / conv[0]:.2f} / {step / conv[1]:.2f}" for forward, step in ours]
        memory = max(layers.measure_relative_memory(case, layer) for layer in built[:5])
        cells += [""] * (len(_KINDS) - len(kinds))
        table.print_row(
            case.name,
            table.format_milliseconds(*conv),
            *cells,
            table.format_ratio(memory, cases.MEMORY_TARGET),
        )


def report_norms(_: str) -> None:
    title = "QuaternionBatchNorm's time ÷ nn.BatchNorm's: inference / a step"
    table.print_header(title, "input", "format", "nn.BatchNorm, ms", "ratio")
    for shape in _NORMS:
        input, real = torch.randn(shape), nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
        formats = {"contiguous": input, "channels-last": input.movedim(1, -1).contiguous().movedim(-1, 1)}
        for name, formatted_input in list(formats.items())[: 1 + (len(shape) > 2)]:
            pair = fc.nn.QuaternionBatchNorm(shape[1]), real(shape[1])
            steps = measure_median_seconds(
                [measure.make_backward_task(norm, formatted_input) for norm in pair], 3
            )
            forwards = measure_median_seconds(
                [measure.make_forward_task(norm.eval(), formatted_input) for norm in pair], 3
            )
            ratios = f"{forwards[0] / forwards[1]:.2f} / {steps[0] / steps[1]:.2f}"
            table.print_row(
                "x".join(map(str, shape)), name, table.format_milliseconds(forwards[1], steps[1]), ratios
            )


def report_families(pattern: str) -> None:
    title = "Model families on odd shapes, ÷ the baseline's: inference / a training step"
    table.print_header(title, "model", "baseline", "input", "baseline, ms", "time", "a step's memory")
    for family in cases.filter_cases(cases.FAMILIES, pattern):
        for shape in family.shapes:
            input = torch.rand(shape)
            pair = [fc.create_model(name, 10, shape[1:], **family.options) for name in family[:2]]
            if len(shape) == 4:
                input, *pair = (operand.to(memory_format=torch.channels_last) for operand in (input, *pair))
            tasks = [make_training_step(model, input) for model in pair]
            steps = measure_median_seconds(tasks, 2)
            nn.ModuleList(pair).zero_grad()  # The profiler cannot count what was allocated before it began.
            peaks = list(map(measure.measure_peak_bytes, tasks))
            forwards = measure_median_seconds(
                [measure.make_forward_task(model.eval(), input) for model in pair], 2
            )
            cells = (
                f"{forwards[0] / forwards[1]:.2f} / {steps[0] / steps[1]:.2f}",
                f"{peaks[0] / peaks[1]:.2f}",
            )
            table.print_row(
                *family[:2],
                "x".join(map(str, shape)),
                table.format_milliseconds(forwards[1], steps[1]),
                *cells,
            )
