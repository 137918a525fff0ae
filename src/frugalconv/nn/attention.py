"""Position-sensitive axial attention (Wang et al., Axial-DeepLab)."""

import torch
from torch import Tensor, nn

from frugalconv.nn import init
from frugalconv.nn.checks import check_dtype, check_input, check_multiple, check_positive_integer
from frugalconv.nn.docstrings import expand_docstring
from frugalconv.ops import layout
from frugalconv.ops.axial.dispatch import AttentionConfig, AttentionModules, attend_images

_AXES = {"height": 2, "width": 3}


@expand_docstring
class AxialAttention(nn.Module):
    """Multi-head self-attention along one axis of an image, with learned relative position embeddings.

    A 1×1 convolution and a batch norm give each head's queries `q`, keys `k` and values `v`. `table` holds
    the embeddings `r_q`, `r_k` and `r_v`. For positions `i` and `j` of one row or column::

        logits[i, j] = BN(q[i] @ k[j]) + BN(q[i] @ r_q[i - j]) + BN(k[j] @ r_k[j - i])
        p[i] = softmax(logits[i])
        output[i] = BN(sum(p[i, j] * v[j] for j)) + BN(sum(p[i, j] * r_v[i - j] for j))

    Args:
        channels: The number of input and output channels, a multiple of `2 * heads`.
        length: The input size along `axis` that `table` is built for. It is interpolated for other sizes.
        axis: `"height"` or `"width"`.
        heads: The number of attention heads.
        span: If given, each position attends to only this many nearby positions, and `table` is built for
            `span` instead of `length`.
        {factory_args}

    Shape:
        - Input: `(N, channels, H, W)` or `(channels, H, W)`.
        - Output: the same shape.
    """

    def __init__(
        self,
        channels: int,
        length: int,
        axis: str = "height",
        heads: int = 8,
        span: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, count in {"length": length, "heads": heads, "span": 1 if span is None else span}.items():
            check_positive_integer(name, count)
        check_multiple("channels", channels, 2 * heads, f"2 * heads = {2 * heads}")
        check_dtype("dtype", dtype or torch.get_default_dtype())
        if axis not in _AXES:
            raise ValueError(f"axis must be 'height' or 'width', got {axis!r}")
        self.channels, self.length, self.axis, self.heads, self.span = channels, length, axis, heads, span

        def build_norms(norm_class: type[nn.Module], features: int, count: int) -> nn.ModuleList:
            return nn.ModuleList(norm_class(features, device=device, dtype=dtype) for _ in range(count))

        # A head's channels, and the table's rows, are [query, key, value] in the ratio 1:1:2.
        self.projection = nn.Conv2d(channels, 2 * channels, 1, bias=False, device=device, dtype=dtype)
        self.projection_norm = nn.BatchNorm2d(2 * channels, device=device, dtype=dtype)
        shape = 2 * channels // heads, 2 * (span or length) - 1
        self.table = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.logit_norms = build_norms(nn.BatchNorm1d, heads, 3)  # Query·key, query·table, key·table.
        self.output_norms = build_norms(nn.BatchNorm2d, channels, 2)  # For the values and their embeddings.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for norm in (self.projection_norm, *self.logit_norms, *self.output_norms):
            norm.reset_parameters()
        init.normal_(self.projection.weight, self.channels**-0.5)
        init.normal_(self.table, (self.channels // self.heads) ** -0.5)

    def forward(self, input: Tensor) -> Tensor:
        return _call_as_fx_leaf(self, input)

    def _attend_images(self, input: Tensor) -> Tensor:
        check_input(input, 2, self.channels)
        images = input if input.dim() == 4 else input[None]
        channels_last = layout.is_channels_last(images) or layout.is_channels_last(self.projection.weight)
        config = AttentionConfig(self.channels, self.heads, _AXES[self.axis], self.length, self.span)
        modules = AttentionModules(self.projection, self.projection_norm, self.logit_norms, self.output_norms)
        output = attend_images(images, self.table, config, modules)
        output = layout.make_contiguous(output, channels_last, output.dtype)
        return output if input.dim() == 4 else output[0]

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.length}, axis={self.axis!r}, heads={self.heads}, span={self.span}"


def _call_as_fx_leaf(layer: AxialAttention, input: Tensor) -> Tensor:
    return layer._attend_images(input)


torch.fx.wrap("_call_as_fx_leaf")  # Symbolic tracing cannot follow the shapes.
