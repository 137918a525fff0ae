"""Pairs images with masks by their paths."""

import re
from collections import defaultdict
from pathlib import Path

from frugalconv.data.manifest import UNSPLIT, FileEntry
from frugalconv.data.paths import SPLIT_ALIASES, PathParts, get_stem, parse_split_name, tokenize_name
from frugalconv.data.sources.listing import DirectoryListing
from frugalconv.errors import UsageError

MASK_WORDS = {"annot", "gt"} | {
    word + plural for word in ("mask", "label", "annotation", "segmentation") for plural in ("", "s")
}
GENERIC_WORDS = {"image", "images", "img", "imgs", "photos", "set", "data", "dataset", "dir"}
LAYOUT_WORDS = {*MASK_WORDS, *SPLIT_ALIASES, *GENERIC_WORDS, "trimaps"}
# These have other meanings too, so they denote masks only where no directory has one of `MASK_WORDS`.
_AMBIGUOUS_MASK_WORDS = {"ann", "anns", "anno", "seg", "segs", "ground", "truth", "groundtruth", "targets"}
_MASK_STEM_PATTERN = re.compile(r"[-_ .]mask$", re.I)
_MASK_SUFFIX_PATTERN = re.compile(r"[-_ .](mask|labels?|gt|seg|segmentation|l)$")


def select_mask_files(files: list[PathParts]) -> tuple[set[PathParts], set[str]]:
    """Return the masks among `files`, and the words that denote masks in their directory names."""
    words = {level: set(tokenize_name(" ".join(level))) for level in {parts[:-1] for parts in files}}
    for mask_words in (MASK_WORDS, _AMBIGUOUS_MASK_WORDS):
        masks = {
            parts
            for parts in files
            if mask_words & words[parts[:-1]] or _MASK_STEM_PATTERN.search(get_stem(parts[-1]))
        }
        if masks:
            break
    return masks, mask_words


def list_mask_entries(listing: DirectoryListing, files: list[PathParts]) -> list[FileEntry]:
    """Pair each image with the mask whose path is equal apart from words such as "images" and "mask"."""
    masks, mask_words = select_mask_files(files)
    if not masks:
        raise UsageError(
            f"{listing.root} has no masks: put images in images/, and masks of the same names in masks/"
        )
    layout_words = LAYOUT_WORDS | mask_words
    files_by_split: dict[str, dict[tuple[bool, PathParts], PathParts]] = defaultdict(dict)
    for parts in files:
        directories = [name.lower() for name in parts[:-1]]
        key_directories = [
            name
            for name in directories
            if re.search(r"\d", name) or not set(tokenize_name(name)) <= layout_words
        ]
        pair_key = (*key_directories, _MASK_SUFFIX_PATTERN.sub("", get_stem(parts[-1]).lower()))
        split_files = files_by_split[parse_split_name(" ".join(directories)) or UNSPLIT]
        if (duplicate := split_files.setdefault((parts in masks, pair_key), parts)) != parts:
            raise UsageError(
                f"{listing.get_path(duplicate)} and {listing.get_path(parts)} have the same name: rename or "
                "move one"
            )

    listing.set_skip_reason(files, "no mask")
    entries, unpaired_images = [], []
    for split, split_files in files_by_split.items():
        if split != "train" and not any(is_mask for is_mask, _ in split_files):
            continue
        for (is_mask, pair_key), parts in split_files.items():
            counterpart = split_files.get((not is_mask, pair_key))
            if is_mask and counterpart is None:
                raise UsageError(f"{listing.get_path(parts)} has no image of the same name")
            if counterpart is None:
                unpaired_images.append(parts)
            elif not is_mask:
                entries.append(FileEntry(split, listing.get_path(parts), listing.get_path(counterpart)))
    # An image beside the directories of samples illustrates them.
    has_top_level_samples = any(Path(entry.path).parent == listing.root for entry in entries)
    for parts in unpaired_images:
        if len(parts) > 1 or has_top_level_samples:
            raise UsageError(f"{listing.get_path(parts)} has no mask of the same name")
    if 0 < len(unsplit := [entry for entry in entries if entry.split == UNSPLIT]) < len(entries):
        raise UsageError(
            f"{unsplit[0].path} is not in a train, val or test directory, unlike other images: move it"
        )
    return entries
