"""`DataSchema`: how a source is read. It holds the user's settings, and the roles that follow from them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Strict, ValidationError, model_validator

from frugalconv.errors import UsageError

# Each description completes the error message "KEY must be ...".
_Column = str | Annotated[int, Field(gt=-(10**7), lt=10**7)]
_OneColumn = Annotated[_Column | None, Field(description="a column's name or number")]
_Columns = Annotated[
    _Column | Annotated[tuple[_Column, ...], Strict(False)],
    Field(description="a list of column names or numbers"),
]
_RowCount = Annotated[int | None, Field(gt=0, le=10**7, description="a number of rows from 1 to 10^7")]

ColumnRole = Literal["feature", "label", "group", "time", "identifier", "ignored"]


class TableColumns(BaseModel):
    """The columns of the training table, in its order."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    names: list[str]  # Empty if it has no header.
    roles: list[ColumnRole]  # Without a label, the class directories give the labels.

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.roles.count("label") > 1 or "feature" not in self.roles:
            raise ValueError("roles must have at most one label and at least one feature")
        if self.names and len(self.names) != len(self.roles):
            raise ValueError(f"there are {len(self.names)} names but {len(self.roles)} roles")
        return self


class DataSchema(BaseModel):
    """A run stores it as `schema` in config.json, and `eval` and `predict` read later files by it."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    # The user's settings.
    label_column: _OneColumn = None
    group_column: _OneColumn = None
    ignore_columns: _Columns = ()
    feature_columns: _Columns = ()
    header: bool | None = Field(default=None, description="true or false")
    decimal: Literal[".", ","] | None = Field(default=None, description="'.' or ','")
    label_case: Literal["merge", "keep"] | None = Field(default=None, description="'merge' or 'keep'")
    channel_axis: int | Literal["none"] | None = Field(default=None, description="an axis number or 'none'")
    window: _RowCount = None
    hop: _RowCount = None
    class_level: Literal[1, 2] | None = Field(default=None, description="1 or 2")
    mask_orientation: Literal["displayed", "stored"] | None = Field(
        default=None, description="'displayed' or 'stored'"
    )

    # Resolved from the training data.
    columns: TableColumns | None = None  # For tables.

    layout: str | None = None  # The kind of source; None until the training data has been read.
    manifest_columns: dict[str, str | int] | None = None  # For CSV manifests: the column of each role.
    # For arrays: a letter for each stored axis. N is samples, C is channels, and the others are spatial.
    axes: Annotated[str, Field(pattern="^N(C?(L|HW|DHW)|(L|HW|DHW)C|HCW|DCHW|DHCW)$")] | None = None
    padded_length: Annotated[int, Field(gt=0, lt=2**31)] | None = None  # For series of unequal lengths.

    # 1 in runs of formats 1 to 3, which keep the fingerprint, splits and array axes of those releases.
    version: Literal[1, 2] = 2


# Only settings have a description.
DATA_KEYS = [key for key, field in DataSchema.model_fields.items() if field.description]


def parse_data_settings(settings: Mapping[str, Any]) -> DataSchema:
    """Validate `settings` (keys in `DATA_KEYS`), and raise a one-line `UsageError` for an invalid one."""
    try:
        return DataSchema(**settings)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        expected = DataSchema.model_fields[key].description
        raise UsageError(f"{key} must be {expected}, got {settings[key]!r}") from None
