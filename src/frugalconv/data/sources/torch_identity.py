"""The content identity of a torch Dataset, whose samples may pass through random transforms."""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from frugalconv.data.lazy_array import CHUNK_BYTES
from frugalconv.data.manifest import Split

_PROBE_SAMPLE_COUNT = 64


def compute_dataset_digest(split: Split) -> bytes | None:
    """Return a SHA-256 of all inputs and targets, read with the global random generators seeded.

    Return None if two such reads differ, as they do if a transform has its own generator. The identity of
    the samples then cannot be proved. The state of the global generators is preserved.
    """
    sample_count = len(split.samples)
    probe_count = min(sample_count, _PROBE_SAMPLE_COUNT)
    if _hash_rows(split, probe_count) != _hash_rows(split, probe_count):
        return None
    return _hash_rows(split, sample_count)


def _hash_rows(split: Split, row_count: int) -> bytes:
    digests = hashlib.sha256(), hashlib.sha256()  # Separate, so that the chunk size does not affect them.
    with _seed_global_generators():  # The first access to `shape` reads a sample.
        step = max(
            1, CHUNK_BYTES // max(1, math.prod(split.samples.shape[1:]) * split.samples.dtype.itemsize)
        )
    with _seed_global_generators():
        for start in range(0, row_count, step):
            indices = np.arange(start, min(start + step, row_count))
            for digest, array in zip(digests, split, strict=True):
                digest.update(array[indices].tobytes())
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).digest()


@contextmanager
def _seed_global_generators() -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch on the CPU, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
