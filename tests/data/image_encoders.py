"""Encoders for the PNG and TIFF layouts that Pillow cannot write."""

import struct
import zlib

import numpy as np


def encode_png_chunk(chunk_type, content):
    checksum = zlib.crc32(chunk_type + content)
    return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", checksum)


def encode_png(pixels, bit_count=None):
    height, width, channel_count = np.atleast_3d(pixels).shape
    rows = pixels.astype(pixels.dtype.newbyteorder(">"))
    if bit_count:
        rows = np.packbits(np.unpackbits(pixels[..., None], 2)[..., -bit_count:].reshape(height, -1), 1)
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = {
        b"IHDR": struct.pack(
            ">IIBBBBB", width, height, bit_count or 8 * pixels.itemsize, color_type, 0, 0, 0
        ),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks.items())


def encode_tiff(pixels, is_compressed=False, is_planar=False, tags=None):
    """The file has the byte order of `pixels`. `tags` adds or replaces tags, by number."""
    pixels, order = np.atleast_3d(pixels), ">" if pixels.dtype.byteorder == ">" else "<"
    height, width, channel_count = pixels.shape
    strips = [plane.tobytes() for plane in (pixels.transpose(2, 0, 1) if is_planar else [pixels])]
    strips = [zlib.compress(strip) if is_compressed else strip for strip in strips]
    lengths = list(map(len, strips))
    entries = {
        256: width,
        257: height,
        258: [8 * pixels.itemsize] * channel_count,
        259: 8 if is_compressed else 1,
        262: 1 if channel_count == 1 else 2,
        273: np.cumsum([8, *lengths[:-1]]),
        277: channel_count,
        278: height,
        279: lengths,
        284: 2 if is_planar else 1,
        339: ["uif".index(pixels.dtype.kind) + 1] * channel_count,
    } | (tags or {})
    body, directory = b"".join(strips), struct.pack(f"{order}H", len(entries))
    for tag, value in sorted(entries.items()):
        content = np.array(value, f"{order}u2").tobytes()
        field = content if len(content) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        directory += struct.pack(f"{order}HHI4s", tag, 3, len(content) // 2, field)
        body += content
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + directory + bytes(4)
