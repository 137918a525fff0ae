"""The role of each axis of an array of samples.

A layout is a string with a letter for each axis, as in "NLC" or "NCHW": N is samples, C is channels, and
L, D, H and W are spatial. `DataSchema.axes` stores the layout of the training data.
"""

import logging
from itertools import pairwise

import numpy as np

from frugalconv.data.lazy_array import Array, Samples
from frugalconv.data.schema import DataSchema
from frugalconv.errors import UsageError

Shape = tuple[int, ...]

SPATIAL_AXES = {1: "L", 2: "HW", 3: "DHW"}

_CHANNEL_COUNTS = (1, 3, 4)
_MIN_IMAGE_SIDE = 16  # A shorter axis beside a longer one is as likely to be a sensor's channels.
_ROLE_NAMES = {"N": "samples", "C": "channels", "L": "length", "D": "depth", "H": "height", "W": "width"}

_log = logging.getLogger("frugalconv")


def resolve_axes(source: str, samples: Samples, schema: DataSchema) -> str:
    """Return the layout of `samples`, from `channel_axis`, the stored layout or an unambiguous shape."""
    shape = samples.shape
    if schema.channel_axis is not None:
        return build_axes(source, shape, schema.channel_axis)
    if len(shape) > 2 and shape[-1] in _CHANNEL_COUNTS:
        return build_axes(source, shape, -1)
    if schema.axes and len(schema.axes) == len(shape):
        return schema.axes
    size = shape[1:]
    if len(size) < 2 or schema.version == 1 or schema.axes:
        return build_axes(source, shape, "none")
    if size[0] in _CHANNEL_COUNTS:
        if size[0] == 1 or len(set(size[1:])) == 1 or min(size[1:]) >= _MIN_IMAGE_SIDE:
            return build_axes(source, shape, 1)
    elif len(size) < 4 and _is_image_or_volume(size, samples.dtype.name in ("uint8", "bool")):
        return build_axes(source, shape, "none")
    if schema.layout and len(size) < 4:  # A run trained on image files; `eval` checks the shape against it.
        return build_axes(source, shape, "none")
    raise build_ambiguity_error(source, shape)


def _is_image_or_volume(size: Shape, is_8_bit: bool) -> bool:
    """Return whether `size` is too close to a square or cube for one of its axes to be channels."""
    aspect_ratio = max(size) / min(size)
    if aspect_ratio == 1:
        return True
    if any(first == second for first, second in pairwise(size)):  # Square images with many bands.
        return False
    if min(size) < _MIN_IMAGE_SIDE:
        return is_8_bit and aspect_ratio <= 4 / 3
    return aspect_ratio <= (4 if is_8_bit and len(size) == 2 else 4 / 3)


def build_ambiguity_error(source: str, shape: Shape) -> UsageError:
    build_axes(source, shape, -1)  # It raises if there are too many axes for any layout.
    kinds = {1: "signals", 2: "images", 3: "volumes"}
    readings = [
        f"channel_axis={axis} for {kinds[len(shape) - 2]} of {shape[axis]} channels" for axis in (-1, 1)
    ]
    if len(shape) - 1 in kinds:
        readings.append(f"channel_axis=none for {kinds[len(shape) - 1]} of one channel")
    return UsageError(
        f"{source} of shape {shape} have an ambiguous channel axis: set {', or '.join(readings)}"
    )


def build_axes(source: str, shape: Shape, channel_axis: int | str) -> str:
    """Return the layout of `shape`. `channel_axis` counts N as axis 0, or is "none"."""
    axis_count = len(shape)
    if isinstance(channel_axis, str):
        if spatial_axes := SPATIAL_AXES.get(axis_count - 1):
            return f"N{spatial_axes}"
    elif not 0 < abs(channel_axis) < axis_count or axis_count == 2:
        raise UsageError(
            f"channel_axis={channel_axis} does not fit {source} of shape {shape}: axis 0 is the samples, and "
            "at least one other axis must be spatial"
        )
    elif spatial_axes := SPATIAL_AXES.get(axis_count - 2):
        index = channel_axis % axis_count - 1
        return f"N{spatial_axes[:index]}C{spatial_axes[index:]}"
    raise UsageError(
        f"{source} must be numbers of shape (N, L), (N, H, W) or (N, D, H, W), with an optional channel "
        f"axis; got shape {shape}"
    )


def has_stored_roles(schema: DataSchema) -> bool:
    """Return whether `schema` comes from a stored run or from training data that was already read."""
    return schema.axes is not None or schema.layout is not None or schema.version == 1


def store_axes(schema: DataSchema, axes: str, shape: Shape) -> DataSchema:
    """Log the layout of the training data, and return `schema` with it. A stored schema is not changed."""
    if has_stored_roles(schema):
        return schema
    roles = ", ".join(f"{_ROLE_NAMES[axis]} {size}" for axis, size in zip(axes, shape, strict=True))
    _log.info("array axes: %s%s", roles, "" if "C" in axes else "; no channel axis")
    return schema.model_copy(update={"axes": axes})


def move_channels_first(batch: Array, axes: str) -> Array:
    return np.moveaxis(batch, axes.index("C"), 1) if "C" in axes else batch[:, None]


def match_input_axes(source: str, shape: Shape, in_shape: Shape, axes: str | None, may_resize: bool) -> str:
    """Return the layout in which an array of `shape` is input of `in_shape`; without N for a single sample.

    The training layout `axes` takes precedence. A last axis of 1, 3 or 4 channels is always accepted, and
    channels first if the run stored no layout.
    """
    channel_count, size = in_shape[0], in_shape[1:]
    spatial_axes = SPATIAL_AXES[len(size)]
    layouts = [axes] if axes else []
    if channel_count == 1:
        layouts.append(f"N{spatial_axes}")
    if channel_count in _CHANNEL_COUNTS:
        layouts.append(f"N{spatial_axes}C")
    if not axes:
        layouts.append(f"NC{spatial_axes}")

    sizes = {}
    for layout in (name for batch_layout in layouts for name in (batch_layout, batch_layout[1:])):
        lengths = dict(zip(layout, shape, strict=False))
        if len(layout) == len(shape) and lengths.get("C", 1) == channel_count:
            sizes[layout] = tuple(lengths.get(axis, 0) for axis in spatial_axes)
    matches = [layout for layout in sizes if sizes[layout] == size]
    if may_resize:
        matches += [layout for layout in sizes if min(sizes[layout]) > max(_CHANNEL_COUNTS)]
    if matches:
        return matches[0]
    expected = dict(zip(f"C{spatial_axes}", in_shape, strict=True))
    expected_shape = ", ".join(str(expected.get(axis, axis)) for axis in layouts[0])
    raise UsageError(
        f"{source} has shape {shape}, but the run takes ({expected_shape}), or one such sample; the axes are "
        f"{', '.join(_ROLE_NAMES[axis] for axis in layouts[0])}"
    )
