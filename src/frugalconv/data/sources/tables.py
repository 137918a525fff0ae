"""Samples of CSV and TSV files: one for each row, or with `window`, one for each window of rows."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from frugalconv.data import column_roles, windows
from frugalconv.data.formats import tables
from frugalconv.data.formats.csv_reader import Row, TextTable, normalize_name
from frugalconv.data.labels import normalize_labels
from frugalconv.data.lazy_array import Array, concatenate_chunks, iterate_chunks, read_all_rows
from frugalconv.data.manifest import UNSPLIT, DatasetManifest, FileEntry, Recording, Split
from frugalconv.data.schema import ColumnRole, DataSchema, TableColumns
from frugalconv.errors import UsageError

_MAX_ONE_HOT_COLUMNS = 100

_log = logging.getLogger("frugalconv")


class _TableFile:
    """A table whose columns are matched to the training data's. With `run_labels`, no label is read."""

    def __init__(
        self, table: TextTable, schema: DataSchema, columns: TableColumns, run_labels: list[str] | None = None
    ) -> None:
        self.table, self.schema = table, schema
        self.feature_indices, self.roles = column_roles.match_columns(
            table, columns, schema.version, run_labels
        )
        if run_labels is None and self.roles.count("label") != 1:
            name = columns.names[columns.roles.index("label")] if columns.names else "label"
            raise UsageError(
                f"{table.path} must have one label column, named {name!r} as in the training data"
            )
        self._text_roles: dict[int, ColumnRole] = {
            index: role
            for index, role in enumerate(self.roles)
            if role == "group" or (role == "label" and run_labels is None) or self._ends_windows(index)
        }
        self._lines: list[Array] = []
        self._cells: dict[int, Row] = {index: [] for index in self._text_roles}

    def _ends_windows(self, index: int) -> bool:
        name = normalize_name(self.table.header[index]) if self.table.header else ""
        is_recording = self.roles[index] == "identifier" and column_roles.RECORDING_NAME_PATTERN.fullmatch(
            name
        )
        return bool(self.schema.window and (is_recording or self.roles[index] == "time"))

    def iterate_features(self) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of line numbers and features (N, F). The other methods require a complete pass."""
        for lines, features, texts in tables.iterate_rows(
            self.table, self.schema, self.feature_indices, list(self._cells)
        ):
            self._lines.append(lines)
            for cells, chunk in zip(self._cells.values(), texts, strict=True):
                cells.extend(chunk)
            yield lines, features

    def get_lines(self) -> Array:
        return np.concatenate(self._lines)

    def parse_labels(self) -> Array:
        cells = self._cells[self.roles.index("label")]
        return tables.parse_labels(self.table, self.schema, self.get_lines(), cells)

    def parse_groups(self) -> Array | None:
        if "group" not in self.roles:
            return None
        cells = self._cells[index := self.roles.index("group")]
        if "" in cells:
            line, column = self.get_lines()[cells.index("")], self.table.describe_column(index)
            raise UsageError(f"{self.table.path}, line {line}, {column}: the group is empty")
        # "P1" and "p1", or 7 and 7.0, are one group: merging two groups cannot leak.
        ids = {cell: normalize_name(tables.parse_label(cell) or cell) for cell in set(cells)}
        return np.array([ids[cell] for cell in cells], object)

    def read_recording(self, window: int) -> tuple[Array, Array, Array, Array | None]:
        """Return the time steps (T, C), the first row and the segment of each window, and any labels."""
        steps = np.concatenate([features for _, features in self.iterate_features()])
        times = [self._cells[index] for index, role in self._text_roles.items() if role == "time"]
        keys = [self._cells[index] for index, role in self._text_roles.items() if role == "identifier"]
        labels = self.parse_labels() if "label" in self._text_roles.values() else None
        if labels is not None:  # A misspelled row must not end a segment.
            labels = normalize_labels({"train": labels}, self.schema)["train"]
        keys += [list(column) for column in (labels, self.parse_groups()) if column is not None]
        starts, segments = windows.find_window_starts(
            len(steps), keys, times, window, self.schema.hop or window
        )
        if not len(starts):
            raise UsageError(
                f"{self.table.path} has no window={window} consecutive rows of one label and group, in order "
                f"of time, among its {len(steps):,} rows: sort the rows, or train with a smaller window"
            )
        return steps, starts, segments, labels


def build_table_manifest(
    files: dict[str, list[Path]], schema: DataSchema, entries: Sequence[FileEntry] = ()
) -> DatasetManifest:
    """Read the `files` of each split. `schema.columns` is set if the training data was read earlier.

    `entries` has the label and any group of each file, if the files are in class directories.
    """
    if not entries and (
        "label" not in schema.columns.roles if schema.columns else schema.class_level and not schema.layout
    ):
        path = next(iter(files.values()))[0]
        raise UsageError(
            f"the labels are class directories, but {path} is one file: pass their parent directory"
        )
    if schema.channel_axis is not None and schema.layout is None:
        raise UsageError(f"channel_axis={schema.channel_axis!r} is for arrays, but the data is a table")
    if schema.hop and not schema.window:
        raise UsageError(f"hop={schema.hop} requires window, the number of rows in a sample")
    opened = {
        split: [tables.open_signal_table(path, schema) for path in paths] for split, paths in files.items()
    }
    training_split = next((split for split in ("train", UNSPLIT) if split in files), next(iter(files)))
    columns = schema.columns or column_roles.infer_columns(opened[training_split], schema, not entries)
    entry_by_path = {Path(entry.path): entry for entry in entries}
    splits, groups, recordings = {}, {}, {}
    for split, split_tables in opened.items():
        table_files = [_TableFile(table, schema, columns, [] if entries else None) for table in split_tables]
        for file in {tuple(file.roles): file for file in reversed(table_files)}.values():
            _log.info("%s: %s", file.table.path, column_roles.describe_roles(file.table, file.roles))
        if schema.window:
            splits[split], groups[split], recordings[split] = _read_windows(
                table_files, schema.window, split == training_split, entry_by_path
            )
        else:
            splits[split], group_ids = _read_rows(table_files)
            if group_ids is not None:
                groups[split] = group_ids
        if split == training_split and not schema.columns:
            _check_label_leakage(table_files[0], splits[split])
    return DatasetManifest(
        "tables",
        splits,
        schema=schema.model_copy(update={"columns": columns}),
        groups=groups,
        recordings=recordings,
    )


def _read_rows(files: list[_TableFile]) -> tuple[Split, Array | None]:
    samples = concatenate_chunks(
        features[:, None] for file in files for _, features in file.iterate_features()
    )
    split = Split(samples, np.concatenate([file.parse_labels() for file in files]))
    groups = [ids for file in files if (ids := file.parse_groups()) is not None]
    if 0 < len(groups) < len(files):
        path = next(file.table.path for file in files if "group" not in file.roles)
        raise UsageError(f"{path} has no group column, but other files of its split have one: add it")
    return split, np.concatenate(groups) if groups else None


def _read_windows(
    files: list[_TableFile], window: int, is_training_split: bool, entry_by_path: dict[Path, FileEntry]
) -> tuple[Split, Array, Recording]:
    """A window's group is its group column or directory, or else its file, or else a block of that file."""
    recordings = []
    for file in files:
        steps, starts, segments, labels = file.read_recording(window)
        if labels is None:
            labels = np.full(len(steps), entry_by_path[file.table.path].target, object)
        recordings.append((steps, starts, segments, labels))
    file_classes = [label for *_, labels in recordings for label in set(labels)]
    needs_blocks = is_training_split and len(set(file_classes)) == len(
        file_classes
    )  # No file can be held out.
    parts, offset = [], 0
    for file, (steps, starts, segments, labels) in zip(files, recordings, strict=True):
        if lost_labels := set(labels) - set(labels[starts]):
            _log.warning(
                "%s: class %r has no window=%d consecutive rows",
                file.table.path,
                str(min(lost_labels)),
                window,
            )
        recording_id = hashlib.sha256(steps.data).hexdigest()[:16]  # It is the same after a rename.
        if (group_ids := file.parse_groups()) is not None:
            group_ids = group_ids[starts]
        elif (entry := entry_by_path.get(file.table.path)) and entry.group:
            group_ids = np.full(len(starts), normalize_name(entry.group), object)
        elif needs_blocks:
            blocks = windows.assign_blocks(starts, segments, labels[starts], window)
            starts = starts[blocks >= 0]
            group_ids = np.array([f"{recording_id}:{block}" for block in blocks[blocks >= 0]], object)
        else:
            group_ids = np.full(len(starts), recording_id, object)
        parts.append((steps, starts + offset, labels[starts].astype(str).astype(object), group_ids))
        offset += len(steps)
    steps, starts, labels, all_group_ids = map(np.concatenate, zip(*parts, strict=True))
    _log.info("cut %d rows into %d windows in %d groups", len(steps), len(starts), len(set(all_group_ids)))
    return Split(windows.cut_windows(steps, starts, window), labels), all_group_ids, Recording(steps, starts)


def _check_label_leakage(file: _TableFile, split: Split) -> None:
    """Reject features that restate the label: one-hot columns beside it, or one value for each class."""
    table, schema, indices = file.table, file.schema, np.array(file.feature_indices)
    names, classes, counts = np.unique(read_all_rows(split.targets).astype(str), False, True, True)
    is_frequent = counts >= 4  # Any column is constant in a class of one sample.
    if is_frequent.sum() < 2 or counts[is_frequent].sum() < column_roles.MIN_EVIDENCE_ROWS:
        return
    label_index = file.roles.index("label") if "label" in file.roles else 0
    adjacent = np.argsort(abs(indices - label_index), kind="stable")[:_MAX_ONE_HOT_COLUMNS]
    is_one_hot = np.full(len(adjacent), list(names) == ["0", "1"] and "label" in file.roles)
    first_values = _get_feature_values(split.samples[np.unique(classes, return_index=True)[1]], schema)[
        ..., :1
    ]
    is_determined, start = np.ptp(first_values[is_frequent, :, 0], axis=0) > 0, 0
    for chunk in iterate_chunks(split.samples):
        values, chunk_classes = _get_feature_values(chunk, schema), classes[start : start + len(chunk)]
        is_determined &= (values == first_values[chunk_classes]).all((0, 2))
        is_one_hot &= (values[:, adjacent, 0].cumsum(1) == (chunk_classes == 0)[:, None]).all(0)
        start += len(chunk)
    explicit = (
        schema.feature_columns if isinstance(schema.feature_columns, tuple) else [schema.feature_columns]
    )
    is_undecided = ~np.isin(indices, [table.find_column("feature_columns", column) for column in explicit])
    if is_one_hot.any() and is_undecided[adjacent[0]]:
        raise UsageError(
            f"{table.path} has one-hot labels beside {table.describe_column(label_index)}: put the classes "
            "in one column named 'label', or list the other one-hot columns in ignore_columns"
        )
    # If the label determines every feature, the data is synthetic and has no noise.
    if len(leaking := indices[is_determined & is_undecided]) and not is_determined.all():
        others = f", like columns {','.join(map(str, leaking[1:50] + 1))}" if len(leaking) > 1 else ""
        column_roles.raise_ambiguous_role(table, leaking[0], f"restates the label{others}")


def _get_feature_values(samples: Array, schema: DataSchema) -> Array:
    """Return `samples` with the shape (N, columns, values)."""
    return samples if schema.window else samples.transpose(0, 2, 1)


def read_unlabeled_samples(
    path: Path, schema: DataSchema, in_shape: tuple[int, ...], run_labels: list[str]
) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of samples, and the line of each one's first row. A label column is not used."""
    if len(in_shape) != 2 or (in_shape[0] != 1 and not schema.window):
        raise UsageError(f"{path} is a table, but the run was not trained on rows of numbers")
    table = tables.open_signal_table(path, schema)
    file = _TableFile(
        table, schema, schema.columns or _assume_columns(table, in_shape[1], run_labels), run_labels
    )
    _log.info("%s: %s", path, column_roles.describe_roles(table, file.roles))
    if not schema.window:
        yield from ((lines, features[:, None]) for lines, features in file.iterate_features())
        return
    steps, starts, *_ = file.read_recording(schema.window)
    lines, start = file.get_lines()[starts], 0
    for chunk in iterate_chunks(windows.cut_windows(steps, starts, schema.window)):
        yield lines[start : start + len(chunk)], chunk
        start += len(chunk)


def _assume_columns(table: TextTable, length: int, run_labels: list[str]) -> TableColumns:
    """A run that was trained on arrays stores no columns. The label is last, if its values are labels."""
    features: list[ColumnRole] = ["feature"] * length
    is_label_last = {tables.parse_label(row[-1]) for row in table.head} <= set(run_labels)
    return TableColumns(names=[], roles=[*features, "label"] if is_label_last else ["label", *features])
