"""Manifests of .ts files: one file, or NAME_TRAIN.ts and NAME_TEST.ts."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from frugalconv.data.formats import ts
from frugalconv.data.manifest import DatasetManifest, Split
from frugalconv.data.paths import SPLIT_ALIASES
from frugalconv.data.schema import DataSchema
from frugalconv.errors import UsageError

_NAME_PATTERN = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(SPLIT_ALIASES)})\.ts", re.I)

_log = logging.getLogger("frugalconv")


def build_series_manifest(paths: Mapping[str, Path], schema: DataSchema) -> DatasetManifest:
    """The first call for a run takes the padded length from the training file; later calls reuse it."""
    if schema.channel_axis is not None and schema.axes is None:
        raise UsageError(f"channel_axis={schema.channel_axis!r} does not apply to .ts files: remove it")
    files = {split: ts.read_series(path, require_labels=True) for split, path in paths.items()}
    if schema.axes is None:
        lengths = files.get("train", next(iter(files.values()))).lengths
        padded_length = lengths.max().item() if lengths.min() < lengths.max() else None
        schema = schema.model_copy(update={"axes": "NCL", "padded_length": padded_length})
        if padded_length:
            _log.info("series of %d to %d time steps are padded to the longest", lengths.min(), padded_length)
    splits = {}
    for split, file in files.items():
        assert file.labels is not None
        splits[split] = Split(ts.stack_series(file, schema.padded_length), file.labels)
    return DatasetManifest("arrays", splits, schema=schema)


def find_series_files(paths: list[Path]) -> dict[str, Path]:
    """Return the .ts file of each split among `paths`. Of several datasets, the directory names one."""
    datasets: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in paths:
        if match := _NAME_PATTERN.fullmatch(path.name):
            files = datasets[path.parent, (match[1] or "").lower()]
            if (duplicate := files.setdefault(SPLIT_ALIASES[match[2].lower()], path)) != path:
                raise UsageError(f"{duplicate} and {path} are the same split: move one")
    if not datasets:
        return {}
    keys = [key for key in datasets if key[0].name.lower() == key[1]] or list(datasets)
    if len(keys) > 1 or len({directory for directory, _ in datasets}) > 1:
        first, *_, last = (next(iter(files.values())) for files in datasets.values())
        raise UsageError(
            f"{first} and {last} belong to different datasets: pass one training file as data, and its test "
            "file as test_data"
        )
    files = datasets[keys[0]]
    if skipped := [
        path.name for path in paths if path.suffix.lower() == ts.SUFFIX and path not in files.values()
    ]:
        _log.warning("skipped %s: not a split of the dataset %s", ", ".join(skipped), keys[0][0] / keys[0][1])
    return files
