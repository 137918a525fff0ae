"""Directory traversal, the split names in file and directory names, and the report of skipped files."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

PathParts = tuple[str, ...]  # The components of a relative path.

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PREDICTIONS_MARKER = ".predictions"
# A directory that contains one of these file sets is a run, a comparison or predictions, and is not data.
_OUTPUT_MARKERS = [{"config.json", "history.csv"}, {"comparison.md", "comparison.png"}, {PREDICTIONS_MARKER}]
_IGNORED_FILENAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
_MAX_REPORTED_NAMES = 10

_log = logging.getLogger("frugalconv")


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of `name`. Compounds such as "trainset" and "trainannot" are two words."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(dataset|set|data|images|annot)(?![a-z])", r" \1", name.lower()))


def parse_split_name(name: str) -> str | None:
    """Return the split in a name such as "Training set" or "mitbih_test", if there is exactly one."""
    splits = {SPLIT_ALIASES[word] for word in tokenize_name(name) if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else None


def list_files(root: Path) -> list[PathParts]:
    """List the files under `root` in sorted order, except hidden files, OS metadata and frugalconv output."""

    def scan_directory(directory: str, parts: PathParts, ancestors: frozenset[str]) -> Iterator[PathParts]:
        if (real_path := os.path.realpath(directory)) in ancestors:  # A symbolic link forms a cycle.
            return
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        if parts and any(markers <= names for markers in _OUTPUT_MARKERS):
            return
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _IGNORED_FILENAMES:
                continue
            if entry.is_dir():
                yield from scan_directory(entry.path, (*parts, entry.name), ancestors | {real_path})
            else:
                yield (*parts, entry.name)

    return list(scan_directory(str(root), (), frozenset()))


def get_suffix(name: str | Path) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122  Constructing a million Path objects is slow.


def get_stem(filename: str) -> str:
    return os.path.splitext(filename)[0]  # noqa: PTH122


def warn_skipped_files(root: Path, files: Sequence[PathParts], reason: str) -> None:
    """Name `files` in one warning of bounded length: individually, or by pattern if there are many."""
    if not files:
        return
    names = ["/".join(parts) for parts in files]
    if len(files) > _MAX_REPORTED_NAMES:
        _log.debug("skipped in %s (%s): %s", root, reason, ", ".join(names))
        patterns = [
            (parts[0] + "/" if len(parts) > 1 else "") + "*" + get_suffix(parts[-1]) for parts in files
        ]
        examples = dict(zip(reversed(patterns), reversed(names), strict=True))
        names = [
            examples[pattern] if count == 1 else f"{count:,} of {pattern} such as {examples[pattern]}"
            for pattern, count in Counter(patterns).most_common()
        ]
    summary = ", ".join(names[:_MAX_REPORTED_NAMES]) + (", ..." if len(names) > _MAX_REPORTED_NAMES else "")
    count = "1 file" if len(files) == 1 else f"{len(files):,} files"
    _log.warning("%s: skipped %s (%s): %s", root, count, reason, summary)


def read_lines(path: Path) -> list[str]:
    """Return the nonblank lines of a UTF-8 file, without surrounding whitespace."""
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return [line.strip() for line in lines if line.strip()]
