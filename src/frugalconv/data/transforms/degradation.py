"""Super-resolution pairs by the standard degradation: MATLAB's luminance and bicubic resizing."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional as F

from frugalconv.data.formats import images
from frugalconv.data.lazy_array import (
    Array,
    LazyArray,
    Samples,
    concatenate_chunks,
    map_in_threads,
    map_samples,
)
from frugalconv.data.manifest import Split
from frugalconv.errors import UsageError

LUMA_RANGE = 219 / 255  # Black is 16, and white is 235.
SSIM_WINDOW = 11
_BT601_WEIGHTS = np.array([0.299, 0.587, 0.114])
_MAX_PATCH_COUNT = 2**20


def compute_luminance(pixels: Array) -> Array:
    """Convert RGB `pixels` of shape (3, H, W) to shape (1, H, W). Grayscale values are unchanged."""
    if len(pixels) == 1:
        return pixels.astype(float)
    red, green, blue = (
        weight * LUMA_RANGE * band for weight, band in zip(_BT601_WEIGHTS, pixels, strict=True)
    )
    return 16 + (red + green + blue)[None]


def upsample_bicubic(pixels: Array, scale: int) -> Array:
    return _resize_bicubic(pixels, 1, scale)


def _resize_bicubic(pixels: Array, down: int, up: int) -> Array:
    """Resize by `up / down`. torch's antialiased kernel equals MATLAB's, given symmetric padding."""
    padded = np.pad(pixels, [(0, 0), *[(2 * down,) * 2] * 2], "symmetric").astype(np.float32)
    size = [length // down * up for length in padded.shape[1:]]
    resized = F.interpolate(torch.from_numpy(padded)[None], size, mode="bicubic", antialias=True)[0]
    return resized[:, 2 * up : -2 * up, 2 * up : -2 * up].numpy()


def read_pair(path: str | Path, scale: int, white_levels: images.WhiteLevels = None) -> Array:
    """Return shape (2, H, W): the luminance downsampled and upsampled by `scale`, and the original."""
    height, width, is_color, *_ = images.read_header(path, by_mode=white_levels is None)
    if min(height, width) < (min_side := SSIM_WINDOW + 3 * scale):
        raise UsageError(f"{path} is {width}x{height}, but scale={scale} needs sides >= {min_side}")
    pixels = images.read_image(path, 3 if is_color else 1, white_levels=white_levels).clip(0, 255)
    pixels = pixels[:, : height - height % scale, : width - width % scale]
    target = np.floor(compute_luminance(pixels) + 0.5).astype(np.float32)
    return np.concatenate([upsample_bicubic(_resize_bicubic(target, scale, 1), scale), target])


def build_full_image_split(paths: Array, scale: int, white_levels: images.WhiteLevels) -> Split:
    """Return a split that must be read with a batch size of 1, since the image sizes differ."""
    for path in paths:
        read_pair(path, scale, white_levels)  # Report an invalid file before training starts.
    return _unzip_pairs(
        LazyArray(
            len(paths),
            lambda indices: np.stack([read_pair(path, scale, white_levels) for path in paths[indices]]),
        )
    )


def build_patch_split(paths: Array, scale: int, patch: int, white_levels: images.WhiteLevels) -> Split:
    """Extract patches that overlap by a third, or by less if there would be over `_MAX_PATCH_COUNT`."""
    area = sum(header.height * header.width for header in map_in_threads(images.read_header, paths))
    stride = max(math.ceil(2 * patch / 3), math.isqrt(area // _MAX_PATCH_COUNT))

    def extract_patches() -> Iterator[Array]:
        for path in paths:
            pair, shape = read_pair(path, scale, white_levels).astype(np.float16), (2, patch, patch)
            if min(pair.shape[1:]) < patch:
                raise UsageError(f"{path} is smaller than patch={patch}: remove it, or reduce patch")
            yield sliding_window_view(pair, shape)[0, ::stride, ::stride].reshape(-1, *shape)

    return _unzip_pairs(concatenate_chunks(extract_patches()))


def _unzip_pairs(pairs: Samples) -> Split:
    return Split(
        map_samples(pairs, lambda batch: batch[:, :1]), map_samples(pairs, lambda batch: batch[:, 1:])
    )
