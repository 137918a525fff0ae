"""Single layers beside nn.Conv, and beside the formula that public implementations use."""

import copy
import math

import torch
from torch import Tensor, nn

import frugalconv as fc
from benchmarks import measure, table
from benchmarks.cases import CASES, LAYERS, MEMORY_TARGET, Case, filter_cases
from frugalconv.cost import measure_median_seconds
from frugalconv.ops.window import make_window

_FORMULA_BYTES = 2**28  # Of its one large temporary; with gradients it needs several times that.


def build_layer(kind: str, case: Case) -> nn.Module:
    layer = getattr(fc.nn if kind else nn, f"{kind}Conv{len(case.size)}d")
    padding = case.dilation * (case.kernel // 2)
    return layer(
        case.in_channels, case.out_channels, case.kernel, case.stride, padding, case.dilation, case.groups
    )


def time_against_conv(
    case: Case, layers: list[nn.Module], rounds: int = 5, channels_last: bool = False
) -> list[tuple[float, float]]:
    """Return (forward, step) seconds for nn.Conv in its faster memory format, then for each layer."""
    input, conv = torch.randn(case.batch, case.in_channels, *case.size), build_layer("", case)
    last = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d][len(case.size) - 1]
    pairs = [(conv, input), (copy.deepcopy(conv).to(memory_format=last), input.to(memory_format=last))]
    pairs += [
        (layer.to(memory_format=last), pairs[1][1]) if channels_last else (layer, input) for layer in layers
    ]
    columns = [
        measure_median_seconds([task(*pair) for pair in pairs], rounds)
        for task in (measure.make_forward_task, measure.make_backward_task)
    ]
    return list(zip(*([min(times[:2]), *times[2:]] for times in columns), strict=True))


def report_speed(pattern: str) -> None:
    title = "Time ÷ nn.Conv's: forward / forward + backward"
    table.print_header(title, "case", "nn.Conv, ms", *(layer.name for layer in LAYERS))
    for case in filter_cases(CASES, pattern):
        conv, *ours = time_against_conv(case, [build_layer(layer.name, case) for layer in LAYERS])
        cells = [
            f"{table.format_ratio(forward / conv[0], layer.forward * case.target_multiplier)} / "
            f"{table.format_ratio(step / conv[1], layer.step * case.target_multiplier)}"
            for layer, (forward, step) in zip(LAYERS, ours, strict=True)
        ]
        table.print_row(case.name, table.format_milliseconds(*conv), *cells)


def measure_relative_memory(case: Case, layer: nn.Module) -> float:
    input = torch.randn(case.batch, case.in_channels, *case.size)
    size = sum(tensor.nbytes for tensor in (input, layer(input), *layer.parameters()))
    return measure.measure_peak_bytes(measure.make_backward_task(layer, input)) / size


def report_memory(pattern: str) -> None:
    title = "Peak memory of forward + backward, output and gradients included, ÷ (input + output + weights)"
    table.print_header(title, "case", *(layer.name for layer in LAYERS))
    for case in filter_cases(CASES, pattern):
        ratios = [measure_relative_memory(case, build_layer(layer.name, case)) for layer in LAYERS]
        table.print_row(case.name, *(table.format_ratio(ratio, MEMORY_TARGET) for ratio in ratios))


class UnfoldedCompoundConv(nn.Module):
    """A compound layer by unfolding and broadcasting."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.window = make_window(layer.dims, layer.kernel_size, layer.stride, layer.padding, layer.dilation)

    def forward(self, input: Tensor) -> Tensor:
        layer, spatial = self.layer, (1,) * self.layer.dims
        windows = self.window.unfold_input(input).unflatten(1, (layer.groups, 1, -1))
        shape = (layer.groups, -1, layer.weight.shape[1], *spatial)
        sums = windows + layer.weight.view(*shape, windows.shape[-1])
        mixed = layer.min_gain.view(shape) * sums.amin(-1) + layer.max_gain.view(shape) * sums.amax(-1)
        return mixed.sum(3).flatten(1, 2) + layer.bias.view(-1, *spatial)


def report_formula(pattern: str) -> None:
    title = "Compound, at a batch where the formula fits. Time ÷ nn.Conv's: forward / forward + backward"
    table.print_header(title, "case", "batch", "nn.Conv, ms", "frugalconv", "formula", "compiled")
    for case in filter_cases(CASES, pattern):
        layer = build_layer("Compound", case)
        sample_bytes = layer.weight.nbytes * math.prod(case.size) // case.stride ** len(case.size)
        case = case._replace(batch=max(1, min(case.batch, _FORMULA_BYTES // sample_bytes)))
        torch.compiler.reset()
        conv, *others = time_against_conv(
            case, [layer, UnfoldedCompoundConv(layer), torch.compile(UnfoldedCompoundConv(layer))], rounds=2
        )
        cells = [f"{forward / conv[0]:.1f} / {step / conv[1]:.1f}" for forward, step in others]
        table.print_row(case.name, str(case.batch), table.format_milliseconds(*conv), *cells)
