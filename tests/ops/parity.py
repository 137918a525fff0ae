"""Random tropical convolutions, and the comparison of a back end with the reference."""

import math
import random
from typing import NamedTuple

import torch

import frugalconv as fc
from frugalconv.ops import layout
from frugalconv.ops.tropical import tropical_conv
from frugalconv.ops.tropical.form import FORMS
from frugalconv.ops.window import Window, check_input_size, make_window

TROPICAL_FORMS = [name for name, form in FORMS.items() if not form.is_adder]
# A short list, because a kernel is compiled for each tap count up to 25.
KERNELS = [(1,), (2,), (26,), (3, 3), (2, 5), (1, 1), (3, 1), (3, 3, 3), (3, 1, 3)]


class Case(NamedTuple):
    form: str
    window: Window
    size: tuple
    batch: int = 2
    groups: int = 1
    group_in: int = 3
    group_out: int = 4
    neutral: bool = False
    channels_last: bool = False
    channels_last_weights: bool = False
    values: str = "ties"  # Or "normal", or "special": ties, NaN and infinities.
    dtype: torch.dtype = torch.float32
    input_dtype: torch.dtype | None = None  # A half-precision dtype, used with float32 parameters.
    training: bool = False
    seed: int = 0


def make_fixed_case(form, size=(6, 7), kernel=3, stride=1, padding=1, dilation=1, **options):
    return Case(form, make_window(len(size), kernel, stride, padding, dilation), size, **options)


def make_random_case(seed, values=("ties", "normal"), kernels=KERNELS, scale=1):
    """Return a random case. `scale` 0 gives sizes small enough for Triton's interpreter, and 2 large ones."""
    generator = random.Random(seed)
    kernel = generator.choice(kernels)
    dims = len(kernel)

    def draw_per_axis(high, low=0):
        # Favor the lower bound, which is an edge case: no padding, a stride of 1, a single position.
        return tuple(low if generator.random() < 0.3 else generator.randint(low, high) for _ in kernel)

    window = Window(
        kernel, draw_per_axis(3, low=1), draw_per_axis(3, low=1), draw_per_axis(3), draw_per_axis(3)
    )
    extra_size = draw_per_axis([(20, 5, 2), (60, 12, 5), (400, 36, 9)][scale][dims - 1])
    min_size = (
        span - before - after for span, before, after in zip(window.get_span(), *window[3:], strict=True)
    )
    size = tuple(max(1, n) + extra_length for n, extra_length in zip(min_size, extra_size, strict=True))
    try:
        check_input_size(window, size, "neutral")
        neutral = generator.random() < 0.4
    except ValueError:
        neutral = False
    groups = generator.choice([1, 1, 2, 19 if scale else 3])
    channel_counts = [1, 1, 2] if groups > 2 else [[1, 2, 3, 9], [1, 2, 3, 18], [1, 2, 3, 18, 35]][scale]
    return Case(
        form=generator.choice(TROPICAL_FORMS),
        window=window,
        size=size,
        batch=generator.choice([1, 2, 5, 17] if scale else [1, 2, 3]),
        groups=groups,
        group_in=generator.choice(channel_counts if scale else channel_counts[:3]),
        group_out=generator.choice(channel_counts),
        neutral=neutral,
        channels_last=dims > 1 and generator.random() < 0.5,
        channels_last_weights=dims > 1 and generator.random() < 0.25,
        values=generator.choice(values),
        dtype=generator.choice([torch.float32] * 3 + [torch.float64]),
        seed=seed,
    )


def make_random_adder_case(seed, **options):
    return make_random_case(seed, **options)._replace(form="adder", neutral=False)


def make_tensors(case, device="cpu"):
    """Return the input and parameters by name, and a gradient for the output."""
    generator = torch.Generator().manual_seed(case.seed)
    form, out_channels = FORMS[case.form], case.groups * case.group_out

    def draw_tensor(*shape, channels_last=False):
        if case.values == "normal":
            tensor = torch.randn(shape, generator=generator)
        else:  # Small integers tie often, and sum exactly in any order.
            tensor = torch.randint(-3, 4, shape, generator=generator).float()
        if case.values == "special" and torch.rand((), generator=generator) < 0.5:
            for value in (math.nan, math.inf, -math.inf):
                if torch.rand((), generator=generator) < 0.5:
                    tensor.view(-1)[torch.randint(tensor.numel(), (2,), generator=generator)] = value
        return layout.make_contiguous(tensor, channels_last, case.dtype).to(device)

    tensors = {
        "input": draw_tensor(
            case.batch, case.groups * case.group_in, *case.size, channels_last=case.channels_last
        )
    }
    for index in range(len(form.extremes)):
        shape = (out_channels, case.group_in, *case.window.kernel)
        tensors[f"weight{index}"] = draw_tensor(*shape, channels_last=case.channels_last_weights)
    if form.has_gains:
        tensors |= {name: draw_tensor(out_channels, case.group_in) for name in ("min_gain", "max_gain")}
    tensors["bias"] = draw_tensor(out_channels)
    output_gradient = draw_tensor(case.batch, out_channels, *case.window.get_output_size(case.size))
    tensors["input"] = tensors["input"].to(case.input_dtype or case.dtype)
    return tensors, output_gradient.to(tensors["input"].dtype)


def convolve_case(case, tensors):
    weights = [tensor for name, tensor in tensors.items() if name.startswith("weight")]
    gains = [tensor for name, tensor in tensors.items() if name.endswith("gain")]
    options = case.window, case.groups, case.neutral, case.channels_last, case.training
    return tropical_conv(case.form, tensors["input"], weights, gains, tensors["bias"], *options)


def run_case(case, device="cpu", gradient_names=None):
    """Return the output and the gradients in `gradient_names` (default: all), by name."""
    tensors, output_gradient = make_tensors(case, device)
    leaves = {
        name: tensor.requires_grad_()
        for name, tensor in tensors.items()
        if not gradient_names or name in gradient_names
    }
    output = convolve_case(case, tensors)
    gradients = torch.autograd.grad(output, list(leaves.values()), output_gradient)
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_matches_reference(case, device="cpu", gradient_names=None):
    actual = run_case(case, device, gradient_names)
    with fc.reference_backend():
        expected = run_case(case, "cpu", gradient_names)
    for name, tensor in expected.items():
        tolerance = 50 * torch.finfo(tensor.dtype).eps * max(1, tensor.abs().max().item())
        torch.testing.assert_close(
            actual[name].cpu(),
            tensor,
            rtol=0,
            atol=tolerance if case.values == "normal" else 0,
            equal_nan=True,
            msg=lambda message, name=name: f"{name} of {case}: {message}",
        )
