"""Detects the layout of a user's directory, and reports the files that are not samples."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from frugalconv.data.formats import audio, images
from frugalconv.data.lazy_array import read_all_rows
from frugalconv.data.manifest import UNSPLIT, DatasetManifest, FileEntry, SampleKind, build_file_manifest
from frugalconv.data.paths import PathParts, list_files, parse_split_name, tokenize_name
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources import public_layouts
from frugalconv.data.sources.arrays import detect_array_directory
from frugalconv.data.sources.class_directories import has_class_names, list_class_entries
from frugalconv.data.sources.listing import DirectoryListing
from frugalconv.data.sources.manifest_files import build_listed_manifest, find_manifest_tables
from frugalconv.data.sources.manifest_table import ManifestTable
from frugalconv.data.sources.mask_directories import list_mask_entries
from frugalconv.data.sources.recording_directories import list_recording_entries
from frugalconv.data.sources.tables import build_table_manifest
from frugalconv.errors import UsageError


def build_directory_manifest(
    root: Path, task: str, schema: DataSchema, test_path: Path | None = None
) -> DatasetManifest:
    """Detect the layout of `root`. Files under `test_path`, which may be inside `root`, are excluded."""
    files = list_files(root)
    if test_path and root in test_path.parents:
        test_parts = test_path.relative_to(root).parts
        files = [parts for parts in files if parts[: len(test_parts)] != test_parts]
    if task == "classify" and (manifest := detect_array_directory(root, files, schema)):
        return manifest
    # Descend through single wrapper directories, such as those of an extracted archive.
    while len({parts[0] for parts in files}) == 1 and len(files[0]) > 1 and not parse_split_name(files[0][0]):
        root, files = root / files[0][0], [parts[1:] for parts in files]
    listing = DirectoryListing(root, files)
    if schema.version > 1:
        listing.exclude_auxiliary_files(keep_report_directories=schema.class_level is not None)
    try:
        if manifest := public_layouts.detect_public_layout(listing, task, schema.version):
            manifest = replace(manifest, schema=schema)
        else:
            manifest = _build_media_manifest(listing, task, schema) or _build_table_manifest(listing, schema)
    except UsageError:
        listing.mark_used(map(listing.get_path, listing.files))
        listing.report_skipped_files("")  # Only the excluded files, whose absence may be the cause.
        raise
    if manifest.kind != "tables":
        for split in manifest.splits.values():
            listing.mark_used(read_all_rows(split.samples))
            listing.mark_used(read_all_rows(split.targets))
    listing.report_skipped_files(f"not among the dataset's {manifest.kind}")
    return manifest


def _build_media_manifest(listing: DirectoryListing, task: str, schema: DataSchema) -> DatasetManifest | None:
    """Return the manifest of images or audio, or None if the samples are in tables instead."""
    image_files, audio_files = listing.select_files(images.SUFFIXES), listing.select_files(audio.SUFFIXES)
    kind: SampleKind = "images" if task != "classify" or len(image_files) > len(audio_files) else "audio"
    if not (files := image_files if kind == "images" else audio_files):
        if task != "classify":
            raise UsageError(f"{listing.root} has no images")
        return None
    entries, layout_error = [], None
    try:
        entries = _list_entries(listing, files, task, schema)
    except UsageError as error:
        layout_error = error
    has_directory_targets = bool(entries) and (task != "classify" or has_class_names(entries))
    if schema.version > 1 and (
        manifests := find_manifest_tables(listing, task, schema, has_directory_targets)
    ):
        if has_directory_targets and not _overrides_directories(manifests, entries, task, schema):
            has_splits = entries[0].split != UNSPLIT
            manifests = [
                table
                for table in manifests
                if table.has_groups_or_splits or (table.split_name and not has_splits)
            ]
        else:
            entries = []
            listing.set_skip_reason(files, "no label in a CSV manifest")
        if manifests:
            listing.mark_used(str(table.path) for table in manifests)
            return build_listed_manifest(manifests, entries or None, task, schema, listing.root)
    if task == "classify" and not has_directory_targets and (table_files := listing.select_tables()):
        # Beside tables, the images of one directory are illustrations.
        directory_count = len({parts[:-1] for parts in files if len(parts) > 1})
        if directory_count == 0 or (directory_count == 1 and schema.version > 1):
            return None
        if schema.version > 1 and len(names := sorted({str(entry.target) for entry in entries})) > 1:
            raise UsageError(
                f"{listing.get_path(table_files[0])} names no files, and the directories {names[0]!r} and "
                f"{names[1]!r} do not look like classes: add a column of paths, or move the table"
            )
    if layout_error:
        raise layout_error
    if task == "segment" and any("annot" in tokenize_name(parts[0]) for parts in files):
        camvid_fields = {"class_names": public_layouts.CAMVID_CLASS_NAMES, "settings": {"ignore_label": 11}}
        return build_file_manifest(kind, entries, schema=schema, **camvid_fields)
    return build_file_manifest(kind, entries, schema=schema)


def _list_entries(
    listing: DirectoryListing, files: list[PathParts], task: str, schema: DataSchema
) -> list[FileEntry]:
    if task == "classify":
        return list_class_entries(listing, files, schema)
    if task == "segment":
        return list_mask_entries(listing, files)
    low_resolution = {parts for parts in files if "lr" in tokenize_name(" ".join(parts))}
    listing.set_skip_reason(low_resolution, "named LR; low-resolution inputs are generated")
    files = [parts for parts in files if parts not in low_resolution] or files
    paths_by_split = _group_by_split(listing, files, use_filenames=False)
    return [FileEntry(split, path, path) for split, paths in paths_by_split.items() for path in paths]


def _overrides_directories(
    manifests: list[ManifestTable], entries: list[FileEntry], task: str, schema: DataSchema
) -> bool:
    """Return whether the targets come from `manifests`, although the directories also define some."""
    labeled_tables = [table for table in manifests if table.named_target_column is not None]
    if task != "classify" or schema.label_column is not None or "label" in (schema.manifest_columns or {}):
        return bool(labeled_tables) or schema.label_column is not None
    directory_labels = {str(entry.path): str(entry.target) for entry in entries}
    for table in labeled_tables:
        assert table.path_column is not None
        assert table.named_target_column is not None
        label_by_directory, directory_by_label = dict[str, str](), dict[str, str]()
        for line, row in table.rows:
            paths, label = table.find_files(row[table.path_column]), row[table.named_target_column]
            if len(paths) != 1 or (directory := directory_labels.get(paths[0])) is None:
                continue
            if (
                label_by_directory.setdefault(directory, label) != label
                or directory_by_label.setdefault(label, directory) != directory
            ):
                raise UsageError(
                    f"{table.path}, line {line}: the label {label!r} disagrees with the class directory "
                    f"{directory!r}. To use the file's labels, set label_column or pass the file as the "
                    "data; to use the directories, move the file"
                )
    return False


def _build_table_manifest(listing: DirectoryListing, schema: DataSchema) -> DatasetManifest:
    if not (files := listing.select_tables()):
        raise UsageError(
            f"{listing.root} has no class directories of images or audio, no CSV files, and no IDX files "
            "such as train-images-idx3-ubyte[.gz]; for an .npz, pass the path of the file"
        )
    entries = list_recording_entries(listing, files, schema)
    paths_by_split = defaultdict(list) if entries else _group_by_split(listing, files, use_filenames=True)
    for entry in entries:
        paths_by_split[entry.split].append(str(entry.path))
    listing.mark_used(path for paths in paths_by_split.values() for path in paths)
    return build_table_manifest(
        {split: list(map(Path, paths)) for split, paths in paths_by_split.items()}, schema, entries
    )


def _group_by_split(
    listing: DirectoryListing, files: list[PathParts], use_filenames: bool
) -> dict[str, list[str]]:
    """Group `files` by the split name in their directory names, and in their filenames if `use_filenames`."""
    groups = defaultdict(list)
    for parts in files:
        groups[parse_split_name(" ".join(parts if use_filenames else parts[:-1])) or UNSPLIT].append(parts)
    if len(groups) > 1:
        listing.set_skip_reason(groups.pop(UNSPLIT, []), "not in a train, val or test split")
    return {split: list(map(listing.get_path, group)) for split, group in groups.items()}
