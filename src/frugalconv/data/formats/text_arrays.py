"""Text files that hold only a matrix of numbers or a vector of labels, as `np.savetxt` writes them."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from frugalconv.data.lazy_array import CHUNK_BYTES, Array, Samples, concatenate_chunks
from frugalconv.errors import UsageError

MAX_FILE_BYTES = 8 * 2**30
MAX_LINE_CHARACTERS = 2**26

_MAX_VALUE_CHARACTERS = 256  # NumPy pads every string of an array to the longest.


def iterate_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and stripped text of each line that is not empty."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB: save it as an .npz")
    # Comments in the UEA archive have several encodings.
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise UsageError(
                    f"{path}, line {line_number} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            if line := line.strip():
                yield line_number, line


def parse_numbers(location: str, cells: list[str]) -> Array:
    """Return `cells` as float32, which must be finite. "?" is a missing value."""
    try:
        with np.errstate(over="ignore"):
            values = np.array(cells, np.float32)
        if np.isfinite(values).all():
            return values
    except ValueError as error:
        if "?" not in map(str.strip, cells):
            raise UsageError(f"{location} must contain only numbers: {str(error)[:100]}") from None
    raise UsageError(f"{location} has missing or infinite values: interpolate or remove them")


def read_matrix(path: Path) -> Samples:
    """Read a row from each line. Its values are separated by commas, or else by whitespace."""

    def iterate_row_chunks() -> Iterator[Array]:
        rows: list[Array] = []
        column_count = 0
        for line_number, line in iterate_lines(path):
            row = parse_numbers(f"{path}, line {line_number}", line.split("," if "," in line else None))
            if len(row) != (column_count := column_count or len(row)):
                raise UsageError(f"{path}, line {line_number} has {len(row)} values; expected {column_count}")
            if len(rows) * row.nbytes >= CHUNK_BYTES:
                yield np.stack(rows)
                rows = []
            rows.append(row)
        if not rows:
            raise UsageError(f"{path} is empty")
        yield np.stack(rows)

    return concatenate_chunks(iterate_row_chunks())


def read_vector(path: Path) -> Array:
    """Read a value from each line: as numbers if all are numbers, and as text if none is."""
    lines = dict(iterate_lines(path))
    is_number = {
        text: bool(re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*(e[-+]?[0-9]+)?|nan)", text, re.I))
        for text in set(lines.values())
        if len(text) <= _MAX_VALUE_CHARACTERS
    }
    has_numbers = any(is_number.values())
    for line_number, text in lines.items():
        is_row = re.fullmatch(r"[-+.0-9eE]+[\s,][-+.0-9eE\s,]+", text[:_MAX_VALUE_CHARACTERS])
        if is_number.get(text) != has_numbers or is_row:
            raise UsageError(
                f"{path}, line {line_number} is {text[:40]!r}; expected one value on each line, either all "
                "numbers or all text, and no header"
            )
    values = np.array(list(lines.values()), str)
    if not has_numbers:
        return values
    # Identifiers of 16 or more digits are not exact in float64.
    is_integer = all(re.fullmatch(r"[-+]?[0-9]{1,18}", text) for text in is_number)
    return values.astype(np.int64 if is_integer else np.float64)
