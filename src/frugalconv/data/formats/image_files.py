"""Opens image files within the size and memory limits, and reads their orientation."""

import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image

from frugalconv.errors import UsageError

MAX_PIXELS = 175_000_000  # Just below the count at which Pillow itself refuses a file.
MAX_FILE_BYTES = 2**31
MAX_DECODING_BYTES = 2**30  # The total for all threads. A file that needs more is decoded alone.

_NEGLIGIBLE_FRACTION = 1 / 256  # Of that total. Smaller files skip the cost of locking.
_DECODING_ERRORS = OSError, ValueError, TypeError, KeyError, SyntaxError, EOFError, RuntimeError, struct.error
_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_SIGNATURE_BYTES, _PNG_CRC_BYTES = 8, 4
_EXIF_KEYS = {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}  # Where `getexif` looks in `info`.
_PNG_EXIF_KEYWORDS = tuple(key.encode() for key in _EXIF_KEYS)

# Pillow warns from 89 megapixels, which cameras exceed. `warnings.catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# glibc keeps freed blocks of up to 32 MiB in each thread's arena, so every thread would retain a whole image.
Image.core.set_block_size(2**26)  # type: ignore[attr-defined]


class _MemoryBudget:
    """A semaphore that counts bytes."""

    def __init__(self) -> None:
        self._reserved_bytes, self._condition = 0, threading.Condition()

    def reserve_bytes(self, byte_count: int) -> AbstractContextManager[None]:
        if byte_count < MAX_DECODING_BYTES * _NEGLIGIBLE_FRACTION:
            return nullcontext()
        return self._hold_reservation(min(byte_count, MAX_DECODING_BYTES))

    @contextmanager
    def _hold_reservation(self, byte_count: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: self._reserved_bytes + byte_count <= MAX_DECODING_BYTES)
            self._reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._condition.notify_all()


DECODING_BUDGET = _MemoryBudget()


@contextmanager
def open_image(path: str | Path) -> Iterator[Any]:
    """Yield the Pillow image with only its header read. A decoding error in the block names `path`."""
    try:
        if os.stat(path).st_size > MAX_FILE_BYTES:  # noqa: PTH116 (Constructing a Path is slower.)
            raise UsageError(f"{path} exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB for an image file")
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "TIFF" and _is_tiff_stack(image):
                raise UsageError(
                    f"{path} is a multi-page TIFF: save volumes in an .npz, or each page as a file"
                )
            yield image
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise UsageError(
            f"{path} exceeds the limit of {MAX_PIXELS:,} pixels: reduce it, or cut it into tiles"
        ) from error
    except _DECODING_ERRORS as error:
        raise UsageError(f"{path} cannot be read as an image ({error}): replace or remove it") from error


def _is_tiff_stack(image: Any) -> bool:
    """Return whether `image` has a second page of the same size. A page of another size is a thumbnail."""
    if not image.is_animated:
        return False
    size = image.size
    image.seek(1)
    has_same_size = image.size == size
    image.seek(0)
    return bool(has_same_size)


def read_orientation(image: Any) -> int:
    """Return the EXIF orientation, from 1 to 8. An invalid value is 1, as in image viewers."""
    if image.format == "PNG" and image.tile and _has_trailing_exif(image.fp):
        image.load()
    if image.format != "TIFF" and _EXIF_KEYS.isdisjoint(image.info):
        return 1
    # The PNG override always decodes the pixels, to reach any later chunks.
    exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
    value = exif.get(ExifTags.Base.Orientation, 1)
    # The tag should have the type SHORT, but some programs write BYTE or ASCII.
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str):
        value = ord(value.strip()[:1] or "1")
        value -= ord("0") if value > ord("0") else 0
    return int(value) if value in _TRANSPOSES_BY_ORIENTATION else 1


def read_pending_orientation(image: Any) -> int:
    """Return the orientation that Pillow does not apply. It applies a TIFF's, if the tag is numeric."""
    if image.format == "TIFF" and not isinstance(image.getexif().get(ExifTags.Base.Orientation), str | bytes):
        return 1
    return read_orientation(image)


def _has_trailing_exif(file: IO[bytes]) -> bool:
    """Return whether a PNG has metadata after its pixels, where ImageMagick writes it."""
    offset, is_after_pixels = _PNG_SIGNATURE_BYTES, False
    while file.seek(offset) and len(chunk := file.read(32)) >= 8:
        length, chunk_type = struct.unpack_from(">I4s", chunk)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        if is_after_pixels and (chunk_type == b"eXIf" or chunk.startswith(_PNG_EXIF_KEYWORDS, 8)):
            return True
        is_after_pixels |= chunk_type == b"IDAT"
        offset += 8 + length + _PNG_CRC_BYTES
    return False


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, do not serialize the other tags, which fails on a wrong type."""
    return image if orientation == 1 else image.transpose(_TRANSPOSES_BY_ORIENTATION[orientation])


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5
