"""The split and role in the name of an .npz member or a file, such as x_train or train_labels."""

import re
from typing import NamedTuple

from frugalconv.data.manifest import UNSPLIT
from frugalconv.data.paths import SPLIT_ALIASES

_SPLIT_PATTERN = "|".join(SPLIT_ALIASES)
_NAME_PATTERN = re.compile(
    rf"(?P<prefix>{_SPLIT_PATTERN})?"
    r"(?:(?P<samples>x|images|signals)|(?P<labels>y|labels)"
    r"|(?P<groups>(?:group|subject|patient|speaker|participant)s?(?:ids?)?))"
    rf"(?(prefix)|(?P<suffix>{_SPLIT_PATTERN})?)"
)


class ArrayName(NamedTuple):
    split: str
    role: str  # "samples", "labels" or "groups".


def parse_array_name(name: str) -> ArrayName | None:
    """Letter case and separators are ignored. A name without a split, such as X, is in `UNSPLIT`."""
    if not (match := _NAME_PATTERN.fullmatch(re.sub(r"[-_. ]", "", name.lower()))):
        return None
    role = next(role for role in ("samples", "labels", "groups") if match[role])
    return ArrayName(SPLIT_ALIASES.get(match["prefix"] or match["suffix"], UNSPLIT), role)
