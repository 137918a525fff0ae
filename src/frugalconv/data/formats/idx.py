"""IDX file decoding. IDX is the format of MNIST."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

from frugalconv.data.lazy_array import Samples, read_raw_array
from frugalconv.errors import UsageError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_array(path: Path) -> Samples:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            magic, dtype_code, dims = struct.unpack(">HBB", file.read(4))
            if magic != 0 or dtype_code not in _DTYPES:
                raise UsageError(f"{path} is not an IDX file; if it is gzipped, its name must end in .gz")
            shape = struct.unpack(f">{dims}I", file.read(4 * dims))
            array = read_raw_array(path, file, shape, np.dtype(_DTYPES[dtype_code]))
            if file.read(1):
                raise EOFError(f"the data is longer than the shape {shape} in its header")
            return array
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error) as error:
        raise UsageError(f"{path} is corrupt or truncated ({error}): download it again") from error
