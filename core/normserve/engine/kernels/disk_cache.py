"""numba's disk cache, with a checksum at the end of each file.

The files contain machine code, which numba runs unchecked, so a corrupt one would crash the
process.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

_CHECKSUM_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


class ChecksummedCache(FunctionCache):  # type: ignore[misc]
    """The cache of one function. A corrupt file is a cache miss, so it is recompiled and saved."""

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self._on_miss = on_miss
        source_version = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, source_version
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (loaded := super().load_overload(sig, target_context)) is None:
            self._on_miss()
        return loaded


class _ChecksummedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    def _load_index(self) -> Any:
        return super()._load_index() if _verify_checksum(Path(self._index_path)) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _verify_checksum(Path(self._data_path(name))) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[BytesIO]:
        content = BytesIO()
        yield content
        # numba's reader stops at the end of its data, and ignores the checksum.
        with super()._open_for_write(filepath) as file:
            file.write(content.getvalue() + hashlib.sha256(content.getvalue()).digest())


def _verify_checksum(path: Path) -> bool:
    """Return whether `path` exists and matches its checksum. A corrupt file is deleted."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    if hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]:
        return True
    logger.warning("A file of the kernel cache is damaged, and is rebuilt: %s", path)
    path.unlink(missing_ok=True)
    return False
