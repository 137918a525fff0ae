"""Docstring sections that many layers and functions have in common, inserted at `{name}` placeholders."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

_SECTIONS = {
    "channel_args": """
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The window size: one integer, or one for each spatial axis.""",
    "geometry_args": """
        stride: The step between windows: one integer, or one for each spatial axis.
        padding: The padding on both sides of each spatial axis, `"valid"`, or `"same"` (needs `stride=1`).
        dilation: The spacing between the taps of a window.
        groups: The number of independent channel groups. It must divide both channel counts.""",
    "padding_mode_arg": """
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.""",
    "tropical_padding_mode_arg": """
        padding_mode: `"zeros"` (padded zeros take part in the minimum or maximum), `"neutral"` (padded taps
            are ignored), `"reflect"`, `"replicate"` or `"circular"`.""",
    "factory_args": """
        device: The device of the parameters.
        dtype: The dtype of the parameters: float32, float64, float16 or bfloat16.""",
    "input_arg": """
        input: Shape `(N, in_channels, *size)` or `(in_channels, *size)`, with 1 to 3 spatial axes.""",
    "bias_arg": """
        bias: Shape `(out_channels,)`, or None.""",
    "gain_args": """
        min_gain: The factor of the minimum: a number, or shape `(out_channels, in_channels / groups)`.
        max_gain: The factor of the maximum, in the same form.""",
    "rule_args": """
        rule: The multiplication table, of shape `(n, n, n)`. Default: that of the Cayley-Dickson algebra of
            dimension n, which must then be a power of 2.
        signs: Instead of `rule`, a vectormap's signs, of shape `(n, n)`: `rule[(b - a) % n, a, b]` is
            `signs[a, b]`, and the other elements are 0.""",
    "training_arg": """
        training: Whether a half-precision sum over channels on a GPU may be approximated on tensor cores.""",
    "conv_returns": """
        Returns:
            Shape `(N, out_channels, *output_size)`, without `N` for unbatched input. `output_size` is that of
            `torch.nn.functional.conv2d`.""",
    "conv_shapes": """
        Shape:
            - Input: `(N, in_channels, {input_size})` or `(in_channels, {input_size})`.
            - Output: `(N, out_channels, {output_size})` or `(out_channels, {output_size})`, with the size
              that `torch.nn.Conv{dims}d` gives.""",
}
_SPATIAL_AXES = {1: "L", 2: "HW", 3: "DHW"}


def _expand_template(template: str, fields: dict[str, str]) -> str:
    """Replace each `{name}`. A placeholder on a line of its own gives its indentation to every line."""

    def expand_placeholder(match: re.Match[str]) -> str:
        text = _expand_template((_SECTIONS | fields)[match["name"]], fields)
        return textwrap.indent(text, match["indent"] or "")

    return re.sub(r"(?m)(?P<indent>^ +)?\{(?P<name>\w+)\}", expand_placeholder, inspect.cleandoc(template))


def expand_docstring[Target](target: Target) -> Target:
    """A decorator that expands the placeholders in the docstring of a function or class."""
    target.__doc__ = _expand_template(target.__doc__ or "", {})  # `python -OO` removes docstrings.
    return target


def document_subclasses(
    base: type, get_fields: Callable[[Any], dict[str, str]] = lambda _: {}, include_base: bool = False
) -> None:
    """Give every subclass of `base` the docstring of `base`, expanded with `get_fields(subclass)`."""
    template = base.__doc__ or ""
    subclasses: list[Any] = [base] if include_base else base.__subclasses__()
    while subclasses:
        subclass = subclasses.pop()
        subclasses += subclass.__subclasses__()
        fields = get_fields(subclass)
        if hasattr(subclass, "dims"):
            axes = _SPATIAL_AXES[subclass.dims]
            fields["dims"] = str(subclass.dims)
            fields["input_size"] = ", ".join(axes)
            fields["output_size"] = ", ".join(f"{axis}_out" for axis in axes)
        subclass.__doc__ = _expand_template(template, fields)
