"""Label inference for segmentation: the classes in a dataset's training masks."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from frugalconv.data.formats.masks import (
    IGNORE_INDEX,
    MaskEncoding,
    MaskOrientation,
    MaskSummary,
    MaskValue,
    choose_orientation,
    format_gray_color,
    read_mask_summary,
)
from frugalconv.data.lazy_array import Array, map_in_threads, read_all_rows
from frugalconv.data.manifest import DatasetManifest, Split
from frugalconv.errors import UsageError

_BLACK, _WHITE = format_gray_color(0), format_gray_color(255)
_MIN_VISIBLE_LEVEL = 16  # A darker gray in a palette is a class number, not a color chosen for display.
_MAX_LOGGED_LABELS = 12

_LabelFunction = Callable[[MaskValue], str]
_Summaries = dict[tuple[str, str], MaskSummary]  # By the paths of the image and the mask.

_log = logging.getLogger("frugalconv")


def list_path_pairs(split: Split) -> Array:
    return np.stack([read_all_rows(paths) for paths in split], 1)


def infer_mask_labels(
    source: str, manifest: DatasetManifest, ignore_label: int | str | None
) -> tuple[list[str], DatasetManifest]:
    """Infer the labels from the training masks, and validate every mask against them.

    Returns:
        The labels, and `manifest` with the class names that apply, the resolved `mask_orientation` in its
        schema, and `ignore_label` and `mask_palette` in its settings.
    """
    summaries_by_split = {name: _read_summaries(split) for name, split in manifest.splits.items()}
    summaries = {pair: summary for split in summaries_by_split.values() for pair, summary in split.items()}
    schema, ignore_label = manifest.schema, None if ignore_label is None else str(ignore_label).lower()
    is_old_run = schema.version == 1
    # Data for evaluation may have no training split. It is then matched against the run's labels.
    training_summaries = summaries if is_old_run else summaries_by_split.get("train", summaries)
    values_by_path = {
        path: [value.discard_scaling() if is_old_run else value for value in summary.values]
        for (_, path), summary in training_summaries.items()
    }
    path_by_value = {value: path for path, values in reversed(values_by_path.items()) for value in values}

    get_label: _LabelFunction
    if is_old_run:
        has_colors = any(value.integer is None for value in path_by_value)
        get_label = _get_color if has_colors or _find_index_conflict(path_by_value) else _get_integer
    else:
        get_label = _choose_label_function(path_by_value, ignore_label)
    labels = _sort_labels(source, {get_label(value): path for value, path in path_by_value.items()})
    palette = {}
    if get_label is _get_color:
        _check_colors_are_distinct({} if is_old_run else values_by_path)
        if not is_old_run and ignore_label and ignore_label.isdigit() and int(ignore_label) <= 255:
            ignore_label = format_gray_color(int(ignore_label))
    else:
        indexed_values = (value for value in path_by_value if value.storage != "direct")
        palette = dict(sorted((get_label(value), value.color) for value in indexed_values))
        if ignore_label is None:
            _check_foreground_value(values_by_path, get_label)

    # Other data may use a public dataset's layout. Its class list applies only if the mask values match.
    public_ignore_label = str(manifest.settings.get("ignore_label"))
    public_ignored_labels = public_ignore_label.split(",")  # Cityscapes has several.
    is_public_dataset = (
        ignore_label is None
        and not set(labels).isdisjoint(public_ignored_labels)
        and set(labels) <= {*manifest.class_names, *public_ignored_labels}
    )
    if is_public_dataset:
        labels, ignore_label = [*manifest.class_names, *public_ignored_labels], public_ignore_label
    elif ignore_label is None:
        is_white_a_class = not is_old_run and "255" not in labels and _WHITE in palette.values()
        ignore_label = "none" if labels == ["0", "255"] or is_white_a_class else "255"
    if ignored_labels := set(labels) & set(ignore_label.split(",")):
        labels = [label for label in labels if label not in ignored_labels]
        _log.info("pixels of value %s are ignored (setting: ignore_label)", ignore_label)
    if not labels:
        raise UsageError(
            f"every pixel of the masks of {source} is ignored: check ignore_label={ignore_label}"
        )
    _log_labels(labels)

    encoding = MaskEncoding(labels, ignore_label, None if is_old_run else palette)
    orientation = (
        "displayed" if is_old_run else schema.mask_orientation or _infer_orientation(training_summaries)
    )
    for (image_path, path), summary in summaries.items():
        encoding.match_labels(path, summary.values)
        choose_orientation(image_path, path, summary.orientations, orientation)
    settings: dict[str, Any] = {"ignore_label": ignore_label, "mask_palette": encoding.palette}
    names_by_color = {label: name for label, name in manifest.class_names.items() if label.startswith("#")}
    return labels, replace(
        manifest,
        class_names=manifest.class_names if is_public_dataset else names_by_color,
        settings={**manifest.settings, **settings},
        schema=schema if is_old_run else schema.model_copy(update={"mask_orientation": orientation}),
    )


def check_training_labels(split: Split, encoding: MaskEncoding) -> None:
    """Reject a label that came only from masks which were then held out of the training `split`."""
    missing_labels = set(encoding.labels)
    for image_path, path in list_path_pairs(split):
        missing_labels -= set(encoding.match_labels(path, read_mask_summary(image_path, path).values))
        if not missing_labels:
            return
    raise UsageError(
        f"the class {min(missing_labels)} occurs only in masks that were held out for validation or testing: "
        "add samples of it, provide the splits yourself, or set ignore_label"
    )


def _read_summaries(split: Split) -> _Summaries:
    pairs = list_path_pairs(split)
    summaries = map_in_threads(lambda pair: read_mask_summary(*pair), pairs)
    return dict(zip(map(tuple, pairs), summaries, strict=True))


def _get_integer(value: MaskValue) -> str:
    return str(value.integer)


def _get_gray_level(value: MaskValue) -> str:
    return str(value.gray_level)


def _get_color(value: MaskValue) -> str:
    return value.color


def _choose_label_function(
    path_by_value: Mapping[MaskValue, str], ignore_label: str | None
) -> _LabelFunction:
    """Return what identifies a class in all masks: the stored integer, the gray level or the color."""
    if any(value.integer is None for value in path_by_value) or (ignore_label or "").startswith("#"):
        return _get_color
    indexed = [value for value in path_by_value if value.storage != "direct"]
    levels, indices = {value.gray_level for value in indexed}, {value.integer for value in indexed}
    direct_levels = {value.integer for value in path_by_value if value.storage == "direct"}
    conflict = _find_index_conflict(indexed) or _find_color_conflict(indexed)
    if None not in levels and any(value.gray_level != value.integer for value in indexed):
        if any(0 < (level or 0) < _MIN_VISIBLE_LEVEL for level in levels):
            return _get_gray_level
        if direct_levels - {0}:  # The right reading is the one that agrees with the plain gray masks.
            level_count, index_count = len(levels | direct_levels), len(indices | direct_levels)
            if level_count < index_count:
                return _get_gray_level
            if level_count == index_count:
                value = next(value for value in indexed if value.gray_level != value.integer)
                raise UsageError(
                    f"{path_by_value[value]} stores {value.integer} for the gray level {value.gray_level}, "
                    "and either could be its class in the other masks: save all masks as 8-bit grayscale"
                )
        elif all(value.storage == "scaled" and value.color in (_BLACK, _WHITE) for value in indexed):
            return _get_gray_level  # 1-bit masks have the labels of 8-bit black-and-white masks.
    if conflict and all(value.storage == "scaled" for value in conflict):
        first_path, second_path = (path_by_value[value] for value in conflict)
        raise UsageError(
            f"{first_path} and {second_path} display their values as different gray levels, so their classes "
            "cannot be matched: save all masks as 8-bit grayscale"
        )
    # Image editors and GIF encoders give each file its own palette. Then only the colors identify classes.
    return _get_color if conflict else _get_integer


def _find_index_conflict(values: Collection[MaskValue]) -> list[MaskValue]:
    """Return two values that display one index as different colors, if there are any."""
    first_by_index: dict[int | None, MaskValue] = {}
    for value in values:
        if value.storage != "direct" and first_by_index.setdefault(value.integer, value).color != value.color:
            return [first_by_index[value.integer], value]
    return []


def _find_color_conflict(values: Collection[MaskValue]) -> list[MaskValue]:
    """Return two values that store one color at different indices, unless one palette repeats that color."""
    first_by_color: dict[str, MaskValue] = {}
    for value in values:
        if value.has_unique_color and first_by_color.setdefault(value.color, value).integer != value.integer:
            return [first_by_color[value.color], value]
    return []


def _sort_labels(source: str, path_by_label: Mapping[str, str]) -> list[str]:
    if "" in path_by_label:
        raise UsageError(
            f"{path_by_label['']} has integer classes of over 8 bits, but the classes of {source} are "
            "colors: save all masks in one format"
        )
    labels = sorted(path_by_label, key=lambda label: int(label[1:], 16) if label[0] == "#" else int(label))
    if len(labels) > IGNORE_INDEX or (len(labels) > 32 and "254" in labels):
        raise UsageError(
            f"the masks of {source} have {len(labels)} unique values, which indicates blurred edges (see "
            f"{path_by_label[labels[-2]]}): save each class as one value, for up to {IGNORE_INDEX} classes"
        )
    return labels


def _check_colors_are_distinct(values_by_path: Mapping[str, list[MaskValue]]) -> None:
    for path, values in values_by_path.items():
        if len({value.color for value in values}) < len(values):
            raise UsageError(
                f"{path} displays two palette indices as one color, but the masks have no common palette, so "
                "only colors identify their classes: save all masks with one palette, or as grayscale"
            )


def _check_foreground_value(values_by_path: Mapping[str, list[MaskValue]], get_label: _LabelFunction) -> None:
    path_by_foreground = {
        frozenset(map(get_label, values)) - {"0"}: path
        for path, values in reversed(list(values_by_path.items()))
    }
    one, white = frozenset(["1"]), frozenset(["255"])
    if set(filter(None, path_by_foreground)) == {one, white}:
        raise UsageError(
            f"{path_by_foreground[one]} has the foreground value 1, but {path_by_foreground[white]} has 255: "
            "use the same value in all masks"
        )


def _infer_orientation(summaries: _Summaries) -> MaskOrientation | None:
    """Return the orientation on which all masks agree whose size admits only one."""
    orientations = {
        summary.orientations[0] for summary in summaries.values() if len(summary.orientations) == 1
    }
    if len(orientations) != 1:
        return None
    _log.info("masks are aligned with their images as %s (setting: mask_orientation)", *orientations)
    return orientations.pop()


def _log_labels(labels: list[str]) -> None:
    noun = "colors" if labels[0].startswith("#") else "values"
    suffix = ", ..." if len(labels) > _MAX_LOGGED_LABELS else ""
    _log.info(
        "the classes are %d mask %s: %s%s", len(labels), noun, ", ".join(labels[:_MAX_LOGGED_LABELS]), suffix
    )
