"""Identifies samples, files and groups by 64 bits of their SHA-256, and windows by a rolling hash."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from frugalconv.data.lazy_array import Array, Samples, iterate_chunks, map_in_threads

FileHashCache = dict[tuple[str, int, int], bytes]  # By path, size and modification time, for one command.

_LEGACY_PREFIX_BYTES = 2**16
_HASH_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2^64.


def compute_sample_hashes(samples: Samples, cache: FileHashCache) -> Array:
    """Return an int64 for each array row, or for the whole content of each file."""
    hashes: list[bytes] = []
    for chunk in iterate_chunks(samples):
        if chunk.dtype == object:
            hashes += map_in_threads(partial(_hash_file, cache), chunk)
        else:
            hashes += (hashlib.sha256(sample.tobytes()).digest()[:8] for sample in chunk)
    return np.frombuffer(b"".join(hashes), "<i8")


def compute_window_hashes(windows: Samples) -> Array:
    """Return an int64 for each window (N, C, L): a polynomial in the hashes of its time steps."""
    powers = _compute_powers(_HASH_BASE, windows.shape[-1])
    hashes = [_hash_steps(chunk) @ powers for chunk in iterate_chunks(windows)]
    return np.concatenate(hashes).view(np.int64)


def compute_rolling_hashes(steps: Array, window: int) -> Array:
    """Return `compute_window_hashes` of the window at every row of `steps` (T, C), in O(T C) time."""
    terms = _hash_steps(steps.T[None])[0] * _compute_powers(_HASH_BASE, len(steps))
    prefix_sums = np.insert(terms.cumsum(), 0, 0)
    sums = prefix_sums[window:] - prefix_sums[:-window]
    inverse_powers = _compute_powers(pow(_HASH_BASE, -1, 2**64), len(sums))
    return (sums * inverse_powers).view(np.int64)


def _hash_steps(windows: Array) -> Array:
    """Return a uint64 for each time step of float32 `windows` (N, C, L), with the shape (N, L)."""
    hashes = np.ones(windows.shape[::2], np.uint64)
    for channel in windows.swapaxes(0, 1):
        hashes = (hashes ^ channel.view(np.uint32)) * np.uint64(_HASH_BASE)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _compute_powers(base: int, count: int) -> Array:
    """Return `base` to the powers from 0 to `count` - 1, modulo 2^64."""
    return np.insert(np.full(count - 1, base, np.uint64), 0, 1).cumprod()


def compute_group_hashes(group_ids: Iterable[str]) -> Array:
    digests = (hashlib.sha256(str(name).encode(errors="surrogatepass")).digest()[:8] for name in group_ids)
    return np.frombuffer(b"".join(digests), "<i8")


def _hash_file(cache: FileHashCache, path: str) -> bytes:
    status = Path(path).stat()
    if (key := (path, status.st_size, status.st_mtime_ns)) not in cache:
        with Path(path).open("rb") as file:
            cache[key] = hashlib.file_digest(file, "sha256").digest()[:8]
    return cache[key]


def read_legacy_file_signature(path: str) -> bytes:
    """Return what the fingerprint of formats 1 to 3 covers: a file's size and its first 64 KiB."""
    with Path(path).open("rb") as file:
        return b"%d " % os.fstat(file.fileno()).st_size + file.read(_LEGACY_PREFIX_BYTES)
