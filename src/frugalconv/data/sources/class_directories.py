"""Labels and splits from directory names: class/file, split/class/file and class/split/file."""

from collections import defaultdict

from frugalconv.data.manifest import UNSPLIT, FileEntry
from frugalconv.data.paths import PathParts, parse_split_name, tokenize_name
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.listing import DirectoryListing
from frugalconv.data.sources.mask_directories import GENERIC_WORDS, LAYOUT_WORDS, MASK_WORDS
from frugalconv.errors import UsageError

_UNLABELED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "inference"}
_WRAPPER_WORDS = GENERIC_WORDS | {"audio", "wav", "wavs"}
_CONTAINER_WORDS = _WRAPPER_WORDS | {"part", "fold", "batch", "shard", "patient", "subject", "speaker"}


def list_class_entries(
    listing: DirectoryListing, files: list[PathParts], schema: DataSchema
) -> list[FileEntry]:
    """Label `files` by directory. In version 1 of the schema, no directory is a wrapper or unlabeled."""
    root = listing.root
    listing.set_skip_reason(files, "not in a class directory")
    levels = {parts: parts[:-1] for parts in files if len(parts) > 1}  # The directories that have a meaning.
    if schema.version > 1:
        while len(names := {level[0] for level in levels.values()}) == 1 and _is_wrapper(min(names), levels):
            root, levels = root / names.pop(), {parts: level[1:] for parts, level in levels.items()}
        levels = _collapse_split_directories(levels)
    directories = set(levels.values())
    top_names = sorted({level[0] for level in directories})
    mask_names = [name for name in top_names if MASK_WORDS & set(tokenize_name(name))]
    if mask_names and all(set(tokenize_name(name)) <= LAYOUT_WORDS for name in top_names):
        raise UsageError(
            f"{root / mask_names[0]} seems to contain masks: use a segmentation model such as unet"
        )
    # A directory named "train" that directly contains the files is a class, like "bus".
    has_outer_splits = any(len(level) > 1 and parse_split_name(level[0]) for level in directories)
    non_splits = [name for name in top_names if not parse_split_name(name)]
    if has_outer_splits:
        for name in non_splits:
            if not _UNLABELED_WORDS & set(tokenize_name(name)):
                raise UsageError(f"{root / name} is not a train, val or test directory: rename or move it")
        directories = {level for level in directories if len(level) > 1 and level[0] not in non_splits}
    elif not top_names or (len(top_names) > 1 and not non_splits):
        raise UsageError(
            f"{root.joinpath(*top_names[:1])} has no class directories: create one for each class, or add a "
            "CSV file with the columns path and label"
        )

    has_inner_splits = all(len(level) > 1 and parse_split_name(level[1]) for level in directories)
    class_index, split_index = (1, 0) if has_outer_splits else (0, 1)
    splits = {
        level: str(parse_split_name(level[split_index])) if has_outer_splits or has_inner_splits else UNSPLIT
        for level in directories
    }
    # The directories from the class level down.
    sublevels = {level: level[class_index:] for level in directories}
    if has_inner_splits and not has_outer_splits:
        sublevels = {level: (level[0], *level[2:]) for level in directories}
    if schema.version > 1 and schema.class_level is None and schema.layout is None:
        _check_class_level(
            listing, {parts: sublevels[level] for parts, level in levels.items() if level in splits}
        )
    entries = []
    for parts, level in levels.items():
        if level not in splits:
            continue
        path, (first, *deeper) = listing.get_path(parts), sublevels[level]
        if schema.class_level == 2 and deeper:
            entries.append(FileEntry(splits[level], path, deeper[0], group=first))
        elif schema.class_level == 2 and schema.layout is None:
            raise UsageError(f"class_level=2 requires GROUP/CLASS/ directories, but {path} is not in one")
        else:
            entries.append(FileEntry(splits[level], path, first))
    return entries


def _check_class_level(listing: DirectoryListing, sublevels: dict[PathParts, PathParts]) -> None:
    """Raise `UsageError` if other directories than the first of `sublevels` could be the classes."""
    first_names = {sublevel[0] for sublevel in sublevels.values()}
    for directory in sorted(listing.report_directories):
        parent, depth = directory[:-1], len(directory) - 1
        if any(parts[:depth] == parent and parts[depth] == names[0] for parts, names in sublevels.items()):
            raise UsageError(
                f"{listing.get_path(directory)} may be a small class or may hold no samples: set "
                "class_level=1 to train on it, or move it out of the dataset"
            )
    if all(len(sublevel) > 1 for sublevel in sublevels.values()):
        second_names = sorted({sublevel[1] for sublevel in sublevels.values()})
        if 1 < len(second_names) < len(first_names):
            raise UsageError(
                f"{listing.root} has {len(first_names)} directories with subdirectories such as "
                f"{second_names[0]!r} and {second_names[1]!r}: set class_level=1 if the directories are the "
                "classes, or class_level=2 if they are groups, such as patients, of class subdirectories"
            )


def has_class_names(entries: list[FileEntry]) -> bool:
    """Return whether the directories of `entries` look like classes, unlike part_1 and part_2."""
    labels = {str(entry.target) for entry in entries}
    word_sets = {frozenset(tokenize_name(label)) for label in labels}
    return len(labels) > 1 and (len(word_sets) > 1 or _CONTAINER_WORDS.isdisjoint(*word_sets))


def _is_wrapper(name: str, levels: dict[PathParts, PathParts]) -> bool:
    return not parse_split_name(name) and all(len(level) > 1 for level in levels.values())


def _collapse_split_directories(levels: dict[PathParts, PathParts]) -> dict[PathParts, PathParts]:
    """Remove the only subdirectory of a split if it is not a class, as in train/train/ or train/images/."""
    children: dict[str, set[str]] = defaultdict(set)
    for level in set(levels.values()):
        children[level[0]].update(level[1:2])
    wrapped_names = set()
    for name, child_names in children.items():
        if len(child_names) == 1 and (split := parse_split_name(name)):
            (child,) = child_names
            words = set(tokenize_name(child))
            if parse_split_name(child) == split or (words and words <= _WRAPPER_WORDS):
                wrapped_names.add(name)
    if not wrapped_names:
        return levels
    return _collapse_split_directories(
        {
            parts: level[:1] + level[2:] if level[0] in wrapped_names else level
            for parts, level in levels.items()
        }
    )
