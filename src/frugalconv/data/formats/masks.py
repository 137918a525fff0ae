"""Segmentation mask decoding and encoding."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from frugalconv.data.formats import bit_depth, images
from frugalconv.data.formats.image_files import (
    DECODING_BUDGET,
    apply_orientation,
    open_image,
    read_pending_orientation,
    swaps_axes,
)
from frugalconv.data.lazy_array import Array
from frugalconv.data.paths import get_suffix
from frugalconv.errors import UsageError

IGNORE_INDEX = 255  # The class index of ignored pixels, and therefore also the maximum number of classes.
_MAX_VALUE_COUNT = IGNORE_INDEX + 1
_BYTES_PER_PIXEL = 8  # The estimated peak for each channel, with intermediate copies.

# The color that the training masks display for each integer label, where they store an index.
# None in runs of formats 1 to 3, which did not record it.
MaskPalette = Mapping[str, str] | None
# Whether a mask without an orientation tag is aligned with its image as displayed, or as stored.
MaskOrientation = Literal["displayed", "stored"]


class MaskValue(NamedTuple):
    integer: int | None  # The stored gray value or palette index; None for any other color.
    color: str  # As displayed: "#rrggbb"; empty in a gray mask of more than 8 bits.
    # "scaled" is gray that is displayed as another level: it has under 8 bits, or is WhiteIsZero.
    storage: Literal["direct", "scaled", "palette"] = "direct"
    has_unique_color: bool = True  # Whether no other entry of the file's palette has `color`.

    @property
    def gray_level(self) -> int | None:
        if not self.color:
            return self.integer
        return int(self.color[1:3], 16) if self.color[1:] == self.color[1:3] * 3 else None

    def discard_scaling(self) -> "MaskValue":
        """Return the value as runs of formats 1 to 3 read it."""
        return MaskValue(self.gray_level, self.color) if self.storage == "scaled" else self


def format_gray_color(level: int) -> str:
    return f"#{level * 0x010101:06x}"


class MaskEncoding(NamedTuple):
    """How a run maps mask values to classes. Labels are all integers or all colors."""

    labels: list[str]
    ignore_label: str  # Several are separated by commas.
    palette: MaskPalette

    def match_labels(self, path: str | Path, values: Collection[MaskValue]) -> list[str]:
        """Return the label of each of a mask's `values`, by integer or by color, whichever fits."""
        known_labels, palette = {*self.labels, *self.ignore_label.split(",")}, self.palette or {}
        if self.labels[0].startswith("#"):
            candidates = [[value.color or str(value.integer) for value in values]]
        elif self.palette is None:
            candidates = [[_format_integer(value.discard_scaling()) for value in values]]
        else:
            by_integer = list(map(_format_integer, values))
            stored_colors = [palette.get(label) for label in by_integer]
            if stored_colors == [value.color for value in values]:
                return by_integer
            contradicts_palette = any(
                value.storage != "direct" and color not in (None, value.color)
                for value, color in zip(values, stored_colors, strict=True)
            )
            by_color = [self._match_color(value) for value in values]
            candidates = [by_color] if contradicts_palette else [by_integer, by_color]
        matches = [labels for labels in candidates if known_labels.issuperset(labels)]
        if not matches:
            raise UsageError(
                f"{path} has the class {min(set(candidates[0]) - known_labels)}, which no training mask "
                "contains: save it with the values and palette of the training masks, add training samples "
                "of that class, or set ignore_label"
            )
        if matches[0] != matches[-1]:
            raise UsageError(
                f"{path} has the classes {', '.join(matches[0])} by its stored values, but "
                f"{', '.join(matches[-1])} by its colors: save it in the format of the training masks"
            )
        return matches[0]

    def _match_color(self, value: MaskValue) -> str:
        """Return the label that is displayed as `value.color`, or else a string that is not a label."""
        palette = self.palette or {}
        labels = [label for label, color in palette.items() if color == value.color]
        if not labels and value.gray_level is not None and str(value.gray_level) not in palette:
            return str(value.gray_level)
        return labels[0] if len(labels) == 1 else value.color


def _format_integer(value: MaskValue) -> str:
    return value.color if value.integer is None else str(value.integer)


class MaskSummary(NamedTuple):
    values: list[MaskValue]
    # The orientations that fit the mask's size; empty if the image's orientation tag does not affect it.
    orientations: list[MaskOrientation]


def read_mask_summary(image_path: str, path: str) -> MaskSummary:
    """Validate the mask at `path` against its image, and return its unique pixel values."""
    with _open_mask(path) as (_, values_by_code):
        values = list(values_by_code.values())
    return MaskSummary(values, _list_orientations(image_path, images.read_header(image_path), path))


def _list_orientations(image_path: str, header: images.ImageHeader, path: str) -> list[MaskOrientation]:
    mask_header = images.read_header(path)
    size, mask_size = header[:2], mask_header[:2]
    sizes: dict[MaskOrientation, tuple[int, int]] = {"displayed": size}
    if header.orientation != 1 and mask_header.orientation == 1:
        sizes["stored"] = size[::-1] if swaps_axes(header.orientation) else size
    if mask_size not in sizes.values():
        raise UsageError(
            f"{path} is {mask_header.width}x{mask_header.height}, but its image {image_path} is "
            f"{header.width}x{header.height}"
        )
    return [name for name in sizes if sizes[name] == mask_size] if len(sizes) > 1 else []


def choose_orientation(
    image_path: str, path: str, orientations: list[MaskOrientation], default: MaskOrientation | None
) -> MaskOrientation:
    if len(orientations) < 2:
        return orientations[0] if orientations else "displayed"
    if default is None:
        raise UsageError(
            f"{image_path} is rotated or mirrored by its EXIF orientation, but its mask {path} has no such "
            "tag: set mask_orientation=displayed if the masks were drawn on the upright images, or "
            "mask_orientation=stored if on the stored pixels"
        )
    return default


@contextmanager
def _open_mask(path: str) -> Iterator[tuple[Image.Image, dict[int, MaskValue]]]:
    """Yield the oriented mask, and the value of each code that `_get_pixel_codes` returns for it."""
    if get_suffix(path) in images.JPEG_SUFFIXES:
        raise UsageError(f"{path} is a JPEG, whose lossy compression changes class values: save masks as PNG")
    with open_image(path) as image:
        sample_count = image.width * image.height * len(image.getbands())
        with DECODING_BUDGET.reserve_bytes(_BYTES_PER_PIXEL * sample_count):
            if bit_depth.get_sample_type(image) != "uint8":
                mask, values_by_code = _decode_high_depth_mask(path, image)
            elif image.mode in ("1", "L", "P"):
                mask, values_by_code = _decode_indexed_mask(image)
            else:
                mask, values_by_code = _decode_color_mask(path, image)
            yield apply_orientation(mask, read_pending_orientation(image)), values_by_code


def _decode_indexed_mask(image: Any) -> tuple[Image.Image, dict[int, MaskValue]]:
    values_by_code = {}
    if image.mode == "P":
        palette = bytes(image.getpalette() or []).ljust(3 * 256, b"\0")
        colors = [palette[start : start + 3] for start in range(0, len(palette), 3)]
        for _, index in image.getcolors():
            is_unique = colors.count(colors[index]) == 1
            values_by_code[index] = MaskValue(index, f"#{colors[index].hex()}", "palette", is_unique)
        return image, values_by_code
    max_value, is_inverted = bit_depth.get_max_gray_value(image), bit_depth.is_white_zero(image)
    mask = image.convert("L") if image.mode == "1" else image
    for _, level in mask.getcolors():
        integer = round((255 - level if is_inverted else level) * max_value / 255)
        is_scaled = is_inverted or max_value != 255
        values_by_code[level] = MaskValue(
            integer, format_gray_color(level), "scaled" if is_scaled else "direct"
        )
    return mask, values_by_code


def _decode_color_mask(path: str, image: Image.Image) -> tuple[Image.Image, dict[int, MaskValue]]:
    mask = image if image.mode == "RGB" else image.convert("RGB")
    counts: Any = mask.getcolors(_MAX_VALUE_COUNT)
    if counts is None:
        raise _build_blurred_edges_error(path)
    if image.mode[-1] == "A":
        pixels: Any = image.convert("RGBA").getcolors(256 * _MAX_VALUE_COUNT)
        visible, hidden = (
            {pixel[:3] for _, pixel in pixels if bool(pixel[3]) == flag} for flag in (True, False)
        )
        if visible & hidden or len(counts) == 1 < len(pixels):
            raise UsageError(
                f"{path} has its mask in the alpha channel, where pixels of one color differ: save it as a "
                "grayscale image"
            )
    codes = [red << 16 | green << 8 | blue for _, (red, green, blue) in counts]
    values = (MaskValue(None, f"#{code:06x}") for code in codes)
    return mask, {
        code: MaskValue(value.gray_level, value.color) for code, value in zip(codes, values, strict=True)
    }


def _decode_high_depth_mask(path: str, image: Any) -> tuple[Image.Image, dict[int, MaskValue]]:
    values, alpha = bit_depth.read_stored_samples(path, image)
    if len(image.getbands()) > 1:
        low_bytes = values % 256
        if ((low_bytes == 0) | (low_bytes == values // 256)).all():  # 8-bit colors, widened to 16 bits.
            return _decode_color_mask(path, _build_8_bit_image(values, alpha))
        if (values != values[..., :1]).any() or (alpha is not None and np.ptp(alpha)):
            raise UsageError(
                f"{path} has 16-bit colors or alpha: save it with 8 bits, or as a grayscale image"
            )
    unique_values = np.unique(values[..., 0])
    if not (np.isfinite(unique_values).all() and (unique_values % 1 == 0).all()):
        raise UsageError(f"{path} has values that are not integers: save each class as one integer")
    if len(unique_values) > _MAX_VALUE_COUNT:
        raise _build_blurred_edges_error(path)
    # Pillow's nearest-neighbor resizing breaks ties differently for 16 bits, which stored runs depend on.
    dtype = np.uint16 if image.mode.startswith("I;16") else np.uint8
    codes = np.searchsorted(unique_values, values[..., 0]).astype(dtype)
    return Image.fromarray(codes), {
        code: MaskValue(int(value), "") for code, value in enumerate(unique_values)
    }


def _build_8_bit_image(values: Array, alpha: Array | None) -> Image.Image:
    channels = values if alpha is None else np.dstack([values, alpha])
    return Image.fromarray((channels // 256).astype(np.uint8))


def _build_blurred_edges_error(path: str) -> UsageError:
    return UsageError(
        f"{path} has over {_MAX_VALUE_COUNT} unique values, which indicates blurred edges: save each class "
        f"as one value, for up to {IGNORE_INDEX} classes"
    )


def _get_pixel_codes(mask: Image.Image) -> Array:
    if mask.mode != "RGB":
        return np.asarray(mask)
    red, green, blue = (np.asarray(band, np.int32) for band in mask.split())
    return red << 16 | green << 8 | blue


def read_mask(
    paths: Any, size: tuple[int, ...], encoding: MaskEncoding, orientation: MaskOrientation | None
) -> Array:
    """Return each pixel's index in `encoding.labels`, or `IGNORE_INDEX`, with shape (1, *size).

    Args:
        paths: The path of the image, and that of its mask.
        size: The height and width to resize to.
        encoding: The run's labels.
        orientation: Applies if the mask's size fits the image both as displayed and as stored.
    """
    image_path, path = paths
    header, image_orientation = images.read_header(image_path), 1
    if header.orientation != 1:
        orientations = _list_orientations(image_path, header, path)
        if choose_orientation(image_path, path, orientations, orientation) == "stored":
            image_orientation = header.orientation
    with _open_mask(path) as (mask, values_by_code):
        mask = apply_orientation(mask, image_orientation).resize((size[1], size[0]), Image.Resampling.NEAREST)
        pixel_codes = _get_pixel_codes(mask)
    codes = sorted(values_by_code)
    labels = encoding.match_labels(path, [values_by_code[code] for code in codes])
    class_indices = [
        encoding.labels.index(label) if label in encoding.labels else IGNORE_INDEX for label in labels
    ]
    return np.array(class_indices, np.uint8)[np.searchsorted(codes, pixel_codes)][None]


def build_palette(labels: list[str]) -> Array:
    """Return RGB colors of shape (len(labels), 3): those of color masks, or else distinct ones."""
    from matplotlib import colormaps

    if labels[0].startswith("#"):
        return np.array([list(bytes.fromhex(label[1:])) for label in labels], np.uint8)
    if len(labels) == 2:
        return np.array([[0] * 3, [255] * 3], np.uint8)
    if len(labels) > 20:
        return colormaps["turbo"](np.arange(len(labels)) * 0.618034 % 1, bytes=True)[:, :3]
    saturated_first = np.r_[0:20:2, 1:20:2]
    return colormaps["tab20"](saturated_first[: len(labels)], bytes=True)[:, :3]


def encode_mask(class_indices: Array, labels: list[str], mask_palette: MaskPalette = None) -> Image.Image:
    """Return a palette image of `class_indices` with the pixel values or colors of the training masks."""
    values = np.arange(len(labels)) if labels[0].startswith("#") else np.array(labels, int)
    if not 0 <= values.min() <= values.max() <= 255:
        return Image.fromarray(values.astype(np.uint16)[class_indices])
    palette = np.zeros((256, 3), np.uint8)
    colors = [(mask_palette or {}).get(label, "") for label in labels]
    palette[values] = build_palette(colors if all(colors) else labels)
    image = Image.fromarray(values.astype(np.uint8)[class_indices])
    image.putpalette(palette.tobytes())
    return image
