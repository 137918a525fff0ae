"""Infers the size, channel count and value scale of images from the training files."""

import logging
import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from frugalconv.data.formats import images, masks
from frugalconv.data.lazy_array import Array, Samples, decode_files, map_in_threads
from frugalconv.data.manifest import Split
from frugalconv.data.mask_labels import check_training_labels, list_path_pairs
from frugalconv.data.splits import DatasetSplits

_MAX_HEADER_COUNT = 20_000  # The number of file headers from which defaults are inferred.
_MAX_MEASURED_FILE_COUNT = 1_000  # The number of files that are decoded to measure a white level.
_MAX_DEFAULT_SIDE = {"classify": 224, "segment": 512}
_MIN_UNIT_RANGE_MAGNITUDE = 1 / 16  # Floats that stay below it do not use the range from 0 to 1.

_log = logging.getLogger("frugalconv")


class ImageSpec(NamedTuple):
    channels: int
    size: int | Sequence[int]
    full_scale: float
    white_levels: images.WhiteLevels


def infer_image_spec(dataset: DatasetSplits, size: int | Sequence[int] | None) -> ImageSpec:
    """Read only the training split. `size` is the user's, or None for the median size."""
    train, is_old_run = dataset.splits["train"], dataset.schema.version == 1
    paths = _select_evenly(train.samples, _MAX_HEADER_COUNT)
    headers = list(map_in_threads(partial(images.read_header, by_mode=is_old_run), paths))
    sample_types = np.array([header.sample_type for header in headers])
    if is_old_run:
        white_levels, full_scale = None, 255.0 if (sample_types == "uint8").all() else 65535.0
    else:
        white_levels = {
            name: _measure_white_level(name, paths[sample_types == name])
            for name in np.unique(sample_types).tolist()
        }
        full_scale = max(white_levels.values())
        white_levels.pop("uint8", None)
    if dataset.task == "segment" and not is_old_run and dataset.classes == dataset.labels:
        settings = dataset.settings  # A public dataset's named classes do not come from its masks.
        encoding = masks.MaskEncoding(dataset.labels, settings["ignore_label"], settings["mask_palette"])
        check_training_labels(train, encoding)
    channels = 3 if any(header.is_color for header in headers) else 1
    return ImageSpec(channels, size or _choose_size(headers, dataset.task), full_scale, white_levels)


def read_masks(
    dataset: DatasetSplits, split: Split, size: tuple[int, ...], encoding: masks.MaskEncoding
) -> Samples:
    orientation = "displayed" if dataset.schema.version == 1 else dataset.schema.mask_orientation
    read_mask = partial(masks.read_mask, size=size, encoding=encoding, orientation=orientation)
    return decode_files(list_path_pairs(split), read_mask)


def _select_evenly(paths: Samples, max_count: int) -> Array:
    return paths[np.arange(0, len(paths), math.ceil(len(paths) / max_count))]


def _choose_size(headers: list[images.ImageHeader], task: str) -> list[int]:
    median_size = [statistics.median_low(header[:2][axis] for header in headers) for axis in (0, 1)]
    size = [max(1, round(side * min(1, _MAX_DEFAULT_SIDE[task] / max(median_size)))) for side in median_size]
    if any([header.height, header.width] != size for header in headers):
        _log.info("images are resized to height %d and width %d (setting: size)", *size)
    return size


def _measure_white_level(sample_type: str, paths: Array) -> float:
    """Return the top of the smallest conventional range that holds the values, such as 4,095 for 12 bits."""
    if sample_type not in ("integer", "float"):
        return images.NOMINAL_WHITE_LEVELS[sample_type]
    magnitude = max(
        map_in_threads(images.read_max_magnitude, _select_evenly(paths, _MAX_MEASURED_FILE_COUNT))
    )
    if sample_type == "integer" or magnitude >= 2:
        min_bit_count = 8 if sample_type == "integer" else 1
        white_level = 2.0 ** max(min_bit_count, math.ceil(magnitude).bit_length()) - 1
    elif 0 < magnitude < _MIN_UNIT_RANGE_MAGNITUDE:
        white_level = 2.0 ** math.ceil(math.log2(magnitude))
    else:
        white_level = 1.0
    _log.info(
        "%s images reach %g in training, so their full scale is %g", sample_type, magnitude, white_level
    )
    return white_level
