"""Instructions for each window in the main loops of a 3×3 compound layer's kernels. It needs no GPU."""

import os
import re
from unittest import mock

import torch
import triton

import frugalconv as fc
from benchmarks import measure, table
from frugalconv.ops.cuda.launcher import Launcher
from frugalconv.ops.tropical.tensor_cores import SWITCH
from tests.ops.ahead_of_time import capture_compilations, get_resource_usage, inspect_binary

_KERNELS = "forward", "backward", "compute_output", "compute_input_gradient", "compute_parameter_gradients"


def count_loop_instructions(sass: str) -> int:
    """Count the innermost loop that finds the windows' extremes, without the loops inside it."""
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    branches = [(re.search(r"BRA.*0x([0-9a-f]+)", text), address) for address, text in code.items()]
    loops = [
        {index for index in code if int(match[1], 16) <= index <= end} for match, end in branches if match
    ]
    main_loop = max(loops, key=lambda loop: (sum("FMNMX" in code[index] for index in loop), -len(loop)))
    return len(main_loop.difference(*(loop for loop in loops if loop < main_loop)))


def main() -> None:
    title = f"Instructions for each window on sm_90, by Triton {triton.__version__}"
    table.print_header(title, "kernel", "output channels", "instructions", "registers", "spilled bytes")
    for channels in (64, 128):
        layer = fc.nn.CompoundConv2d(64, channels, 3, padding=1)
        with (
            mock.patch.dict(os.environ, {SWITCH: "1"}),
            capture_compilations(90) as binaries,
            mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launch,
        ):
            step = measure.make_backward_task(layer, torch.zeros(2, 64, 16, 16, dtype=torch.bfloat16))
            binaries.clear()
            launch.reset_mock()
            step()
        for binary, call in zip(binaries, launch.call_args_list, strict=True):
            if binary.name in _KERNELS:
                config, usage = call.args[0]._scalars[-1], get_resource_usage(binary)
                tile_windows = int(config.rows * config.columns * getattr(config, "row_blocks", 1))
                count = (
                    count_loop_instructions(inspect_binary(binary, "-sass")) * 32 * binary.metadata.num_warps
                )
                table.print_row(
                    binary.name,
                    str(channels),
                    f"{count / tile_windows:.1f}",
                    str(usage["REG"]),
                    str(usage["STACK"]),
                )


if __name__ == "__main__":
    main()
