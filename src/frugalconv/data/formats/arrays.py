"""Validation, channel order and value scale of stored sample arrays."""

import math

import numpy as np

from frugalconv.data.formats.axes import move_channels_first
from frugalconv.data.lazy_array import Samples, iterate_chunks, map_samples
from frugalconv.errors import UsageError

FULL_SCALES = {"uint8": 255.0, "int8": 128.0, "uint16": 65535.0, "int16": 32768.0}
MAX_SAMPLE_VALUES = 2**28

# The factor by which the typical samples of two splits may differ, by whether their full scales are equal.
_MAX_MAGNITUDE_RATIOS = {True: 100, False: 8}


def check_sample_array(samples: Samples, source: str) -> None:
    shape = samples.shape
    if samples.dtype.kind not in "buif" or not shape or 0 in shape:
        raise UsageError(
            f"{source} must be numbers of shape (N, L), (N, H, W) or (N, D, H, W), with an optional channel "
            f"axis; got {samples.dtype} of shape {shape}"
        )
    if math.prod(shape[1:]) > MAX_SAMPLE_VALUES:
        raise UsageError(f"{source} of shape {shape} exceed the limit of {MAX_SAMPLE_VALUES:,} values each")


def to_channels_first(samples: Samples, axes: str, source: str) -> Samples:
    """Return `samples`, which have the layout `axes`, as (N, C, *size). Their values must be finite."""
    dtype = samples.dtype.newbyteorder("=") if samples.dtype.name in FULL_SCALES else np.dtype(np.float32)
    converted = map_samples(
        samples, lambda batch: np.require(move_channels_first(batch, axes), dtype, ["C", "W"])
    )
    if dtype.kind == "f":
        start = 0
        for chunk in iterate_chunks(converted):
            if not (is_finite := np.isfinite(chunk).reshape(len(chunk), -1).all(1)).all():
                raise UsageError(f"{source} have NaN or infinite values in row {start + is_finite.argmin()}")
            start += len(chunk)
    return converted


def compute_value_range(samples: Samples) -> tuple[float, float]:
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in iterate_chunks(samples)], float)
    return extremes.min().item(), extremes.max().item()


def infer_full_scale(source: str, samples: dict[str, Samples]) -> float:
    """Return the divisor that maps the training samples to [0, 1], or to [-1, 1] if they are signed.

    Without a training split, the first split decides. The others never affect the result, but raise
    `UsageError` if they are plainly on another scale.
    """
    reference_name = "train" if "train" in samples else next(iter(samples))
    reference = samples[reference_name]
    full_scale = _infer_split_scale(reference)
    others = {name: array for name, array in samples.items() if name != reference_name}
    reference_peaks = _compute_typical_peaks(reference) if others else None
    for name, array in others.items():
        has_equal_scale, peaks = _infer_split_scale(array) == full_scale, _compute_typical_peaks(array)
        has_other_bit_depth = len({array.dtype.name, reference.dtype.name} & FULL_SCALES.keys()) == 2
        is_disjoint = False
        if peaks and reference_peaks:
            ratio = max(peaks[0] / reference_peaks[1], reference_peaks[0] / peaks[1])
            is_disjoint = ratio > _MAX_MAGNITUDE_RATIOS[has_equal_scale]
        if is_disjoint or (has_other_bit_depth and not has_equal_scale):
            raise UsageError(
                f"{source}: all splits must have the same full scale; got {_describe_values(reference)} in "
                f"{reference_name} but {_describe_values(array)} in {name}. Save them with the same range"
            )
    return full_scale


def _infer_split_scale(samples: Samples) -> float:
    """8-bit pixels are often saved in a wider dtype, so integers from 0 to 255 have their full scale."""
    dtype_scale, max_value = FULL_SCALES.get(samples.dtype.name, 1.0), 0
    if samples.dtype == np.uint8:
        return dtype_scale
    for chunk in iterate_chunks(samples):
        max_value = max(max_value, chunk.max())
        if chunk.min() < 0 or max_value > 255 or (chunk != chunk.astype(np.uint8)).any():
            return dtype_scale
    return 255.0 if max_value > 1 else dtype_scale


def _compute_typical_peaks(samples: Samples) -> list[float]:
    """Return the first and last deciles of the samples' largest absolute values; [] if all are zero."""
    rows = (chunk.reshape(len(chunk), -1) for chunk in iterate_chunks(samples))
    peaks = np.concatenate([np.maximum(row.max(1), -row.min(1).astype(float)) for row in rows])
    return np.quantile(peaks[peaks > 0], [0.1, 0.9]).tolist() if peaks.any() else []


def _describe_values(samples: Samples) -> str:
    min_value, max_value = compute_value_range(samples)
    return f"{samples.dtype} from {min_value:g} to {max_value:g}"
