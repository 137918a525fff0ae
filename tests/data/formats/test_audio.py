import struct

import numpy as np
import pytest
import soundfile

from frugalconv import UsageError
from frugalconv.data.formats import audio


def make_tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def test_audio_is_resampled_padded_and_mixed_to_mono(tmp_path, read_data):
    recordings = {
        "a/mono.wav": (make_tone(8000, 0.5), 8000),
        "a/stereo.WAV": (np.stack([2 * make_tone(44100, 0.5) * 0.99, 0 * make_tone(44100, 0.5)], 1), 44100),
        "b/short.flac": (make_tone(8000, 0.25), 8000),
    }
    for name, (signal, rate) in recordings.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, signal, rate)
    _, input_spec, arrays = read_data(tmp_path)
    assert (input_spec.in_shape, input_spec.sample_rate) == ((1, 4000), 8000)
    expected = [make_tone(8000, 0.5), make_tone(8000, 0.5), np.pad(make_tone(8000, 0.25), (0, 2000))]
    np.testing.assert_allclose(arrays["train"][0][:, 0, 20:-20], np.array(expected)[:, 20:-20], atol=0.01)
    np.testing.assert_allclose(
        audio.read_audio(tmp_path / "a/stereo.WAV", 8000, 999), arrays["train"][0][1, :, :999], atol=1e-6
    )
    (tmp_path / "b/short.flac").write_text("text")
    with pytest.raises(UsageError, match=r"short\.flac cannot be read as audio"):
        read_data(tmp_path)


TONE = make_tone(8000, 0.5)


def write_patched(path, offset, replacement, suffix=b""):
    soundfile.write(path, TONE, 8000)
    content = bytearray(path.read_bytes())
    content[offset : offset + len(replacement)] = replacement
    path.write_bytes(content + suffix)
    return path


def assert_reads_tone(path, tolerance=1e-4):
    assert audio.read_header(path) == (8000, 0.5)
    np.testing.assert_allclose(audio.read_audio(path, 8000, 4500)[0], np.pad(TONE, (0, 500)), atol=tolerance)


@pytest.mark.parametrize(
    "name",
    ["PCM_U8.wav", "PCM_24.wav", "PCM_32.wav", "FLOAT.wav", "DOUBLE.wav", "PCM_S8.flac", "PCM_24.aiff"],
)
def test_bit_depths_have_the_same_scale(tmp_path, name):
    soundfile.write(tmp_path / name, TONE, 8000, name.split(".")[0])
    assert_reads_tone(tmp_path / name, 2**-7 if "8" in name else 1e-6)


def test_flac_of_unknown_length_is_read_to_the_end(tmp_path):
    assert_reads_tone(write_patched(tmp_path / "piped.flac", 22, bytes(4)))


@pytest.mark.parametrize("data_size", [0, 9000, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_streaming_size_is_read_to_the_end(tmp_path, data_size):
    assert_reads_tone(write_patched(tmp_path / "piped.wav", 40, struct.pack("<I", data_size)))


@pytest.mark.parametrize(
    "trailer",
    [b"JUNK" + struct.pack("<I", 600) + b"x" * 600, b"ID3" + b"x" * 600, b"TAG" + b"x" * 125, bytes(600)],
    ids=["chunk", "id3v2", "id3v1", "padding"],
)
def test_wav_metadata_after_the_samples_is_ignored(tmp_path, trailer):
    assert_reads_tone(write_patched(tmp_path / "tagged.wav", 0, b"", trailer))


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(40, 1000, "declares 1,000 bytes of samples, but 8,000"), (24, 2_000_003, "limit of 1,000,000 Hz")],
)
def test_wrong_wav_header_is_an_error(tmp_path, offset, value, message):
    with pytest.raises(UsageError, match=rf"wrong\.wav.*{message}"):
        audio.read_header(write_patched(tmp_path / "wrong.wav", offset, struct.pack("<I", value)))


@pytest.mark.parametrize(
    ("signal", "message"), [([], "no audio samples"), ([0, np.nan], "NaN"), ([0, np.inf], "infinite")]
)
def test_empty_or_nonfinite_file_is_an_error(tmp_path, signal, message):
    soundfile.write(tmp_path / "bad.wav", np.array(signal, float), 8000, "FLOAT")
    with pytest.raises(UsageError, match=rf"bad\.wav has.* {message}"):
        audio.read_audio(tmp_path / "bad.wav", 8000, 100)


def test_antiphase_stereo_does_not_cancel(tmp_path, caplog):
    soundfile.write(tmp_path / "inverted.wav", np.stack([-0.9 * TONE, TONE], 1), 8000)
    assert_reads_tone(tmp_path / "inverted.wav")
    assert "inverted.wav are in antiphase" in caplog.text


def test_decoded_value_limit_applies_only_to_the_part_that_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "_MAX_DECODED_VALUES", 1000)
    soundfile.write(tmp_path / "long.wav", np.append(TONE, np.nan), 8000, "FLOAT")
    np.testing.assert_allclose(audio.read_audio(tmp_path / "long.wav", 8000, 500)[0], TONE[:500], atol=1e-6)
    with pytest.raises(UsageError, match=r"long\.wav needs 2,064 samples"):
        audio.read_audio(tmp_path / "long.wav", 8000, 2000)


def test_upsampling_only_some_files_warns(tmp_path, read_data, caplog):
    for name, rate in {"a/0.wav": 8000, "b/0.wav": 16000, "b/1.wav": 16000}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, make_tone(rate, 0.1), rate)
    read_data(tmp_path, sample_rate=8000)
    assert "bandwidth" not in caplog.text
    read_data(tmp_path)
    assert "sample_rate=8000 gives all files the same bandwidth" in caplog.text
