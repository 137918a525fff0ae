"""Reads the stored sample values of images that Pillow's modes truncate, wrap or rescale."""

import re
import sys
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import ExifTags

from frugalconv.data.formats.image_files import open_image
from frugalconv.data.lazy_array import Array
from frugalconv.errors import UsageError

# "integer" has 16 or 32 bits, or a sign. Its files do not declare how many of the bits are used.
SampleType = Literal["uint8", "uint12", "integer", "float"]

_MAX_UINT16 = 65535
_SIGNED_SAMPLE_FORMAT, _SEPARATE_PLANES = 2, 2  # Values of TIFF tags.


def get_raw_mode(image: Any) -> str:
    """Return Pillow's name for the stored pixel layout, such as "RGB;16B". `image` must not be loaded."""
    arguments = image.tile[0].args if image.tile else None
    raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
    return raw_mode if isinstance(raw_mode, str) else image.mode


def _get_tiff_tag(image: Any, tag: int) -> Any:
    value = image.tag_v2.get(tag) if image.format == "TIFF" else None
    return value[0] if isinstance(value, tuple) else value


def _is_signed(image: Any) -> bool:
    return bool(_get_tiff_tag(image, ExifTags.Base.SampleFormat) == _SIGNED_SAMPLE_FORMAT)


def is_white_zero(image: Any) -> bool:
    return bool(_get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0)


def _get_netpbm_max_value(image: Any) -> int | None:
    """Return the declared maximum of a PGM or PPM file, if Pillow rescales its values by that."""
    is_rescaled = image.format == "PPM" and image.mode != "1" and image.tile[0].codec_name != "raw"
    return image.tile[0].args[1] if is_rescaled else None


def get_max_gray_value(image: Any) -> int:
    """Return the stored value that Pillow scales to 255, in an image of mode "1" or "L"."""
    if image.mode == "1":
        return 1
    return _get_netpbm_max_value(image) or {"L;2": 3, "L;4": 15}.get(get_raw_mode(image)[:3], 255)


def get_sample_type(image: Any) -> SampleType:
    if image.format == "JPEG":
        return "uint8"
    if image.mode == "F":
        return "float"
    if (raw_mode := get_raw_mode(image)) == "I;12":
        return "uint12"
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and image.tile[0].args[1] > 255:
        return "integer"
    has_16_bit_samples = image.format in ("PNG", "TIFF") and ";16" in raw_mode
    return "integer" if image.mode[0] == "I" or has_16_bit_samples or _is_signed(image) else "uint8"


def read_stored_samples(path: str | Path, image: Any) -> tuple[Array, Array | None]:
    """Decode an unloaded `image` whose sample type is not "uint8".

    Returns:
        The gray or RGB values, of shape (H, W, 1 or 3), and any alpha values, of shape (H, W).
    """
    raw_mode = get_raw_mode(image)
    if len(image.getbands()) == 1:
        values = np.asarray(image)
        if image.mode == "L":
            values = values.view(np.int8)
        elif image.mode == "I" and not _is_signed(image):
            values = values.view(np.uint32)
        return values[..., None], None
    if raw_mode == "LA;16B":  # Its four bytes per pixel fit in Pillow's RGBA.
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        values = np.asarray(image).view(">u2")
        return values[..., :1], values[..., 1]

    is_planar = _get_tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    if is_planar and image.tile[0].codec_name == "libtiff":  # That decoder ignores the raw mode.
        raise UsageError(
            f"{path} is a compressed 16-bit TIFF with separate color planes, whose low bytes cannot be read: "
            "save it uncompressed, with interleaved channels, or as PNG"
        )
    values = _read_sample_bytes(path, is_low_byte=False).astype(np.uint16)
    values <<= 8
    values |= _read_sample_bytes(path, is_low_byte=True)
    if image.mode == "RGB":
        return values, None
    color, fourth_channel = values[..., :3], values[..., 3]
    if image.mode == "CMYK":
        return (_MAX_UINT16 - color) * (1 - fourth_channel[..., None] / np.float32(_MAX_UINT16)), None
    if raw_mode.startswith("RGBa"):  # Premultiplied alpha.
        return color * (np.float32(_MAX_UINT16) / fourth_channel[..., None].clip(1)), fourth_channel
    return color, fourth_channel


def _read_sample_bytes(path: str | Path, is_low_byte: bool) -> Array:
    """Pillow keeps the high byte of a 16-bit color sample, so the opposite byte order yields the low byte."""

    def replace_byte_order(match: re.Match[str]) -> str:
        is_little_endian = match[1] == "L" or (match[1] == "N" and sys.byteorder == "little")
        return ";16L" if is_little_endian != is_low_byte else ";16B"

    def replace_raw_mode(tile: Any) -> Any:
        if tile.codec_name == "ppm":
            tile = tile._replace(codec_name="raw", args="RGB;16B")
        raw_mode, *options = (tile.args,) if isinstance(tile.args, str) else tile.args
        raw_mode = re.sub(";16([BLN])", replace_byte_order, raw_mode.replace("RGBa", "RGBA"))
        return tile._replace(args=(raw_mode, *options))

    with open_image(path) as image:
        image.tile = list(map(replace_raw_mode, image.tile))
        return np.asarray(image)
