"""Cuts long recordings, with one row for each time step, into windows."""

import math
from functools import partial

import numpy as np

from frugalconv.data.formats.csv_reader import Row, is_mostly_numeric
from frugalconv.data.formats.tables import estimate_numbers
from frugalconv.data.identity import compute_rolling_hashes
from frugalconv.data.lazy_array import MAX_IN_MEMORY_BYTES, Array, LazyArray, Samples, read_all_rows
from frugalconv.data.manifest import Recording

_MIN_BLOCKS_PER_CLASS = 5  # Enough for a test split, a validation split or five folds.


def find_window_starts(
    row_count: int, keys: list[Row], times: list[Row], window: int, hop: int
) -> tuple[Array, Array]:
    """Return the first row of each window, and the index of its segment.

    A segment ends where a column of `keys` changes, or a column of `times` decreases.
    """
    is_boundary = np.zeros(row_count - 1, bool)
    for cells in map(partial(np.array, dtype=object), keys):
        is_boundary |= cells[1:] != cells[:-1]
    for values in map(_parse_times, times):
        is_boundary |= values[1:] < values[:-1]
    segments = np.r_[0, is_boundary.cumsum()]
    segment_starts = np.r_[0, np.flatnonzero(is_boundary) + 1]
    starts = np.arange(max(0, row_count - window + 1))
    is_on_grid = (starts - segment_starts[segments[starts]]) % hop == 0
    starts = starts[is_on_grid & (segments[starts] == segments[starts + window - 1])]
    return starts, segments[starts]


def _parse_times(cells: Row) -> Array:
    import pandas as pd

    if is_mostly_numeric(cells[:99]):
        return estimate_numbers(cells)
    return np.asarray(pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).tz_localize(None))


def assign_blocks(starts: Array, segments: Array, labels: Array, window: int) -> Array:
    """Return a block id for each window of one file, or -1 to omit it. Blocks have no row in common.

    A block is a segment. The segments of a class that has few are divided, so that it can be split.
    """
    blocks = starts.copy()
    by_segment = np.split(np.arange(len(starts)), np.flatnonzero(np.diff(segments)) + 1)
    names, counts = np.unique([labels[indices[0]] for indices in by_segment], return_counts=True)
    segment_counts = dict(zip(names, counts, strict=True))
    for indices in by_segment:
        block_count = math.ceil(_MIN_BLOCKS_PER_CLASS / segment_counts[labels[indices[0]]])
        previous_end = 0
        for block in np.array_split(indices, min(block_count, len(indices))):
            is_disjoint = starts[block] >= previous_end
            blocks[block] = np.where(is_disjoint, starts[block[0]], -1)
            if is_disjoint.any():
                previous_end = starts[block[-1]] + window
    return blocks


def find_overlapping_windows(recording: Recording, window: int, hashes: Array) -> Array:
    """Return a mask of the windows that share a row with a window in `hashes`, wherever that one starts."""
    matches = np.flatnonzero(np.isin(compute_rolling_hashes(recording.steps, window), hashes))
    starts = recording.starts
    return np.searchsorted(matches, starts + window) > np.searchsorted(matches, starts - window, "right")


def cut_windows(steps: Array, starts: Array, window: int) -> Samples:
    """Return windows of shape (N, C, window) of `steps` (T, C). Large ones are cut on demand."""
    windows = LazyArray(len(starts), partial(_read_windows, steps, starts, window))
    return windows if len(starts) * steps[:window].nbytes > MAX_IN_MEMORY_BYTES else read_all_rows(windows)


def _read_windows(steps: Array, starts: Array, window: int, indices: Array) -> Array:
    return np.ascontiguousarray(steps[starts[indices, None] + np.arange(window)].transpose(0, 2, 1))
