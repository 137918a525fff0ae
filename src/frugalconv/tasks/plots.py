"""Plots of a task's test results, as PNG bytes."""

import warnings
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from frugalconv.data import Array

_MAX_LABELED_CLASSES, _MAX_MATRIX_SIZE = 30, 1000


def plot_confusion_matrix(targets: Array, predictions: Array, classes: list[str]) -> bytes:
    bin_count, edges = min(len(classes), _MAX_MATRIX_SIZE), (-0.5, len(classes) - 0.5)
    counts = np.histogram2d(targets, predictions, bin_count, [edges] * 2)[0].astype(int)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    height = 4 + 0.3 * min(len(classes), _MAX_LABELED_CLASSES)
    figure = Figure(figsize=(height + 1, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, extent=(*edges, *edges[::-1]))
    figure.colorbar(image, label="fraction of the true class", format=PercentFormatter(1), shrink=0.8)
    axes.set(xlabel="predicted", ylabel="true", title="Test split")
    if len(classes) <= _MAX_LABELED_CLASSES:
        ticks, names = range(len(classes)), [name[:30] for name in classes]
        axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(ticks, names, parse_math=False)
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=color, size=8)
    return encode_png(figure)


def plot_segmentation_examples(
    images: Array, targets: Array, predictions: Array, classes: list[str], colors: Array
) -> bytes:
    palette = np.full((256, 3), 64, np.uint8)
    palette[: len(colors)] = colors
    aspect_ratio = min(max(images.shape[2] / images.shape[3], 0.3), 1.5)
    figure = Figure(figsize=(10.5, 0.5 + 3 * aspect_ratio * len(images)), layout="constrained")
    grid = figure.subplots(len(images), 3, squeeze=False)
    for axes_row, image, target, prediction in zip(grid, images, targets, predictions, strict=True):
        pixels = np.moveaxis(image[: 3 if len(image) >= 3 else 1], 0, 2).astype(float)
        panels = (pixels - pixels.min()) / (np.ptp(pixels) or 1), palette[target], palette[prediction]
        _show_images(axes_row, panels, ("test image", "true", "predicted"))
    class_indices = np.union1d(targets, predictions)[:_MAX_LABELED_CLASSES]
    names = [classes[index][:30] if index < len(classes) else "ignored" for index in class_indices]
    patches = [Patch(facecolor=tuple(palette[index] / 255), edgecolor="grey") for index in class_indices]
    for text in figure.legend(patches, names, loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    return encode_png(figure)


def plot_super_resolution_examples(examples: list[tuple[list[Array], float, float]]) -> bytes:
    """Each example has bicubic, predicted and target crops, then the bicubic PSNR and the model's PSNR."""
    figure = Figure(figsize=(9, 3.2 * len(examples)), layout="constrained")
    grid = figure.subplots(len(examples), 3, squeeze=False)
    for axes_row, (crops, bicubic_psnr, model_psnr) in zip(grid, examples, strict=True):
        titles = f"bicubic, {bicubic_psnr:.2f} dB", f"model, {model_psnr:.2f} dB", "true"
        _show_images(axes_row, crops, titles, vmin=0, vmax=255)
    return encode_png(figure)


def _show_images(axes_row: Any, images: Sequence[Array], titles: Sequence[str], **options: Any) -> None:
    for axes, image, title in zip(axes_row, images, titles, strict=True):
        axes.imshow(image, cmap="gray", **options)
        axes.set(title=title, xticks=[], yticks=[])


def encode_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The font may lack glyphs of class names.
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
