"""Assigns a split and a role to each member of an .npz archive."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from frugalconv.data.formats import npz
from frugalconv.data.formats.axes import has_stored_roles
from frugalconv.data.lazy_array import Samples
from frugalconv.data.manifest import UNSPLIT
from frugalconv.data.paths import SPLIT_ALIASES, tokenize_name
from frugalconv.data.schema import DataSchema
from frugalconv.data.sources.array_names import ArrayName, parse_array_name
from frugalconv.errors import UsageError

_EXPECTED_KEYS = "x_train and y_train, train_images and train_labels, or x and y"

_log = logging.getLogger("frugalconv")


def read_npz_arrays(path: Path, schema: DataSchema) -> dict[ArrayName, Samples]:
    """Read the members that have a role, and name the others. `ignore_columns` excludes members."""
    all_keys = npz.list_keys(path)
    ignored_keys = (
        schema.ignore_columns if isinstance(schema.ignore_columns, tuple) else (schema.ignore_columns,)
    )
    if not has_stored_roles(schema) and (unknown := [key for key in ignored_keys if key not in all_keys]):
        raise UsageError(f"ignore_columns has {unknown[0]!r}, but {path} has {_format_keys(all_keys)}")
    candidates = [key for key in all_keys if key not in ignored_keys]
    if schema.version == 1:  # Those releases read only these keys.
        pattern = re.compile(r"(train|val|test)_(images|labels)", re.I)
        candidates = list(filter(pattern.fullmatch, candidates)) or candidates
    keys = _assign_roles(path, candidates)

    splits = sorted({split for split, _ in keys}) or ["train"]
    for split in splits:
        for role, medmnist_name in (("samples", "images"), ("labels", "labels")):
            if (split, role) not in keys:
                name = role if split == UNSPLIT else f"{split}_{medmnist_name}"
                raise UsageError(
                    f"{path} has no {name}: its keys are {_format_keys(all_keys)}; expected {_EXPECTED_KEYS}"
                )
    unused_keys = [key for key in candidates if key not in keys.values()]
    for key in unused_keys:  # A split with misspelled keys must not be dropped.
        if {SPLIT_ALIASES.get(word) for word in tokenize_name(key)} - {None, *splits}:
            raise UsageError(
                f"{path} has {key}, but no samples of that split: rename or remove it, or list it in "
                "ignore_columns"
            )
    if not has_stored_roles(schema):
        _log.info("%s: %s", path.name, ", ".join(f"{key} ({name.role})" for name, key in keys.items()))
    if unused_keys:
        _log.warning(
            "%s: ignored %s, which are not named as samples (x), labels (y) or groups (groups, subject)",
            *(path, _format_keys(unused_keys)),
        )
    return {name: npz.read_member(path, key) for name, key in keys.items()}


def read_unlabeled_samples(path: Path) -> Samples:
    """Read an .npy file, or from an .npz file its only array, or else its test or unsplit samples."""
    if path.suffix.lower() == ".npy":
        return npz.read_npy(path)
    if len(all_keys := npz.list_keys(path)) == 1:
        return npz.read_member(path, all_keys[0])
    for split in ("test", UNSPLIT):
        if len(keys := [key for key in all_keys if parse_array_name(key) == (split, "samples")]) == 1:
            _log.info("%s: reading only %s", path, keys[0])
            return npz.read_member(path, keys[0])
    raise UsageError(
        f"{path} has the keys {_format_keys(all_keys)}; expected a single array, or one of x_test, "
        "test_images and x"
    )


def _assign_roles(path: Path, keys: list[str]) -> dict[ArrayName, str]:
    names = {key: name for key in keys if (name := parse_array_name(key))}
    splits = {name.split for name in names.values() if name.role == "samples"}
    assigned: dict[ArrayName, str] = {}
    for key, name in names.items():
        if name.split == UNSPLIT and "train" in splits:  # For example, `labels` may list the class names.
            if name.role != "groups":
                continue
            raise UsageError(f"{path} has {key} in no split: save {key}_train and so on, one for each split")
        if name.split == UNSPLIT and len(splits) > 1:
            raise UsageError(f"{path} has {key} in no split, beside other splits: rename it to {key}_train")
        if name.split == UNSPLIT and splits and UNSPLIT not in splits:
            continue
        if (duplicate := assigned.setdefault(name, key)) != key:
            raise UsageError(
                f"{path} has both {duplicate} and {key} as {name.role}: list one of them in ignore_columns"
            )
    return assigned


def _format_keys(keys: Iterable[str]) -> str:
    names = list(keys)
    return f"[{', '.join(names[:12])}{', ...' if len(names) > 12 else ''}]"
