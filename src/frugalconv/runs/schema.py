"""The pydantic base class and field types that recipes and config.json have in common."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, Strict

T = TypeVar("T")

# An integer stays an integer, so that the stored text is what the user wrote.
Number = Annotated[int, Field(gt=-(2**63), lt=2**63)] | float
PositiveNumber = Annotated[Number, Field(gt=0)]
ListOf = Annotated[tuple[T, ...], Strict(False)]  # JSON and TOML give lists. The items are still strict.


class StoredConfig(BaseModel):
    """An immutable record without type coercion. Field aliases are the keys in the file."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, populate_by_name=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return self.model_dump(by_alias=True)
