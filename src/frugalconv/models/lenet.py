"""The LeNets of the tropical paper's Table 1, in 1-D, 2-D and 3-D."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

import frugalconv.nn
from frugalconv.errors import UsageError
from frugalconv.models.options import check_choice, check_width, scaled
from frugalconv.models.spec import TROPICAL, ModelSpec
from frugalconv.nn.mix import Mix
from frugalconv.ops import backend


class _Conv(NamedTuple):
    kind: str = ""  # What stands before "Conv" in the class name; nothing for torch's own.
    mix: Mix | None = None

    def build(self, dims: int, *args: Any, **kwargs: Any) -> nn.Module:
        kind = getattr(frugalconv.nn if self.kind else nn, f"{self.kind}Conv{dims}d")
        layer = kind(*args, **kwargs) if self.mix is None else kind(*args, **kwargs, mix=self.mix)
        if self.mix == "complementary" and not layer.min_gain.is_meta:
            layer.min_gain.data.add_(1)  # In the authors' code it is the maximum's gain that starts around 0.
        return layer


class PairMean(nn.Module):
    """`nn.AvgPool1d(2)`. On the CPU that takes several times as long as adding neighbours."""

    def forward(self, input: Tensor) -> Tensor:
        if not (backend.is_eager_cpu_tensor(input) and input.element_size() >= 4):
            return nn.functional.avg_pool1d(input, 2)
        even, odd = input[..., : input.shape[-1] // 2 * 2].unflatten(-1, (-1, 2)).unbind(-1)
        return (even + odd) / 2


class LeNet(nn.Sequential):
    def stage_features(self, input: Tensor) -> list[Tensor]:
        """For use as a backbone: the output of each pool."""
        first = self[:3](input)
        return [first, self[3:6](first)]


def choose_padding(size: Sequence[int]) -> tuple[int, ...]:
    """Return the first convolution's padding for each axis: the paper's 2, or 3 where that loses input.

    The two pools drop up to three trailing outputs of that convolution. Only two of them lie over padding.
    """
    first_kernel, second_kernel = _get_kernel_sizes(len(size))
    return tuple(3 if (length + 7 - first_kernel - 2 * second_kernel) % 4 == 3 else 2 for length in size)


def _get_kernel_sizes(dims: int) -> tuple[int, int]:
    return (80, 3) if dims == 1 else (5, 5)


def lenet(
    first: _Conv,
    second: _Conv,
    activation: type[nn.Module] | None,
    num_classes: int,
    in_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    padding: int | None = None,
) -> LeNet:
    """Without an `activation`, nothing follows the convolutions, and ReLU the hidden linear layers."""
    check_width(width, 64)
    check_choice("padding", padding, (None, 2, 3))
    channels, *size = in_shape
    dims = len(size)
    kernels = _get_kernel_sizes(dims)
    smallest = 2 * (kernels[1] + 1) + kernels[0] - 5
    if min(size) < smallest:
        raise UsageError(
            f"a {dims}-D LeNet needs input of at least {smallest} along each axis, got {tuple(size)}"
        )
    paddings = choose_padding(size) if padding is None else (padding,) * dims
    lengths = (length + 2 * amount + 1 - kernels[0] for length, amount in zip(size, paddings, strict=True))
    features = math.prod((length // 2 + 1 - kernels[1]) // 2 for length in lengths)
    narrow, wide, hidden1, hidden2 = (scaled(count, width) for count in (6, 16, 120, 84))

    pool = PairMean if dims == 1 else partial(getattr(nn, f"AvgPool{dims}d"), 2)
    after_conv, after_linear = activation or nn.Identity, activation or nn.ReLU
    return LeNet(
        OrderedDict(
            conv1=first.build(dims, channels, narrow, kernels[0], padding=paddings),
            act1=after_conv(),
            pool1=pool(),
            conv2=second.build(dims, narrow, wide, kernels[1]),
            act2=after_conv(),
            pool2=pool(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(wide * features, hidden1),
            act3=after_linear(),
            fc2=nn.Linear(hidden1, hidden2),
            act4=after_linear(),
            fc3=nn.Linear(hidden2, num_classes),
        )
    )


def _entry(first: _Conv, second: _Conv, activation: type[nn.Module] | None = None) -> ModelSpec:
    summary = ", ".join(conv.kind or "ordinary" for conv in (first, second))
    summary += f"; {activation.__name__}" if activation else f"; mix={first.mix}" if first.mix else ""
    return ModelSpec(
        partial(lenet, first, second, activation), (1, 28, 28), "lenet_{dims}d", summary, TROPICAL
    )


_ORDINARY = _Conv()
_MIXES: dict[str, Mix] = {"": "free", "_1p": "complementary", "_0p": (1, 1)}

VARIANTS = {
    "lenet": _entry(_ORDINARY, _ORDINARY, nn.Sigmoid),
    "lenet_relu": _entry(_ORDINARY, _ORDINARY, nn.ReLU),
    "lenet_f1": _entry(_Conv("MinPlusSum"), _Conv("MaxPlusSum")),
    "lenet_f2": _entry(_Conv("MinPlusMax"), _Conv("MaxPlusMin")),
    "lenet_f3": _entry(_Conv("MinPlusSum"), _ORDINARY),
    **{
        f"lenet_{kind.lower()}{mixed}{suffix}": _entry(
            _Conv(kind, mix), _ORDINARY if mixed else _Conv(kind, mix)
        )
        for kind in ("Compound", "Parallel")
        for mixed in ("", "_mixed")
        for suffix, mix in _MIXES.items()
    },
}
