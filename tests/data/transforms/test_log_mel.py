import numpy as np
import pytest
from scipy.signal import ShortTimeFFT, get_window

from frugalconv import UsageError
from frugalconv.data.transforms.log_mel import LogMelSpec, LogMelSpectrogram, compute_log_mel


def compute_reference(signal, sample_rate, fft_size, hop_length, band_count):
    transform = ShortTimeFFT(get_window("hann", fft_size), hop_length, sample_rate)
    power = transform.spectrogram(signal, p0=0, p1=1 + len(signal) // hop_length)
    mels = np.linspace(0, 2595 * np.log10(1 + sample_rate / 2 / 700), band_count + 2)
    edges = 700 * (10 ** (mels[:, None] / 2595) - 1)
    rising = (transform.f - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - transform.f) / (edges[2:] - edges[1:-1])
    return np.log(np.minimum(rising, falling).clip(0) @ power + 1e-6) - np.log(1e-6)


@pytest.mark.parametrize(
    ("sample_rate", "hop_length", "band_count", "fft_size"),
    [(8000, 160, 32, 256), (16000, 320, 32, 512), (16000, 160, 64, 512), (44100, 882, 40, 2048)],
)
def test_log_mel_matches_scipy(sample_rate, hop_length, band_count, fft_size):
    signals = np.random.default_rng(0).uniform(-1, 1, (2, 1, 5003)) * np.geomspace(1, 1e-5, 5003)
    spec = LogMelSpec.create(sample_rate, 5003, band_count, hop_length)
    actual = compute_log_mel(signals, spec, sample_rate)
    assert (spec.fft_size, actual.shape) == (fft_size, (2, band_count, spec.frame_count))
    expected = [compute_reference(row[0], sample_rate, fft_size, hop_length, band_count) for row in signals]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(("sample_rate", "band_count"), [(100, 32), (1000, 32), (8000, 128), (16000, 256)])
def test_no_band_is_empty(sample_rate, band_count):
    spec = LogMelSpec.create(sample_rate, sample_rate, band_count, sample_rate // 50)
    assert (LogMelSpectrogram(spec, sample_rate).filters.sum(1) > 0).all()


def test_silence_of_one_sample_is_zero():
    actual = compute_log_mel(np.zeros((1, 1, 1)), LogMelSpec.create(8000, 1, 32, 160), 8000)
    np.testing.assert_array_equal(actual, np.zeros((1, 32, 1)))


def test_oversized_spectrogram_is_an_error():
    with pytest.raises(UsageError, match="too large: reduce size"):
        LogMelSpec.create(8000, 2**26, 32, 8)
