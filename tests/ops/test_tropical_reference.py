"""The reference against a direct loop implementation of the definition, and both back ends against SciPy."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from scipy import ndimage

import frugalconv as fc
from frugalconv.ops.tropical.form import FORMS
from tests.ops.parity import TROPICAL_FORMS, make_fixed_case, make_tensors, run_case

BACKENDS = pytest.mark.parametrize("backend", [nullcontext, fc.reference_backend])


def compute_with_loops(case):
    """Return the output and gradients by name. On a tie, Python's min and max return the first element."""
    tensors, output_gradient = make_tensors(case)
    values = {name: tensor.numpy() for name, tensor in tensors.items()}
    expected = {name: np.zeros_like(array) for name, array in values.items()}
    expected["output"] = np.zeros(output_gradient.shape, "f")
    kernel, stride, dilation, before, _ = map(np.array, case.window)
    form, reducers = FORMS[case.form], {"min": min, "max": max}

    for n, o, *position in np.ndindex(*output_gradient.shape):
        channels = []
        for c in range(case.group_in):
            terms = []
            for index, kinds in enumerate(form.extremes):
                taps = []
                for tap in np.ndindex(*kernel):
                    input_position = position * stride + tap * dilation - before
                    is_inside = ((input_position >= 0) & (input_position < case.size)).all()
                    source = (
                        (n, o // case.group_out * case.group_in + c, *input_position) if is_inside else None
                    )
                    if is_inside or not case.neutral:
                        input_value = values["input"][source] if is_inside else 0
                        total = input_value + values[f"weight{index}"][o, c, *tap]
                        taps.append((total, source, f"weight{index}", (o, c, *tap)))
                for kind in kinds:
                    gain = values[f"{kind}_gain"][o, c] if form.has_gains else 1
                    terms.append((kind, gain, *reducers[kind](taps, key=lambda tap: tap[0])))
            channels.append(terms)
        if form.reduction != "sum":
            channels = [reducers[form.reduction](channels, key=lambda terms: terms[0][2])]

        gradient = output_gradient[n, o, *position].item()
        expected["output"][n, o, *position] = values["bias"][o]
        expected["bias"][o] += gradient
        for kind, gain, extreme, source, weight, tap_index in itertools.chain(*channels):
            expected["output"][n, o, *position] += gain * extreme
            expected[weight][tap_index] += gain * gradient
            if source:
                expected["input"][source] += gain * gradient
            if form.has_gains:
                expected[f"{kind}_gain"][tap_index[:2]] += extreme * gradient
    return expected


@pytest.mark.parametrize("form", TROPICAL_FORMS)
@pytest.mark.parametrize("neutral", [False, True])
@pytest.mark.parametrize(
    "geometry",
    [
        {"size": (9,), "kernel": 4, "stride": 2, "padding": 2},
        {"size": (5, 4), "kernel": (2, 3), "dilation": (2, 1), "padding": "same", "groups": 2},
        {"size": (3, 4, 3), "kernel": 2, "stride": (1, 2, 3)},
    ],
)
def test_reference_matches_loop_definition(form, neutral, geometry):
    case = make_fixed_case(form, neutral=neutral, group_in=2, group_out=2, **geometry)
    with fc.reference_backend():
        actual = run_case(case)
    for name, expected in compute_with_loops(case).items():
        np.testing.assert_array_equal(actual[name], expected, err_msg=name)


@BACKENDS
@pytest.mark.parametrize("kernel", [(11,), (3, 3), (2, 5), (2, 3, 2)])
@pytest.mark.parametrize(
    ("padding_mode", "scipy_mode"),
    [
        ("zeros", "constant"),
        ("neutral", "constant"),
        ("reflect", "mirror"),
        ("replicate", "nearest"),
        ("circular", "wrap"),
    ],
)
def test_grey_morphology_matches_scipy(backend, kernel, padding_mode, scipy_mode):
    image = torch.randn((13,) * len(kernel), dtype=torch.float64)
    structure = torch.randn(kernel, dtype=torch.float64)
    pad_value = np.inf if padding_mode == "neutral" else 0

    def convolve_image(weight, extreme):
        with backend():
            return fc.nn.functional.tropical_conv(
                image[None], weight[None, None], padding="same", padding_mode=padding_mode, extreme=extreme
            )[0]

    # Erosion subtracts the structure and dilation flips it. SciPy centers an even erosion one index later.
    origin = [size % 2 - 1 for size in kernel]
    eroded = ndimage.grey_erosion(image, structure=structure, mode=scipy_mode, cval=pad_value, origin=origin)
    dilated = ndimage.grey_dilation(image, structure=structure, mode=scipy_mode, cval=-pad_value)
    np.testing.assert_array_equal(convolve_image(-structure, "min"), eroded)
    np.testing.assert_array_equal(convolve_image(structure.flip(list(range(len(kernel)))), "max"), dilated)


@BACKENDS
def test_infinite_weights_exclude_taps_like_a_scipy_footprint(backend):
    image, cross = torch.randn(9, 9), torch.tensor([[0, 1, 0], [1, 1, 1], [0, 1, 0]]).bool()
    weight = torch.where(cross, 0, -torch.inf)[None, None]
    with backend():
        output = fc.nn.functional.tropical_conv(
            image[None], weight, padding=1, padding_mode="neutral", extreme="max"
        )
    expected = ndimage.grey_dilation(image, footprint=cross, mode="constant", cval=-np.inf)
    np.testing.assert_array_equal(output[0], expected)
