"""Image file decoding."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from frugalconv.data.formats import bit_depth
from frugalconv.data.formats.bit_depth import SampleType
from frugalconv.data.formats.image_files import (
    DECODING_BUDGET,
    apply_orientation,
    open_image,
    read_orientation,
    read_pending_orientation,
    swaps_axes,
)
from frugalconv.data.lazy_array import Array
from frugalconv.errors import UsageError

# The value of white for each sample type of over 8 bits in the training files. None in runs that measured
# none: those of arrays, and those of formats 1 to 3. They read files as Pillow's modes present them.
WhiteLevels = Mapping[str, float] | None

JPEG_SUFFIXES = {".jfif", ".jpeg", ".jpg"}
SUFFIXES = JPEG_SUFFIXES | {".avif", ".bmp", ".gif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
NOMINAL_WHITE_LEVELS = {"uint8": 255.0, "uint12": 4095.0, "integer": 65535.0, "float": 1.0}

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_DTYPES_BY_FULL_SCALE = {255: np.uint8, 65535: np.uint16}
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # Those of Pillow's mode "L".
_MAX_14_BIT_VALUE = 2**14 - 1
_MAX_MAGNITUDE = 2.0**32  # A larger float marks missing data.
_MAX_FLOAT_OVERSHOOT = 100  # Relative to the white level. A file beyond it has another unit, such as 0-255.
_BYTES_PER_PIXEL, _BYTES_PER_HIGH_DEPTH_SAMPLE = 12, 12  # Estimated peaks, with intermediate copies.


class ImageHeader(NamedTuple):
    height: int  # Height and width are those after `orientation` is applied.
    width: int
    is_color: bool
    sample_type: SampleType
    has_alpha: bool
    orientation: int


def read_header(path: str | Path, by_mode: bool = False) -> ImageHeader:
    """Read no pixels. With `by_mode`, only Pillow's mode determines `is_color` and `sample_type`."""
    with open_image(path) as image:
        is_color = Image.getmodebase(image.mode) != "L" and (by_mode or not _is_stored_as_gray(image))
        sample_type, has_alpha = _get_sample_type(image, by_mode), image.has_transparency_data
        orientation = read_orientation(image)
        is_swapped = swaps_axes(orientation) and swaps_axes(read_pending_orientation(image))
        height, width = image.size if is_swapped else image.size[::-1]
        return ImageHeader(height, width, is_color, sample_type, has_alpha, orientation)


def _get_sample_type(image: Any, by_mode: bool) -> SampleType:
    if not by_mode:
        return bit_depth.get_sample_type(image)
    return "float" if image.mode == "F" else "integer" if image.mode[0] == "I" else "uint8"


def _is_stored_as_gray(image: Any) -> bool:
    if image.mode not in ("P", "PA") or image.palette is None:
        return bit_depth.get_raw_mode(image) == "LA;16B"
    raw_mode, content = image.palette.getdata()
    probe = Image.new("P", (1, 1))  # `image.getpalette()` would decode the pixels.
    probe.putpalette(content, raw_mode)
    palette = probe.getpalette() or []
    return palette[0::3] == palette[1::3] == palette[2::3]


def _estimate_peak_bytes(image: Any, sample_type: SampleType) -> int:
    high_depth_bytes = 0 if sample_type == "uint8" else _BYTES_PER_HIGH_DEPTH_SAMPLE * len(image.getbands())
    return image.width * image.height * max(_BYTES_PER_PIXEL, high_depth_bytes)


def read_max_magnitude(path: str | Path) -> float:
    """Return the largest absolute sample value of a file whose sample type is not "uint8"."""
    with open_image(path) as image, DECODING_BUDGET.reserve_bytes(_estimate_peak_bytes(image, "integer")):
        return max(map(abs, _compute_finite_range(path, bit_depth.read_stored_samples(path, image)[0])))


def _compute_finite_range(path: str | Path, values: Array) -> tuple[float, float]:
    min_value, max_value = float(values.min()), float(values.max())
    if not -_MAX_MAGNITUDE <= min_value <= max_value <= _MAX_MAGNITUDE:
        raise UsageError(
            f"{path} has values from {min_value:g} to {max_value:g}: replace NaN, infinite and no-data values"
        )
    return min_value, max_value


def compute_center_crop(
    source_size: tuple[int, ...], size: tuple[int, ...], crop_fraction: float | None
) -> tuple[list[int], list[slice]]:
    """Return the size to resize to, and the window of `size` to crop from the result, rounded as in timm."""
    if crop_fraction is None:
        return list(size), [slice(None)] * len(size)
    scale = max(
        Fraction(int(side / crop_fraction), source) for side, source in zip(size, source_size, strict=True)
    )
    resized_size = [int(source * scale) for source in source_size]
    starts = [round((resized - side) / 2) for resized, side in zip(resized_size, size, strict=True)]
    return resized_size, [slice(start, start + side) for start, side in zip(starts, size, strict=True)]


def read_image(
    path: str | Path,
    channels: int,
    size: tuple[int, ...] | None = None,
    full_scale: float = 255,
    crop_fraction: float | None = None,
    interpolation: str = "bilinear",
    white_levels: WhiteLevels = None,
) -> Array:
    """Return pixels of shape (channels, H, W), in which white is `full_scale`.

    Unless `channels` is 4, alpha is composited over white. If `white_levels` has entries, the result is
    float32, and values above a white level are kept.
    """
    if channels not in _MODES_BY_CHANNEL_COUNT:
        raise UsageError(f"{path} is an image, which has 1, 3 or 4 channels, but the run takes {channels}")

    def resample_pixels(layer: Image.Image, orientation: int) -> Array:
        layer, window = apply_orientation(layer, orientation), [slice(None)]
        if size:
            (height, width), window = compute_center_crop(layer.size[::-1], size, crop_fraction)
            layer = layer.resize((width, height), Image.Resampling[interpolation.upper()])
        return np.atleast_3d(np.asarray(layer)[*window]).transpose(2, 0, 1)

    with open_image(path) as image:
        if size:  # A JPEG decodes several times faster at a reduced size.
            image.draft(None, (2 * max(size),) * 2)
        sample_type = _get_sample_type(image, by_mode=white_levels is None and full_scale == 255)
        white_level = (white_levels or {}).get(sample_type, NOMINAL_WHITE_LEVELS[sample_type])
        with DECODING_BUDGET.reserve_bytes(_estimate_peak_bytes(image, sample_type)):
            if sample_type == "uint8":
                image.load()
                pixels = resample_pixels(
                    _convert_mode(path, image, channels), read_pending_orientation(image)
                )
            else:
                values, alpha = bit_depth.read_stored_samples(path, image)
                min_value, max_value = _compute_finite_range(path, values)
                _check_value_range(path, min_value, max_value, sample_type, white_levels, full_scale)
                is_inverted = white_levels is not None and bit_depth.is_white_zero(image)
                orientation = read_pending_orientation(image)
                image.close()  # Free Pillow's copy of the pixels.
                planes = _convert_channels(values, alpha, channels, white_level, is_inverted)
                pixels = np.concatenate(
                    [resample_pixels(Image.fromarray(plane), orientation) for plane in planes]
                )
                # Bicubic interpolation overshoots, and an integer dtype would wrap around.
                pixels = pixels.clip(min(0, min_value, white_level - max_value), max(white_level, max_value))
                del values, alpha, planes
    if len(pixels) < channels:
        pixels = np.concatenate([pixels] * 3 + [np.full_like(pixels, white_level)])[:channels]
    dtype = np.float32 if white_levels else _DTYPES_BY_FULL_SCALE.get(int(full_scale), np.float32)
    if white_level != full_scale or pixels.dtype != dtype:
        pixels = pixels * np.float32(full_scale / white_level)
        pixels = pixels if dtype == np.float32 else pixels.round()
    return pixels.astype(dtype, order="C")


def _convert_mode(path: str | Path, image: Image.Image, channels: int) -> Image.Image:
    if image.mode in ("La", "LAB"):  # Pillow converts each of these to few other modes.
        image = image.convert("LA" if image.mode == "La" else "RGB")
    if image.has_transparency_data and channels != 4:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
        if image.getcolors(1) == [(image.width * image.height, (255,) * 4)] and not layer.getcolors(1):
            raise UsageError(
                f"{path} is blank when composited over white, since its content is white or transparent: "
                "save it with an opaque background"
            )
    mode = _MODES_BY_CHANNEL_COUNT[channels]
    return image if image.mode == mode else image.convert(mode)


def _check_value_range(
    path: str | Path,
    min_value: float,
    max_value: float,
    sample_type: SampleType,
    white_levels: WhiteLevels,
    full_scale: float,
) -> None:
    """Reject a file whose white level is unknown, or is clearly not that of the training files."""
    if white_levels and sample_type in white_levels:
        white_level = white_levels[sample_type]
        is_valid = sample_type != "float" or max(max_value, -min_value) <= _MAX_FLOAT_OVERSHOOT * white_level
    else:
        white_level = NOMINAL_WHITE_LEVELS[sample_type]
        may_have_fewer_bits = sample_type == "integer" and 0 < max_value <= _MAX_14_BIT_VALUE
        is_valid = 0 <= min_value <= max_value <= white_level
        is_valid &= not may_have_fewer_bits or full_scale == white_level
    if not is_valid:
        raise UsageError(
            f"{path} has {sample_type} values from {min_value:g} to {max_value:g}, but the run expects such "
            f"files to span 0 to {white_level:g}: save it with the bit depth and range of the training images"
        )


def _convert_channels(
    values: Array, alpha: Array | None, channels: int, white_level: float, is_inverted: bool
) -> list[Array]:
    """Return float32 planes for `channels`. Gray without alpha stays one plane."""
    if channels == 1 and values.shape[2] == 3:
        values = values @ _LUMA_WEIGHTS
    planes = [values[..., index].astype(np.float32) for index in range(values.shape[2])]
    if is_inverted:
        planes = [white_level - plane for plane in planes]
    if alpha is None:
        return [*planes, np.full_like(planes[0], white_level)] if len(planes) == 3 < channels else planes
    # The alpha of 12-bit data is either 12-bit or 16-bit.
    opacity = alpha / np.float32(
        white_level if alpha.max() <= white_level else NOMINAL_WHITE_LEVELS["integer"]
    )
    if channels == 4:
        return [*(planes * 3)[:3], opacity * white_level]
    return [white_level + opacity * (plane - white_level) for plane in planes]
