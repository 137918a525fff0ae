"""Data augmentation, seeded by torch's generator. Dense targets get the same geometric transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from frugalconv.data.formats.masks import IGNORE_INDEX
from frugalconv.data.lazy_array import Array


@dataclass(frozen=True)
class Augmentation:
    crop_padding: int = 0
    flip: bool = False
    quarter_turns: bool = False
    # torchvision applies the remaining transforms to one image at a time.
    crop_area: Sequence[float] = ()
    zoom: Sequence[float] = ()
    shift: float = 0.0
    perspective: float = 0.0
    auto_augment: bool = False
    photometric: bool = False

    @property
    def has_per_image_transforms(self) -> bool:
        return any(
            (self.crop_area, self.zoom, self.shift, self.perspective, self.auto_augment, self.photometric)
        )

    def transform_batch(self, samples: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Crop, flip and rotate with one gather, on the batch's device and without host synchronization."""
        if not (self.crop_padding or self.flip or self.quarter_turns):
            return samples, targets
        indices = self._draw_source_indices(samples)

        def gather_pixels(batch: Tensor, fill_value: int) -> Tensor:
            padding = (self.crop_padding,) * 2 * (batch.dim() - 2)
            padded = F.pad(batch, padding, value=fill_value) if self.crop_padding else batch
            return padded.flatten(2).gather(2, indices.expand(-1, batch.shape[1], -1)).view(batch.shape)

        if targets.dim() <= 1:
            return gather_pixels(samples, 0), targets
        return gather_pixels(samples, 0), gather_pixels(targets, IGNORE_INDEX)

    def _draw_source_indices(self, samples: Tensor) -> Tensor:
        """Return each output pixel's flat index in its padded sample, with shape (N, 1, pixel_count)."""
        (sample_count, _, *size), device = samples.shape, samples.device
        padded_size = [length + 2 * self.crop_padding for length in size]
        grid = torch.arange(math.prod(padded_size), device=device).view(padded_size)
        indices, per_sample_shape = grid[*map(slice, size)], (sample_count, *[1] * len(size))

        def draw_mask() -> Tensor:
            return torch.rand(per_sample_shape, device=device) < 0.5

        if self.crop_padding:
            corners = torch.randint(2 * self.crop_padding + 1, (len(size), *per_sample_shape), device=device)
            offsets = corners[-1]
            for axis, stride in enumerate(grid.stride()[:-1]):
                offsets = offsets.add(corners[axis], alpha=stride)
            indices = indices + offsets
        if self.flip:
            indices = torch.where(draw_mask(), indices.flip(-1), indices)
        if self.quarter_turns:
            indices = torch.where(draw_mask(), indices.flip(-2, -1), indices)
            indices = torch.where(draw_mask(), indices.rot90(1, (-2, -1)), indices)
        return indices.reshape(sample_count, 1, -1)

    def transform_images(self, samples: Array, targets: Array, full_scale: float) -> tuple[Array, Array]:
        """Apply torchvision's per-image transforms on the host. They precede `transform_batch`."""
        if not self.has_per_image_transforms:
            return samples, targets
        from torchvision import tv_tensors

        transform = _build_image_transform(self, samples.shape[2:])
        images = torch.from_numpy(samples.astype(np.float32)) / full_scale
        if targets.ndim == 1:
            return torch.stack(list(map(transform, images))).mul_(full_scale).numpy(), targets
        pairs = map(transform, map(tv_tensors.Image, images), map(tv_tensors.Mask, targets))
        images, masks = map(torch.stack, zip(*pairs, strict=True))
        return images.mul_(full_scale).numpy(), masks.numpy()


@cache
def _build_image_transform(settings: Augmentation, size: tuple[int, ...]) -> Any:
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    fill = {tv_tensors.Mask: IGNORE_INDEX, "others": 0}
    warp_options = {"interpolation": v2.InterpolationMode.BILINEAR, "fill": fill}
    steps = []
    if settings.crop_area:
        aspect = size[1] / size[0]
        steps.append(v2.RandomResizedCrop(size, settings.crop_area, (aspect * 3 / 4, aspect * 4 / 3)))
    if settings.zoom or settings.shift:
        steps.append(v2.RandomAffine(0, (settings.shift,) * 2, settings.zoom or None, **warp_options))
    if settings.perspective:
        steps.append(v2.RandomPerspective(settings.perspective, **warp_options))
    if settings.auto_augment:
        steps.append(v2.AutoAugment())
    if settings.photometric:
        contrast = [v2.RandomEqualize(1), v2.ColorJitter(0.2, 0.2), v2.RandomAutocontrast(1)]
        sharpness = [v2.RandomAdjustSharpness(2, 1), v2.GaussianBlur(3)]
        color = [v2.ColorJitter(0.2, 0.2), v2.ColorJitter(saturation=0.3, hue=0.05)]
        steps.append(v2.RandomApply([v2.GaussianNoise(sigma=0.02)], 0.2))
        steps += [v2.RandomApply([v2.RandomChoice(group)]) for group in (contrast, sharpness, color)]
    return v2.Compose(steps)
