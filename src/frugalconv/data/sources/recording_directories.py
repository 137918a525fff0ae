"""Recordings in class directories, such as walk/1.csv and run/1.csv, which have no label column."""

from pathlib import Path

from frugalconv.data import column_roles
from frugalconv.data.formats.tables import open_signal_table
from frugalconv.data.manifest import UNSPLIT, FileEntry
from frugalconv.data.paths import PathParts, parse_split_name
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.class_directories import has_class_names, list_class_entries
from frugalconv.data.sources.listing import DirectoryListing
from frugalconv.errors import UsageError


def list_recording_entries(
    listing: DirectoryListing, files: list[PathParts], schema: DataSchema
) -> list[FileEntry]:
    """Return the tables with the labels of their directories, or no entries if a column is the label."""
    if not _has_directory_labels(listing, files, schema):
        return []
    if schema.label_column is not None:
        raise UsageError(
            f"label_column={schema.label_column!r} and class_level={schema.class_level} both set the label: "
            "remove one"
        )
    if not schema.window:
        raise UsageError(
            f"{listing.root} has tables in class directories: if each file is a recording, set window to the "
            "rows per sample; if each row is a sample, set label_column to its column of classes"
        )
    entries = list_class_entries(listing, files, schema)
    splits = [parse_split_name(Path(entry.path).name) for entry in entries]
    if all(splits) and entries[0].split == UNSPLIT and len(set(splits)) > 1:
        return [entry._replace(split=str(split)) for entry, split in zip(entries, splits, strict=True)]
    return entries


def _has_directory_labels(listing: DirectoryListing, files: list[PathParts], schema: DataSchema) -> bool:
    if schema.columns or schema.layout or schema.version == 1:
        return schema.columns is not None and "label" not in schema.columns.roles
    if schema.class_level is not None:
        return True
    directories = {tuple(name for name in parts[:-1] if not parse_split_name(name)) for parts in files} - {()}
    if len(directories) < 2:
        return False
    table = open_signal_table(Path(listing.get_path(files[0])), schema)
    if column_roles.has_named_label(table, schema):
        return False
    if not (candidates := column_roles.find_label_candidates(table, schema)):
        return True
    if not has_class_names([FileEntry(UNSPLIT, "", "/".join(names)) for names in directories]):
        return False
    # In a table of signals, a class has many rows. The integers of a sensor repeat less often.
    if not schema.window and 2 * len({row[candidates[-1]] for row in table.head}) <= max(2, len(table.head)):
        return False
    raise UsageError(
        f"{table.path}: the label may be {table.describe_column(candidates[-1])} or the directory: set "
        f"label_column={candidates[-1] + 1}, or set class_level=1 and window"
    )
