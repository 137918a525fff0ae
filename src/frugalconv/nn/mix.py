"""The `mix` argument, which ties `max_gain` to `min_gain` in compound and parallel layers."""

import math
from collections.abc import Callable
from numbers import Real

from torch import Tensor

Mix = str | tuple[float, float]

MAX_GAIN_FROM_MIN_GAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "complementary": lambda gain: 1 - gain,
    "shared": lambda gain: gain,
    "opposite": lambda gain: -gain,
}


def get_learned_gain_names(mix: Mix) -> tuple[str, ...]:
    if isinstance(mix, str):
        if mix == "free":
            return ("min_gain", "max_gain")
        if mix in MAX_GAIN_FROM_MIN_GAIN:
            return ("min_gain",)
    elif (
        isinstance(mix, (tuple, list))
        and len(mix) == 2
        and all(isinstance(gain, Real) and math.isfinite(gain) for gain in mix)
    ):
        return ()
    raise ValueError(
        f"mix must be 'free', 'complementary', 'shared', 'opposite' or a pair of finite numbers, got {mix!r}"
    )
