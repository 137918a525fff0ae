"""Decoding of CSV and TSV files of signals: their header, numbers and labels."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import batched, chain
from pathlib import Path

import numpy as np

from frugalconv.data.formats.csv_reader import (
    CHUNK_CELLS,
    NUMBER_PATTERN,
    Row,
    TextTable,
    is_mostly_numeric,
    normalize_name,
    open_table,
)
from frugalconv.data.labels import find_missing_label
from frugalconv.data.lazy_array import Array
from frugalconv.data.schema import DataSchema
from frugalconv.errors import UsageError

SUFFIXES = {".csv", ".tsv"}
LABEL_NAMES = ("label", "labels", "class", "target", "category")

_SWAP_MARKS = str.maketrans(".,", ",.")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?")

_log = logging.getLogger("frugalconv")


def open_signal_table(path: Path, schema: DataSchema) -> TextTable:
    """Open `path`, and skip a row of units below a header that names the label."""
    stored_names = set(map(normalize_name, schema.columns.names if schema.columns else []))

    def is_header(row: Row, later_rows: list[Row]) -> bool:
        if stored_names and 2 * len(stored_names & set(map(normalize_name, row))) > len(stored_names):
            return True
        if schema.header is not None and not schema.columns:
            return schema.header
        # Text and empty cells above numbers: a text column says nothing about the header.
        cells = [cell for cell, *below in zip(row, *later_rows[:9], strict=False) if is_mostly_numeric(below)]
        if not is_mostly_numeric(
            [cell for cell in cells or row if find_missing_label([cell, "0"]) is None] or ["0"]
        ):
            return True
        return schema.header is not False and _is_numeric_header(path, row, later_rows)

    table = open_table(path, is_header)
    label_names = {*LABEL_NAMES, normalize_name(str(schema.label_column))}
    names = set(map(normalize_name, table.header))
    if len(table.head) > 1 and (label_names & names or (names and schema.columns)):
        units = [cell for cell in table.head[0] if cell]
        is_unique = set(units).isdisjoint(chain.from_iterable(table.head[1:]))
        if is_unique and not any(NUMBER_PATTERN.fullmatch(cell) or cell.lower() == "nan" for cell in units):
            line = next(table.iterate_rows())[0]
            _log.info("%s: skipped line %d, a row of units", path, line)
            table = table._replace(first_line=line + 1, head=table.head[1:])
    min_count = 1 if schema.window else 2
    if not any(sum(bool(NUMBER_PATTERN.fullmatch(cell)) for cell in row) >= min_count for row in table.head):
        raise UsageError(f"{path} has no rows of numbers: each row must have a signal's values and its label")
    return table


def _is_numeric_header(path: Path, row: Row, later_rows: list[Row]) -> bool:
    """Return whether `row` names the columns by their index, time or wavelength."""

    def is_axis(cells: Row) -> bool:
        numbers = _convert_cells([cell.replace(",", ".") for cell in cells[1:-1]])
        steps = np.diff(numbers[np.isfinite(numbers)])
        return len(steps) > 4 and bool((steps > 0).all() or (steps < 0).all())

    texts = {cell for cell in row if not NUMBER_PATTERN.fullmatch(cell)}
    # Text that recurs, such as "target", is a class.
    names = texts - set(chain.from_iterable(later_rows)) if later_rows else set()
    numbers = [cell for cell in row if cell not in texts]
    counts = [list(map(str, range(start, start + len(numbers)))) for start in (0, 1)]
    if (len(numbers) > 2 and numbers in counts) or set(map(normalize_name, names)) & set(LABEL_NAMES):
        return True
    if not later_rows or not is_axis(row) or any(map(is_axis, later_rows)):
        return False
    if not names:
        raise UsageError(
            f"{path}: the first row ({', '.join(row[:3])}, ...) may be a header or a sample: set header=true "
            "or header=false"
        )
    return True


def read_text_columns(table: TextTable, indices: Sequence[int]) -> dict[int, Row]:
    columns = {index: Row() for index in indices}
    remaining = table
    for lines, remaining in table.iterate_plain_lines():  # noqa: B007
        for cells, chunk in zip(columns.values(), table.split_columns(lines, list(columns)), strict=True):
            cells.extend(chunk)
    for _, row in remaining.iterate_rows():
        for index, cells in columns.items():
            cells.append(row[index])
    return columns


def iterate_rows(
    table: TextTable, schema: DataSchema, feature_indices: list[int], text_indices: list[int]
) -> Iterator[tuple[Array, Array, list[Row]]]:
    """Yield chunks of line numbers, float32 features of shape (N, F), and the cells of each text column."""
    decimal, has_thousands = _infer_number_format(table, schema, feature_indices)
    remaining = table
    # The fast path ends at the first cell that needs more. Fingerprints of version 1 need pandas' rounding.
    for plain_lines, later_rows in (
        table.iterate_plain_lines() if decimal == "." and schema.version > 1 else ()
    ):
        try:
            numbers = np.loadtxt(
                plain_lines, np.float32, None, table.separator, usecols=feature_indices, ndmin=2
            )
        except ValueError:
            break
        if not np.isfinite(numbers).all():
            break
        lines, remaining = np.arange(remaining.first_line, later_rows.first_line), later_rows
        yield lines, numbers, table.split_columns(plain_lines, text_indices)
    for chunk in batched(remaining.iterate_rows(), max(1, CHUNK_CELLS // table.column_count)):
        lines, rows = np.array([line for line, _ in chunk]), np.array([row for _, row in chunk], object)
        cells = rows[:, feature_indices].ravel()
        texts = cells if decimal == "." else [cell.translate(_SWAP_MARKS) for cell in cells]
        with np.errstate(over="ignore"):
            numbers = _convert_cells(texts).astype(np.float32)
            invalid = np.flatnonzero(~np.isfinite(numbers))
            numbers[invalid] = _convert_cells([_simplify_number(texts[i], has_thousands) for i in invalid])
        if len(invalid := np.flatnonzero(~np.isfinite(numbers))):
            (row, column), cell = divmod(invalid[0], len(feature_indices)), cells[invalid[0]]
            reason = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
            if re.fullmatch(r"-?\d[\d.,]*[.,]\d+", cell):
                reason += f" with decimal={decimal!r}; set decimal, which also permits thousands separators"
            location = table.describe_column(feature_indices[column])
            raise UsageError(f"{table.path}, line {lines[row]}, {location}: {reason}")
        text_columns = [list(map(sys.intern, rows[:, index])) for index in text_indices]
        yield lines, numbers.reshape(len(lines), -1), text_columns


def _infer_number_format(table: TextTable, schema: DataSchema, indices: list[int]) -> tuple[str, bool]:
    """Return the decimal separator, and whether the other of "." and "," may separate thousands."""
    cells = [row[index] for row in table.head for index in indices]
    marked = [cell for cell in cells if ("." in cell or "," in cell) and NUMBER_PATTERN.fullmatch(cell)]
    if cell := next((cell for cell in marked if "." in cell and "," in cell), None):
        return max(".,", key=cell.rfind), True
    has_thousands = schema.decimal is not None
    if decisive := [cell for cell in marked if not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell)]:
        # One mark is a decimal separator. Several, as in 1,234,567, separate thousands.
        comma_count = sum(cell.count(",") == 1 or cell.count(".") > 1 for cell in decisive)
        return "," if 2 * comma_count > len(decisive) else ".", has_thousands
    comma_cell = next((cell for cell in marked if "," in cell), None)
    if table.separator == "," and not comma_cell:
        return ".", has_thousands
    if schema.decimal or not marked:
        return schema.decimal or ".", has_thousands
    if schema.version > 1 and (comma_cell or table.separator == ";" or len(marked) < len(cells)):
        raise UsageError(
            f"{table.path}: {comma_cell or marked[0]} may have a decimal or a thousands separator: train "
            "with decimal=',' or decimal='.', or save the file without thousands separators"
        )
    return "," if comma_cell else ".", False


def _simplify_number(text: str, has_thousands: bool) -> str:
    text = text.replace("−", "-")
    is_grouped = _GROUPED_NUMBER_PATTERN.fullmatch(text) and (has_thousands or "," not in text)
    return re.sub(r"[,'\u2019\s]", "", text) if is_grouped else text


def _convert_cells(cells: Sequence[str] | Array) -> Array:
    """Return float64 values, with NaN for text. Stored fingerprints depend on pandas' rounding."""
    import pandas as pd

    return np.asarray(pd.to_numeric(np.asarray(cells, object), errors="coerce"), np.float64)


def estimate_numbers(cells: Row) -> Array:
    """Parse a column to infer its role: any comma is a decimal separator, and text is NaN."""
    return _convert_cells([cell.replace(",", ".").replace("−", "-") for cell in cells])


def parse_label(cell: str) -> str | None:
    """Return text unchanged, an integer in canonical form, or None for any other number."""
    text = cell.replace(",", ".").replace("−", "-")
    if not re.fullmatch(r"[-+]?(\d{1,99}\.?\d*|\.\d+)(e[-+]?\d\d?)?", text, re.IGNORECASE):
        return cell
    number = Decimal(text)
    return str(int(number)) if number == int(number) else None


def parse_labels(table: TextTable, schema: DataSchema, lines: Array, cells: Row) -> Array:
    labels = {cell: parse_label(cell) for cell in dict.fromkeys(cells)}
    if "" in labels:
        cell, reason = "", "no label, or too few cells"
    elif None in labels.values():
        cell = next(cell for cell, label in labels.items() if label is None)
        reason = f"the label {cell} is neither an integer nor text: set label_column to the column of classes"
    elif schema.version > 1 and (cell := find_missing_label(labels) or ""):
        reason = f"{cell} denotes a missing label: remove the row, or rename the class"
    else:
        return np.array([labels[cell] for cell in cells], object)
    raise UsageError(f"{table.path}, line {lines[cells.index(cell)]}: {reason}")
