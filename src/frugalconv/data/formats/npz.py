"""NumPy .npy and .npz decoding, in chunks and without unpickling."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from frugalconv.data.lazy_array import Samples, check_array_size, read_raw_array
from frugalconv.errors import UsageError


def read_npy(path: Path) -> Samples:
    with path.open("rb") as file:
        return _read_npy(str(path), file)


def list_keys(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise UsageError(
            f"{path} is not a valid .npz file; data must be a directory, or a CSV, .ts or .npz file"
        ) from error


def read_member(path: Path, key: str) -> Samples:
    with zipfile.ZipFile(path) as archive:
        member = archive.getinfo(f"{key}.npy" if f"{key}.npy" in archive.namelist() else key)
        check_array_size(path, member.file_size)
        try:
            file = archive.open(member)
        except (zipfile.BadZipFile, RuntimeError) as error:  # The second is for encryption or compression.
            raise UsageError(f"{path}: cannot read {key} ({error}): save it again with np.savez") from error
        with file:
            return _read_npy(f"{path}: {key}", file)


def _read_npy(source: str, file: IO[bytes]) -> Samples:
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_fortran, dtype = read_header(file)
        if is_fortran or dtype.hasobject:  # The samples are not contiguous, so they cannot be streamed.
            check_array_size(source, math.prod(shape) * dtype.itemsize)
            file.seek(0)
            return npy.read_array(file)
        return read_raw_array(source, file, shape, dtype)
    except UsageError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{source} is corrupt or has dtype=object (save text with .astype(str)): {error}"
        ) from error
