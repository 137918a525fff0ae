"""Stratified partitions of samples that keep each group, and each set of duplicates, in one part.

A *unit* is a set of samples that must not be separated. `units` and `strata` have an index for each sample.
"""

from collections.abc import Sequence

import numpy as np

from frugalconv.data.lazy_array import Array


def find_units(sample_count: int, groups: Array | None, hashes: Array | None) -> Array:
    """Return the unit of each sample: the connected components of equal `groups` and equal `hashes`."""
    keys = [encode_by_first_occurrence(values) for values in (groups, hashes) if values is not None]
    if len(keys) < 2:
        return keys[0] if keys else np.arange(sample_count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    group_indices, hash_indices = keys
    edges = np.ones(sample_count, bool), (group_indices, sample_count + hash_indices)
    _, components = connected_components(coo_array(edges, shape=(2 * sample_count,) * 2), directed=False)
    units = encode_by_first_occurrence(components[group_indices])
    # A blank sample that occurs in most groups would merge them. Its held-out copies are removed instead.
    return group_indices if np.bincount(units).max() > sample_count / 2 else units


def encode_by_first_occurrence(values: Array) -> Array:
    """Number the distinct values in order of occurrence, so that renaming them does not change the result."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices.argsort().argsort()[inverse]


def assign_parts(units: Array, strata: Array, fractions: Sequence[float], seed: int) -> Array:
    """Return the part of each sample, so that part `i` has about `fractions[i]` of every stratum.

    Units are taken from the largest down. Each goes to the part where it adds least to the chi-squared
    distance from those fractions. scikit-learn's StratifiedGroupKFold has no unequal parts, and its time is
    proportional to units times classes.
    """
    totals, sizes = np.bincount(strata).tolist(), np.bincount(units)
    pairs, counts = np.unique(units * len(totals) + strata, return_counts=True)
    pair_units, pair_strata = np.divmod(pairs, len(totals))
    offsets = np.searchsorted(pair_units, np.arange(len(sizes) + 1)).tolist()
    entries = list(zip(pair_strata.tolist(), counts.tolist(), strict=True))
    order = np.random.RandomState(seed).permutation(len(sizes))  # Its stream is fixed across NumPy releases.
    order = order[np.argsort(-sizes[order], kind="stable")]

    part_counts, part_sizes = [[0] * len(totals) for _ in fractions], [0] * len(fractions)
    parts = np.empty(len(sizes), np.int64)
    for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        unit_entries, costs = entries[offsets[unit] : offsets[unit + 1]], []
        for part, fraction in enumerate(fractions):
            cost = 0.0
            for stratum, count in unit_entries:
                cost += count * (2 * part_counts[part][stratum] + count) / totals[stratum] ** 2
            costs.append((cost / fraction, part_sizes[part] / fraction, part))
        parts[unit] = part = min(costs)[2]
        part_sizes[part] += size
        for stratum, count in unit_entries:
            part_counts[part][stratum] += count
    return parts[units]


def select_held_out(units: Array, strata: Array, fraction: float, seed: int) -> Array:
    """Return a mask of about `fraction` of the samples.

    Every stratum remains outside the mask. It is inside too, if one of its units can be moved there.
    """
    is_held_out = assign_parts(units, strata, [1 - fraction, fraction], seed) == 1
    is_held_out = restore_training_strata(is_held_out, units, strata)
    totals, sizes = np.bincount(strata), np.bincount(units)
    remaining = np.bincount(strata[~is_held_out], minlength=len(totals))
    members = (
        np.split(units.argsort(kind="stable"), sizes.cumsum()[:-1]) if (remaining == totals).any() else []
    )
    for stratum in np.flatnonzero((remaining == totals) & (totals > 0)):
        for unit in sorted(np.unique(units[strata == stratum]), key=lambda unit: sizes[unit]):
            if remaining[stratum] < totals[stratum]:
                break
            counts = np.bincount(strata[members[unit]], minlength=len(totals))
            if (counts < remaining)[counts > 0].all():
                is_held_out[members[unit]] = True
                remaining -= counts
    return is_held_out


def restore_training_strata(is_held_out: Array, units: Array, strata: Array) -> Array:
    """Return `is_held_out` without one unit of each stratum that it contains entirely."""
    for stratum in np.setdiff1d(strata, strata[~is_held_out]):
        if is_held_out[strata == stratum].all():
            is_held_out = is_held_out & (units != units[np.argmax(strata == stratum)])
    return is_held_out
