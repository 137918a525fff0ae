"""The cache directory of built-in datasets, and downloads into it."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from http.client import HTTPException
from itertools import chain
from pathlib import Path

from frugalconv.errors import UsageError


def get_cache_directory() -> Path:
    return Path(os.environ.get("FRUGALCONV_DATA", "~/.cache/frugalconv")).expanduser()


@contextmanager
def wrap_download_errors(name: str, origin: str, directory: Path) -> Iterator[None]:
    """Redirect progress to stderr. On failure, tell the user to save `origin` in `directory` manually."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (RuntimeError, OSError, HTTPException) as error:
        raise UsageError(
            f"could not download {name} ({str(error)[:60].strip()}). Put {origin} in {directory}."
        ) from error


def download_and_extract(name: str, url: str, md5: str) -> Path:
    """Extract into a temporary directory and rename it, so that a partial extraction is never used."""
    from torchvision.datasets.utils import download_and_extract_archive

    cache_directory = get_cache_directory()
    directory, partial_directory = cache_directory / name, cache_directory / f".{name}.partial"
    if not directory.is_dir():
        with wrap_download_errors(name, url, cache_directory):
            download_and_extract_archive(url, cache_directory, partial_directory, md5=md5)
        extracted = partial_directory / name if (partial_directory / name).is_dir() else partial_directory
        extracted.rename(directory)
        shutil.rmtree(partial_directory, ignore_errors=True)
    return directory


def extract_into_cache(name: str, url: str, md5: str, is_complete: bool) -> None:
    """Extract an archive that shares its directory with others, unless an earlier extraction finished.

    `is_complete` tells whether all files exist. A marker file reveals that the last one may be truncated.
    """
    from torchvision.datasets.utils import download_url, extract_archive

    archive_path = get_cache_directory() / url.rpartition("/")[2]
    marker_path = archive_path.with_name(f".{archive_path.name}.partial")
    if is_complete and not marker_path.exists():
        return
    with wrap_download_errors(name, url, archive_path.parent):
        download_url(url, archive_path.parent, md5=md5)
        marker_path.touch()
        extract_archive(archive_path)
    marker_path.unlink(missing_ok=True)


def extract_imagenet(root: Path) -> None:
    """Extract each missing split and rename it. torchvision would take a partial directory as complete."""
    from torchvision.datasets import imagenet

    if not (root / imagenet.META_FILE).exists():
        imagenet.parse_devkit_archive(root)
    for split, parse_archive in {
        "train": imagenet.parse_train_archive,
        "val": imagenet.parse_val_archive,
    }.items():
        directory, partial_directory = root / split, root / f".{split}.partial"
        if not directory.is_dir():
            shutil.rmtree(partial_directory, ignore_errors=True)
            parse_archive(root, folder=partial_directory.name)
            partial_directory.rename(directory)
        elif leftover := next(chain(directory.glob("*.JPEG"), directory.glob("n*.tar")), None):
            raise UsageError(
                f"{leftover} is not in a class directory, so an extraction was interrupted: delete "
                f"{directory} to extract it again"
            )


def require_local_files(directory_name: str, origin: str, *filenames: str) -> Path:
    directory = get_cache_directory() / directory_name
    if not all((directory / name).exists() for name in filenames):
        raise UsageError(
            f"this dataset requires a manual download. Get {origin}, and put {', '.join(filenames)} in "
            f"{directory}."
        )
    return directory
