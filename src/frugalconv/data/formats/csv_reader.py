"""Reads a CSV or TSV file as rows of text cells, with their line numbers."""

import csv
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frugalconv.errors import UsageError, suggest_close_match

Row = list[str]

NUMBER_PATTERN = re.compile(r"[-+−]?(\d[\d.,'\u2019\xa0\u202f]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
MAX_FILE_BYTES = 16 * 2**30
MAX_LINE_LENGTH = 2**25
MAX_COLUMNS = 10**6
_SEPARATORS = "\t;|, "  # A comma may also be a decimal point, and a space part of a cell.
_HEAD_ROWS = 200
CHUNK_CELLS = 2**18


class TextTable(NamedTuple):
    path: Path
    separator: str
    header: Row  # Empty if the file has none.
    column_count: int
    first_line: int  # The line number of the first row after the title and header.
    head: list[Row]  # The first rows, padded to `column_count`.
    consumed_line_count: int = 0  # Lines that `iterate_rows` need not parse.

    def iterate_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield line numbers and rows of `column_count` cells, except empty rows and repeated headers."""
        for line, row in _iterate_rows(self.path, self.separator, self.consumed_line_count):
            if line < self.first_line or row == self.header:
                continue
            if len(row) > self.column_count:
                raise UsageError(f"{self.path}, line {line}: expected {self.column_count} cells, got more")
            yield line, row + [""] * (self.column_count - len(row))

    def iterate_plain_lines(self) -> Iterator[tuple[list[str], "TextTable"]]:
        """Yield chunks of lines, each with the table of the remaining rows, up to the first irregular line.

        A plain line has `column_count` cells and no quotes, so it can be split without the slower csv module.
        """
        line_count, separator = self.first_line - 1, self.separator

        def is_plain(line: str) -> bool:
            if separator == " " or '"' in line or line.count(separator) != self.column_count - 1:
                return False
            first_cell = line.partition(separator)[0].strip()
            may_be_skipped = not first_cell or [first_cell] == self.header[:1]
            return not may_be_skipped or _strip_row(line.split(separator)) not in ([], self.header)

        if any("\n" in cell for cell in self.header):
            return
        lines = takewhile(is_plain, islice(_iterate_lines(self.path), line_count, None))
        while chunk := list(islice(lines, max(1, CHUNK_CELLS // self.column_count))):
            line_count += len(chunk)
            yield chunk, self._replace(first_line=line_count + 1, consumed_line_count=line_count)

    def split_columns(self, plain_lines: list[str], indices: Sequence[int]) -> list[Row]:
        cells = np.loadtxt(plain_lines, object, None, self.separator, usecols=indices, ndmin=2)
        return [[sys.intern(cell.strip()) for cell in column] for column in cells.T]

    def find_column(self, setting: str, column: str | int) -> int:
        """Return the index of `column`: a name, or a number from 1 (from -1 for the last column)."""
        if isinstance(column, int):
            if not 0 < abs(column) <= self.column_count:
                raise UsageError(f"{setting}={column}, but {self.path} has columns 1 to {self.column_count}")
            return column - 1 if column > 0 else column + self.column_count
        names = list(map(normalize_name, self.header))
        if (count := names.count(normalize_name(column))) != 1:
            suggestion = "" if count else suggest_close_match(column, names)
            raise UsageError(
                f"{setting}={column!r}, but {self.path} has {count or 'no'} columns of that name: give a "
                f"name in its header, or a column number.{suggestion}"
            )
        return names.index(normalize_name(column))

    def describe_column(self, index: int) -> str:
        has_name = self.header and self.header[index]
        return f"column {index + 1}" + (f" ({self.header[index][:40]!r})" if has_name else "")


def open_table(path: Path, is_header: Callable[[Row, list[Row]], bool]) -> TextTable:
    """Find the separator, and skip title rows: leading rows of text that fill at most half of the columns.

    `is_header(row, later_rows)` decides whether the first remaining row names the columns.
    """
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(
            f"{path} has {size / 2**30:,.1f} GiB; a table is limited to {MAX_FILE_BYTES // 2**30} GiB: split "
            "it into a directory of files"
        )
    separator = _infer_separator(path)
    lines, rows, cell_count = [], list[Row](), 0
    for line, row in islice(_iterate_rows(path, separator), _HEAD_ROWS):
        if len(row) > MAX_COLUMNS:
            raise UsageError(f"{path}, line {line}: {len(row):,} columns; the limit is {MAX_COLUMNS:,}")
        lines.append(line)
        rows.append(row)
        if (cell_count := cell_count + len(row)) > CHUNK_CELLS and len(rows) > 3:
            break
    if not rows:
        raise UsageError(f"{path} is empty: it has no rows of numbers or text")
    width = statistics.median_high(len(row) for row in rows for _ in range(min(len(row), 8)))
    is_title = [2 * sum(map(bool, row)) <= width and not is_mostly_numeric(row) for row in rows]
    start = is_title.index(False) if False in is_title else 0
    first_row, *later_rows = (row + [""] * (width - len(row)) for row in rows[start:])
    if not is_header(first_row, later_rows):
        return TextTable(path, separator, [], width, lines[start], [first_row, *later_rows])
    if len(rows[start]) == width - 1 and len({row[0] for row in later_rows}) == len(later_rows):
        first_row = ["", *rows[start]]  # R's write.table gives the row names no header cell.
    head = [row + [""] * (len(first_row) - len(row)) for row in later_rows if row != first_row]
    return TextTable(path, separator, first_row, len(first_row), lines[start] + 1, head)


def normalize_name(name: str) -> str:
    """Return the key by which column names are compared: "Patient ID" equals "patient_id"."""
    return " ".join(name.replace("_", " ").casefold().split())


def is_mostly_numeric(cells: Row) -> bool:
    """Return whether more than half of the non-empty `cells` are numbers."""
    return 2 * sum(bool(NUMBER_PATTERN.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def _infer_separator(path: Path) -> str:
    """Return the first separator that gives rows of numbers, or else that splits most lines."""
    # csv.Sniffer fails on title rows, and splits at decimal commas.
    lines = [line[:1000] for line in islice(filter(str.strip, _iterate_lines(path)), _HEAD_ROWS)]

    def rank_separator(separator: str) -> tuple[bool, bool]:
        rows = [_strip_row(next(csv.reader([line], delimiter=separator))) for line in lines]
        rows = [row for row in rows if len(row) > 1]
        has_numbers = 3 * sum(map(is_mostly_numeric, rows)) >= len(lines)
        return has_numbers, 2 * len(rows) >= len(lines)

    return max(_SEPARATORS, key=rank_separator)


def _iterate_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH:
                    raise UsageError(f"{path} has a line over the limit of {MAX_LINE_LENGTH:,} characters")
                yield line
    except UnicodeError as error:
        raise UsageError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from error


def _iterate_rows(path: Path, separator: str, skipped_count: int = 0) -> Iterator[tuple[int, Row]]:
    lines: Iterator[str] = islice(_iterate_lines(path), skipped_count, None)
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    # Without `strict`, an unclosed quote would merge all later rows into one cell.
    reader, line = (
        csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True),
        skipped_count + 1,
    )
    try:
        for cells in reader:
            if row := _strip_row(cells):
                yield line, row
            line = skipped_count + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: check the quotes and separators ({error})") from error


def _strip_row(cells: Row) -> Row:
    """Remove whitespace around each cell, and trailing empty cells."""
    row = list(map(str.strip, cells))
    while row and not row[-1]:
        row.pop()
    return row
