"""Reads and writes bytes on paths and streams."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from normserve.errors import InvalidInput
from normserve.utils.messages import format_values

# Not a `type` statement, since it is passed to `isinstance`.
Buffer = bytes | bytearray | memoryview
type StrPath = str | os.PathLike[str]
type Source = StrPath | IO[bytes]
type Destination = StrPath | IO[bytes]


def read_bytes(source: Source) -> bytes:
    """Return the content of `source`. Raise `InvalidInput` if it is a directory."""
    if not isinstance(source, str | os.PathLike):
        return source.read()
    if (path := Path(source)).is_dir():
        entries = format_values(sorted(entry.name for entry in path.iterdir()), 32) or "nothing"
        raise InvalidInput(
            f"Expected a file, but {path} is a directory. Give the path of one file in it. "
            f"It contains {entries}."
        )
    return path.read_bytes()


def write_bytes(destination: Destination, content: bytes) -> None:
    if isinstance(destination, str | os.PathLike):
        with open_atomic(destination) as stream:
            stream.write(content)
    else:
        destination.write(content)


@contextmanager
def open_atomic(destination: StrPath) -> Iterator[IO[bytes]]:
    """Yield a stream to a temporary file, which atomically replaces `destination` on success."""
    path = Path(destination)
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(destination)) from error
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_directory(directory: Path) -> None:
    """Fsync `directory`, so that a rename in it survives a power loss. POSIX only."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
