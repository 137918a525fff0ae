"""Audio file decoding."""

import io
import logging
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from frugalconv.data.lazy_array import Array
from frugalconv.errors import UsageError

SUFFIXES = {".aif", ".aiff", ".au", ".flac", ".mp3", ".ogg", ".opus", ".wav"}

_MAX_SAMPLE_RATE = 1_000_000  # The length of the resampling filter grows with the rate.
_MAX_DECODED_VALUES = 2**28  # Per file, over all channels.
_UNKNOWN_FRAME_COUNT = 2**63 - 1  # libsndfile's SF_COUNT_MAX.
_MAX_MEASURED_SECONDS = 60  # A file of unknown length is decoded up to here to measure it.
_BLOCK_VALUES = 2**20
_MAX_WAV_CHUNK_COUNT = 1000
_MAX_WAV_TRAILER_BYTES = 256  # Padding, or an ID3v1 tag.
_MIN_MIX_POWER_RATIO = 0.1  # Relative to uncorrelated channels. For stereo, a correlation of -0.9.

_log = logging.getLogger("frugalconv")


def read_header(path: str | Path) -> tuple[int, float]:
    """Return the sample rate in Hz and the duration in seconds."""
    with _open_audio(path) as stream:
        frame_count = stream.frames
        if frame_count == _UNKNOWN_FRAME_COUNT:
            frame_count = sum(map(len, _read_blocks(stream, _MAX_MEASURED_SECONDS * stream.samplerate)))
        return stream.samplerate, frame_count / stream.samplerate


def read_audio(path: str | Path, sample_rate: int, length: int) -> Array:
    """Return the mono signal at `sample_rate`, truncated or zero-padded to shape (1, length)."""
    from scipy.signal import resample_poly

    with _open_audio(path) as stream:
        file_rate = stream.samplerate
        # The 64 extra samples cover the support of the resampling filter.
        frame_count = min(stream.frames, math.ceil((length + 64) * file_rate / sample_rate))
        if frame_count * stream.channels > _MAX_DECODED_VALUES:
            raise UsageError(
                f"{path} needs {frame_count:,} samples of {stream.channels} channel(s) to be decoded, over "
                f"the limit of {_MAX_DECODED_VALUES:,} values: reduce size, or mix the file to mono"
            )
        blocks = list(_read_blocks(stream, frame_count))
    if not blocks:
        raise UsageError(f"{path} has no audio samples: replace or remove it")
    frames = np.concatenate(blocks)
    if not np.isfinite(frames).all():
        raise UsageError(f"{path} has NaN or infinite samples: replace or remove it")
    signal = resample_poly(_mix_to_mono(path, frames), sample_rate, file_rate)[:length]
    return np.pad(signal, (0, length - len(signal))).astype(np.float32)[None]


def _read_blocks(stream: Any, frame_count: int) -> Iterator[Array]:
    """Yield up to `frame_count` frames, in arrays of shape (frames, channels)."""
    block_length = _BLOCK_VALUES // stream.channels
    while len(block := stream.read(min(block_length, frame_count), "float32", always_2d=True)):
        frame_count -= len(block)
        yield block


def _mix_to_mono(path: str | Path, frames: Array) -> Array:
    """Return the mean of the channels, or the loudest channel if they cancel."""
    mix, channel_count = frames.mean(1), frames.shape[1]
    if channel_count == 1:
        return mix
    powers = frames.var(0, np.float64)
    if mix.var(dtype=np.float64) >= _MIN_MIX_POWER_RATIO * powers.mean() / channel_count:
        return mix
    channel = int(powers.argmax())
    _log.warning("the channels of %s are in antiphase, so only channel %d is used", path, channel + 1)
    return frames[:, channel]


@contextmanager
def _open_audio(path: str | Path) -> Iterator[Any]:
    import soundfile

    try:
        with _open_file(path) as file, soundfile.SoundFile(file) as stream:
            if stream.samplerate > _MAX_SAMPLE_RATE:
                raise UsageError(
                    f"{path} has a sample rate of {stream.samplerate:,} Hz, over the limit of "
                    f"{_MAX_SAMPLE_RATE:,} Hz: resample or remove it"
                )
            # soundfile seeks after each read of a seekable stream. That fails at the end of a FLAC file
            # whose header has no length.
            stream.seekable = lambda: False
            yield stream
    except soundfile.LibsndfileError as error:
        raise UsageError(
            f"{path} cannot be read as audio ({error.error_string}): replace or remove it"
        ) from error


def _open_file(path: str | Path) -> BinaryIO:
    """Check a WAV file's data size, because libsndfile drops the samples past it without an error."""
    with Path(path).open("rb") as file:
        data_start, declared_bytes = _find_wav_data(file) or (None, 0)
        if data_start is not None and not _is_end_of_wav_data(file, data_start + declared_bytes):
            if declared_bytes == 0:
                return _StreamedWavFile(path, data_start - 4)
            raise UsageError(
                f"the header of {path} declares {declared_bytes:,} bytes of samples, but "
                f"{file.seek(0, io.SEEK_END) - data_start:,} follow it: re-encode or remove the file"
            )
    return Path(path).open("rb")


def _find_wav_data(file: BinaryIO) -> tuple[int, int] | None:
    """Return the offset and the declared size of the samples, or None if `file` is not a RIFF WAV file."""
    header = file.read(12)
    if (header[:4], header[8:]) != (b"RIFF", b"WAVE"):
        return None
    for _ in range(_MAX_WAV_CHUNK_COUNT):
        if len(header := file.read(8)) < 8:
            break
        name, size = struct.unpack("<4sI", header)
        if name == b"data":
            return file.tell(), size
        file.seek(size + size % 2, io.SEEK_CUR)
    return None


def _is_end_of_wav_data(file: BinaryIO, offset: int) -> bool:
    """Return whether only metadata or padding follows `offset`."""
    remaining_bytes = file.seek(0, io.SEEK_END) - offset
    if remaining_bytes <= _MAX_WAV_TRAILER_BYTES:
        return True
    file.seek(offset)
    trailer = file.read(_BLOCK_VALUES)
    if trailer.startswith(b"ID3") or trailer.count(0) == remaining_bytes:
        return True
    chunk = re.match(rb"\0?[\w ]{4}(.{4})", trailer, re.DOTALL)  # Data of an odd size has a pad byte.
    return chunk is not None and int.from_bytes(chunk[1], "little") <= remaining_bytes


class _StreamedWavFile(io.FileIO):
    """Reads the 4-byte data size at `size_offset` as 0xFFFFFFFF, which means "up to the end of the file"."""

    def __init__(self, path: str | Path, size_offset: int) -> None:
        super().__init__(path)
        self._size_offset = size_offset

    def readinto(self, buffer: Any) -> int:
        start, count = self._size_offset - self.tell(), super().readinto(buffer)
        for index in range(max(0, start), min(count, start + 4)):
            buffer[index : index + 1] = b"\xff"
        return count
