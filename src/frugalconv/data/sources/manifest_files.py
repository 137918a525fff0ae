"""CSV manifests: tables that list images or audio files, with their labels or masks, groups and splits."""

import filecmp
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from frugalconv.data.formats import audio, tables
from frugalconv.data.formats.csv_reader import normalize_name
from frugalconv.data.labels import find_missing_label
from frugalconv.data.lazy_array import read_all_rows
from frugalconv.data.manifest import UNSPLIT, DatasetManifest, FileEntry, SampleKind, build_file_manifest
from frugalconv.data.paths import PathParts, get_suffix, parse_split_name, warn_skipped_files
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.file_index import FileIndex
from frugalconv.data.sources.listing import MEDIA_SUFFIXES, DirectoryListing
from frugalconv.data.sources.manifest_table import BINARY_VALUES, ManifestTable
from frugalconv.data.sources.mask_directories import select_mask_files
from frugalconv.errors import UsageError

_METADATA_DIRECTORY_NAMES = {"meta", "metadata", "annotations", "labels", "splits", "lists", "csv"}
_MAX_SEARCH_DEPTH = 4  # A table that is passed directly may be in the home directory.


class ManifestRow(NamedTuple):
    location: str  # The table and line, for error messages.
    path: str
    target: str | None
    group: str | None
    split: str | None


def open_manifest_file(path: Path, task: str, schema: DataSchema) -> ManifestTable | None:
    """Return None if `path` is not a table, or if its cells name no images or audio."""
    if get_suffix(path) not in (*tables.SUFFIXES, ".txt"):
        return None
    root = path.parent.parent if path.parent.name.lower() in _METADATA_DIRECTORY_NAMES else path.parent

    def list_nearby_files() -> Iterator[PathParts]:
        for depth in range(1, _MAX_SEARCH_DEPTH + 1):
            for name in sorted(glob.iglob("/".join("*" * depth), root_dir=root)):  # noqa: PTH207
                if get_suffix(name) in MEDIA_SUFFIXES:
                    yield tuple(name.split(os.sep))  # noqa: PTH206

    table = ManifestTable(path, task, schema, FileIndex(root, list_nearby_files))
    return None if table.path_column is None else table


def detect_manifest_file(path: Path, task: str, schema: DataSchema) -> DatasetManifest | None:
    """Read a table that was passed as the data, if it is a manifest."""
    is_numeric_table = schema.columns or schema.window or schema.feature_columns
    if is_numeric_table or not (table := open_manifest_file(path, task, schema)):
        return None
    table.split_name = None  # Like any file that is passed directly, val.csv is used as a whole.
    manifest = build_listed_manifest([table], None, task, schema, path.parent)
    listed_paths = {
        Path(name)
        for split in manifest.splits.values()
        for column in (split if task == "segment" else [split.samples])
        for name in read_all_rows(column)
    }
    unlisted_files = [
        Path(os.path.relpath(sibling, path.parent)).parts
        for directory in sorted({listed_path.parent for listed_path in listed_paths})
        for sibling in sorted(set(directory.glob("[!.]*")) - listed_paths)
        if get_suffix(sibling) in MEDIA_SUFFIXES
    ]
    warn_skipped_files(path.parent, unlisted_files, f"not listed in {path.name}")
    return manifest


def find_manifest_tables(
    listing: DirectoryListing, task: str, schema: DataSchema, skip_unreadable: bool
) -> list[ManifestTable]:
    """Return the tables in `listing` that list its images or audio, with the training split's first."""
    file_index, manifests = FileIndex(listing.root, lambda: listing.select_files(MEDIA_SUFFIXES)), []
    for parts in listing.select_files(tables.SUFFIXES):
        if re.search("submission|prediction", parts[-1], re.I):
            listing.set_skip_reason([parts], "submissions and predictions are not labels")
            continue
        try:
            table = ManifestTable(listing.root.joinpath(*parts), task, schema, file_index)
        except UsageError:
            if not skip_unreadable:
                raise
            listing.set_skip_reason([parts], "not a readable manifest; pass it as the data to see why")
        else:
            if table.path_column is not None:
                manifests.append(table)
    return sorted(manifests, key=lambda table: table.split_name != "train")


def list_manifest_paths(table: ManifestTable) -> list[str]:
    """Return the sample file of each row."""
    assert table.path_column is not None
    return [_resolve_file(table, line, row[table.path_column], None, False) for line, row in table.rows]


def build_listed_manifest(
    manifests: list[ManifestTable],
    directory_entries: list[FileEntry] | None,
    task: str,
    schema: DataSchema,
    root: Path,
) -> DatasetManifest:
    """Combine `manifests`. Given `directory_entries`, they only add groups and splits to those."""
    if schema.layout is None and schema.manifest_columns is None:
        max(manifests, key=lambda table: table.named_target_column is not None).check_settings()
    has_named_targets = any(table.named_target_column is not None for table in manifests)
    labeled_rows, unlabeled_rows, roles = [], [], dict[str, str | int]()
    for table in manifests:
        is_labeled = directory_entries is None and (
            table.named_target_column is not None or not has_named_targets
        )
        target_columns = table.infer_target_columns() if is_labeled else []
        if target_columns or task == "upscale":
            labeled_rows += _read_rows(table, task, target_columns)
        elif table.has_groups_or_splits or directory_entries:
            unlabeled_rows += _read_rows(table, task, [])
        else:
            continue
        roles = table.log_roles(target_columns) | roles
    _check_unique_paths(labeled_rows)
    if directory_entries is None:
        directory_entries = _build_entries(labeled_rows, root)
    if not directory_entries:
        other_columns = manifests[0].describe_other_columns()
        fix = f"set label_column to one of {other_columns}" if other_columns else "add one"
        raise UsageError(
            f"{manifests[0].path} has no column of {'masks' if task == 'segment' else 'labels'}: {fix}"
        )
    entries = _resolve_unsplit_entries(_apply_unlabeled_rows(directory_entries, unlabeled_rows))
    schema = schema.model_copy(update={"manifest_columns": schema.manifest_columns or roles})
    return build_file_manifest(_get_sample_kind(entries, task), entries, schema=schema)


def _read_rows(table: ManifestTable, task: str, target_columns: list[int]) -> list[ManifestRow]:
    """Validate every row. Omit those of a validation or test split that has no labels."""
    assert table.path_column is not None
    splits = [_parse_split(table, line, row) for line, row in table.rows]
    labeled_splits = {
        split
        for split, (_, row) in zip(splits, table.rows, strict=True)
        if split in (None, "train") or not target_columns or any(row[index] for index in target_columns)
    }
    rows = []
    for split, (line, row) in zip(splits, table.rows, strict=True):
        if split not in labeled_splits:
            continue
        for index in (table.path_column, table.group_column, *target_columns):
            if index is not None and not row[index]:
                raise UsageError(
                    f"{table.path}, line {line}: {table.table.describe_column(index)} is empty: fill it in, "
                    "remove the row, or add the column to ignore_columns"
                )
        path = _resolve_file(table, line, row[table.path_column], split, False)
        target = path if task == "upscale" else None
        if len(target_columns) > 1:
            values = [BINARY_VALUES.get(row[index], 2) for index in target_columns]
            if sum(values) != 1:
                raise UsageError(
                    f"{table.path}, line {line}: expected one 1 among the class columns, and 0 in the others"
                )
            target = table.table.header[target_columns[values.index(1)]]
        elif target_columns and task == "segment":
            target = _resolve_file(table, line, row[target_columns[0]], split, True)
        elif target_columns and (target := tables.parse_label(cell := row[target_columns[0]])) is None:
            raise UsageError(
                f"{table.path}, line {line}: the label {cell} is neither an integer nor text: set "
                "label_column to the column of classes"
            )
        group = None
        if table.group_column is not None:  # "P1" and "p1", or 7 and 7.0, are one group.
            group = normalize_name(tables.parse_label(row[table.group_column]) or row[table.group_column])
        rows.append(ManifestRow(f"{table.path}, line {line}", path, target, group, split))
    if task == "classify" and target_columns:
        _check_no_placeholder(rows, [str(row.target) for row in rows], "label")
    if table.group_column is not None:
        _check_no_placeholder(rows, [str(row.group) for row in rows], "group")
    return rows


def _check_no_placeholder(rows: list[ManifestRow], cells: list[str], role: str) -> None:
    if (placeholder := find_missing_label(dict.fromkeys(cells))) is not None:
        raise UsageError(
            f"{rows[cells.index(placeholder)].location}: {placeholder!r} denotes a missing {role}: fill it "
            "in, or remove the row"
        )


def _parse_split(table: ManifestTable, line: int, row: list[str]) -> str | None:
    if table.split_column is None:
        return table.split_name
    if (split := parse_split_name(row[table.split_column])) is None:
        raise UsageError(
            f"{table.path}, line {line}: {table.table.describe_column(table.split_column)} must be train, "
            f"val or test, got {row[table.split_column]!r}: correct it, or add the column to ignore_columns"
        )
    return split


def _resolve_file(table: ManifestTable, line: int, cell: str, split: str | None, is_mask: bool) -> str:
    """Of several files that `cell` may name, select by role and split. Identical copies are one file."""
    if not (paths := table.find_files(cell)):
        raise UsageError(
            f"{table.path}, line {line}: no image or audio file matches {cell!r}: correct or remove the "
            "row. To read the file as a table of numbers, add that column to ignore_columns"
        )
    if len(paths) > 1:
        common_length = len(os.path.commonpath(paths))
        files = {tuple(path[common_length:].split(os.sep)): path for path in paths}  # noqa: PTH206
        masks, _ = select_mask_files(list(files))
        selected = [parts for parts in files if (parts in masks) == is_mask] or list(files)
        split = split or parse_split_name(table.path.stem)
        selected = [
            parts for parts in selected if split and _find_directory_split(parts) == split
        ] or selected
        paths = [files[parts] for parts in selected]
    for path in paths[1:]:
        if not filecmp.cmp(paths[0], path, shallow=False):
            raise UsageError(
                f"{table.path}, line {line}: {cell!r} matches both {paths[0]} and {path}: give its "
                "relative path"
            )
    return paths[0]


def _find_directory_split(parts: PathParts) -> str | None:
    return next(filter(None, map(parse_split_name, parts[:-1])), None)


def _check_unique_paths(rows: Iterable[ManifestRow]) -> None:
    first_rows: dict[str, ManifestRow] = {}
    for row in rows:
        if (first_row := first_rows.setdefault(row.path, row)) is not row:
            raise UsageError(
                f"{row.location}: {row.path} is already listed in {first_row.location}: remove one row, or "
                "pass one CSV file as the data"
            )


def _build_entries(rows: list[ManifestRow], root: Path) -> list[FileEntry]:
    """Rows without a split take that of their directories, as in train/1.jpg and test/1.jpg."""
    labels_by_directory = defaultdict(set)
    for row in rows:
        if row.split is None:
            labels_by_directory[os.path.dirname(row.path)].add(row.target)  # noqa: PTH120
    splits = {}
    for directory, labels in labels_by_directory.items():
        # A directory named after its files' class, such as "train" among vehicles, is not a split.
        names = [name for name in Path(os.path.relpath(directory, root)).parts if name not in labels]
        splits[directory] = _find_directory_split((*names, "")) or UNSPLIT
    if len(set(splits.values())) == 1 and all(row.split is None for row in rows):
        splits = dict.fromkeys(splits, UNSPLIT)
    return [
        FileEntry(row.split or splits[os.path.dirname(row.path)], row.path, str(row.target), row.group)  # noqa: PTH120
        for row in rows
    ]


def _apply_unlabeled_rows(entries: list[FileEntry], rows: list[ManifestRow]) -> list[FileEntry]:
    """Give `entries` the groups and splits that tables without labels assign to their files."""
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        for role, value in {"group": row.group, "split": row.split}.items():
            if value is not None and (first_value := values[row.path].setdefault(role, value)) != value:
                raise UsageError(
                    f"{row.location}: the {role} of {row.path} is {value!r}, but {first_value!r} in an "
                    "earlier row"
                )
    entries = [
        entry._replace(
            split=values[str(entry.path)].get("split", entry.split),
            group=entry.group or values[str(entry.path)].get("group"),
        )
        for entry in entries
    ]
    grouped_splits = {entry.split for entry in entries if entry.group is not None}
    for entry in entries:
        if entry.group is None and entry.split in grouped_splits:
            raise UsageError(
                f"{entry.path} has no group, unlike other files: add its row to the CSV manifest"
            )
    return entries


def _resolve_unsplit_entries(entries: list[FileEntry]) -> list[FileEntry]:
    """Beside other splits, files without one are the training split, unless there already is one."""
    splits = {entry.split for entry in entries}
    if {"train", UNSPLIT} <= splits:
        path = next(entry.path for entry in entries if entry.split == UNSPLIT)
        raise UsageError(
            f"{path} has no split, unlike other files: give it one in a CSV column named 'split'"
        )
    if len(splits) == 1:
        return entries
    return [entry._replace(split="train") if entry.split == UNSPLIT else entry for entry in entries]


def _get_sample_kind(entries: list[FileEntry], task: str) -> SampleKind:
    examples = {get_suffix(entry.path) in audio.SUFFIXES: entry.path for entry in entries}
    if True in examples and (False in examples or task != "classify"):
        raise UsageError(
            f"{examples[True]} is audio, but the task or the other samples need images: remove its row"
        )
    return "audio" if True in examples else "images"
