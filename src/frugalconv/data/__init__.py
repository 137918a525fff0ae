"""The data pipeline, from a user's `data` argument to arrays of decoded samples.

1. `load_manifest` lists the samples and raw labels of a source (`sources/`).
2. `build_dataset_splits` encodes the labels; `DatasetSplits.hold_out_splits` adds any missing splits.
3. `infer_input_spec` chooses the input shape and value scale.
4. `read_split` decodes a split to that `InputSpec` (`formats/`).
5. `Augmentation` and `Preprocessing` transform each batch (`transforms/`).
"""

from frugalconv.data.formats.arrays import compute_value_range
from frugalconv.data.input_spec import INTERPOLATIONS, InputSpec, infer_input_spec, read_split
from frugalconv.data.labels import build_label_mapping
from frugalconv.data.lazy_array import Array, LazyArray, Samples, iterate_chunks, map_in_threads
from frugalconv.data.manifest import UNSPLIT, DatasetManifest, Split
from frugalconv.data.paths import PREDICTIONS_MARKER, get_suffix, list_files
from frugalconv.data.schema import DATA_KEYS, DataSchema, parse_data_settings
from frugalconv.data.sources.registry import DATASET_REGISTRY
from frugalconv.data.sources.resolver import (
    TORCH_DATASET_SOURCE,
    Data,
    assign_unsplit_to_train,
    download_dataset,
    load_manifest,
    resolve_source,
)
from frugalconv.data.sources.torch_datasets import remap_class_indices
from frugalconv.data.splits import DatasetSplits, build_dataset_splits
from frugalconv.data.transforms.augmentation import Augmentation
from frugalconv.data.transforms.preprocessing import Preprocessing, copy_to_device

__all__ = [
    "DATASET_REGISTRY",
    "DATA_KEYS",
    "INTERPOLATIONS",
    "PREDICTIONS_MARKER",
    "TORCH_DATASET_SOURCE",
    "UNSPLIT",
    "Array",
    "Augmentation",
    "Data",
    "DataSchema",
    "DatasetManifest",
    "DatasetSplits",
    "InputSpec",
    "LazyArray",
    "Preprocessing",
    "Samples",
    "Split",
    "assign_unsplit_to_train",
    "build_dataset_splits",
    "build_label_mapping",
    "compute_value_range",
    "copy_to_device",
    "download_dataset",
    "get_suffix",
    "infer_input_spec",
    "iterate_chunks",
    "list_files",
    "load_manifest",
    "map_in_threads",
    "parse_data_settings",
    "read_split",
    "remap_class_indices",
    "resolve_source",
]
