"""The files of a user's directory, and the reason why each one that is not a sample was skipped."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import median_high

from frugalconv.data.formats import audio, images, tables
from frugalconv.data.paths import PathParts, get_stem, get_suffix, parse_split_name, warn_skipped_files

MEDIA_SUFFIXES = images.SUFFIXES | audio.SUFFIXES

_DERIVED_WORDS = "previews?|thumbnails?|overlays?|visuali[sz]ations?"
_AUXILIARY_DIRECTORY_PATTERN = re.compile(
    rf"_*({_DERIVED_WORDS}|ipynb_checkpoints|lightning_logs|mlruns|wandb|venv|node_modules)", re.I
)
_AUXILIARY_STEM_PATTERN = re.compile(rf"{_DERIVED_WORDS}|montage|contact.sheet|confusion.matrix", re.I)
_DERIVED_STEM_PATTERN = re.compile(rf"(.+)[-_ .](?:{_DERIVED_WORDS}|thumb|checkpoint)", re.I)
_REPORT_DIRECTORY_NAMES = {"plot", "plots", "figures", "figs", "results", "outputs", "docs"}
_NUMBER_PATTERN = re.compile(rb"[-+]?\.?\d[\d.]*(e[-+]?\d+)?|nan", re.I)
_TEXT_PREFIX_BYTES = 2**16


class DirectoryListing:
    """`files` holds the remaining candidates for samples, relative to `root`."""

    def __init__(self, root: Path, files: list[PathParts]) -> None:
        self.root, self.files = root, files
        self._all_files = files
        self._skip_reasons: dict[PathParts, str] = {}
        self._used_paths: set[str] = set()
        self.report_directories: set[PathParts] = set()  # Excluded by name; each has images or audio.

    def get_path(self, parts: PathParts) -> str:
        return os.sep.join((str(self.root), *parts))  # noqa: PTH118  Constructing Path objects is slow.

    def select_files(self, suffixes: Collection[str]) -> list[PathParts]:
        return [parts for parts in self.files if get_suffix(parts[-1]) in suffixes]

    def select_tables(self) -> list[PathParts]:
        """Return the CSV and TSV files, or else the .txt files that hold numbers or a split."""
        return self.select_files(tables.SUFFIXES) or [
            parts
            for parts in self.select_files({".txt"})
            if parse_split_name(parts[-1]) or _is_mostly_numeric(self.root.joinpath(*parts))
        ]

    def set_skip_reason(self, files: Iterable[PathParts], reason: str) -> None:
        """Record what `report_skipped_files` says about `files`, if they end up unused."""
        self._skip_reasons |= dict.fromkeys(files, reason)

    def exclude_files(self, files: Collection[PathParts], reason: str) -> None:
        """Remove `files` from the candidates, unless none would remain."""
        if 0 < len(excluded := set(files)) < len(self.files):
            self.set_skip_reason(excluded, reason)
            self.files = [parts for parts in self.files if parts not in excluded]

    def exclude_auxiliary_files(self, keep_report_directories: bool) -> None:
        """Remove files whose type is that of samples, but which are copies or depictions of the data."""
        self.exclude_files(_find_nested_copy(self.files), "a nested copy of the dataset")
        directories = set() if keep_report_directories else _find_report_directories(self.files)
        media_directories = {parts[:-1] for parts in self.select_files(MEDIA_SUFFIXES)}
        self.report_directories = directories & media_directories
        auxiliary_files = _find_auxiliary_files(self.files, directories)
        self.exclude_files(auxiliary_files, "named like previews, plots or logs; rename any samples")

    def mark_used(self, paths: Iterable[str]) -> None:
        self._used_paths.update(paths)

    def report_skipped_files(self, default_reason: str) -> None:
        """Name every file that is not marked as used, in one warning for each reason."""
        files_by_reason = defaultdict(list)
        for parts in self._all_files:
            if self.get_path(parts) not in self._used_paths:
                files_by_reason[self._skip_reasons.get(parts, default_reason)].append(parts)
        for reason, files in files_by_reason.items():
            warn_skipped_files(self.root, files, reason)


def _is_mostly_numeric(path: Path) -> bool:
    with path.open("rb") as file:  # Without null bytes, UTF-16 digits are ASCII digits.
        tokens = re.findall(rb'[^\s,;|"]+', file.read(_TEXT_PREFIX_BYTES).replace(b"\0", b""))
    return 3 * sum(bool(_NUMBER_PATTERN.fullmatch(token)) for token in tokens) > len(tokens)


def _find_nested_copy(files: list[PathParts]) -> list[PathParts]:
    """Return the files of a subdirectory that repeats all its sibling directories, as Kaggle archives do."""
    files = [parts for parts in files if len(parts) > 1]
    for name, count in Counter(parts[0] for parts in files).items():
        if 2 * count == len(files):
            nested = [parts for parts in files if parts[0] == name]
            if [parts[1:] for parts in nested] == [parts for parts in files if parts[0] != name]:
                return nested
    return []


def _find_report_directories(files: list[PathParts]) -> set[PathParts]:
    """A directory such as figures/ may also be a class, which has about as many files as its siblings."""
    file_counts: dict[PathParts, Counter[str]] = defaultdict(Counter)  # By parent, then by subdirectory.
    for directory, count in Counter(parts[:-1] for parts in files).items():
        for index, name in enumerate((*directory, "")):  # "" counts the files of the parent itself.
            file_counts[directory[:index]][name] += count
    report_directories = set()
    for parent, counts in file_counts.items():
        names = {name for name in counts if name.lower() in _REPORT_DIRECTORY_NAMES}
        sibling_counts = [
            count
            for name, count in counts.items()
            if name not in names and not _AUXILIARY_DIRECTORY_PATTERN.fullmatch(name)
        ]
        typical_count = median_high(sibling_counts or [0])
        report_directories |= {(*parent, name) for name in names if 2 * counts[name] < typical_count}
    return report_directories


def _find_auxiliary_files(files: list[PathParts], report_directories: set[PathParts]) -> list[PathParts]:
    auxiliary_directories = {
        directory
        for directory in {parts[:-1] for parts in files}
        if any(
            directory[: index + 1] in report_directories or _AUXILIARY_DIRECTORY_PATTERN.fullmatch(name)
            for index, name in enumerate(directory)
        )
    }
    stems = [get_stem(parts[-1]) for parts in files]
    stem_paths = {(parts[:-1], stem) for parts, stem in zip(files, stems, strict=True)}
    return [
        parts
        for parts, stem in zip(files, stems, strict=True)
        if parts[:-1] in auxiliary_directories
        or _AUXILIARY_STEM_PATTERN.fullmatch(stem)
        or ((match := _DERIVED_STEM_PATTERN.fullmatch(stem)) and (parts[:-1], match[1]) in stem_paths)
    ]
