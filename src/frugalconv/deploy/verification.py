"""The inputs on which an optimized or exported model is compared with the original."""

from torch import nn

from frugalconv.introspection.model_calls import Inputs
from frugalconv.introspection.probes import BatchAxes, VerificationCase, perturb_inputs, try_resized_inputs

# Added to every spatial size. Models that need a multiple of their stride seldom have a stride above 32.
_SIZE_OFFSETS = 0, 5, 32


def build_verification_cases(
    model: nn.Module, example: Inputs, batch_axes: BatchAxes, batch_size: int, vary_size: bool
) -> list[VerificationCase]:
    """Return the example at `batch_size` and, with `vary_size`, at larger sizes, if `model` accepts them."""
    cases = []
    if any(input.numel() and (input == input.flatten()[0]).all() for input in example):
        cases.append(try_resized_inputs(model, perturb_inputs(example), batch_axes, batch_size))
    for offset in _SIZE_OFFSETS if vary_size and example[0].dim() > 2 else [0]:
        cases.append(try_resized_inputs(model, example, batch_axes, batch_size, offset))
    return [case for case in cases if case is not None]


def build_small_size_cases(
    model: nn.Module, example: Inputs, batch_axes: BatchAxes
) -> list[VerificationCase]:
    """Return the example with its shortest side halved repeatedly, at the sizes that `model` accepts."""
    side = min(example[0].shape[2:], default=1)
    offsets = [(side >> shift) - side for shift in range(1, side.bit_length())]
    cases = [try_resized_inputs(model, example, batch_axes, 1, offset) for offset in offsets]
    return [case for case in cases if case is not None]
