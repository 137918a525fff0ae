"""The registry's record of one model."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from frugalconv.models.options import check_kernel_size

# The papers, by the short names that the manual's list of models explains.
TROPICAL = "Tropical CNNs"
AXIAL_HYPERCOMPLEX = "Deep Axial Hypercomplex"
REVIEW = "Parameter-efficient review"


class ModelSpec(NamedTuple):
    """A model's builder function and metadata."""

    build: Callable[..., nn.Module]  # build(num_classes, in_shape, **options)
    in_shape: tuple[int, ...]  # The default input shape; for a built-in model, the paper's.
    recipe: str  # The default recipe; "{dims}" is replaced by the number of spatial dimensions.
    summary: str = ""
    paper: str = ""
    task: str = "classify"
    extra_options: tuple[str, ...] = ()  # The keywords that `build` accepts through `**options`.
    package: str | None = None  # The top-level package that supplies the model; None if it is built in.

    @property
    def is_builtin(self) -> bool:
        return self.package is None

    @property
    def options(self) -> list[str]:
        """The option names. `**options` adds none: it would also accept a misspelled recipe setting."""
        parameters = list(inspect.signature(self.build).parameters.values())
        keywords = [
            parameter.name
            for index, parameter in enumerate(parameters)
            if parameter.kind is parameter.KEYWORD_ONLY
            or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and index >= 2)
        ]
        return list(dict.fromkeys([*keywords, *self.extra_options]))


def rcn_pair(
    name: str, build: Callable[..., nn.Module], default_stem: str, summary: str
) -> dict[str, ModelSpec]:
    """A model and its `rc_` twin. `build` first takes the RCN blocks' kernel size, or None."""

    def plain(
        num_classes: int, in_shape: tuple[int, ...], *, width: float = 1.0, stem: str = default_stem
    ) -> nn.Module:
        return build(None, num_classes, in_shape, width, stem)

    def with_rcn(
        num_classes: int,
        in_shape: tuple[int, ...],
        *,
        width: float = 1.0,
        stem: str = default_stem,
        kernel_size: int = 3,
    ) -> nn.Module:
        check_kernel_size(kernel_size)
        return build(kernel_size, num_classes, in_shape, width, stem)

    return {
        name: ModelSpec(plain, (3, 32, 32), "cifar", summary, REVIEW),
        f"rc_{name}": ModelSpec(with_rcn, (3, 32, 32), "cifar", "RCN blocks", REVIEW),
    }
