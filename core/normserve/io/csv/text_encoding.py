"""Transcodes a text file to UTF-8. chardet detects the source encoding."""

import codecs

from normserve.errors import DecodeError
from normserve.utils.files import Buffer
from normserve.utils.imports import guard_optional_import

_NARROW_ENCODINGS: tuple[str, ...] = ("utf-8", "utf-8-sig", "cp1252")
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def detect_encoding(
    sample: bytes, candidates: tuple[str, ...] = _NARROW_ENCODINGS + _WIDE_ENCODINGS
) -> str | None:
    """Return the encoding of `sample` among `candidates`, or None if it is not text."""
    with guard_optional_import("chardet", "Reading text"):
        import chardet

    # With an invalid byte later on, chardet would decode the UTF-8 BOM as three letters.
    candidates = ("utf-8-sig",) if sample.startswith(codecs.BOM_UTF8) else candidates
    # chardet does not consider UTF-16 for fewer than ten bytes.
    sample = sample * 5 if len(sample) < 10 else sample
    return chardet.detect(sample, include_encodings=candidates, no_match_encoding=None)["encoding"]


def _is_ascii_text(sample: bytes | bytearray) -> bool:
    """Return whether `sample` is the same text in UTF-8 and in Windows-1252."""
    return sample.isascii() and 0 not in sample


class Utf8Transcoder:
    """Decodes a stream in one encoding, independently of its chunk boundaries.

    ASCII needs no decoding, so the encoding is detected at the first non-ASCII window.
    """

    def __init__(self, encoding: str | None, window_bytes: int) -> None:
        self._encoding = encoding
        self._window_bytes = window_bytes
        self._candidates = _NARROW_ENCODINGS + _WIDE_ENCODINGS
        self._pending = bytearray()
        self._decoder: codecs.IncrementalDecoder | None = None

    def feed(self, chunk: Buffer, is_last: bool) -> bytes:
        pending, parts = self._pending, []
        # Complete windows of ASCII skip the buffer, which saves three copies.
        is_aligned = len(chunk) > 0 and (is_last or len(chunk) % self._window_bytes == 0)
        if (
            is_aligned
            and not (self._encoding or pending)
            and _is_ascii_text(chunk_bytes := bytes(chunk))
        ):
            self._candidates = _NARROW_ENCODINGS
            return chunk_bytes
        pending += chunk
        while (
            not self._encoding and pending and (is_last or len(pending) >= 2 * self._window_bytes)
        ):
            if _is_ascii_text(window := pending[: self._window_bytes]):
                parts.append(window)
                del pending[: self._window_bytes]
                self._candidates = _NARROW_ENCODINGS
            elif not (
                detected := detect_encoding(
                    bytes(pending[: 2 * self._window_bytes]), self._candidates
                )
            ):
                raise DecodeError(
                    "Cannot detect the text encoding. If the data is text, set encoding=."
                )
            else:
                self._encoding = detected
        if self._encoding:
            self._decoder = self._decoder or codecs.getincrementaldecoder(self._encoding)()
            try:
                parts.append(bytearray(self._decoder.decode(pending, is_last), "utf-8"))
            except UnicodeError as error:
                raise DecodeError(
                    f"Cannot decode the text as {self._encoding}. Convert the file to UTF-8, or "
                    "set encoding=."
                ) from error
            pending.clear()
        return b"".join(parts)
