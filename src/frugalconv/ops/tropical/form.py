"""The settings that specialize one operator to every tropical layer and the adder layer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

from frugalconv.ops.window import Window

T = TypeVar("T")
Extreme = Literal["min", "max"]


class TropicalForm(NamedTuple):
    """The arithmetic of a layer."""

    extremes: tuple[tuple[Extreme, ...], ...]  # Per weight tensor: its reductions over the taps.
    reduction: Literal["sum", "min", "max"]  # Over input channels.

    @property
    def is_adder(self) -> bool:
        """Whether the form sums -|input - weight| over each window, instead of taking an extreme."""
        return not self.extremes[0]

    @property
    def has_gains(self) -> bool:
        """Whether the form takes both extremes, which are then scaled by `min_gain` and `max_gain`."""
        return sum(map(len, self.extremes)) == 2

    @property
    def gain_count(self) -> int:
        return 2 if self.has_gains else 0

    @property
    def parameter_count(self) -> int:
        """The number of weight, gain and bias tensors."""
        return len(self.extremes) + self.gain_count + 1

    def count_slots(self, taps: int) -> int:
        """Return the number of weights and gains for one pair of input and output channels."""
        return len(self.extremes) * taps + self.gain_count

    def simplify_reduction(self, group_channels: int) -> "TropicalForm":
        """Use the sum if `group_channels` is 1: all reductions are then equal, and the sum is cheapest."""
        return self if group_channels > 1 else TropicalForm(self.extremes, "sum")

    def split_parameters(self, parameters: Sequence[T]) -> tuple[Sequence[T], Sequence[T], T]:
        """Return the weights, the gains, and the bias."""
        return parameters[: len(self.extremes)], parameters[len(self.extremes) : -1], parameters[-1]


FORMS = {
    "minplus_sum": TropicalForm((("min",),), "sum"),
    "minplus_min": TropicalForm((("min",),), "min"),
    "minplus_max": TropicalForm((("min",),), "max"),
    "maxplus_sum": TropicalForm((("max",),), "sum"),
    "maxplus_min": TropicalForm((("max",),), "min"),
    "maxplus_max": TropicalForm((("max",),), "max"),
    "compound": TropicalForm((("min", "max"),), "sum"),
    "parallel": TropicalForm((("min",), ("max",)), "sum"),
    "adder": TropicalForm(((),), "sum"),
}


class TropicalSettings(NamedTuple):
    """The non-tensor arguments of one call."""

    form: TropicalForm
    window: Window
    groups: int
    neutral: bool  # Padding is the identity of min or max, instead of zero.
    channels_last: bool  # The memory format of the results.
