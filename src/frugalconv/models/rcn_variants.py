"""Register a model together with its `rc_` variant, which uses RCN blocks."""

from collections.abc import Callable

from torch import nn

from frugalconv.models.options import check_kernel_size
from frugalconv.models.registry import register_builtin_model
from frugalconv.models.spec import REVIEW_PAPER, ModelSpec


def register_with_rcn_variant(
    name: str, build: Callable[..., nn.Module], default_stem: str, summary: str
) -> None:
    """`build` takes `(rcn_kernel_size, num_classes, in_shape, width, stem)`; None selects the baseline."""

    def build_baseline(
        num_classes: int, in_shape: tuple[int, ...], *, width: float = 1.0, stem: str = default_stem
    ) -> nn.Module:
        return build(None, num_classes, in_shape, width, stem)

    def build_rcn_variant(
        num_classes: int,
        in_shape: tuple[int, ...],
        *,
        width: float = 1.0,
        stem: str = default_stem,
        kernel_size: int = 3,
    ) -> nn.Module:
        check_kernel_size(kernel_size)
        return build(kernel_size, num_classes, in_shape, width, stem)

    spec = ModelSpec(build_baseline, (3, 32, 32), "cifar", summary, REVIEW_PAPER)
    register_builtin_model(name, spec)
    register_builtin_model(f"rc_{name}", spec._replace(build=build_rcn_variant, summary="RCN blocks"))
