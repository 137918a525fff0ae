"""`RunConfig`: the typed contents of config.json."""

import json
import math
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator

from frugalconv.data import INTERPOLATIONS, DataSchema
from frugalconv.data.transforms.log_mel import LogMelSpec
from frugalconv.runs.migrations import FORMAT_VERSION
from frugalconv.runs.recipe import Recipe
from frugalconv.runs.schema import ListOf, Number, PositiveNumber, StoredConfig

Config = TypeVar("Config", bound=StoredConfig)
TaskName = Literal["classify", "segment", "upscale"]
_Count = Annotated[int, Field(gt=0, lt=2**31)]

MAX_FOLDS = 1000
UNVERIFIABLE_DIGEST = "unverifiable"  # Of a torch Dataset that gives other samples on each seeded read.

_INFORMATIONAL_KEYS = ("sample_range", "versions")  # They may differ when a run is resumed.
_LOSS_PROBE_TOLERANCE = 1e-5  # Relative. It allows for rounding on another device.


class ConversionConfig(StoredConfig):
    kind: str
    options: dict[str, Any]
    layers: list[str]  # Listed, so that loading does not depend on the rules that selected them.


class ModelConfig(StoredConfig):
    name: str | None  # None for a module that the user passed.
    in_shape: Annotated[ListOf[_Count], Field(min_length=2, max_length=4)]
    options: dict[str, Any]
    conversion: Annotated[ConversionConfig | None, Field(alias="convert")]


class PreprocessingConfig(StoredConfig):
    full_scale: PositiveNumber
    sample_rate: _Count | None
    ignore_label: str | None
    crop_fraction: Annotated[Number, Field(gt=0, le=1)] | None
    interpolation: str
    white_levels: dict[str, PositiveNumber] | None = None
    mask_palette: dict[str, Annotated[str, Field(pattern="^#[0-9a-f]{6}$")]] | None = None
    divisor: PositiveNumber
    mean: list[Number] | None
    std: list[PositiveNumber] | None
    log_mel: LogMelSpec | None = Field(None, exclude_if=lambda value: value is None)

    @field_validator("interpolation")
    @classmethod
    def _check_interpolation(cls, value: str) -> str:
        if value not in INTERPOLATIONS:
            raise ValueError(f"expected one of {INTERPOLATIONS}")
        return value


class HoldoutSplit(TypedDict):
    """The fraction of the training samples that was moved to another split, and the seed that chose them."""

    share: Annotated[float, Field(gt=0, lt=1)]
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    folds: NotRequired[Annotated[int, Field(ge=2, le=MAX_FOLDS)]]  # For cross-validation.
    fold: NotRequired[Annotated[int, Field(ge=0)]]
    grouped: NotRequired[bool]  # False for the test split of an `init` run of formats 1 to 3.


class DataConfig(StoredConfig):
    source: str
    test_source: str | None
    fingerprint: Annotated[str, Field(alias="sha256")]
    held_out: dict[Annotated[str, Field(pattern="^(test|val)$")], HoldoutSplit]
    sample_counts: Annotated[dict[str, int], Field(alias="samples")] = Field(default_factory=dict)
    # The content of a torch Dataset, whose fingerprint may cover only its labels.
    tensor_digest: str | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _check_folds(self) -> Self:
        for split in self.held_out.values():
            if ("fold" in split) != ("folds" in split) or split.get("fold", 0) >= split.get("folds", 1):
                raise ValueError("a split's fold must be less than its folds")
        return self


class LossConfig(StoredConfig):
    """Identifies a user's `loss_fn`. The name is only compared, never imported."""

    name: str
    probe_values: list[float]  # Its values on fixed inputs.

    def is_equivalent(self, other: Self) -> bool:
        if self.name != other.name or len(self.probe_values) != len(other.probe_values):
            return False
        pairs = zip(self.probe_values, other.probe_values, strict=True)
        return all(math.isclose(*pair, rel_tol=_LOSS_PROBE_TOLERANCE) for pair in pairs)


class ModelLoadingConfig(StoredConfig):
    """The entries that `fc.load` needs. It works even if the others are invalid."""

    model: ModelConfig
    classes: list[str]


class RunConfig(StoredConfig):
    """The order of the fields is that of config.json."""

    format_version: int = FORMAT_VERSION
    task: TaskName
    model: ModelConfig
    classes: list[str]
    labels: list[str]
    preprocessing: PreprocessingConfig
    recipe: Recipe
    data: DataConfig
    init: str | None = None
    seed: Annotated[int, Field(ge=0)]
    max_steps: int | None = None
    loss_fn: LossConfig | None = None
    sample_range: Annotated[ListOf[Number], Field(min_length=2, max_length=2)] | None
    data_schema: Annotated[DataSchema, Field(alias="schema")]
    versions: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.classes) != len(self.labels):
            raise ValueError(f"there are {len(self.classes)} classes but {len(self.labels)} labels")
        if self.task != "upscale" and not self.classes:
            raise ValueError(f"classes is empty, but task={self.task!r}")
        mean, std, channel_count = self.preprocessing.mean, self.preprocessing.std, self.model.in_shape[0]
        if mean is not None and (std is None or len(mean) != len(std) or len(mean) not in (1, channel_count)):
            raise ValueError(f"preprocessing.mean and preprocessing.std must have {channel_count} value(s)")
        if log_mel := self.preprocessing.log_mel:
            shape = (log_mel.band_count, log_mel.frame_count)
            if self.preprocessing.sample_rate is None or self.model.in_shape not in (shape, (1, *shape)):
                raise ValueError(f"preprocessing.log_mel needs a sample_rate and model.in_shape={shape}")
        return self

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude={"loss_fn"} if self.loss_fn is None else None)

    def find_differences(self, other: Self) -> list[str]:
        """Return the recipe keys, then the top-level keys, that make `other` a different run."""
        # The round trip turns tuples in the model options into lists.
        first, second = (json.loads(json.dumps(config.to_dict())) for config in (self, other))
        ignored_keys = {"recipe", *_INFORMATIONAL_KEYS}
        if self.loss_fn and other.loss_fn and self.loss_fn.is_equivalent(other.loss_fn):
            ignored_keys.add("loss_fn")
        changed_keys = [key for key in _find_changed_keys(first, second) if key not in ignored_keys]
        return _find_changed_keys(first["recipe"], second["recipe"]) + changed_keys


def _find_changed_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key)]


def parse_config(config_type: type[Config], entries: dict[str, Any]) -> Config:
    """Validate `entries`, and raise a one-line `ValueError` that names the first invalid one."""
    try:
        return config_type.model_validate(entries)
    except ValidationError as error:
        detail = error.errors()[0]
        # For a union, pydantic adds the member's type to the location, as in `function-after[...]`.
        location = ".".join(str(part) for part in detail["loc"] if str(part).replace("_", "").isalnum())
        if not location:
            raise ValueError(detail["msg"].removeprefix("Value error, ")) from None
        if detail["type"] == "missing":
            raise ValueError(f"{location} is missing") from None
        raise ValueError(f"{location} cannot be {detail['input']!r}: {detail['msg']}") from None
