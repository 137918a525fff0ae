"""Unique file names and atomic writes."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path


def generate_numbered_paths(base_path: Path, suffix: str = "") -> Iterator[Path]:
    """Yield NAME, NAME-2, NAME-3 and so on, with `suffix` appended."""
    yield base_path.with_name(f"{base_path.name}{suffix}")
    for number in count(2):
        yield base_path.with_name(f"{base_path.name}-{number}{suffix}")


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file and rename it, so that `path` never holds partial content."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
