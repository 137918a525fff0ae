"""Super-resolution."""

import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from frugalconv.data import Split
from frugalconv.data.formats import images
from frugalconv.data.transforms import degradation
from frugalconv.errors import UsageError
from frugalconv.runs.config import RunConfig
from frugalconv.tasks.base import (
    EvaluationOutputs,
    Task,
    get_evenly_spaced_indices,
    get_model_device,
    get_output_heads,
)

_TILE_SIZE = 256
_DEFAULT_RECEPTIVE_FIELD_RADIUS = 64
_BICUBIC_RADIUS = 2
_MAX_OUTPUT_PIXELS = 2**29
_EXAMPLE_RADIUS = 48


class SuperResolutionTask(Task):
    primary_metric = "psnr"
    default_recipe = "super_resolution"
    target_dtype = torch.float32
    has_fixed_evaluation_shape = False

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.evaluation_batch_size = 1  # Images differ in size.

    def prepare_batch(self, samples: Tensor, targets: Tensor, augment: bool) -> tuple[Tensor, Tensor]:
        inputs, targets = super().prepare_batch(samples, targets, augment)
        return inputs, self.preprocessing.normalize_batch(targets)

    def compute_loss(self, output: Any, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
        return F.mse_loss(get_output_heads(output)[0].float(), targets)

    def generate_probe_batch(self) -> tuple[Tensor, Tensor]:
        return torch.rand(2, *self.input_spec.in_shape), torch.rand(2, *self.input_spec.in_shape)

    def evaluate_batch(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> EvaluationOutputs:
        interior = slice(self.recipe.scale, -self.recipe.scale)
        device = inputs.device if inputs.is_cuda else "cpu"  # MPS has no float64.
        prediction, bicubic, target = (
            _quantize_pixels(batch[0, 0, interior, interior].to(device))
            for batch in (_run_tiled_inference(model, inputs), inputs, targets)
        )
        mse, bicubic_mse = (F.mse_loss(image, target) / 255**2 for image in (prediction, bicubic))
        outputs = {
            "loss": mse,
            "psnr": _compute_psnr(mse),
            "ssim": compute_ssim(prediction, target),
            "bicubic_psnr": _compute_psnr(bicubic_mse),
            "bicubic_ssim": compute_ssim(bicubic, target),
        }
        return {name: value[None] for name, value in outputs.items()}

    def compute_metrics(self, outputs: EvaluationOutputs, primary_only: bool = False) -> dict[str, Any]:
        means = {name: values.mean().item() for name, values in outputs.items()}
        return means | {"scale": self.recipe.scale, "samples": len(outputs["loss"])}

    def render_plots(self, model: nn.Module, split: Split, outputs: EvaluationOutputs) -> dict[str, bytes]:
        from frugalconv.tasks import plots

        examples = []
        for index in get_evenly_spaced_indices(len(split.samples)):
            inputs, targets = self.load_evaluation_batch(split, np.array([index]), get_model_device(model))
            rows, columns = (
                slice(max(0, length // 2 - _EXAMPLE_RADIUS), length // 2 + _EXAMPLE_RADIUS)
                for length in inputs.shape[2:]
            )
            crops = [
                _quantize_pixels(batch[0, 0, rows, columns].cpu()).numpy()
                for batch in (inputs, _run_tiled_inference(model, inputs), targets)
            ]
            examples.append((crops, outputs["bicubic_psnr"][index].item(), outputs["psnr"][index].item()))
        return {"examples.png": plots.plot_super_resolution_examples(examples)}

    def predict_image(self, model: nn.Module, path: Path) -> Image.Image:
        """Upsample color and alpha bicubically, and correct the luminance with the model."""
        white_levels, scale = self.input_spec.white_levels, self.recipe.scale
        header = images.read_header(path, by_mode=white_levels is None)
        if header.height * header.width * scale**2 > _MAX_OUTPUT_PIXELS:
            raise UsageError(f"{path} would have more than {_MAX_OUTPUT_PIXELS:,} pixels at scale={scale}")
        color_channels = 3 if header.is_color or header.has_alpha else 1
        source = images.read_image(path, 4 if header.has_alpha else color_channels, white_levels=white_levels)
        mode = {1: "L", 3: "RGB", 4: "RGBA"}[len(source)]
        result = Image.new(mode, (header.width * scale, header.height * scale))
        luminance_gain = degradation.LUMA_RANGE if color_channels == 3 else 1
        margin = math.ceil(_get_receptive_field_radius(model) / scale) + _BICUBIC_RADIUS
        for tile, padded_tile, interior in _generate_tiles(source.shape[1:], _TILE_SIZE // scale, margin):
            pixels = degradation.upsample_bicubic(source[:, *padded_tile], scale)
            bicubic = degradation.compute_luminance(pixels[:color_channels])
            output = model(self.preprocessing(bicubic[None], get_model_device(model)))
            prediction = get_output_heads(output)[0][0].cpu().numpy() * 255
            pixels[:color_channels] += (prediction - bicubic) / luminance_gain
            cropped = pixels[:, *(slice(axis.start * scale, axis.stop * scale) for axis in interior)]
            bands = [Image.fromarray(band) for band in cropped.round().clip(0, 255).astype(np.uint8)]
            result.paste(Image.merge(mode, bands), (tile[1].start * scale, tile[0].start * scale))
        return result


def _get_receptive_field_radius(model: nn.Module) -> int:
    return getattr(model, "receptive_field_radius", _DEFAULT_RECEPTIVE_FIELD_RADIUS)


def _generate_tiles(size: tuple[int, ...], tile_size: int, margin: int) -> Iterator[tuple[Any, ...]]:
    """Yield the slices of a tile in the image, of the tile with `margin`, and of the tile in the latter."""

    def split_axis(length: int) -> Iterator[tuple[slice, slice, slice]]:
        for start in range(0, length, tile_size):
            stop, offset = min(start + tile_size, length), max(start - margin, 0)
            yield slice(start, stop), slice(offset, stop + margin), slice(start - offset, stop - offset)

    return (tuple(zip(*axes, strict=True)) for axes in product(*map(split_axis, size)))


def _run_tiled_inference(model: nn.Module, inputs: Tensor) -> Tensor:
    result, margin = torch.empty_like(inputs), _get_receptive_field_radius(model)
    for tile, padded_tile, interior in _generate_tiles(inputs.shape[2:], _TILE_SIZE, margin):
        result[..., *tile] = get_output_heads(model(inputs[..., *padded_tile]))[0][..., *interior]
    return result


def _quantize_pixels(values: Tensor) -> Tensor:
    return (values.double() * 255).round().clamp(0, 255)


def _compute_psnr(mse: Tensor) -> Tensor:
    return -10 * mse.clamp_min(1e-10).log10()  # A constant image has an error of 0.


def compute_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the SSIM over the unpadded windows, as Wang et al. define it. torchmetrics pads the images."""
    taps = torch.signal.windows.gaussian(degradation.SSIM_WINDOW, std=1.5, dtype=first.dtype)

    def compute_local_mean(plane: Tensor) -> Tensor:
        for axis in (0, 1):
            length = plane.shape[axis] - len(taps) + 1
            total = torch.zeros_like(plane.narrow(axis, 0, length))
            for start, tap in enumerate((taps / taps.sum()).tolist()):
                total.add_(plane.narrow(axis, start, length), alpha=tap)
            plane = total
        return plane

    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    first_mean, second_mean = compute_local_mean(first), compute_local_mean(second)
    mean_product, squared_means = first_mean * second_mean, first_mean**2 + second_mean**2
    covariance = compute_local_mean(first * second) - mean_product
    variances = compute_local_mean(first**2 + second**2) - squared_means
    return (
        (2 * mean_product + c1) * (2 * covariance + c2) / ((squared_means + c1) * (variances + c2))
    ).mean()
