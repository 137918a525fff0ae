"""The arguments that the tropical convolution's torch operators share."""

from typing import Any

from torch import Tensor

from frugalconv.ops import layout
from frugalconv.ops.tropical.form import FORMS, TropicalSettings
from frugalconv.ops.window import Window

TENSOR_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? max_weight, Tensor? min_gain, Tensor? max_gain, Tensor? bias"
)
OPTION_ARGUMENTS = (
    "str form, int[] stride, int[] dilation, int[] before, int[] after, int groups, bool neutral, "
    "bool channels_last"
)


def unpack_settings(weight: Tensor, form_name: str, *options: Any) -> TropicalSettings:
    """Build the settings from the values of OPTION_ARGUMENTS."""
    form = FORMS[form_name].simplify_reduction(weight.shape[1])
    return TropicalSettings(form, Window(tuple(weight.shape[2:]), *map(tuple, options[:4])), *options[4:])


def allocate_output(settings: TropicalSettings, input: Tensor, weight: Tensor) -> Tensor:
    shape = (input.shape[0], weight.shape[0], *settings.window.get_output_size(input.shape[2:]))
    return layout.allocate_tensor(shape, input, settings.channels_last)


def allocate_gradient(parameter: Tensor, channels_last: bool = False) -> Tensor:
    """Allocate a gradient for `parameter`: with its strides if it is contiguous, else by `channels_last`.

    DDP requires equal strides even on axes of size 1, where they do not affect addressing.
    """
    if parameter.is_contiguous():
        return parameter.new_empty_strided(parameter.shape, parameter.stride())
    return layout.allocate_tensor(parameter.shape, parameter, channels_last)
