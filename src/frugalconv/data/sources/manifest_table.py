"""One CSV manifest, and the role of each of its columns."""

import logging
import re
from functools import cached_property
from pathlib import Path

from frugalconv.data.column_roles import GROUP_NAME_PATTERN, RECORDING_NAME_PATTERN
from frugalconv.data.formats.csv_reader import Row, TextTable, is_mostly_numeric, normalize_name, open_table
from frugalconv.data.formats.tables import LABEL_NAMES, parse_label
from frugalconv.data.paths import get_suffix, parse_split_name, tokenize_name
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.file_index import FileIndex
from frugalconv.data.sources.listing import MEDIA_SUFFIXES
from frugalconv.data.sources.mask_directories import MASK_WORDS
from frugalconv.errors import UsageError

MAX_NUMERIC_COLUMNS = 50  # A table with more holds features, even if it also names their source files.
_MAX_FRACTIONAL_COLUMNS = 4  # Likewise, unless it names existing files with their suffixes.

_FILE_NAME_PATTERN = re.compile(r"id$|file|path|name|image|img|audio|wav|clip")
_LABEL_NAMES = {*LABEL_NAMES, "y", "class name", "class id", "classid", "label name", "dx", "diagnosis"}
# In order of precedence: a patient contains its lesions. ESC-50 has src_file, and UrbanSound8K has fsID.
_GROUP_NAME_PATTERNS = [
    GROUP_NAME_PATTERN,
    re.compile(r"(lesion|study)( ?id)?|src file|fsid"),
    RECORDING_NAME_PATTERN,
]
_SPLIT_NAMES = {"split", "set", "subset", "partition", "usage", "dataset", "data set", "phase"}
BINARY_VALUES = {"0": 0, "0.0": 0, "1": 1, "1.0": 1}

_log = logging.getLogger("frugalconv")


class ManifestTable:
    """A table that may list files. It does if `path_column` is not None.

    A role goes to the column of the name in `schema.manifest_columns`, or else to the one that a setting
    names, or else to the one whose name is usual for it.
    """

    def __init__(self, path: Path, task: str, schema: DataSchema, file_index: FileIndex) -> None:
        self.path, self._task, self._schema, self._file_index = path, task, schema, file_index
        self.split_name = parse_split_name(path.stem)
        self._open_table(open_table(path, _is_header))
        if self.path_column is not None and self.table.header:
            name = self.table.header[self.path_column]
            if not _FILE_NAME_PATTERN.fullmatch(name.lower()) and self.find_files(name):
                self._open_table(open_table(path, lambda *_: False))

    def _open_table(self, table: TextTable) -> None:
        self.table = table
        self._names = [normalize_name(name) for name in table.header] or [""] * table.column_count
        self._ignored_columns = {
            self._find_setting_column("ignore_columns", column)
            for column in _list_setting_columns(self._schema, "ignore_columns")
        }
        self.path_column, self._mask_column = self._infer_file_columns()

    @cached_property
    def rows(self) -> list[tuple[int, Row]]:
        """The line number and the cells of each row."""
        return list(self.table.iterate_rows())

    def find_files(self, cell: str) -> list[str]:
        return self._file_index.find_files(cell, self.path.parent)

    def check_settings(self) -> None:
        """Raise a `UsageError` if a setting names a column that the table lacks."""
        for setting in ("label_column", "group_column", "ignore_columns"):
            for column in _list_setting_columns(self._schema, setting):
                self.table.find_column(setting, column)

    @cached_property
    def group_column(self) -> int | None:
        """Of several candidates, such as patient and lesion, the one whose groups contain the others'."""
        if (column := self._find_chosen_column("group")) is not None:
            return column
        columns = [index for index in self._list_free_columns() if index != self._find_chosen_column("label")]
        for pattern in _GROUP_NAME_PATTERNS:
            candidates = [index for index in columns if pattern.fullmatch(self._names[index])]
            for index in candidates:
                if all(self._is_function_of(index, other) for other in candidates):
                    return index
            self._reject_candidates("group", candidates)
        return None

    @cached_property
    def split_column(self) -> int | None:
        for index in self._list_free_columns():
            if self._names[index] == "split" or (
                self._names[index] in _SPLIT_NAMES and any(map(parse_split_name, set(self._get_cells(index))))
            ):
                return index
        return None

    @property
    def has_groups_or_splits(self) -> bool:
        return self.group_column is not None or self.split_column is not None

    @cached_property
    def named_target_column(self) -> int | None:
        """The mask column, or the label column that a setting, the stored run or its own name identifies."""
        if self._task == "segment":
            return self._mask_column
        if (column := self._find_chosen_column("label")) is not None:
            return column
        candidates = [index for index in self._list_other_columns() if self._names[index] in _LABEL_NAMES]
        # ESC-50 and UrbanSound8K give each class as a number and as a name.
        for index in sorted(candidates, key=lambda index: is_mostly_numeric(self._get_cells(index))):
            if all(
                self._is_function_of(index, other) and self._is_function_of(other, index)
                for other in candidates
            ):
                return index
        self._reject_candidates("label", candidates)
        return None

    def infer_target_columns(self) -> list[int]:
        """Return the named target column, or else the only column without a role, or else one-hot columns."""
        if self.named_target_column is not None:
            return [self.named_target_column]
        columns = self._list_other_columns() if self._task == "classify" else []
        if len(columns) == 1 and "label" not in (self._schema.manifest_columns or {}):
            return columns
        is_one_hot = all(
            sum(BINARY_VALUES.get(row[index], 2) for index in columns) == 1 for row in self.table.head
        )
        return columns if is_one_hot and len(columns) > 1 and self.table.header else []

    def describe_other_columns(self) -> str:
        return self._describe_columns(self._list_other_columns())

    def log_roles(self, target_columns: list[int]) -> dict[str, str | int]:
        """Log the role of each column, and return the name or number of the column that has each role."""
        roles: dict[str, list[int | None]] = {"path": [self.path_column], "label": [*target_columns]}
        roles |= {"group": [self.group_column], "split": [self.split_column]}
        assigned = {
            role: [index for index in columns if index is not None] for role, columns in roles.items()
        }
        ignored = sorted(set(range(self.table.column_count)).difference(*assigned.values()))
        descriptions = [
            f"{role}: {self._describe_columns(columns)}"
            for role, columns in (assigned | {"ignored": ignored}).items()
            if columns
        ]
        _log.info("%s: %s", self.path, "; ".join(descriptions))
        return {
            role: self._names[columns[0]] or columns[0] + 1
            for role, columns in assigned.items()
            if len(columns) == 1
        }

    def _infer_file_columns(self) -> tuple[int | None, int | None]:
        """Return the columns of samples and masks: those with file suffixes, or else with ids of files."""
        columns = [index for index in range(self.table.column_count) if index not in self._ignored_columns]
        cells = {index: [row[index] for row in self.table.head if row[index]] for index in columns}
        if sum(is_mostly_numeric(cells[index]) for index in columns) > MAX_NUMERIC_COLUMNS:
            return None, None
        path_columns = [
            index for index in columns if 2 * sum(map(_is_media_path, cells[index])) > len(cells[index])
        ]
        fraction_count = sum(None in map(parse_label, cells[index]) for index in columns)
        if fraction_count > _MAX_FRACTIONAL_COLUMNS and not any(
            self.find_files(cell) for index in path_columns for cell in cells[index]
        ):
            return None, None
        id_columns = [
            index
            for index in columns
            if 2 * len(set(cells[index])) > len(cells[index])
            and (self._task == "segment" or self._names[index] not in _LABEL_NAMES)
            and index != self._find_chosen_column("label")
            and (_FILE_NAME_PATTERN.search(self._names[index]) or not is_mostly_numeric(cells[index]))
        ]

        def names_files(index: int) -> bool:  # A few numbers equal the stems of files by chance.
            match_count = sum(bool(self.find_files(cell)) for cell in cells[index])
            return match_count > (len(cells[index]) / 2 if is_mostly_numeric(cells[index]) else 0)

        mask_column = self._infer_mask_column(
            path_columns, list(filter(names_files, id_columns)) if self._task == "segment" else []
        )
        path_columns = [index for index in path_columns if index != mask_column]
        is_group = {index: bool(GROUP_NAME_PATTERN.fullmatch(self._names[index])) for index in id_columns}
        for tier in (
            [index for index in columns if index == self._find_chosen_column("path")],
            path_columns,
            [index for index in id_columns if not is_group[index]],
            id_columns,
        ):
            if candidates := [index for index in tier if index != mask_column and names_files(index)]:
                return self._select_path_column(candidates), mask_column
        return next(iter(path_columns), None), mask_column

    def _infer_mask_column(self, path_columns: list[int], id_columns: list[int]) -> int | None:
        if self._task == "segment" and (column := self._find_chosen_column("label")) is not None:
            return column
        for index in path_columns + id_columns:
            if not MASK_WORDS.isdisjoint(tokenize_name(self._names[index])):
                return index
        if self._task != "segment" or len(path_columns) != 2:
            return None
        mask_word_counts = {
            index: sum(word in MASK_WORDS for row in self.table.head for word in tokenize_name(row[index]))
            for index in reversed(path_columns)
        }
        return max(mask_word_counts, key=mask_word_counts.__getitem__)

    def _select_path_column(self, candidates: list[int]) -> int:
        """Return the most specific of columns that name the same files, such as a path beside a filename."""
        matches = {
            index: [set(self.find_files(row[index])) for row in self.table.head] for index in candidates
        }
        for index in candidates:
            if all(
                files <= other_files and (files or not other_files)
                for other in candidates
                for files, other_files in zip(matches[index], matches[other], strict=True)
            ):
                return index
        raise UsageError(
            f"{self.path}: {self._describe_columns(candidates)} name different files: set ignore_columns to "
            "those that are not the samples"
        )

    def _find_chosen_column(self, role: str) -> int | None:
        stored = (self._schema.manifest_columns or {}).get(role)
        if isinstance(stored, str) and self._names.count(stored) == 1:
            return self._names.index(stored)
        return self._find_setting_column(f"{role}_column", getattr(self._schema, f"{role}_column", None))

    def _find_setting_column(self, setting: str, column: str | int | None) -> int | None:
        """Return None if the table lacks `column`. Another manifest of the source may have it."""
        try:
            return None if column is None else self.table.find_column(setting, column)
        except UsageError:
            return None

    def _list_free_columns(self) -> list[int]:
        used_columns = {self.path_column, self._mask_column, *self._ignored_columns}
        return [index for index in range(self.table.column_count) if index not in used_columns]

    def _list_other_columns(self) -> list[int]:
        """Return the columns that may hold labels. pandas writes its row index without a name."""
        return [
            index
            for index in self._list_free_columns()
            if index not in (self.group_column, self.split_column)
            and (self._names[index] or not self.table.header)
        ]

    def _get_cells(self, index: int) -> Row:
        return [row[index] for _, row in self.rows]

    def _is_function_of(self, index: int, other: int) -> bool:
        """Return whether rows that are equal in the column `other` are equal in the column `index`."""
        other_cells = self._get_cells(other)
        return len(set(zip(other_cells, self._get_cells(index), strict=True))) == len(set(other_cells))

    def _reject_candidates(self, role: str, candidates: list[int]) -> None:
        if candidates:
            raise UsageError(
                f"{self.path}: each of {self._describe_columns(candidates)} may hold the {role}s: set "
                f"{role}_column to one"
            )

    def _describe_columns(self, columns: list[int]) -> str:
        names = [
            repr(self.table.header[index]) if self._names[index] else f"column {index + 1}"
            for index in columns
        ]
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _list_setting_columns(schema: DataSchema, setting: str) -> list[str | int]:
    value = getattr(schema, setting)
    return list(value) if isinstance(value, tuple) else [] if value is None else [value]


def _is_header(row: Row, later_rows: list[Row]) -> bool:
    has_file_column = any(_FILE_NAME_PATTERN.search(normalize_name(cell)) for cell in row)
    return not any(map(_is_media_path, row)) and (has_file_column or not is_mostly_numeric(row))


def _is_media_path(cell: str) -> bool:
    return get_suffix(cell) in MEDIA_SUFFIXES and "://" not in cell
