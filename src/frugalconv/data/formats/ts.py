"""Decoding of .ts files, the time series format of the UEA and UCR archives, sktime and aeon."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frugalconv.data.lazy_array import (
    Array,
    LazyArray,
    Samples,
    check_array_size,
    concatenate_chunks,
    iterate_chunks,
)
from frugalconv.errors import UsageError

SUFFIX = ".ts"
MAX_FILE_BYTES = 8 * 2**30
MAX_LINE_CHARACTERS = 2**28

_MAX_DOWNSAMPLING_FACTOR = 2

_log = logging.getLogger("frugalconv")


class SeriesFile(NamedTuple):
    path: Path
    series: list[Array]  # Each is float32, of shape (C, L). Only L varies.
    labels: Array | None
    line_numbers: list[int]

    @property
    def lengths(self) -> Array:
        return np.array([values.shape[1] for values in self.series])


def read_series(path: Path, require_labels: bool) -> SeriesFile:
    lines = _iterate_lines(path)
    header = _read_header(path, lines)
    if header.get("timestamps", [""])[0].lower() == "true":
        raise UsageError(
            f"{path} has @timeStamps true, which is not supported: resample the series at a constant rate, "
            "and save them without timestamps"
        )
    has_labels, has_targets = (
        header.get(key, [""])[0].lower() == "true" for key in ("classlabel", "targetlabel")
    )
    if require_labels and not has_labels:
        cause = "regression targets (@targetLabel true)" if has_targets else "no @classLabel true"
        raise UsageError(f"{path} has {cause}, but classification needs a class label for each series")
    classes = header["classlabel"][1:] if has_labels else []
    # aeon and sktime ignore letter case, so a file may spell a label differently from its header.
    spellings = {name.lower(): name for name in classes} | {name: name for name in classes}
    channel_count = _get_header_count(path, header, "dimensions", "dimension")
    length = _get_header_count(path, header, "serieslength")
    if header.get("equallength", [""])[0].lower() == "false":
        length = None

    series, labels, line_numbers = [], [], []
    for line_number, line in lines:
        location, fields = f"{path}, line {line_number}", line.split(":")
        label = fields.pop().strip() if has_labels or has_targets else ""
        if require_labels:
            if (spelling := spellings.get(label, spellings.get(label.lower()))) is None:
                raise UsageError(f"{location}: the label {label[:40]!r} is not listed after @classLabel")
            labels.append(spelling)
        values = _parse_channels(location, fields)
        channel_count = channel_count or len(values)
        if values.shape != (expected := (channel_count, length or values.shape[1])):
            raise UsageError(
                f"{location}: (channels, length) is {values.shape}, but the header or first series has "
                f"{expected}"
            )
        series.append(values)
        line_numbers.append(line_number)
    if not series:
        raise UsageError(f"{path} has no series after @data")
    is_numeric = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in classes)
    label_array = np.array(labels).astype(np.int64 if is_numeric else str) if require_labels else None
    return SeriesFile(path, series, label_array, line_numbers)


def stack_series(file: SeriesFile, padded_length: int | None) -> Samples:
    """Return the series as (N, C, L). Without `padded_length`, their lengths must be equal.

    A shorter series is padded with the mean of each channel, which keeps its sampling rate and offset.
    A longer one is resampled, since cropping would drop its end.
    """
    lengths = file.lengths
    length = padded_length or lengths[0].item()
    is_invalid = lengths > _MAX_DOWNSAMPLING_FACTOR * length if padded_length else lengths != length
    if is_invalid.any():
        index = is_invalid.argmax()
        expected = f"at most {_MAX_DOWNSAMPLING_FACTOR} x {length}" if padded_length else length
        raise UsageError(
            f"{file.path}, line {file.line_numbers[index]}: the series has {lengths[index]} time steps, but "
            f"expected {expected}: crop it, or train on series of such lengths"
        )
    check_array_size(file.path, 4 * len(lengths) * len(file.series[0]) * length)
    if (is_longer := lengths > length).any():
        _log.warning(
            "%s: %d series of up to %d time steps resampled to %d, the longest training series",
            *(file.path, is_longer.sum(), lengths.max(), length),
        )

    def read_rows(indices: Array) -> Array:
        return np.stack([_fit_length(file.series[index], length) for index in indices])

    return concatenate_chunks(iterate_chunks(LazyArray(len(lengths), read_rows)))


def _fit_length(values: Array, length: int) -> Array:
    step_count = values.shape[1]
    if step_count > length:
        positions = np.linspace(0, step_count - 1, length)
        return np.array([np.interp(positions, np.arange(step_count), row) for row in values], np.float32)
    padded = np.repeat(values.mean(1, keepdims=True), length, 1)
    padded[:, :step_count] = values
    return padded


def _iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is neither empty nor a comment."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB: save it as an .npz")
    # Comments in the archives have several encodings.
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise UsageError(f"{path}, line {line_number} exceeds {MAX_LINE_CHARACTERS:,} characters")
            if (line := line.strip()) and line[0] not in "#%":
                yield line_number, line


def _read_header(path: Path, lines: Iterator[tuple[int, str]]) -> dict[str, list[str]]:
    """Consume `lines` up to @data, and return the values of each lowercase tag."""
    header: dict[str, list[str]] = {}
    for _, line in lines:
        if not line.startswith("@"):
            break
        tag, *values = line.split()
        if tag.lower() == "@data":
            return header
        header[tag[1:].lower()] = values or [""]
    raise UsageError(f"{path} is not a .ts time series file: expected header lines that end with @data")


def _get_header_count(path: Path, header: dict[str, list[str]], *tags: str) -> int | None:
    for tag in tags:
        if tag in header:
            if not re.fullmatch(r"-?[0-9]{1,18}", value := header[tag][0]):
                raise UsageError(f"{path}: @{tag} must be an integer, got {value!r}")
            return int(value) if int(value) > 0 else None
    return None


def _parse_channels(location: str, fields: list[str]) -> Array:
    channels = []
    for number, field in enumerate(fields, 1):
        try:
            with np.errstate(over="ignore"):
                channel = np.array(field.replace("?", "nan").split(","), np.float32)
        except ValueError as error:
            raise UsageError(f"{location}, channel {number}: {str(error)[:100]}") from None
        if not np.isfinite(channel).all():
            raise UsageError(
                f"{location}, channel {number} has missing or infinite values: interpolate or remove them"
            )
        channels.append(channel)
    if len(lengths := {len(channel) for channel in channels}) != 1:
        raise UsageError(f"{location}: expected channels of one length, got the lengths {sorted(lengths)}")
    return np.stack(channels)
