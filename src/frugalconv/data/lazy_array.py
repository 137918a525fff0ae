"""Arrays of samples that need not fit in memory."""

import math
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from io import BufferedIOBase
from itertools import chain
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from frugalconv.errors import UsageError

Array = NDArray[Any]

MAX_IN_MEMORY_BYTES = 2**28  # A larger array is spilled to a temporary file.
MAX_ARRAY_BYTES = 32 * 2**30
CHUNK_BYTES = 2**23


class LazyArray:
    """An array whose rows are read on demand. It is indexed only by an array of row indices."""

    def __init__(self, row_count: int, read_rows: Callable[[Array], Array]) -> None:
        self._row_count, self._read_rows = row_count, read_rows

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, indices: Array) -> Array:
        return self._read_rows(indices)

    @cached_property
    def _first_row(self) -> Array:
        return self[np.arange(1)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._row_count, *self._first_row.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._first_row.dtype


Samples = Array | LazyArray


def read_all_rows(samples: Samples) -> Array:
    return samples[np.arange(len(samples))]


def select_samples(samples: Samples, indices: Array) -> Samples:
    if isinstance(samples, LazyArray):
        return LazyArray(len(indices), partial(_read_selected_rows, samples, indices))
    return samples[indices]


def _read_selected_rows(samples: LazyArray, selection: Array, indices: Array) -> Array:
    return samples[selection[indices]]  # Unlike a closure, this can be pickled for a spawned worker.


def map_samples(samples: Samples, transform: Callable[[Array], Array]) -> Samples:
    if isinstance(samples, LazyArray):
        return LazyArray(len(samples), partial(_read_transformed_rows, samples, transform))
    return transform(samples)


def _read_transformed_rows(samples: LazyArray, transform: Callable[[Array], Array], indices: Array) -> Array:
    return transform(samples[indices])


def map_in_threads(function: Callable[[Any], Any], items: Array) -> Iterator[Any]:
    """Map a `function` that releases the GIL. At most 256 items are queued, so that errors surface early."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(items), 256):
            yield from pool.map(function, items[start : start + 256])


def decode_files(paths: Array, decode: Callable[[str], Array]) -> Samples:
    """Decode `paths` once if the result fits in memory or on disk, and otherwise on every access."""
    samples = LazyArray(len(paths), partial(_decode_batch, paths, decode))
    disk_budget_bytes = min(MAX_ARRAY_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
    if math.prod(samples.shape) * samples.dtype.itemsize > max(MAX_IN_MEMORY_BYTES, disk_budget_bytes):
        return samples
    return concatenate_chunks(iterate_chunks(samples))


def _decode_batch(paths: Array, decode: Callable[[str], Array], indices: Array) -> Array:
    return np.stack(list(map_in_threads(decode, paths[indices])))


def read_raw_array(
    source: object, file: IO[bytes] | BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Samples:
    """Read a C-contiguous array from `file` in chunks. Raise EOFError if `file` is too short."""
    row_bytes = _compute_row_bytes(shape, dtype)
    check_array_size(source, math.prod(shape) * dtype.itemsize)
    if not shape or 0 in shape:
        return np.zeros(shape, dtype)

    def read_chunk(row_count: int) -> Array:
        if len(content := file.read(row_count * row_bytes)) < row_count * row_bytes:
            raise EOFError(f"the data is shorter than the shape {shape} in its header")
        return np.frombuffer(content, dtype).reshape(row_count, *shape[1:])

    step = max(1, CHUNK_BYTES // row_bytes)
    return concatenate_chunks(read_chunk(min(step, shape[0] - start)) for start in range(0, shape[0], step))


def check_array_size(source: object, byte_count: int) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise UsageError(
            f"{source} contains {byte_count / 2**30:,.0f} GiB; an array is limited to "
            f"{MAX_ARRAY_BYTES // 2**30} GiB"
        )


def iterate_chunks(samples: Samples) -> Iterator[Array]:
    step = max(1, CHUNK_BYTES // max(1, _compute_row_bytes(samples.shape, samples.dtype)))
    for start in range(0, len(samples), step):
        stop = min(start + step, len(samples))
        yield samples[np.arange(start, stop)] if isinstance(samples, LazyArray) else samples[start:stop]


def concatenate_chunks(chunks: Iterable[Array]) -> Samples:
    """Concatenate in memory, or in a temporary file if the total exceeds `MAX_IN_MEMORY_BYTES`."""
    chunks, buffered_chunks, byte_count = iter(chunks), [], 0
    for chunk in chunks:
        buffered_chunks.append(chunk)
        if (byte_count := byte_count + chunk.nbytes) > MAX_IN_MEMORY_BYTES:
            return _spill_to_disk(chain(buffered_chunks, chunks), chunk.shape[1:], chunk.dtype)
    return np.concatenate(buffered_chunks)


def _spill_to_disk(chunks: Iterable[Array], row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> LazyArray:
    file, row_count = tempfile.TemporaryFile(), 0  # noqa: SIM115
    for chunk in chunks:
        try:
            file.write(chunk.tobytes())
            file.flush()
        except OSError as error:
            raise UsageError(
                f"could not write decoded samples to {tempfile.gettempdir()} ({error.strerror}): set TMPDIR "
                "to another directory"
            ) from error
        row_count += len(chunk)

    def read_rows(indices: Array) -> Array:  # The pages of a memory map would count as resident memory.
        batch = np.empty((len(indices), *row_shape), dtype)
        for row, index in zip(batch.reshape(len(batch), -1).view(np.uint8), indices.tolist(), strict=True):
            if sys.platform == "win32":  # Windows has neither preadv nor fork.
                file.seek(index * len(row))
                file.readinto(row.data)
            else:  # Forked DataLoader workers share the file offset, so they must not seek.
                os.preadv(file.fileno(), [row.data], index * len(row))
        return batch

    weakref.finalize(read_rows, file.close)
    return LazyArray(row_count, read_rows)


def _compute_row_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return math.prod(shape[1:]) * dtype.itemsize
