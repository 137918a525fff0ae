"""Pascal VOC's segmentation layout, which CVAT and labelme also export."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from frugalconv.data.formats import images
from frugalconv.data.manifest import (
    UNSPLIT,
    DatasetManifest,
    FileEntry,
    build_file_manifest,
    map_indices_to_class_names,
)
from frugalconv.data.paths import SPLIT_ALIASES, get_stem, get_suffix, list_files, read_lines
from frugalconv.errors import UsageError

MASK_DIRECTORY = "SegmentationClass"
_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_SPLIT_ORDER = [UNSPLIT, "train", "val", "test"]

_log = logging.getLogger("frugalconv")


def build_voc_manifest(directories: list[Path], version: int) -> DatasetManifest:
    """Combine the years or exports in `directories`. In `version` 1 of the schema, images may repeat."""
    entries = [(root, entry) for root in directories for entry in _list_entries(root)]
    if not entries:
        raise UsageError(f"{directories[0]} lists no images with masks in ImageSets/Segmentation/*.txt")
    selected = _remove_repeated_images(entries) if version > 1 else [entry for _, entry in entries]
    splits = {entry.split for entry in selected}
    renamed_splits = {UNSPLIT: "train"} if len(splits) > 1 else {}
    if "test" not in splits:  # Of the official sets, only VOC 2007 has test masks.
        renamed_splits["val"] = "test"
    is_official = directories[0].name.startswith("VOC20")
    class_names = map_indices_to_class_names(_CLASSES.split()) if is_official else {}
    return build_file_manifest(
        "images",
        (entry._replace(split=renamed_splits.get(entry.split, entry.split)) for entry in selected),
        class_names=class_names | _read_label_map(directories[0] / "labelmap.txt"),
        settings={"ignore_label": 255},
    )


def is_extraction_complete(root: Path, splits: list[str]) -> bool:
    """Return whether the official list of each of `splits`, and all its images and masks, exist."""
    list_paths = [root / f"ImageSets/Segmentation/{split}.txt" for split in splits]
    return all(path.exists() for path in list_paths) and all(
        (root / f"JPEGImages/{name}.jpg").exists() and (root / f"{MASK_DIRECTORY}/{name}.png").exists()
        for path in list_paths
        for name in read_lines(path)
    )


def _list_entries(root: Path) -> list[FileEntry]:
    image_paths, mask_paths = _index_images(root / "JPEGImages"), _index_images(root / MASK_DIRECTORY)
    entries = []
    for split, names in (_read_split_lists(root) or {UNSPLIT: list(mask_paths)}).items():
        if split == "test" and mask_paths.keys().isdisjoint(names):
            continue
        for name in names:
            if name not in image_paths:
                raise UsageError(
                    f"{root / 'JPEGImages'} has no image {name!r}: extract the archive again, or export the "
                    "dataset with its images"
                )
            if name not in mask_paths:
                raise UsageError(
                    f"{image_paths[name]} has no mask of the same name in {root / MASK_DIRECTORY}"
                )
            entries.append(FileEntry(split, image_paths[name], mask_paths[name]))
    return entries


def _index_images(directory: Path) -> dict[str, Path]:
    """Map the relative path of each image, without its suffix, to the image. PNG files take precedence."""
    files = list_files(directory) if directory.is_dir() else []
    return {
        get_stem("/".join(parts)): directory.joinpath(*parts)
        for parts in sorted(files, key=lambda parts: get_suffix(parts[-1]) == ".png")
        if get_suffix(parts[-1]) in images.SUFFIXES
    }


def _read_split_lists(root: Path) -> dict[str, list[str]]:
    """Other lists, such as default.txt or trainval.txt, apply only if there is no training list."""
    names_by_split: dict[str, list[str]] = defaultdict(list)
    for path in sorted(root.glob("ImageSets/Segmentation/[!.]*.txt")):
        names_by_split[SPLIT_ALIASES.get(path.stem.lower(), UNSPLIT)] += read_lines(path)
    if names_by_split["train"]:
        names_by_split[UNSPLIT] = []
    return {split: names_by_split[split] for split in _SPLIT_ORDER if names_by_split[split]}


def _remove_repeated_images(entries: list[tuple[Path, FileEntry]]) -> list[FileEntry]:
    """Keep each image once: in the test split if it is listed there, or else in the validation split."""
    unique_entries: dict[str | Path, FileEntry] = {}
    for root, entry in sorted(entries, key=lambda pair: -_SPLIT_ORDER.index(pair[1].split)):
        # VOC 2007's 000032.jpg is 2007_000032.jpg in later years.
        is_official = root.name.startswith("VOC20")
        image_id = Path(entry.path).stem.removeprefix("2007_") if is_official else entry.path
        unique_entries.setdefault(image_id, entry)
    if repeat_count := len(entries) - len(unique_entries):
        _log.info(
            "%d repeated VOC images are used once, in their test or validation split if any", repeat_count
        )
    return sorted(unique_entries.values(), key=lambda entry: _SPLIT_ORDER.index(entry.split))


def _read_label_map(path: Path) -> dict[str, str]:
    """Return the class names by color in CVAT's lines of the form name:red,green,blue::."""
    lines = read_lines(path) if path.exists() else []
    matches = (re.match(r"([^#].*?):(\d+),(\d+),(\d+):", line) for line in lines)
    return {
        "#{:02x}{:02x}{:02x}".format(*map(int, match.groups()[1:])): match[1] for match in matches if match
    }
