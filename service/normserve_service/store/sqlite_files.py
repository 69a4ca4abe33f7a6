"""The files of a SQLite store: their permissions, and the disk space reserved for deletions."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

_PRIVATE_MODE = 0o600
_SUFFIXES = ("", "-wal", "-shm", "-journal")
_MIN_RESERVE_BYTES = 2**17
# Enough for the log of a transaction that deletes about 10,000 versions.
_MAX_DELETION_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**20


class SQLiteFiles:
    """Manages file modes and a reserve file, since a deletion writes before it frees space."""

    def __init__(self, path: Path) -> None:
        # SQLite puts its other files beside the target of a symbolic link.
        self._path = path.resolve()
        self._reserve_path = Path(f"{self._path}-reserve")

    def create_private(self) -> None:
        """Create the database file if it is missing. SQLite gives its other files the same mode."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # An existing file must not be opened: closing it would drop this process's locks on it.
        with suppress(FileExistsError):
            self._path.touch(_PRIVATE_MODE, exist_ok=False)

    def restrict_permissions(self) -> None:
        """Make the files private if all users have access. A mode such as 0660 is left as it is."""
        for suffix in _SUFFIXES:
            # Only its owner can change a file's mode.
            with suppress(FileNotFoundError, PermissionError):
                path = Path(f"{self._path}{suffix}")
                if (mode := path.stat().st_mode) & stat.S_IRWXO:
                    path.chmod(mode & stat.S_IRWXU)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def is_disk_full(self) -> bool:
        return self.get_free_bytes() < _MIN_RESERVE_BYTES

    def is_space_low(self) -> bool:
        """Return whether the disk may lack the space to log a change of every page."""
        return self.get_free_bytes() < 2 * self._path.stat().st_size + _MIN_RESERVE_BYTES

    def allocate_reserve(self, database_bytes: int) -> None:
        """Resize the reserve for a database of `database_bytes`, or raise `OSError`.

        It also covers the pages that are only in the WAL, up to the size of the database file. They
        must be copied to that file before the WAL can shrink.
        """
        file_bytes = self._path.stat().st_size
        growth_bytes = min(max(0, database_bytes - file_bytes), file_bytes)
        deletion_bytes = min(file_bytes + growth_bytes, _MAX_DELETION_BYTES)
        required_bytes = _MIN_RESERVE_BYTES + max(growth_bytes, deletion_bytes)
        descriptor = os.open(self._reserve_path, os.O_WRONLY | os.O_CREAT, _PRIVATE_MODE)
        with os.fdopen(descriptor, "wb", buffering=0) as reserve:
            reserved_bytes = reserve.seek(0, os.SEEK_END)
            if reserved_bytes > required_bytes:
                reserve.truncate(required_bytes)
            while reserved_bytes < required_bytes:
                # Zeros would take no space on a filesystem that compresses.
                chunk = os.urandom(min(_CHUNK_BYTES, required_bytes - reserved_bytes))
                reserved_bytes += reserve.write(chunk)

    def is_covered_by_reserve(self, database_bytes: int) -> bool:
        """Return whether a full reserve lets the database file grow to `database_bytes`."""
        return database_bytes <= 2 * self._path.stat().st_size

    def release_reserve(self) -> None:
        self._reserve_path.unlink(missing_ok=True)
