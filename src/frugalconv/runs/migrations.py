"""Upgrades an older config.json to the current format in memory. The file is not modified."""

from collections.abc import Callable
from typing import Any

from frugalconv.data.column_roles import convert_format_3_columns
from frugalconv.models.lenet import choose_padding

RawConfig = dict[str, Any]


def _migrate_format_1(config: RawConfig) -> RawConfig:
    """Format 1 classified arrays, with a plain schedule and no augmentation."""
    added_settings = {
        **dict.fromkeys(("warmup", "label_smoothing", "clip_norm", "shift", "perspective"), 0.0),
        **dict.fromkeys(
            ("cosine", "standardize", "flip", "quarter_turns", "auto_augment", "photometric"), False
        ),
        **dict.fromkeys(("size", "sample_rate", "ignore_label")),
        **{
            "adder_eta": 0.2,
            "precision": "fp32",
            "micro_batches": 1,
            "crop_padding": 0,
            "crop_area": [],
            "zoom": [],
        },
        **{"dice_weight": 1.0, "auxiliary_weight": 0.4, "scale": 2, "patch": 31},
    }
    return config | {
        "task": "classify",
        "init": None,
        "sample_range": None,
        "columns": None,
        "model": config["model"] | {"convert": None},
        "recipe": config["recipe"] | added_settings,
        "preprocessing": config["preprocessing"]
        | dict.fromkeys(("mean", "std", "sample_rate", "ignore_label")),
        "data": config["data"] | {"test_source": None},
    }


def _migrate_format_2(config: RawConfig) -> RawConfig:
    """Format 2 had no crop, interpolation or `sync_batch_norm`, and its LeNets padded by 2 at every size."""
    model = config["model"]
    if str(model["name"]).startswith("lenet") and 3 in choose_padding(model["in_shape"][1:]):
        model = model | {"options": model["options"] | {"padding": 2}}
    preprocessing = config["preprocessing"] | {"crop_fraction": None, "interpolation": "bilinear"}
    recipe = {"sync_batch_norm": False} | config["recipe"]
    return config | {"model": model, "preprocessing": preprocessing, "recipe": recipe}


def _migrate_format_3(config: RawConfig) -> RawConfig:
    """Format 3 stored a table's column names and the label's position, but no roles."""
    entries = {key: value for key, value in config.items() if key != "columns"}
    if columns := config["columns"]:
        feature_count = config["model"]["in_shape"][-1]
        columns = convert_format_3_columns(columns["names"], columns["label_end"], feature_count).model_dump()
    return entries | {"schema": {"version": 1, "columns": columns}}


_MIGRATIONS: list[Callable[[RawConfig], RawConfig]] = [
    _migrate_format_1,
    _migrate_format_2,
    _migrate_format_3,
]
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_config(config: RawConfig) -> RawConfig:
    for migration in _MIGRATIONS[config["format_version"] - 1 :]:
        config = migration(config)
    return config | {"format_version": FORMAT_VERSION}
