"""Finds the image or audio file that a cell of a CSV manifest names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from frugalconv.data.paths import PathParts, get_stem, get_suffix
from frugalconv.data.sources.listing import MEDIA_SUFFIXES


class FileIndex:
    """`list_files` returns the media files under `root`. It is called only if a cell is not an exact path."""

    def __init__(self, root: Path, list_files: Callable[[], Iterable[PathParts]]) -> None:
        self.root, self._list_files = root, list_files

    def find_files(self, cell: str, directory: Path) -> list[str]:
        """Return the files that `cell` may name, in a manifest that is in `directory`.

        It is a path relative to `directory` or `root`, the end of a file's path with or without its suffix,
        or a path on another machine that ends with a file's path.
        """
        name = cell.replace("\\", "/")
        if get_suffix(name) in MEDIA_SUFFIXES:
            for parent in (directory, self.root):
                if os.path.isfile(path := os.path.join(parent, name)):  # noqa: PTH113, PTH118  Path is slow.
                    return [os.path.normpath(path)]
        key_parts = [part for part in _normalize_key(name).split("/") if part not in ("", ".", "..")]
        for start in range(len(key_parts)):
            files = self._files_by_key.get("/".join(key_parts[start:]), [])
            if matches := [parts for parts in files if not start or len(parts) == len(key_parts) - start]:
                return [os.sep.join((str(self.root), *parts)) for parts in matches]  # noqa: PTH118
        return []

    @cached_property
    def _files_by_key(self) -> dict[str, list[PathParts]]:
        files_by_key = defaultdict(list)
        for parts in self._list_files():
            for start in range(len(parts)):
                key = _normalize_key("/".join(parts[start:]))
                files_by_key[key].append(parts)
                files_by_key[get_stem(key)].append(parts)
        return files_by_key


def _normalize_key(path: str) -> str:
    """Windows and macOS ignore case, and macOS decomposes accents."""
    return unicodedata.normalize("NFC", path).casefold()
