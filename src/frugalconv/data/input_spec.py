"""Decodes files and arrays to a run's input shape, identically for training, evaluation and prediction."""

import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from frugalconv.data.formats import audio, images, masks
from frugalconv.data.image_spec import infer_image_spec, read_masks
from frugalconv.data.lazy_array import Array, LazyArray, Samples, decode_files, map_in_threads, read_all_rows
from frugalconv.data.manifest import Split
from frugalconv.data.splits import DatasetSplits
from frugalconv.data.transforms.degradation import build_full_image_split, build_patch_split
from frugalconv.data.transforms.log_mel import LogMelSpec, compute_log_mel
from frugalconv.errors import UsageError

Size = int | Sequence[int] | None

INTERPOLATIONS = "bilinear", "bicubic"

_MAX_HEADER_COUNT = 20_000  # The number of file headers from which defaults are inferred.
_MAX_DEFAULT_SAMPLE_RATE, _MAX_DEFAULT_SECONDS = 16_000, 10
_MAX_ELEMENTS_PER_CHANNEL = 2**26
_MAX_AMPLITUDE = 100  # Float audio may exceed 1, but not by this much unless it has an integer scale.

_log = logging.getLogger("frugalconv")


class InputSpec(NamedTuple):
    """The shape and value scale of decoded samples. The field names are keys in `config.json`."""

    in_shape: tuple[int, ...]
    full_scale: float
    sample_rate: int | None = None
    ignore_label: str | None = None
    crop_fraction: float | None = None  # Relative to the largest centered box with the input's aspect ratio.
    interpolation: str = "bilinear"
    log_mel: LogMelSpec | None = None  # None for images, arrays and raw waveforms.
    white_levels: images.WhiteLevels = None
    mask_palette: masks.MaskPalette = None

    @property
    def clip_length(self) -> int:
        """For audio, the number of waveform samples in one input."""
        return self.sample_shape[1]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of a sample before the front end, if there is one."""
        return (1, self.log_mel.clip_length) if self.log_mel else self.in_shape

    def read_image(self, path: str | Path) -> Array:
        if self.sample_rate:
            raise UsageError(f"{path} is not an audio file, but the run was trained on audio files")
        if len(self.in_shape) != 3:
            raise UsageError(f"{path} is an image, but the run takes samples of shape {self.in_shape}")
        options = self.full_scale, self.crop_fraction, self.interpolation, self.white_levels
        return images.read_image(path, self.in_shape[0], self.in_shape[1:], *options)

    def read_audio(self, path: str | Path) -> Array:
        if self.sample_rate is None:
            raise UsageError(f"{path} is an audio file, but the run was not trained on audio files")
        waveform = audio.read_audio(path, self.sample_rate, self.clip_length)
        return self._apply_front_end(path, waveform[None])[0]

    def warn_if_truncated(self, paths: Array) -> None:
        """Log one warning for the audio files in `paths` that are longer than the input."""
        if self.sample_rate is None:
            return
        durations = [duration for _, duration in map_in_threads(audio.read_header, paths)]
        is_truncated = np.round(np.multiply(durations, self.sample_rate)) > self.clip_length
        if is_truncated.any():
            _log.warning(
                "only the first %.3g s are classified of %d longer file(s), such as %s (%.3g s): split them, "
                "or train with a larger size",
                self.clip_length / self.sample_rate,
                is_truncated.sum(),
                paths[np.argmax(durations)],
                max(durations),
            )

    def _apply_front_end(self, source: object, waveforms: Array) -> Array:
        """Map waveforms of shape (N, 1, clip_length) to (N, *in_shape)."""
        if self.log_mel is None or self.sample_rate is None:
            return waveforms
        if (peak := np.abs(waveforms).max()) > _MAX_AMPLITUDE:
            raise UsageError(f"{source} has samples up to {peak:g}: scale them to the range from -1 to 1")
        return compute_log_mel(waveforms, self.log_mel, self.sample_rate).reshape(-1, *self.in_shape)

    def resize_samples(self, source: object, samples: Samples, may_resize: bool) -> Samples:
        """Return `samples` with shape (N, *in_shape). Another size is an error unless `may_resize`."""
        shape = samples.shape[1:]
        if self.log_mel:  # Arrays are waveforms too: another spectrogram would have another scale.
            if shape != self.sample_shape:
                raise UsageError(
                    f"{source} has samples of shape {shape}, but the run takes waveforms of shape "
                    f"{self.sample_shape} at {self.sample_rate} Hz"
                )
            return LazyArray(len(samples), lambda indices: self._apply_front_end(source, samples[indices]))
        if shape == self.in_shape:
            return samples
        if not (may_resize and len(shape) == len(self.in_shape) and shape[0] == self.in_shape[0]):
            raise UsageError(f"{source} has samples of shape {shape}, but the run takes {self.in_shape}")
        return LazyArray(len(samples), lambda indices: self._resize_batch(samples[indices]))

    def _resize_batch(self, batch: Array) -> Array:
        size = self.in_shape[1:]
        resized_size, window = images.compute_center_crop(batch.shape[2:], size, self.crop_fraction)
        mode = {1: "linear", 2: self.interpolation, 3: "trilinear"}[len(size)]
        values = torch.from_numpy(batch.astype(np.float32))
        resized = F.interpolate(values, resized_size, mode=mode, antialias=len(size) == 2).numpy()
        return np.ascontiguousarray(resized[:, :, *window])


def infer_input_spec(dataset: DatasetSplits, size: Size, sample_rate: int | None, patch: int) -> InputSpec:
    """Build an `InputSpec` from the recipe's settings. Those that are None follow from the training split."""
    samples, size = dataset.splits["train"].samples, size or dataset.settings.get("size")
    if sample_rate and dataset.kind != "audio":
        raise UsageError(f"sample_rate={sample_rate} is for audio, but {dataset.source} has {dataset.kind}")
    if dataset.task == "upscale":
        return InputSpec((1, patch, patch), 255.0, white_levels=infer_image_spec(dataset, patch).white_levels)
    if dataset.full_scale is not None:
        channels, *stored_size = samples.shape[1:]
        if not stored_size or (size and dataset.task == "segment"):
            raise UsageError(
                "a Dataset must return inputs of shape (C, L), (C, H, W) or (C, D, H, W), and size cannot "
                f"resize them for segmentation; got shape {samples.shape[1:]} and size={size}"
            )
        return InputSpec((channels, *_expand_size(size or stored_size, len(stored_size))), dataset.full_scale)

    paths = samples[np.arange(0, len(samples), math.ceil(len(samples) / _MAX_HEADER_COUNT))]
    if dataset.kind == "audio":
        sample_rate = sample_rate or dataset.settings.get("sample_rate")
        return _infer_audio_spec(paths, size, sample_rate, dataset.settings.get("seconds"))
    channels, size, full_scale, white_levels = infer_image_spec(dataset, size)
    ignore_label, mask_palette = dataset.settings.get("ignore_label"), dataset.settings.get("mask_palette")
    input_spec = InputSpec((channels, *_expand_size(size, 2)), full_scale, white_levels=white_levels)
    return input_spec._replace(ignore_label=ignore_label, mask_palette=mask_palette)


def _expand_size(size: int | Sequence[int], dims: int) -> tuple[int, ...]:
    sides = (size,) * dims if isinstance(size, int) else tuple(size)
    if len(sides) != dims:
        raise UsageError(f"the samples are {dims}-D, so size cannot be {'x'.join(map(str, sides))}")
    if math.prod(sides) > _MAX_ELEMENTS_PER_CHANNEL:
        raise UsageError(f"size={size} exceeds the limit of {_MAX_ELEMENTS_PER_CHANNEL:,} values per channel")
    return sides


def _infer_audio_spec(paths: Array, size: Size, sample_rate: int | None, seconds: float | None) -> InputSpec:
    sample_rates, durations = zip(*map_in_threads(audio.read_header, paths), strict=True)
    sample_rate = sample_rate or min(statistics.median_low(sample_rates), _MAX_DEFAULT_SAMPLE_RATE)
    if min(sample_rates) < sample_rate and len(set(sample_rates)) > 1:
        _log.warning(
            "the files have sample rates from %d to %d Hz, and a model can tell upsampled files by their "
            "missing high frequencies: sample_rate=%d gives all files the same bandwidth",
            min(sample_rates),
            max(sample_rates),
            min(sample_rates),
        )
    if size is None:
        seconds = seconds or min(np.quantile(durations, 0.99, method="higher"), _MAX_DEFAULT_SECONDS)
        size = max(1, round(sample_rate * seconds))
    (length,) = _expand_size(size, 1)
    truncated_count = sum(round(duration * sample_rate) > length for duration in durations)
    _log.info(
        "audio is decoded to %d samples at %d Hz, truncating %.1f%% of files (settings: size, sample_rate)",
        length,
        sample_rate,
        100 * truncated_count / len(durations),
    )
    return InputSpec((1, length), 1.0, sample_rate)


def read_split(
    dataset: DatasetSplits, name: str, input_spec: InputSpec, labels: list[str], scale: int, may_resize: bool
) -> Split:
    """Decode the split `name`. Masks are encoded by `labels`; `scale` is the super-resolution factor."""
    samples, targets = dataset.splits[name]
    if dataset.full_scale is not None:
        return Split(input_spec.resize_samples(dataset.source, samples, may_resize), targets)
    paths = read_all_rows(samples)
    if dataset.task == "upscale":
        if name == "train":
            return build_patch_split(paths, scale, input_spec.in_shape[1], input_spec.white_levels)
        return build_full_image_split(paths, scale, input_spec.white_levels)
    if dataset.task == "segment":
        ignore_label = input_spec.ignore_label or str(masks.IGNORE_INDEX)
        encoding = masks.MaskEncoding(labels, ignore_label, input_spec.mask_palette)
        targets = read_masks(dataset, dataset.splits[name], input_spec.in_shape[1:], encoding)
    read_sample = input_spec.read_image if dataset.kind == "images" else input_spec.read_audio
    return Split(decode_files(paths, read_sample), targets)
