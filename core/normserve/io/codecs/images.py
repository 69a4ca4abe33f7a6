"""Reads image files as arrays, with all of their pages, bands and bits."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from normserve.data.dtypes import Array
from normserve.errors import (
    DecodeError,
    InvalidData,
    LimitExceeded,
    NormserveError,
    UnsupportedFormat,
)
from normserve.limits import DEFAULT_LIMITS, LOCAL_LIMITS, MemoryCategory
from normserve.utils.imports import guard_optional_import
from normserve.utils.messages import format_value

if TYPE_CHECKING:
    import tifffile

_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A PNG with several 16-bit channels. Pillow would keep only the upper 8 bits.
_PNG_16_BIT = re.compile(rb"\x89PNG.{20}\x10[\x02\x04\x06]", re.DOTALL)
_PPM_MAX_VALUE = re.compile(rb"P[36](?:(?:\s|#[^\n]*\n)++([0-9]+)){3}")
# By TIFF photometric interpretation: two kinds of grayscale, RGB, palette, CMYK and YCbCr.
_CHANNEL_COUNTS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3}
_GDAL_NODATA = 42113
# An image may exceed the default `max_result_bytes` only up to this multiple of its file size.
_MAX_COMPRESSION_RATIO = 256


class _ImageSizeGuard:
    """Rejects an image before it is decoded, if its pixel data is too large for its file size."""

    def __init__(self, path: Path, *, keeps_all: bool) -> None:
        self._max_bytes = max(
            DEFAULT_LIMITS.max_result_bytes, _MAX_COMPRESSION_RATIO * path.stat().st_size
        )
        self._keeps_all_pages = keeps_all
        self._total_bytes = 0

    def add(self, nbytes: int, page_count: int = 1) -> None:
        """Account for `page_count` pages of `nbytes` each, which are decoded separately."""
        self._total_bytes += nbytes * page_count
        self.check(self._total_bytes if self._keeps_all_pages else nbytes)
        LOCAL_LIMITS.reserve(MemoryCategory.DECODED, self._total_bytes, "The image")

    def check(self, nbytes: int) -> None:
        if nbytes > self._max_bytes:
            raise LimitExceeded(
                f"The image would take {nbytes} bytes, but a file of its size may hold at most "
                f"{self._max_bytes}. Save it in parts, or without compression."
            )


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def read_image(path: Path, mode: str | None) -> Array:
    """Read an image as HWC, or one of several pages as NHWC."""
    pages = list(read_pages(path, mode, keeps_all=True))
    if len({page.shape for page in pages}) > 1:
        raise InvalidData(
            "The image's pages differ in shape, so they cannot be stacked into one array."
        )
    return pages[0] if len(pages) == 1 else np.stack(pages)


def read_pages(path: Path, mode: str | None, *, keeps_all: bool = False) -> Iterator[Array]:
    """Yield each page as HWC.

    8-bit images are converted to `mode` or RGB, and others are unchanged.
    """
    with path.open("rb") as file:
        prefix = file.read(1024)
    if (ppm := _PPM_MAX_VALUE.match(prefix)) and int(ppm[1]) > 255:
        raise UnsupportedFormat(
            "A PPM of 16 bits would be truncated to 8 bits. Save it as PNG or TIFF."
        )
    size_guard = _ImageSizeGuard(path, keeps_all=keeps_all)
    try:
        if prefix.startswith(_TIFF_SIGNATURES):
            yield from _read_tiff_pages(path, mode, size_guard)
        elif _PNG_16_BIT.match(prefix):
            yield _read_16_bit_png(path, mode, size_guard)
        else:
            yield from _read_pillow_frames(path, mode, size_guard)
    except NormserveError:
        raise
    except Exception as error:  # Each decoder has different exception types.
        raise DecodeError(f"The image cannot be read: {format_value(str(error))}.") from error


def _read_pillow_frames(
    path: Path, mode: str | None, size_guard: _ImageSizeGuard, frames: Sequence[int] | None = None
) -> Iterator[Array]:
    """Yield frames as Pillow converts them, which is what training loaders do."""
    with guard_optional_import("pillow", "Reading an image"):
        from PIL import Image

    with Image.open(path) as image:
        # A camera's JPEG may carry a preview as a second frame.
        frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        frames = range(frame_count) if frames is None else frames
        counted_bytes = 0
        for index, frame in enumerate(frames):
            image.seek(frame)
            # Pillow uses four bytes per pixel. Assume this size for later frames, until one is
            # larger.
            if (nbytes := 4 * image.width * image.height) > counted_bytes:
                size_guard.check(nbytes)
                size_guard.add(nbytes - counted_bytes, len(frames) - index)
                counted_bytes = nbytes
            if image.mode.startswith(("I", "F")):
                yield np.atleast_3d(np.asarray(image))
            else:
                source = image.convert("RGBA") if image.mode == "P" else image
                yield np.atleast_3d(np.asarray(source.convert(mode or "RGB")))


def _read_16_bit_png(path: Path, mode: str | None, size_guard: _ImageSizeGuard) -> Array:
    with guard_optional_import("imagecodecs", "Reading a PNG of 16 bits"):
        import imagecodecs
        from PIL import Image

    with Image.open(path) as image:
        size_guard.add(2 * len(image.getbands()) * image.width * image.height)
        if getattr(image, "n_frames", 1) > 1:
            raise UnsupportedFormat("An animated PNG of 16 bits is not read. Save it as TIFF.")
    pixels = imagecodecs.png_decode(path.read_bytes())
    return _select_bands(pixels, mode, has_alpha=pixels.shape[-1] in (2, 4))


def _read_tiff_pages(path: Path, mode: str | None, size_guard: _ImageSizeGuard) -> Iterator[Array]:
    with guard_optional_import("tifffile", "Reading a TIFF"):
        import tifffile

    with tifffile.TiffFile(path) as tiff:
        # Thumbnails and overviews duplicate the image, and masks have no pixel data.
        full_size_series = [
            candidate
            for candidate in tiff.series
            if not (candidate.keyframe.is_reduced or candidate.keyframe.is_mask)
        ]
        if not full_size_series:
            raise DecodeError("The TIFF has no image in full size.")
        for series in full_size_series:
            keyframe = series.keyframe
            # A tile is decoded in full, even if most of it is outside the image.
            size_guard.check(math.prod(keyframe.chunks) * series.dtype.itemsize)
            if _is_readable_by_pillow(series):
                yield from _read_pillow_frames(
                    path, mode, size_guard, [page.index for page in series if page]
                )
                continue
            size_guard.add(series.nbytes)
            for page in _read_series_as_nhwc(series):
                has_alpha = len(keyframe.extrasamples) == 1 and keyframe.extrasamples[0] != 0
                yield _select_bands(
                    _replace_nodata_with_nan(page, keyframe), mode, has_alpha=has_alpha
                )


def _is_readable_by_pillow(series: tifffile.TiffPageSeries) -> bool:
    """Return whether Pillow reads `series` losslessly: up to 8 bits, no extra band but alpha."""
    page = series.keyframe
    alpha_count = sum(extra != 0 for extra in page.extrasamples[:1])
    return bool(
        (series.dtype.kind in "bu" and page.bitspersample in (1, 2, 4, 8))
        and page.samplesperpixel - alpha_count == _CHANNEL_COUNTS.get(page.photometric)
        and series.size == len(series) * page.size
        and "C" not in series.axes
        and _GDAL_NODATA not in page.tags
        and not series.is_multifile
    )


def _read_series_as_nhwc(series: tifffile.TiffPageSeries) -> Array:
    """Return a series as NHWC. Its samples and its channels are the bands."""
    axes, pixels = series.axes, series.asarray()
    trailing_axes = [axes.index(axis) for axis in "YXCS" if axis in axes]
    pixels = np.moveaxis(pixels, trailing_axes, range(-len(trailing_axes), 0))
    height, width, *bands = pixels.shape[-len(trailing_axes) :]
    return np.reshape(pixels, (-1, height, width, int(np.prod(bands))))


def _replace_nodata_with_nan(pixels: Array, page: tifffile.TiffPage) -> Array:
    """Return `pixels` with NaN for the GeoTIFF nodata value of `page`."""
    with suppress(TypeError, ValueError), np.errstate(over="ignore"):
        is_nodata = pixels == float(page.tags.valueof(_GDAL_NODATA))
        if is_nodata.any():
            return np.where(is_nodata, np.nan, pixels.astype(np.result_type(pixels, np.float32)))
    return pixels


def _select_bands(pixels: Array, mode: str | None, *, has_alpha: bool) -> Array:
    """Return the bands of `pixels`, without alpha unless `mode` is RGBA."""
    bands = pixels[..., :-1] if has_alpha and mode != "RGBA" else pixels
    if mode and bands.shape[-1] not in (1, len(mode)):
        raise UnsupportedFormat(
            f"Only 8-bit images can be converted to {mode}, but this image has {bands.shape[-1]} "
            f"bands of {pixels.dtype}. Omit image_mode."
        )
    return bands
