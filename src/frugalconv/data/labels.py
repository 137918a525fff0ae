"""Label encoding for classification: from raw labels to class indices."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from frugalconv.data.lazy_array import Array
from frugalconv.data.manifest import check_splits_match
from frugalconv.data.schema import DataSchema
from frugalconv.errors import UsageError

MAX_CLASSES = 10_000
_MAX_RARE_FRACTION = 0.1  # A rarer spelling is a typing error.
_MISSING_PATTERN = re.compile(r"|\?+|#?n/a|nan|null|<na>|#[\w/]+[!?]|#{3,}|err:\d+", re.IGNORECASE)
# Among text labels these may be classes, such as North America.
_MISSING_NUMBER_PATTERN = re.compile(r"n\.?a\.?|-?inf(inity)?|[-\u2013\u2014.]+|#\w+", re.IGNORECASE)

_log = logging.getLogger("frugalconv")


def encode_labels(source: str, labels: dict[str, Array]) -> tuple[list[str], dict[str, Array]]:
    """Return the sorted unique labels, and for each split the index of every sample's label among them."""
    label_types = {split: "text" if array.dtype.kind == "U" else "numbers" for split, array in labels.items()}
    check_splits_match(source, "label type", label_types)
    values = np.unique(np.concatenate(list(labels.values())))
    if len(values) > MAX_CLASSES:
        raise UsageError(f"{source} has {len(values):,} unique labels; the limit is {MAX_CLASSES:,} classes")
    if "train" in labels:
        for split in sorted(labels, key=lambda split: split != "train"):
            missing = ", ".join(repr(str(value)) for value in np.setdiff1d(values, labels[split])[:5])
            if missing and split == "train":
                raise UsageError(f"{source}: class {missing} has no training samples. Add them, or remove it")
            if missing:
                _log.warning("%s: the %s split has no samples of class %s", source, split, missing)
    return list(map(str, values)), {split: np.searchsorted(values, array) for split, array in labels.items()}


def normalize_labels(labels: dict[str, Array], schema: DataSchema) -> dict[str, Array]:
    """Give each class its most frequent training spelling. Parse integer labels, to sort them numerically."""
    spellings: dict[str, str] = {}  # By key.
    classes: dict[str, str] = {}  # By raw label.
    merged: dict[str, str] = {}
    for split in sorted(labels, key=lambda split: split != "train"):
        raw_counts, counts = Counter(labels[split]), Counter[str]()
        for label, count in raw_counts.items():
            counts[_clean_label(label, schema.version)] += count
        variants: dict[str, list[str]] = {}
        for label, _ in counts.most_common():
            variants.setdefault(_get_label_key(label, schema.label_case), []).append(label)
        for key, names in variants.items():
            spelling = spellings.setdefault(key, names[0])
            merged |= {name: spelling for name in names if name != spelling}
            if len(names) > 1 and schema.label_case is None and schema.version > 1:
                _check_variants_are_rare({name: counts[name] for name in names})
        for label in raw_counts:
            classes[label] = spellings[_get_label_key(_clean_label(label, schema.version), schema.label_case)]
    if merged:
        pairs = ", ".join(f"{name!r} into {spelling!r}" for name, spelling in list(merged.items())[:10])
        _log.warning("merged labels that differ only in case: %s. label_case=keep separates them", pairs)
    is_numeric = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in spellings.values())
    dtype = np.int64 if is_numeric else str
    return {
        split: np.array([classes[label] for label in array]).astype(dtype) for split, array in labels.items()
    }


def _check_variants_are_rare(counts: dict[str, int]) -> None:
    """`counts` has the spellings of one label in one split, the most frequent first."""
    (first, first_count), (second, second_count), *_ = counts.items()
    if second_count > max(1, _MAX_RARE_FRACTION * sum(counts.values())):
        raise UsageError(
            f"the labels {first!r} ({first_count} samples) and {second!r} ({second_count}) differ only in "
            "case: train with label_case=keep if they are two classes, or label_case=merge if they are one"
        )


def find_missing_label(labels: Collection[str]) -> str | None:
    """Return the first of the unique `labels` that denotes a missing value or a spreadsheet error."""
    texts = [label for label in labels if not re.fullmatch(r"[-+]?\d[\d.,e+-]*", label, re.IGNORECASE)]
    if 0 < len(texts) < len(labels) and all(map(_MISSING_NUMBER_PATTERN.fullmatch, texts)):
        return texts[0]
    return next(filter(_MISSING_PATTERN.fullmatch, texts), None)


def build_label_mapping(source: str, labels: list[str], used_indices: Array, run_labels: list[str]) -> Array:
    """Return the index in `run_labels` of each of `labels`. Labels at `used_indices` must have one."""
    exact_indices = {label: index for index, label in enumerate(run_labels)}
    key_indices: dict[str, int] = {}  # A key that several classes share identifies none of them.
    for index, label in enumerate(run_labels):
        key = _get_label_key(_clean_label(label))
        key_indices[key] = -1 if key in key_indices else index
    mapping = np.array(
        [
            exact_indices.get(label, key_indices.get(_get_label_key(_clean_label(label)), -1))
            for label in labels
        ]
    )
    if len(unknown := used_indices[mapping[used_indices] < 0]):
        raise UsageError(f"{source} has the class {labels[unknown[0]]!r}, which the run was not trained on")
    return mapping


def build_class_names(labels: list[str], names_by_label: Mapping[str, str]) -> list[str]:
    """Return unique display names. A duplicate, such as ImageNet's "crane", gets its label as a suffix."""
    names = [names_by_label.get(label, label) for label in labels]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} ({label})" for name, label in zip(names, labels, strict=True)
    ]


def _clean_label(label: str, version: int = 2) -> str:
    """Normalize Unicode and whitespace. Runs of version 1 kept the whitespace inside a label."""
    if version > 1:
        label = " ".join(re.sub("[\u200b\ufeff]", "", label).split())
    return unicodedata.normalize("NFC", label.strip())


def _get_label_key(label: str, label_case: str | None = None) -> str:
    """Case-fold `label`. By default one letter keeps its case, as in handwriting classes and ECG codes."""
    return label.casefold() if label_case == "merge" or (label_case is None and len(label) > 1) else label
