"""Parses the KEY=VALUE settings of `--set` and of a comparison's entries."""

import re
import tomllib
from typing import Any

from frugalconv.errors import UsageError

_PATH_KEYS = ("recipe", "init", "test_data")
_COLUMN_KEYS = ("label_column", "group_column")


def parse_setting(setting: str) -> tuple[str, Any]:
    key, separator, text = (part.strip() for part in setting.partition("="))
    key = key.lower().replace("-", "_")
    if not separator:
        raise UsageError(f"a setting is KEY=VALUE, such as batch_size=128; got {setting!r}")
    if key in _PATH_KEYS:
        return key, text
    if key == "decimal":
        return key, text.strip("\"'")
    if key in _COLUMN_KEYS:
        return key, _parse_column(text)
    if key in ("ignore_columns", "feature_columns"):
        return key, [
            _parse_column(name)
            for name in text.removeprefix("[").removesuffix("]").split(",")
            if name.strip()
        ]
    if key in ("include", "exclude"):  # Layer names are case-sensitive.
        return key, [name.strip(" \"'") for name in text.strip("[]").split(",")]
    if not text.startswith("{"):  # So are the class names in a table of class_weights.
        text = text.lower()
    if key == "size":
        text = text.replace("x", ",").replace("×", ",")
    return key, _parse_value(text)


def _parse_column(text: str) -> str | int:
    """Return a column's number, or its case-sensitive name. Quotes mark a name that is made of digits."""
    text = text.strip()
    return int(text) if re.fullmatch("-?[0-9]{1,7}", text) else text.strip("\"'")


def _parse_value(text: str) -> Any:
    is_bare_list = "," in text and not text.startswith(("[", "{"))
    try:
        return tomllib.loads(f"value = [{text}]" if is_bare_list else f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return float(text)  # TOML rejects ".5".
        except ValueError:
            return text
