"""Recipes: validated training settings, read from TOML."""

import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, ConfigDict, Field, ValidationError, field_validator, model_serializer

from frugalconv.data import Augmentation
from frugalconv.errors import UsageError, suggest_close_match
from frugalconv.runs.schema import ListOf, Number, PositiveNumber, StoredConfig

BUILTIN_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
_PRECISION_ALIASES = {  # The names that torch and Lightning use.
    **dict.fromkeys(("fp32", "32", "32-true", "float32"), "fp32"),
    **dict.fromkeys(("bf16", "bf16-mixed", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp16", "16", "16-mixed", "float16"), "fp16"),
}
# Stored only if set, so that a run that does not use them has the same config.json in every release.
_OPTIONAL_KEYS = ("additive_lr_factor", "class_weights", "early_stopping_patience")


class _TaskRestriction(NamedTuple):
    """Field metadata: the tasks for which a setting has an effect."""

    tasks: tuple[str, ...]


def _check_range(bounds: tuple[float, ...]) -> tuple[float, ...]:
    if bounds and (len(bounds) != 2 or bounds[0] > bounds[1]):
        raise ValueError("expected [min, max]")
    return bounds


_CLASSIFY = _TaskRestriction(("classify",))
_SEGMENT = _TaskRestriction(("segment",))
_UPSCALE = _TaskRestriction(("upscale",))
_CLASSIFY_OR_SEGMENT = _TaskRestriction(("classify", "segment"))

# Each description completes the error message "KEY must be ...".
_Count = Annotated[int, Field(gt=0, le=10**9, description="a positive integer, up to 10^9")]
_Positive = Annotated[PositiveNumber, Field(description="a number above 0")]
_NonNegative = Annotated[Number, Field(ge=0, description="a number from 0 up")]
_Factor = Annotated[Number, Field(gt=0, le=1, description="a number above 0 and at most 1")]
_Fraction = Annotated[Number, Field(ge=0, lt=1, description="a number from 0 to below 1")]
_Flag = Annotated[bool, Field(description="true or false")]
_Size = Annotated[
    _Count | Annotated[ListOf[_Count], Field(min_length=1, max_length=3)] | None,
    Field(description="a length, or a list of one for each axis"),
]
_SampleRate = Annotated[int | None, Field(ge=100, le=384_000, description="from 100 to 384,000 Hz")]
_MaskLabel = Annotated[
    int | Annotated[str, Field(pattern="(?i)^(none|-?[0-9]+|#[0-9a-f]{6})$")] | None,
    Field(description="a mask's value, '#rrggbb' or 'none'"),
]
_AreaRange = Annotated[
    ListOf[_Factor],
    AfterValidator(_check_range),
    Field(description="[] or [min, max], above 0 and at most 1"),
]
_ZoomRange = Annotated[
    ListOf[Annotated[Number, Field(gt=0, le=16)]],
    AfterValidator(_check_range),
    Field(description="[] or [min, max], above 0 and at most 16"),
]
_ClassWeights = Annotated[
    Literal["balanced"] | dict[str, _NonNegative] | ListOf[_NonNegative] | None,
    Field(description="'balanced', a list of numbers from 0 up, or a table of them by class name"),
]


class Recipe(StoredConfig):
    """Training settings. docs/recipes.md describes each field; their order is that of config.json."""

    model_config = ConfigDict(extra="forbid")

    epochs: _Count = 50
    batch_size: _Count = 64
    optimizer: Literal["adam", "adamw", "sgd"] = Field("adam", description="'adam', 'adamw' or 'sgd'")
    learning_rate: _Positive = 1e-3
    momentum: _Fraction = 0.9
    weight_decay: _Fraction = 0.0
    epoch_decay: _Factor = 1.0
    milestones: ListOf[_Fraction] = Field((), description="a list of fractions of the run")
    milestone_decay: _Factor = 0.1
    warmup: _Fraction = 0.0
    cosine: _Flag = False
    label_smoothing: Annotated[_Fraction, _CLASSIFY] = 0.0
    dice_weight: Annotated[_NonNegative, _SEGMENT] = 1.0
    auxiliary_weight: Annotated[_NonNegative, _SEGMENT] = 0.4
    adder_eta: _Positive = 0.2
    additive_lr_factor: PositiveNumber | None = Field(None, description="a number above 0")
    clip_norm: _NonNegative = 0.0
    precision: Literal["fp32", "bf16", "fp16"] = Field("fp32", description="'fp32', 'bf16' or 'fp16'")
    micro_batches: _Count = 1
    sync_batch_norm: _Flag = False
    validation_share: _Fraction = 0.0

    size: Annotated[_Size, _CLASSIFY_OR_SEGMENT] = None
    sample_rate: Annotated[_SampleRate, _CLASSIFY] = None
    # Not stored here: `preprocessing.log_mel` has the resolved values.
    front_end: Annotated[Literal["log_mel", "waveform"] | None, _CLASSIFY] = Field(
        None, exclude=True, description="'log_mel' or 'waveform'"
    )
    mel_bands: Annotated[int | None, _CLASSIFY] = Field(
        None, ge=4, le=256, exclude=True, description="an integer from 4 to 256"
    )
    mel_hop_ms: Annotated[Number | None, _CLASSIFY] = Field(
        None, ge=1, le=1000, exclude=True, description="from 1 to 1000 milliseconds"
    )
    ignore_label: Annotated[_MaskLabel, _SEGMENT] = None
    scale: Annotated[int, _UPSCALE] = Field(2, ge=2, le=8, description="an integer from 2 to 8")
    patch: Annotated[int, _UPSCALE] = Field(31, ge=8, le=512, description="an integer from 8 to 512")
    rescale: Annotated[_Flag, _CLASSIFY_OR_SEGMENT] = True
    standardize: Annotated[_Flag, _CLASSIFY_OR_SEGMENT] = False

    crop_padding: Annotated[int, _CLASSIFY_OR_SEGMENT] = Field(
        0, ge=0, le=128, description="an integer from 0 to 128"
    )
    flip: _Flag = False
    quarter_turns: _Flag = False
    crop_area: Annotated[_AreaRange, _CLASSIFY_OR_SEGMENT] = ()
    zoom: Annotated[_ZoomRange, _CLASSIFY_OR_SEGMENT] = ()
    shift: Annotated[_Fraction, _CLASSIFY_OR_SEGMENT] = 0.0
    perspective: Annotated[_Fraction, _CLASSIFY_OR_SEGMENT] = 0.0
    auto_augment: Annotated[_Flag, _CLASSIFY] = False
    photometric: Annotated[_Flag, _CLASSIFY_OR_SEGMENT] = False

    class_weights: Annotated[_ClassWeights, _CLASSIFY_OR_SEGMENT] = None
    early_stopping_patience: _Count | None = Field(None, description="a positive number of epochs")
    tensorboard: _Flag = Field(False, exclude=True)  # Not stored: logging may change when a run is resumed.

    @field_validator("precision", mode="before")
    @classmethod
    def _normalize_precision(cls, value: object) -> object:
        return _PRECISION_ALIASES.get(str(value).lower(), value)

    @model_serializer(mode="wrap")
    def _omit_unset_optional_keys(self, serialize: Any) -> dict[str, Any]:
        settings = serialize(self)
        return {
            key: value for key, value in settings.items() if value is not None or key not in _OPTIONAL_KEYS
        }

    def validate_for_task(self, task: str, in_shape: tuple[int, ...], explicit_keys: Collection[str]) -> None:
        """Raise `UsageError` for a setting that does not apply to `task` or to samples of `in_shape`."""
        for key, field in Recipe.model_fields.items():
            if key not in explicit_keys and getattr(self, key) == field.default:
                continue
            for restriction in field.metadata:
                if isinstance(restriction, _TaskRestriction) and task not in restriction.tasks:
                    supported_tasks = " or ".join(restriction.tasks)
                    raise UsageError(f"{key} is for models that {supported_tasks}, but task={task!r}")
        if self.quarter_turns and (len(in_shape) != 3 or in_shape[1] != in_shape[2]):
            raise UsageError(f"quarter_turns needs square images, not samples of shape {in_shape}")
        if self.build_augmentation().has_per_image_transforms and (
            len(in_shape) != 3 or in_shape[0] not in (1, 3)
        ):
            raise UsageError(
                f"samples of shape {in_shape} support only crop_padding and flip: "
                "the other augmentations need images with 1 or 3 channels"
            )

    def build_augmentation(self) -> Augmentation:
        return Augmentation(**{field.name: getattr(self, field.name) for field in fields(Augmentation)})


RECIPE_KEYS = list(Recipe.model_fields)


def parse_recipe(settings: Mapping[str, Any]) -> Recipe:
    """Validate `settings`, and raise a one-line `UsageError` for the first invalid one."""
    check_setting_names(settings, RECIPE_KEYS)
    try:
        return Recipe(**settings)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        expected = Recipe.model_fields[key].description
        raise UsageError(f"{key} must be {expected}, got {settings[key]!r}") from None


def load_recipe(name_or_path: str | Path, **overrides: Any) -> Recipe:
    return parse_recipe(_read_recipe_file(name_or_path) | overrides)


def is_waveform_recipe(name_or_path: str | Path) -> bool:
    """Return whether the recipe is, or extends, the tropical paper's recipe for raw waveforms."""
    if str(name_or_path) == "lenet_1d":
        return True
    base_name = _parse_recipe_file(name_or_path).get("extends")
    return base_name is not None and is_waveform_recipe(base_name)


def _parse_recipe_file(name_or_path: str | Path) -> dict[str, Any]:
    path = BUILTIN_RECIPES.get(str(name_or_path), Path(name_or_path).expanduser())
    builtin_names = ", ".join(BUILTIN_RECIPES)
    if not path.is_file():
        raise UsageError(f"recipe {str(name_or_path)!r} is neither a file nor one of {builtin_names}")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from error
    check_setting_names(settings, [*RECIPE_KEYS, "extends"])
    if "extends" in settings and str(settings["extends"]) not in BUILTIN_RECIPES:
        raise UsageError(f"{path} extends {settings['extends']!r}, which is not one of {builtin_names}")
    return settings


def _read_recipe_file(name_or_path: str | Path) -> dict[str, Any]:
    settings = _parse_recipe_file(name_or_path)
    base_name = settings.pop("extends", None)
    return settings if base_name is None else _read_recipe_file(base_name) | settings


def check_setting_names(names: Iterable[str], valid_names: list[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise UsageError(
                f"no setting is named {name!r}.{suggest_close_match(name, valid_names)} "
                f"Valid settings: {', '.join(valid_names)}."
            )
