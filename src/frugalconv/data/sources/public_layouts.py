"""Manifests of public datasets that have their own directory layout."""

import csv
import re
from pathlib import Path

from frugalconv.data.manifest import (
    UNSPLIT,
    DatasetManifest,
    FileEntry,
    build_file_manifest,
    build_file_splits,
    map_indices_to_class_names,
)
from frugalconv.data.paths import PathParts, get_stem, parse_split_name, read_lines
from frugalconv.data.sources import voc
from frugalconv.data.sources.listing import DirectoryListing
from frugalconv.errors import UsageError

_CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
CAMVID_CLASS_NAMES = map_indices_to_class_names(_CAMVID_CLASSES.split())
_CITYSCAPES_FRAME_PATTERN = re.compile(r"([a-z-]+)_\d{6}_\d{6}")  # City, sequence and frame.


def detect_public_layout(listing: DirectoryListing, task: str, version: int) -> DatasetManifest | None:
    if task == "segment":
        voc_directories = {
            parts[: parts.index(voc.MASK_DIRECTORY)] for parts in listing.files if voc.MASK_DIRECTORY in parts
        }
        if voc_directories:
            directories = [listing.root.joinpath(*parts) for parts in sorted(voc_directories)]
            return voc.build_voc_manifest(directories, version)
        return _detect_cityscapes(listing)
    if task == "classify":
        for marker, build_manifest in [
            (("wnids.txt",), build_tiny_imagenet_manifest),
            (("testing_list.txt",), build_speech_commands_manifest),
            (("metadata", "UrbanSound8K.csv"), build_urbansound_manifest),
        ]:
            if matches := [parts for parts in listing.files if parts[-len(marker) :] == marker]:
                return build_manifest(listing.root.joinpath(*min(matches, key=len)[: -len(marker)]))
    return None


def build_tiny_imagenet_manifest(root: Path) -> DatasetManifest:
    """The official test images are unlabeled, so the validation images are the test split."""
    wnids = read_lines(root / "wnids.txt")
    train = [(path, wnid) for wnid in wnids for path in sorted(root.glob(f"train/{wnid}/**/[!.]*.JPEG"))]
    # The validation images may have been moved into class directories.
    paths = {path.name: path for path in root.glob("val/**/*.JPEG")}
    rows = [line.split() for line in read_lines(root / "val/val_annotations.txt")]
    test = [(paths.get(name, root / "val/images" / name), wnid) for name, wnid, *_ in rows]
    synsets = (line.partition("\t") for line in read_lines(root / "words.txt"))
    class_names = {wnid: synonyms.split(",")[0] for wnid, _, synonyms in synsets}
    return DatasetManifest("images", build_file_splits({"train": train, "test": test}), class_names)


def build_speech_commands_manifest(root: Path) -> DatasetManifest:
    """The groups are the speakers. A file is named SPEAKER_nohash_TAKE.wav."""
    split_by_file = dict.fromkeys(read_lines(root / "validation_list.txt"), "val")
    split_by_file |= dict.fromkeys(read_lines(root / "testing_list.txt"), "test")
    entries = []
    for path in sorted(root.glob("[!_.]*/[!.]*.wav")):  # The pattern excludes _background_noise_.
        name = f"{path.parent.name}/{path.name}"
        speaker = path.name.partition("_nohash_")[0] if "_nohash_" in path.name else name
        entries.append(FileEntry(split_by_file.get(name, "train"), path, path.parent.name, speaker))
    return build_file_manifest("audio", entries, settings={"sample_rate": 8000, "seconds": 1})


def build_urbansound_manifest(root: Path, test_fold: int = 10) -> DatasetManifest:
    """Split and group by the official folds. Any other split would leak: a recording has several slices."""
    entries = []
    for row in csv.DictReader(read_lines(root / "metadata/UrbanSound8K.csv")):
        split, fold = "test" if int(row["fold"]) == test_fold else "train", f"fold{row['fold']}"
        entries.append(FileEntry(split, root / "audio" / fold / row["slice_file_name"], row["class"], fold))
    return build_file_manifest("audio", entries, settings={"sample_rate": 8000, "seconds": 4})


def _detect_cityscapes(listing: DirectoryListing) -> DatasetManifest | None:
    """Pair NAME_leftImg8bit with NAME_gtFine_labelIds. Official frames get the benchmark's 19 classes."""

    def index_files(stem_suffix: str) -> dict[str, PathParts]:
        stems = ((get_stem(parts[-1]), parts) for parts in listing.select_files({".png", ".jpg", ".jpeg"}))
        return {stem.removesuffix(stem_suffix): parts for stem, parts in stems if stem.endswith(stem_suffix)}

    id_field, mask_files = "id", index_files("_gtFine_labelIds")
    if not mask_files:
        id_field, mask_files = "train_id", index_files("_gtFine_labelTrainIds")
    if not mask_files:
        return None
    image_files, entries = index_files("_leftImg8bit"), []
    is_official = all(map(_CITYSCAPES_FRAME_PATTERN.fullmatch, mask_files))
    for name, parts in mask_files.items():
        # The innermost split name, since the archive's own directory is gtFine_trainvaltest.
        split = next(filter(None, map(parse_split_name, reversed(parts[:-1]))), UNSPLIT)
        if (
            is_official and split == "test"
        ):  # Its masks are placeholders, so the validation frames replace it.
            continue
        if name not in image_files:
            raise UsageError(
                f"{listing.get_path(parts)} has no image {name}_leftImg8bit.png: extract the leftImg8bit "
                f"archive into {listing.root}"
            )
        entry = FileEntry(split, listing.get_path(image_files[name]), listing.get_path(parts))
        if is_official:
            entry = entry._replace(split="test" if split == "val" else split, group=name.partition("_")[0])
        entries.append(entry)
    if not entries:
        raise UsageError(f"{listing.root} has only Cityscapes' test split, whose labels are not public")
    if not is_official:
        return build_file_manifest("images", entries)
    from torchvision.datasets import Cityscapes

    classes = [entry for entry in Cityscapes.classes if entry.id >= 0]
    class_names = {str(getattr(entry, id_field)): entry.name for entry in classes if not entry.ignore_in_eval}
    ignored_ids = sorted({getattr(entry, id_field) for entry in classes if entry.ignore_in_eval})
    settings = {"ignore_label": ",".join(map(str, ignored_ids))}
    return build_file_manifest("images", entries, class_names=class_names, settings=settings)
