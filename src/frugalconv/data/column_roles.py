"""Assigns a role to each column of a training table, and finds those columns in later tables.

A column's role comes from a setting, or else from its name, or else it is a feature. A feature whose values
suggest another role is an error that names the settings that decide.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import NoReturn

import numpy as np

from frugalconv.data.formats.csv_reader import Row, TextTable, is_mostly_numeric, normalize_name
from frugalconv.data.formats.tables import LABEL_NAMES, estimate_numbers, parse_label, read_text_columns
from frugalconv.data.lazy_array import Array
from frugalconv.data.schema import ColumnRole, DataSchema, TableColumns
from frugalconv.errors import UsageError

_SUFFIX = r"[ .-]?(id|no\.?|nr\.?|num|number|code|name)?"
GROUP_NAME_PATTERN = re.compile(f"(patient|subject|subj|speaker|participant|user|person|volunteer){_SUFFIX}")
RECORDING_NAME_PATTERN = re.compile(f"(recording|record|session|trial|experiment|series|group|fold){_SUFFIX}")
_IDENTIFIER_NAME_PATTERN = re.compile(r"#|(.*[ .-])?(id|idx|uuid)|index|unnamed: \d+|file ?(name)?|path")
_TIME_NAME_PATTERN = re.compile(r"(t|time ?(stamp|step)?|date ?(time)?|seconds)( ?[(\[].*| [mµun]?s| sec)?")
_OUTER_COLUMN_COUNT = (
    4  # At each end. The values of inner columns are inspected only if they are named or text.
)
MIN_EVIDENCE_ROWS = 16  # In fewer rows, a pattern of values may be chance.


def infer_columns(tables: list[TextTable], schema: DataSchema, has_label: bool = True) -> TableColumns:
    """Return the roles of the columns that the training `tables` share. One is the label if `has_label`."""
    table = tables[0]
    explicit_roles = _resolve_settings(table, schema)
    roles = _get_named_roles(table, explicit_roles)
    if not has_label:
        roles = ["ignored" if role == "label" else role for role in roles]
    free = [index for index, role in enumerate(roles) if role == "feature"]
    outer = {*free[:_OUTER_COLUMN_COUNT], *free[-_OUTER_COLUMN_COUNT:]}
    inspected = [
        index for index, role in enumerate(roles) if _needs_inspection(table, index, role, index in outer)
    ]
    cells = _read_columns(tables, inspected)
    for index in cells.keys() - explicit_roles.keys():
        if roles[index] == "feature" and len(cells[index]) >= MIN_EVIDENCE_ROWS:
            roles[index] = _get_sequence_role(cells[index])
    if has_label and "label" not in roles:
        undecided = {index: cells[index] for index in cells if index not in explicit_roles}
        roles[_choose_label(table, roles, undecided)] = "label"
    label_index = roles.index("label") if has_label else None
    if label_index is not None and label_index not in cells:
        cells |= _read_columns(tables, [label_index])
    for index in sorted(cells.keys() - explicit_roles.keys() - {label_index}):
        if (
            label_index is not None
            and roles[index] != "group"
            and _restates_label(table, index, label_index, cells[index], cells[label_index])
        ):
            roles[index] = "ignored"
        elif doubt := _find_doubt(table, index, roles, cells[index], schema):
            raise_ambiguous_role(table, index, doubt)
    if "feature" not in roles:
        raise UsageError(f"{table.path} has no feature columns: check ignore_columns, or set feature_columns")
    return TableColumns(names=table.header, roles=roles)


def has_named_label(table: TextTable, schema: DataSchema) -> bool:
    """Return whether `label_column` or a column's name gives the label."""
    return "label" in _get_named_roles(table, _resolve_settings(table, schema))


def find_label_candidates(table: TextTable, schema: DataSchema) -> list[int]:
    """Return the columns without a role whose first rows repeat text, or integers if they are at an end."""
    explicit_roles = _resolve_settings(table, schema)
    roles = _get_named_roles(table, explicit_roles)
    free = [index for index, role in enumerate(roles) if role == "feature"]
    candidates = []
    for index in (index for index in free if index not in explicit_roles):
        cells = [row[index] for row in table.head]
        is_discrete = index in (free[0], free[-1]) and not _has_fractions(estimate_numbers(cells))
        if (is_discrete or not is_mostly_numeric(cells[:9])) and len(set(cells)) < max(2, len(cells)):
            candidates.append(index)
    return candidates


def raise_ambiguous_role(table: TextTable, index: int, doubt: str) -> NoReturn:
    raise UsageError(
        f"{table.path}, {table.describe_column(index)} {doubt}: set ignore_columns={index + 1}, or else "
        "feature_columns, group_column or label_column"
    )


def _resolve_settings(table: TextTable, schema: DataSchema) -> dict[int, ColumnRole]:
    settings: dict[str, ColumnRole] = {
        "label_column": "label",
        "group_column": "group",
        "ignore_columns": "ignored",
        "feature_columns": "feature",
    }
    roles: dict[int, ColumnRole] = {}
    for setting, role in settings.items():
        value = getattr(schema, setting)
        for column in value if isinstance(value, tuple) else [] if value is None else [value]:
            if roles.setdefault(index := table.find_column(setting, column), role) != role:
                raise UsageError(f"{setting}={column!r}, but that column is also set as {roles[index]}")
    return roles


def _get_named_roles(table: TextTable, explicit_roles: dict[int, ColumnRole]) -> list[ColumnRole]:
    """Return `explicit_roles`, and for the other columns the role that their name gives."""
    names = {
        index: normalize_name(re.sub(r"(?<=[a-z])I[dD]$", " id", name))
        for index, name in enumerate(table.header)
        if index not in explicit_roles
    }
    roles = dict(explicit_roles)
    for index, name in names.items():
        if _TIME_NAME_PATTERN.fullmatch(name):
            roles[index] = "time"
        elif _IDENTIFIER_NAME_PATTERN.fullmatch(name) or (index, name) == (0, ""):
            roles[index] = "identifier"
    for pattern in (GROUP_NAME_PATTERN, RECORDING_NAME_PATTERN):  # A subject contains its recordings.
        matches = [index for index, name in names.items() if pattern.fullmatch(name)]
        if len(matches) > 1 and "group" not in roles.values():
            raise_ambiguous_role(
                table, matches[0], f"or {table.describe_column(matches[1])} may be the group"
            )
        roles |= dict.fromkeys(matches, "identifier" if "group" in roles.values() else "group")
    has_coordinates = "x" in names.values()
    for label_name in LABEL_NAMES if has_coordinates else (*LABEL_NAMES, "y"):
        if "label" not in roles.values() and label_name in names.values():
            roles[next(index for index, name in names.items() if name == label_name)] = "label"
    return [roles.get(index, "feature") for index in range(table.column_count)]


def _needs_inspection(table: TextTable, index: int, role: ColumnRole, is_outer: bool) -> bool:
    cells = [row[index] for row in table.head[: None if is_outer else 9]]
    if role != "feature" or not is_mostly_numeric(cells) or _get_words(table, index) & set(LABEL_NAMES):
        return role != "ignored"
    if not is_outer:
        return False
    numbers = estimate_numbers(cells)
    return not _has_fractions(numbers) or _is_increasing(numbers)


def _read_columns(tables: list[TextTable], indices: list[int]) -> dict[int, Row]:
    """Concatenate the columns that have `indices` in the first table."""
    first, columns = tables[0], {index: Row() for index in indices}
    names = [normalize_name(name) for name in first.header]
    for table in tables if indices else []:
        file_names = [normalize_name(name) for name in table.header]
        if table.column_count != first.column_count:
            continue  # `match_columns` accepts or rejects it.
        is_reordered = names != file_names and sorted(names) == sorted(file_names)
        positions = [file_names.index(names[index]) if is_reordered else index for index in indices]
        cells = read_text_columns(table, positions)
        for index, position in zip(indices, positions, strict=True):
            columns[index] += cells[position]
    return columns


def _get_sequence_role(cells: Row) -> ColumnRole:
    """Distinct text and equally spaced integers, in any order, are identifiers; other such numbers, time."""
    if not is_mostly_numeric(cells[:99]):
        return "identifier" if len(set(cells)) == len(cells) else "feature"
    numbers = estimate_numbers(cells)
    for steps in (np.diff(numbers), np.diff(np.sort(numbers))):
        step = np.median(steps)
        if step and np.isclose(steps, step, rtol=1e-3, atol=0).mean() > 0.9:  # It may restart in each file.
            return "time" if _has_fractions(numbers) else "identifier"
    return "feature"


def _choose_label(table: TextTable, roles: list[ColumnRole], cells: dict[int, Row]) -> int:
    """Return the only column whose values can be classes: text, or integers in the first or last column."""
    free = [index for index, role in enumerate(roles) if role == "feature"]
    texts = {index for index in free if index in cells and not is_mostly_numeric(cells[index][:99])}
    ends = {*free[:1], *free[-1:]}
    if texts & ends and not _has_fractional_features(table, roles):
        ends = set()  # Among integers, a column of integers is a feature.
    values = {index: set(map(parse_label, set(cells[index]))) for index in (texts | ends) & cells.keys()}
    possible = sorted(index for index in values if None not in values[index])
    repeated = [index for index in possible if 2 <= len(values[index]) <= len(cells[index]) / 2]
    # With no possible column, `parse_labels` names the invalid cell in the last.
    candidates = repeated or possible or free[-1:]
    if len(candidates) != 1:
        columns = " or ".join(map(table.describe_column, candidates[:5])) or "no column"
        raise UsageError(f"{table.path}: {columns} may be the label: set label_column to its name or number")
    return candidates[0]


def _restates_label(table: TextTable, index: int, label_index: int, cells: Row, labels: Row) -> bool:
    """Return whether the label determines the column, and the column is text or is named like the label."""
    words = {*LABEL_NAMES, *_get_words(table, label_index)}
    is_named = _get_words(table, index) & words or not is_mostly_numeric(cells[:99])
    return bool(is_named) and len(set(zip(labels, cells, strict=True))) == len(set(labels)) < len(labels)


def _find_doubt(
    table: TextTable, index: int, roles: list[ColumnRole], cells: Row, schema: DataSchema
) -> str | None:
    """Return why the values of a column contradict `roles[index]`, or None."""
    role, name = roles[index], normalize_name(table.header[index]) if table.header else ""
    is_numeric, unique_count = is_mostly_numeric(cells[:99]), len(set(cells))
    numbers = estimate_numbers(cells if is_numeric else [])
    if role == "time":
        if schema.window is None:
            raise UsageError(
                f"{table.path}, {table.describe_column(index)} is a time: if each row is one time step of a "
                f"recording, set window to the rows per sample; if each row is a sample, set "
                f"ignore_columns={index + 1} or feature_columns={index + 1}"
            )
        return (
            "is named as a time, but does not increase"
            if (np.diff(numbers) < 0).sum() > len(cells) / 4
            else None
        )
    if role != "feature":
        if _has_fractions(numbers):
            return f"is named as {'a group' if role == 'group' else 'an identifier'}, but has fractions"
        may_be_group = role == "identifier" and name.endswith("id") and "group" not in roles
        return (
            "has repeated identifiers, which may be groups"
            if may_be_group and unique_count < len(cells)
            else None
        )
    if name in LABEL_NAMES and not _has_fractions(numbers):
        label = table.describe_column(roles.index("label")) if "label" in roles else "the class directory"
        return f"is named as a label, but differs from {label}"
    if not is_numeric:
        return "has text, not numbers" if any(cells) else "is empty"
    if len(cells) < MIN_EVIDENCE_ROWS:
        return None
    if _is_increasing(numbers):
        return "increases from row to row, as an identifier or a time does"
    is_unnamed = name in ("", "no", "no.", "nr", "nr.", "row", "number") or name.isdecimal()
    if (
        is_unnamed
        and max(Counter(cells).values()) < 0.9 * len(cells)  # Not zero padding.
        and not _has_fractions(numbers)
        and _has_fractional_features(table, roles)
    ):
        return "has integers among fractions, as an identifier or a group does"
    return None


def _has_fractional_features(table: TextTable, roles: list[ColumnRole]) -> bool:
    indices = [index for index, role in enumerate(roles) if role == "feature"]
    return _has_fractions(estimate_numbers([row[index] for row in table.head[:9] for index in indices]))


def _has_fractions(numbers: Array) -> bool:
    return bool((numbers[np.isfinite(numbers)] % 1 != 0).any())


def _is_increasing(numbers: Array) -> bool:
    return len(numbers) > 1 and bool((np.diff(numbers) > 0).mean() > 0.95)


def _get_words(table: TextTable, index: int) -> set[str]:
    return set(re.findall(r"[^\W\d_]{2,}", table.header[index].casefold())) if table.header else set()


def match_columns(
    table: TextTable, columns: TableColumns, version: int, run_labels: Collection[str] | None = None
) -> tuple[list[int], list[ColumnRole]]:
    """Return the index in `table` of each training feature, in training order, and each column's role.

    `run_labels` is given for prediction, where the label column is optional.
    """
    names, file_names = (list(map(normalize_name, row)) for row in (columns.names, table.header))
    feature_names = [name for name, role in zip(names, columns.roles, strict=False) if role == "feature"]
    counts = Counter(file_names)
    unmatched = [name for name in feature_names if counts[name] != 1]
    if names and names == file_names:
        roles = columns.roles
    elif feature_names and not unmatched and len(set(feature_names)) == len(feature_names):
        stored_roles = dict(zip(names, columns.roles, strict=True))
        if "label" in columns.roles and names[columns.roles.index("label")] not in counts:
            stored_roles |= {name: "label" for name in LABEL_NAMES if name not in stored_roles}
        roles = [stored_roles.get(name, "ignored") for name in file_names]
        indices = {name: index for index, name in enumerate(file_names)}
        return [indices[name] for name in feature_names], roles
    elif names and file_names and version > 1:
        name = (unmatched or feature_names)[0]
        raise UsageError(
            f"{table.path} has {counts[name] or 'no'} columns named {name!r}, a training feature: "
            "give the features the same unique names in every file"
        )
    else:
        roles = _match_positions(table, columns.roles, version, run_labels)
    return [index for index, role in enumerate(roles) if role == "feature"], roles


def _match_positions(
    table: TextTable, stored_roles: list[ColumnRole], version: int, run_labels: Collection[str] | None
) -> list[ColumnRole]:
    """Return the only arrangement of `stored_roles` that fits `table`. Only features are never omitted."""
    named_roles = _get_named_roles(table, {})
    free = [index for index, role in enumerate(named_roles) if role == "feature"]
    needs_label = run_labels is None and "label" not in named_roles
    if needs_label and table.column_count == len(stored_roles):
        return stored_roles
    layouts = [
        [role for role in stored_roles if role == "feature" or (has_label if role == "label" else has_others)]
        for has_label in ([False] if "label" in named_roles else [True] if needs_label else [True, False])
        for has_others in (True, False)
    ]
    first_cells = [row[0] for row in table.head]
    row_numbers = [list(map(str, range(start, start + len(first_cells)))) for start in (0, 1)]
    index_count = int(len(first_cells) > 1 and first_cells in row_numbers)
    if version == 1:  # These runs skipped leading identifiers without storing them.
        index_count = max(index_count, len(free) - len(layouts[0]))
    prefix: list[ColumnRole] = ["identifier"] * index_count
    layouts += [prefix + layout for layout in layouts]

    candidates = {}
    for layout in (layout for layout in layouts if len(layout) == len(free)):
        roles = [*named_roles]
        for index, role in zip(free, layout, strict=True):
            roles[index] = role
        cells = {row[free[layout.index("label")]] for row in table.head} if "label" in layout else set()
        numbers = {parse_label(cell) for cell in cells if is_mostly_numeric([cell])}
        if run_labels is None or numbers <= set(run_labels):
            candidates[tuple(role == "feature" for role in roles)] = roles
    if len(candidates) != 1:
        raise UsageError(
            f"{table.path} has {len(free)} columns, but the run takes {stored_roles.count('feature')} "
            f"features{' and a label' * needs_label}, and cannot tell which they are: remove the other "
            "columns, or add a header that names them id or label"
        )
    return candidates.popitem()[1]


def describe_roles(table: TextTable, roles: list[ColumnRole]) -> str:
    """Return, for example, "100 features; label: column 101 ('class')"."""
    parts = [f"{roles.count('feature'):,} features"]
    for role in ("label", "group", "time", "identifier", "ignored"):
        if names := [table.describe_column(index) for index, other in enumerate(roles) if other == role]:
            parts.append(
                f"{role}: {', '.join(names[:8])}" + (f" and {len(names) - 8} more" if names[8:] else "")
            )
    return "; ".join(parts)


def convert_format_3_columns(names: list[str], label_end: int, feature_count: int) -> TableColumns:
    """Return the roles of a run that stored only its `names` and `label_end`: every other is a feature."""
    is_y_coordinate = "x" in names and "y" in names[1:-1]
    label_names = LABEL_NAMES if is_y_coordinate else (*LABEL_NAMES, "y")
    roles: list[ColumnRole] = ["feature"] * (len(names) or feature_count + 1)
    roles[next((names.index(name) for name in label_names if name in names), label_end)] = "label"
    return TableColumns(names=names, roles=roles)
