"""The log-mel front end. Decoding and exported models both use `LogMelSpectrogram`."""

import math
from functools import cache
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from frugalconv.data.lazy_array import Array
from frugalconv.errors import UsageError

DEFAULT_BAND_COUNT, DEFAULT_HOP_MS = 32, 20

_MIN_WINDOW_SECONDS = 0.025
_MIN_WINDOW_HOPS = 1.25  # Windows overlap, so that every sample contributes to a frame.
_MAX_WINDOWED_VALUES = 2**28  # Frames times FFT size, for one clip.


class LogMelSpec(BaseModel):
    """The front end's parameters. A run stores them as `preprocessing.log_mel`; lengths are in samples."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    clip_length: Annotated[int, Field(gt=0, le=2**26)]
    fft_size: Annotated[int, Field(ge=2, le=2**21)]
    hop_length: Annotated[int, Field(gt=0)]
    band_count: Annotated[int, Field(gt=0, le=2048)]
    min_frequency: Annotated[float, Field(ge=0)]
    max_frequency: Annotated[float, Field(gt=0)]
    power_floor: Annotated[float, Field(gt=0)] = 1e-6

    @classmethod
    def create(cls, sample_rate: int, clip_length: int, band_count: int, hop_length: int) -> Self:
        """Choose the smallest power-of-two FFT that spans the minimum window and has a bin in each band."""
        max_frequency = sample_rate / 2
        narrowest_band = _compute_band_edges(band_count, 0, max_frequency)[2]
        min_size = max(
            _MIN_WINDOW_SECONDS * sample_rate, _MIN_WINDOW_HOPS * hop_length, sample_rate / narrowest_band
        )
        fft_size = 1 << (math.ceil(min_size) - 1).bit_length()
        if clip_length // hop_length * fft_size > _MAX_WINDOWED_VALUES:
            raise UsageError(
                f"the spectrogram of {clip_length:,} samples, with an FFT size of {fft_size:,} and a hop of "
                f"{hop_length:,}, is too large: reduce size, sample_rate or mel_bands, or raise mel_hop_ms"
            )
        return cls(
            clip_length=clip_length,
            fft_size=fft_size,
            hop_length=hop_length,
            band_count=band_count,
            min_frequency=0.0,
            max_frequency=max_frequency,
        )

    @property
    def frame_count(self) -> int:
        return 1 + self.clip_length // self.hop_length


class LogMelSpectrogram(nn.Module):
    """Maps waveforms (N, 1, samples) to `log(1 + mel_power / power_floor)`, of shape (N, bands, frames).

    Silence maps to 0, so zero padding of the result, as in `crop_padding`, also means silence.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, spec: LogMelSpec, sample_rate: int) -> None:
        super().__init__()
        self.fft_size, self.hop_length = spec.fft_size, spec.hop_length
        filters = _compute_mel_filters(spec, sample_rate) / spec.power_floor
        self.register_buffer("window", torch.hann_window(spec.fft_size, dtype=torch.float32))
        self.register_buffer("filters", torch.from_numpy(filters).float())

    def forward(self, waveforms: Tensor) -> Tensor:
        padded = nn.functional.pad(waveforms.flatten(1), (self.fft_size // 2,) * 2)
        spectrum = torch.stft(
            padded, self.fft_size, self.hop_length, window=self.window, center=False, return_complex=True
        )
        parts = torch.view_as_real(spectrum)
        return torch.log(1 + self.filters @ (parts[..., 0].square() + parts[..., 1].square()))


def compute_log_mel(waveforms: Array, spec: LogMelSpec, sample_rate: int) -> Array:
    """Apply `LogMelSpectrogram` to an array of shape (N, 1, samples)."""
    return _get_module(spec, sample_rate)(torch.from_numpy(waveforms.astype(np.float32))).numpy()


_get_module = cache(LogMelSpectrogram)


def _compute_band_edges(band_count: int, min_frequency: float, max_frequency: float) -> Array:
    """Return `band_count + 2` frequencies in Hz, evenly spaced on the HTK mel scale."""
    return 700 * (np.geomspace(1 + min_frequency / 700, 1 + max_frequency / 700, band_count + 2) - 1)


def _compute_mel_filters(spec: LogMelSpec, sample_rate: int) -> Array:
    """Return triangular filters with a peak of 1, of shape (bands, fft_size / 2 + 1)."""
    edges = _compute_band_edges(spec.band_count, spec.min_frequency, spec.max_frequency)
    frequencies = np.fft.rfftfreq(spec.fft_size, 1 / sample_rate)
    return np.stack(
        [np.interp(frequencies, edges[band : band + 3], (0, 1, 0)) for band in range(spec.band_count)]
    )
