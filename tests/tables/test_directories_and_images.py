import struct
import zlib

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import normserve
from normserve.errors import DecodeError, LimitExceeded, UnsupportedFormat
from normserve.io.codecs.images import read_image


def write_part(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"x": values}).to_parquet(path)


def test_a_directory_skips_the_same_files_as_pyarrow(tmp_path):
    table = tmp_path / "_table"
    write_part(table / "day=1/part.parquet", [1.0, 3])
    for stale in ("_temporary/0/part.parquet", "_old.parquet", ".trash/part.parquet"):
        write_part(table / stale, [2000.0])
    for source in (table, f"{table}/*", f"{table}/**/*.parquet"):
        assert normserve.fit(source, kind="standardize").mean.tolist() == [2]
    assert normserve.fit(table / "_old.parquet", kind="minmax").spec["max"] == [2000]


@pytest.mark.parametrize(
    ("log", "format_name"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/a", "Hudi"),
    ],
)
def test_a_transactional_table_is_rejected(tmp_path, log, format_name):
    write_part(tmp_path / "t/data/live.parquet", [1.0, 3])
    write_part(tmp_path / "t/data/removed.parquet", [2000.0])
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    for source in (tmp_path, tmp_path / "t", tmp_path / "t/data", f"{tmp_path}/t/*/*.parquet"):
        with pytest.raises(UnsupportedFormat, match=format_name):
            normserve.fit(source, kind="standardize")
    assert normserve.fit(tmp_path / "t/data/live.parquet", kind="standardize").mean.tolist() == [2]


@pytest.mark.parametrize(
    ("file", "content", "pattern"),
    [
        ("a.nc", b"CDF\x01" + bytes(40), r"(?s)NetCDF.*xarray\.open_dataset\('.*a\.nc'"),
        ("a.h5", b"\x89HDF\r\n\x1a\n" + bytes(40), r"(?s)HDF5.*xarray\.open_dataset"),
        ("a.zarr/zarr.json", b"{}", r"(?s)Zarr.*xarray\.open_zarr\('.*a\.zarr'"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", r"\.xls\b.*\.xlsx"),
        ("a.npy", b"\x89PNG\r\n\x1a\n" + bytes(40), r"image.*\.png"),
    ],
)
def test_an_unsupported_format_is_named(tmp_path, file, content, pattern):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(UnsupportedFormat, match=pattern):
        normserve.fit(tmp_path, kind="minmax")
    if "zarr" not in file:
        with pytest.raises(UnsupportedFormat, match=pattern.partition(r"\(")[0]):
            normserve.load_tensor(content)


def generate_pixels(shape, dtype=np.uint16):
    return (
        np.random.default_rng(0)
        .integers(0, min(60_000, 256 ** np.dtype(dtype).itemsize), shape)
        .astype(dtype)
    )


GRAY = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    ("stored", "options", "to_expected"),
    [
        (generate_pixels((5, 6, 3)), {"photometric": "rgb", "compression": "lzw"}, lambda x: x),
        (generate_pixels((5, 6, 4)), {"photometric": "rgb"}, lambda x: x[..., :3]),
        (generate_pixels((7, 5, 6)), GRAY, lambda x: x[..., None]),
        (generate_pixels((5, 6), np.float64) / 7, GRAY, lambda x: x[..., None]),
        (generate_pixels((5, 6), np.int8), GRAY, lambda x: x[..., None]),
        (generate_pixels((7, 5, 6), np.uint8), GRAY, lambda x: np.stack([x] * 3, -1)),
        (generate_pixels((2, 5, 6, 3), np.uint8), {"photometric": "rgb"}, lambda x: x),
        (
            generate_pixels((5, 6, 4), np.uint8),
            {"photometric": "rgb", "extrasamples": [0]},
            lambda x: x,
        ),
        (generate_pixels((5, 6, 9), np.uint8), GRAY | {"planarconfig": "contig"}, lambda x: x),
        (
            generate_pixels((9, 5, 6)),
            GRAY | {"planarconfig": "separate"},
            lambda x: np.moveaxis(x, 0, -1),
        ),
        (
            generate_pixels((4, 2, 5, 6), np.uint8),
            {"imagej": True},
            lambda x: np.moveaxis(x, 1, -1),
        ),
        (
            np.int16([[-9999, 4], [6, 8]]),
            {"extratags": [(42113, "s", 0, "-9999")]},
            lambda x: np.where(x < 0, np.nan, x)[..., None],
        ),
    ],
)
def test_a_tiff_keeps_its_depth_bands_and_pages(tmp_path, stored, options, to_expected):
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    expected = to_expected(stored)
    np.testing.assert_array_equal(read_image(path, None), expected)
    means = np.nanmean(expected.reshape(-1, expected.shape[-1]), axis=0, dtype=float)
    for layout in ("HWC", "CHW"):
        np.testing.assert_allclose(normserve.fit(path, kind="image", layout=layout).mean, means)


def test_pages_may_differ_in_size_and_a_thumbnail_is_skipped(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(np.full((4, 4), 300, np.uint16), metadata=None)
        tiff.write(np.full((3, 5), 9, np.uint8), subfiletype=1, metadata=None)
        tiff.write(np.full((8, 4), 600, np.uint16), metadata=None)
    assert normserve.fit(path, kind="image").mean.tolist() == [500]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DecodeError, match=r"a\.tif"):
        normserve.fit(path, kind="image")


def test_16_bit_color_is_preserved_or_rejected(tmp_path):
    colour = np.uint16([[[1000, 2000, 3000], [1100, 2100, 3500]]])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(colour))
    assert normserve.fit(tmp_path / "a.png", kind="image").mean.tolist() == [1050, 2050, 3250]
    with pytest.raises(UnsupportedFormat, match="uint16"):
        normserve.fit(tmp_path / "a.png", kind="image", image_mode="L")
    (tmp_path / "b.ppm").write_bytes(b"P6\n# deep\n2 1\n65535\n" + colour.astype(">u2").tobytes())
    with pytest.raises(UnsupportedFormat, match="16 bits"):
        normserve.fit(tmp_path / "b.ppm", kind="image")


def test_every_frame_of_an_animation_counts(tmp_path):
    first, second = (Image.new("RGB", (2, 2), (level,) * 3) for level in (10, 30))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    assert normserve.fit(tmp_path, kind="image").mean.tolist() == [20] * 3


def write_gif_with_many_frames(path):
    """Each frame is one pixel, on a canvas of 8,000 by 8,000."""
    frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\2\2D\1\0"
    path.write_bytes(b"GIF89a" + struct.pack("<2H3B6x", 8000, 8000, 128, 0, 0) + frame * 500 + b";")


def write_large_16_bit_png(path):
    content = bytearray(imagecodecs.png_encode(np.zeros((1, 1, 4), np.uint16)))
    content[16:24] = struct.pack(">2I", 13_000, 13_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_tiff_with_empty_tiles(path):
    tiles = iter([np.zeros((1024, 1024), "f4"), *[None] * 399])
    tifffile.imwrite(
        path, tiles, shape=(20_480, 20_480), dtype="f4", tile=(1024, 1024), compression="zlib"
    )


def write_tiff_with_huge_tile(path):
    tifffile.imwrite(path, np.zeros((16, 16), "f4"), tile=(16, 16), compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("TileWidth", "TileLength"):
            tiff.pages[0].tags[name].overwrite(2**15)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.gif", write_gif_with_many_frames),
        ("a.png", write_large_16_bit_png),
        ("a.tif", write_tiff_with_empty_tiles),
        ("a.tif", write_tiff_with_huge_tile),
    ],
)
def test_a_small_image_cannot_ask_for_much_memory(tmp_path, name, write):
    write(path := tmp_path / name)
    with pytest.raises(LimitExceeded, match=r"image .*\d+ bytes"):
        read_image(path, None)
    with pytest.raises(LimitExceeded, match=r"image .*\d+ bytes"):
        normserve.fit(path, kind="image")
