"""Reads untrusted zip archives within the limits."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO

from normserve.errors import DecodeError, LimitExceeded, NormserveError, UnsupportedFormat
from normserve.limits import Limits, MemoryCategory
from normserve.utils.files import Buffer, StrPath
from normserve.utils.messages import format_value

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_MAX_ENTRIES = 65535
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    OverflowError,
    ValueError,
)


@contextmanager
def open_zip(source: Buffer | StrPath) -> Iterator[zipfile.ZipFile]:
    """Open the zip in `source`. Damage raises `DecodeError`, also while entries are read."""
    file: IO[bytes] | StrPath
    if isinstance(source, bytes | bytearray | memoryview):
        # zipfile creates an object for every entry before the entry count is available.
        if any(islice(re.finditer(b"PK\x01\x02", source), _MAX_ENTRIES, None)):
            raise LimitExceeded(f"The zip has more than {_MAX_ENTRIES} entries.")
        file = io.BytesIO(source)
    else:
        file = source
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except NormserveError:
        raise
    except _ZIP_ERRORS as error:
        raise DecodeError(
            f"The zip is truncated, damaged or encrypted: {format_value(error)}."
        ) from error


def read_entry(archive: zipfile.ZipFile, name: str, limits: Limits) -> bytes:
    entry = archive.getinfo(name)
    # The other methods decompress without a bound, regardless of the declared size.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedFormat(
            f"{format_value(name)} is neither stored nor deflated. Recompress it with deflate."
        )
    limits.reserve(
        MemoryCategory.FRAME, entry.file_size, f"The decompressed entry {format_value(name)}"
    )
    with archive.open(entry) as stream:
        # The read stops at the declared size. A larger entry fails its checksum.
        return stream.read(entry.file_size)
