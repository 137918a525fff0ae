"""Hypercomplex convolutions and linear layers. The algebra-specific classes preset `algebra`."""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from frugalconv.nn import functional, init
from frugalconv.nn.algebras import ALGEBRA_DIMENSIONS, Algebra, resolve_algebra
from frugalconv.nn.base import ConvGeometry
from frugalconv.nn.checks import check_dtype, check_multiple
from frugalconv.nn.docstrings import document_subclasses
from frugalconv.ops.hypercomplex.algebra import make_vectormap_signs
from frugalconv.ops.window import LINEAR_PADDING_MODES, Size


class Hypercomplex(nn.Module):
    """Base class with the parameters of a layer whose channels are n equal blocks, one per component."""

    preset: ClassVar[str | None] = None
    weight: nn.Parameter
    bias: nn.Parameter | None
    rule: Tensor | None
    signs: Tensor | None

    def _create_parameters(
        self,
        channels: dict[str, int],
        kernel_size: tuple[int, ...],
        groups: int,
        bias: bool,
        algebra: Algebra | None,
        n: int | None,
        learn_signs: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        if self.preset and algebra is not None and (not isinstance(algebra, str) or algebra != self.preset):
            raise ValueError(
                f"{type(self).__name__} always has algebra={self.preset!r}: "
                "use a Hypercomplex layer for another algebra"
            )
        self.algebra, self.n = resolve_algebra(self.preset or algebra, n)
        n, self.groups = self.n, groups
        for name, count in channels.items():
            check_multiple(name, count, n * groups, f"n={n}" if groups == 1 else f"n * groups = {n * groups}")
        check_dtype("dtype", dtype or torch.get_default_dtype())

        def allocate_tensor(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        in_channels, out_channels = channels.values()
        self.weight = nn.Parameter(
            allocate_tensor(n, out_channels // n, in_channels // (n * groups), *kernel_size)
        )
        self._given_rule = None
        for name in ("rule", "signs"):
            self.register_buffer(name, None)
        if self.algebra == "phm":
            self.rule = nn.Parameter(allocate_tensor(n, n, n))
        elif self.algebra == "vectormap":
            self.signs = nn.Parameter(allocate_tensor(n, n)) if learn_signs else allocate_tensor(n, n)
        elif isinstance(algebra, nn.Parameter):
            self.rule = algebra
        elif isinstance(algebra, Tensor):
            self.rule, self._given_rule = allocate_tensor(n, n, n), algebra.detach().clone()
        self.register_parameter("bias", nn.Parameter(allocate_tensor(out_channels)) if bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize the parameters as each algebra's paper does."""
        n, out_per_component, in_per_component, *kernel_size = self.weight.shape
        fan_in = n * in_per_component * math.prod(kernel_size)
        fan_out = n * (out_per_component // self.groups) * math.prod(kernel_size)
        if self.algebra == "phm":
            assert self.rule is not None
            nn.init.uniform_(self.rule, -math.sqrt(3) / n, math.sqrt(3) / n)
            nn.init.xavier_uniform_(self.weight)
        elif self.signs is not None:
            self.signs.copy_(torch.from_numpy(make_vectormap_signs(n)))
            init.polar_(self.weight, 2 / fan_in)
        else:
            init.polar_(self.weight, 2 / (fan_in + fan_out))
        if self.rule is not None and self._given_rule is not None:
            if self._given_rule.is_meta and not self.rule.is_meta:
                raise ValueError(
                    "the algebra tensor is on the meta device and has no values: create it with device='cpu'"
                )
            self.rule.copy_(self._given_rule)
        if self.bias is not None:
            bound = fan_in**-0.5 if self.algebra == "phm" else 0
            nn.init.uniform_(self.bias, -bound, bound)

    def _format_algebra(self) -> list[str]:
        parts = [] if self.preset else [f"algebra={self.algebra!r}"]
        if self.algebra not in ALGEBRA_DIMENSIONS:
            parts.append(f"n={self.n}")
        if self.signs is not None and not isinstance(self.signs, nn.Parameter):
            parts.append("learn_signs=False")
        return parts


class HypercomplexConv(Hypercomplex, ConvGeometry):
    """A {dims}-D {algebra_name} convolution, with 1/n of the weights of `torch.nn.Conv{dims}d`.

    The channels are n equal blocks, one per component, so both channel counts must be multiples of
    `n * groups`. For components `a`, `b` and `m`::

        output[a] = bias[a] + sum(rule[m, a, b] * conv(input[b], weight[m]) for m, b)

    `weight` has shape `(n, out_channels / n, in_channels / (n * groups), *kernel_size)`.
    {rule_description}

    Args:
        {channel_args}
        {geometry_args}
        bias: Whether to add a learned bias.
        {padding_mode_arg}
        {factory_args}
        {algebra_args}

    {conv_shapes}
    """

    padding_modes = LINEAR_PADDING_MODES

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algebra: Algebra | None = None,
        n: int | None = None,
        learn_signs: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, padding_mode
        )
        channels = {"in_channels": self.in_channels, "out_channels": self.out_channels}
        self._create_parameters(
            channels, self.kernel_size, self.groups, bias, algebra, n, learn_signs, device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        return functional.hypercomplex_conv(
            input, self.weight, self.bias, *self.geometry, rule=self.rule, signs=self.signs
        )

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *self._format_algebra()])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Merge the weight's first two axes for `fn`: `.to(memory_format=...)` selects tensors by rank."""

        def apply_at_conv_rank(tensor: Tensor) -> Tensor:
            if tensor.dim() != self.dims + 3:
                return fn(tensor)
            # Unlike a view, as_strided keeps the strides of axes of size 1, which can determine the format.
            flat, strides = tensor.flatten(0, 1), tensor.stride()
            if strides[0] == tensor.shape[1] * strides[1]:
                flat = tensor.as_strided(flat.shape, strides[1:])
            if (converted := fn(flat)) is flat:
                return tensor
            return converted.as_strided(
                tensor.shape, (tensor.shape[1] * converted.stride(0), *converted.stride())
            )

        return super()._apply(apply_at_conv_rank, recurse)


class HypercomplexLinear(Hypercomplex):
    """A linear layer over {algebra_name} numbers, with 1/n of the weights of `torch.nn.Linear`.

    The features are n equal blocks, one per component. For components `a`, `b` and `m`::

        output[a] = bias[a] + sum(rule[m, a, b] * (weight[m] @ input[b]) for m, b)

    `weight` has shape `(n, out_features / n, in_features / n)`.
    {rule_description}

    Args:
        in_features: The number of real input features, a multiple of n.
        out_features: The number of real output features, a multiple of n.
        bias: Whether to add a learned bias.
        {factory_args}
        {algebra_args}

    Shape:
        - Input: `(*, in_features)`, with any number of leading axes.
        - Output: `(*, out_features)`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algebra: Algebra | None = None,
        n: int | None = None,
        learn_signs: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        channels = {"in_features": in_features, "out_features": out_features}
        self._create_parameters(channels, (), 1, bias, algebra, n, learn_signs, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functional.hypercomplex_linear(input, self.weight, self.bias, rule=self.rule, signs=self.signs)

    def extra_repr(self) -> str:
        parts = [f"{self.in_features}, {self.out_features}"]
        if self.bias is None:
            parts.append("bias=False")
        return ", ".join(parts + self._format_algebra())


class HypercomplexConv1d(HypercomplexConv):
    dims = 1


class HypercomplexConv2d(HypercomplexConv):
    dims = 2


class HypercomplexConv3d(HypercomplexConv):
    dims = 3


class ComplexConv1d(HypercomplexConv1d):
    preset = "complex"


class ComplexConv2d(HypercomplexConv2d):
    preset = "complex"


class ComplexConv3d(HypercomplexConv3d):
    preset = "complex"


class ComplexLinear(HypercomplexLinear):
    preset = "complex"


class QuaternionConv1d(HypercomplexConv1d):
    preset = "quaternion"


class QuaternionConv2d(HypercomplexConv2d):
    preset = "quaternion"


class QuaternionConv3d(HypercomplexConv3d):
    preset = "quaternion"


class QuaternionLinear(HypercomplexLinear):
    preset = "quaternion"


class OctonionConv1d(HypercomplexConv1d):
    preset = "octonion"


class OctonionConv2d(HypercomplexConv2d):
    preset = "octonion"


class OctonionConv3d(HypercomplexConv3d):
    preset = "octonion"


class OctonionLinear(HypercomplexLinear):
    preset = "octonion"


class VectormapConv1d(HypercomplexConv1d):
    preset = "vectormap"


class VectormapConv2d(HypercomplexConv2d):
    preset = "vectormap"


class VectormapConv3d(HypercomplexConv3d):
    preset = "vectormap"


class VectormapLinear(HypercomplexLinear):
    preset = "vectormap"


class PHMConv1d(HypercomplexConv1d):
    preset = "phm"


class PHMConv2d(HypercomplexConv2d):
    preset = "phm"


class PHMConv3d(HypercomplexConv3d):
    preset = "phm"


class PHMLinear(HypercomplexLinear):
    preset = "phm"


def _get_docstring_fields(layer: type[Hypercomplex]) -> dict[str, str]:
    algebra_arg = f'algebra: Always `"{layer.preset}"` in this class.'
    signs_arg = "learn_signs: Whether the `signs` of a vectormap are a parameter or a buffer."
    if layer.preset is None:
        rule = "`rule`, of shape `(n, n, n)`, is the multiplication table of `algebra`."
        algebra_arg = (
            'algebra: Required. `"real"`, `"complex"`, `"quaternion"`, `"octonion"`, `"sedenion"`, a power\n'
            '    of 2 (Cayley-Dickson), `"vectormap"`, `"phm"`, or a `rule` (learned if an `nn.Parameter`).'
        )
        n_arg = 'n: The number of components for `"vectormap"` (default 3) and `"phm"` (default 4).'
    else:
        _, n = resolve_algebra(layer.preset, None)
        rule = {
            "vectormap": "`rule[m, a, b]` is `signs[a, b]` if `m == (b - a) % n`, and 0 otherwise.",
            "phm": "`rule`, of shape `(n, n, n)`, is learned (parameterized hypercomplex multiplication).",
        }.get(
            layer.preset, f"`rule` is the {layer.preset} multiplication table, with the weight on the left."
        )
        n_range = f"always {n}" if layer.preset in ALGEBRA_DIMENSIONS else f"from 1 to 256; default {n}"
        n_arg = f"n: The number of components, {n_range}."
    return {
        "algebra_name": (layer.preset or "hypercomplex").replace("phm", "PHM"),
        "rule_description": rule,
        "algebra_args": f"\n{algebra_arg}\n{n_arg}\n{signs_arg}",
    }


document_subclasses(HypercomplexConv, _get_docstring_fields)
document_subclasses(HypercomplexLinear, _get_docstring_fields, include_base=True)
