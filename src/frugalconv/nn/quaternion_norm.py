"""Batch norm that whitens the four components of each quaternion together (Gaudet and Maida)."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from frugalconv.nn.checks import check_dtype, check_multiple, check_shape_and_device, check_tensor
from frugalconv.nn.docstrings import expand_docstring
from frugalconv.ops import layout, whitening

# For each element of a symmetric 4×4 matrix, its index in the 10-element upper triangle.
_TRIANGLE_INDICES = [0, 1, 2, 3, 1, 4, 5, 6, 2, 5, 7, 8, 3, 6, 8, 9]


@expand_docstring
class QuaternionBatchNorm(nn.Module):
    """Batch normalization that whitens the four components of each quaternion together.

    The channels are four equal blocks, one per component. For each quaternion channel::

        output = scale @ inverse(cholesky(covariance + eps * I)) @ (input - mean) + bias

    `weight`, of shape `(num_features / 4, 10)`, holds the upper triangle of each symmetric 4×4 `scale`, row
    by row.

    Args:
        num_features: The number of real channels, a multiple of 4.
        eps: The positive value added to the diagonal of the covariance.
        momentum: The weight of a new batch in the running statistics; None gives a cumulative average.
        affine: Whether to learn `weight` and `bias`.
        track_running_stats: Whether to keep running statistics and use them in eval mode.
        {factory_args}
        bias: Whether to learn `bias`, if `affine` is true.

    Shape:
        - Input: `(N, num_features, *)`, with any number of spatial axes.
        - Output: the same shape.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor | None
    running_covariance: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_multiple("num_features", num_features, 4, "4")
        check_dtype("dtype", dtype or torch.get_default_dtype())
        if not eps > 0 or not 0 <= (momentum or 0) <= 1:
            raise ValueError(
                f"eps must be above 0 and momentum None or from 0 to 1, got {eps!r} and {momentum!r}"
            )
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats

        def allocate_tensor(*shape: int, dtype: torch.dtype | None) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        self.weight = nn.Parameter(allocate_tensor(num_features // 4, 10, dtype=dtype)) if affine else None
        self.bias = nn.Parameter(allocate_tensor(num_features, dtype=dtype)) if affine and bias else None
        statistics_dtype = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        statistics = {
            "running_mean": allocate_tensor(num_features, dtype=statistics_dtype),
            "running_covariance": allocate_tensor(num_features // 4, 4, 4, dtype=statistics_dtype),
            "num_batches_tracked": allocate_tensor(dtype=torch.long),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Set the running mean and batch count to 0, and the running covariance to the identity."""
        for buffer in self.buffers():
            buffer.zero_()
        if self.running_covariance is not None:
            self.running_covariance.diagonal(0, 1, 2).fill_(1)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Reset the statistics, and set the scale to I / 2, for a mean squared modulus of 1."""
        self.reset_running_stats()
        for parameter in self.parameters():
            parameter.zero_()
        if self.weight is not None:
            self.weight[:, _TRIANGLE_INDICES[::5]] = 0.5

    def forward(self, input: Tensor) -> Tensor:
        batch_count = self.num_batches_tracked if self.track_running_stats else None
        statistics = self.running_mean, self.running_covariance, batch_count
        return _normalize_quaternions(
            input,
            self.num_features,
            self.weight,
            self.bias,
            *statistics,
            self.training,
            self.momentum,
            self.eps,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the statistics in float32: whitening amplifies half-precision rounding errors."""
        original_buffers = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, buffer in list(self.named_buffers()):
            if buffer.element_size() < 4:
                setattr(self, name, original_buffers[name].to(buffer.device, torch.float32))
        return self

    def extra_repr(self) -> str:
        options = ("eps", "momentum", "affine", "track_running_stats")
        return ", ".join([str(self.num_features), *(f"{name}={getattr(self, name)}" for name in options)])


def _normalize_quaternions(
    input: Tensor,
    channels: int,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_covariance: Tensor | None,
    batch_count: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    check_tensor("input", input)
    if input.dim() < 2 or input.shape[1] != channels:
        raise ValueError(f"input must have shape (N, {channels}, ...), got {tuple(input.shape)}")
    check_dtype("input", input.dtype)
    for name, tensor in {"weight": weight, "bias": bias, "running_mean": running_mean}.items():
        if tensor is not None:
            shape = (channels // 4, 10) if name == "weight" else (channels,)
            check_shape_and_device(name, tensor, shape, input)
    dtype, channels_last = torch.promote_types(input.dtype, torch.float32), layout.is_channels_last(input)
    # Disable autocast only if it is on: torch's exporter fails on an autocast region plus a loop.
    is_autocast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    with torch.autocast(input.device.type, enabled=False) if is_autocast else nullcontext():
        samples, mean_offset = layout.make_contiguous(input, channels_last, dtype), None
        if training or running_mean is None or running_covariance is None:
            if (sample_count := input.numel() // channels) == 1:
                raise ValueError(
                    f"batch statistics need more than 1 value per channel, got {tuple(input.shape)}"
                )
            center, mean_offset, covariance = whitening.compute_moments(samples)
            if (
                running_mean is not None
                and running_covariance is not None
                and batch_count is not None
                and sample_count
            ):
                batch_count.add_(1)
                update_weight = 1 / batch_count.to(dtype) if momentum is None else momentum
                running_mean.add_(
                    update_weight * ((center + mean_offset.detach()[..., 0]).T.flatten() - running_mean)
                )
                running_covariance.add_(
                    update_weight
                    * (covariance.detach() * sample_count / (sample_count - 1) - running_covariance)
                )
        else:
            center, covariance = running_mean.view(4, -1).T.to(dtype, copy=True), running_covariance.to(dtype)
        factors = whitening.compute_inverse_cholesky(covariance, eps)
        if weight is not None:
            entries = weight.to(dtype).unbind(1)  # A list as an index would be copied to the device.
            factors = torch.stack([entries[index] for index in _TRIANGLE_INDICES], 1).view(-1, 4, 4) @ factors
        shift = (torch.zeros_like(center) if bias is None else bias.view(4, -1).T.to(dtype))[..., None]
        output = whitening.transform_input(
            samples, center, factors, shift if mean_offset is None else shift - factors @ mean_offset
        )
    return layout.make_contiguous(output, channels_last, input.dtype)


torch.fx.wrap("_normalize_quaternions")  # Symbolic tracing cannot follow the checks.
