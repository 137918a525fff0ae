"""The configurations that are compiled ahead of time."""

import json

import torch

from frugalconv.ops.tropical.form import FORMS
from tests.ops.ahead_of_time import capture_compilations, has_register_spills
from tests.ops.parity import make_fixed_case, run_case

WIDE = {"size": (16, 16), "group_in": 64, "group_out": 64}
DEPTHWISE = {"size": (16, 16), "groups": 64, "group_in": 1, "group_out": 1}
GEOMETRIES = {
    "3x3": WIDE,
    "depthwise, channels-last": DEPTHWISE | {"channels_last": True},
    "5x5, ragged": {"size": (14, 14), "kernel": 5, "group_in": 6, "group_out": 20},
    "depthwise": DEPTHWISE,
    "depthwise, ragged": DEPTHWISE | {"channels_last": True, "groups": 40, "kernel": 5, "stride": 2},
    "odd sizes": {"size": (7, 7), "group_in": 3, "group_out": 30, "groups": 2, "stride": 2, "dilation": 2},
    "1x1": WIDE | {"kernel": 1, "padding": 0},
    "1-D": {"size": (999,), "kernel": 80, "group_in": 2, "group_out": 6},
    "3-D": WIDE | {"size": (6, 6, 6)},
    "2x2x2": WIDE | {"size": (6, 6, 6), "kernel": 2},
    "neutral": WIDE | {"neutral": True},
    "float64": WIDE | {"dtype": torch.float64},
    "float64, depthwise": DEPTHWISE | {"channels_last": True, "dtype": torch.float64},
    "float16": WIDE | {"input_dtype": torch.float16},
    "bfloat16": WIDE | {"input_dtype": torch.bfloat16},
}


TRAINING = {"input_dtype": torch.bfloat16, "training": True}
TENSOR_CORE_GEOMETRIES = {
    "3x3": WIDE | TRAINING | {"channels_last": True},
    "128 channels, float16": WIDE | TRAINING | {"group_out": 128, "input_dtype": torch.float16},
    "odd sizes, neutral": GEOMETRIES["odd sizes"] | TRAINING | {"group_out": 45, "neutral": True},
    "1x1 image": WIDE | TRAINING | {"size": (1, 1), "group_in": 1},
    "5x5": WIDE | TRAINING | {"kernel": 5},
    "3-D": GEOMETRIES["3-D"] | TRAINING,
}


def list_configurations(exhaustive):
    """Yield a label, a case and whether it is deterministic: every kernel once, or every combination."""
    for form in FORMS if exhaustive else ("compound", "minplus_max", "adder"):
        for name, options in GEOMETRIES.items() if exhaustive else [("3x3", WIDE)]:
            if (form, name) != ("adder", "neutral"):
                for deterministic in (False, True) if exhaustive else (False,):
                    yield (
                        f"{form}, {name}, deterministic={deterministic}",
                        make_fixed_case(form, **options),
                        deterministic,
                    )
    for form in ("compound", "parallel", "minplus_sum") if exhaustive else ("compound",):
        for name, options in TENSOR_CORE_GEOMETRIES.items():
            if exhaustive or name == "3x3":
                yield f"tensor cores, {form}, {name}", make_fixed_case(form, **options), False


def print_spills(capability, exhaustive):
    """Print whether each kernel spills registers, as JSON."""
    spills = {}
    for label, case, deterministic in list_configurations(exhaustive):
        torch.use_deterministic_algorithms(deterministic)
        with capture_compilations(capability) as kernels:
            run_case(case)
            if exhaustive and label.startswith(("compound, 3x3", "tensor cores, compound, 3x3")):
                for name in ("input", "weight0", "max_gain"):
                    run_case(case, gradient_names=[name])
        spills |= {f"{label}: {kernel.name}": has_register_spills(kernel) for kernel in kernels}
    print(json.dumps(spills))
