"""Detects unsupported formats, so that the error can name them and suggest a conversion.

A pickle is detected by its first bytes, and is never loaded.
"""

import re
import zlib
from contextlib import suppress
from pathlib import Path

from normserve.errors import UnsupportedFormat
from normserve.io.codecs.archives import SAFETENSORS_SIGNATURE
from normserve.utils.messages import format_value

# Protocols 2 to 5, then the first opcodes of protocols 0 and 1, then the zip of torch.save.
_PICKLE = re.compile(
    rb"\x80[\x02-\x05].|(\([dl]p0\n|\}q\x00|\]q\x00)|c[\w.]+\n\w+\n[pq(]"
    rb"|PK\x03\x04.{26}[^\0]{1,255}/data\.pkl",
    re.DOTALL,
)
# joblib can also use bzip2, xz, lzma and LZ4, which no supported format uses.
_JOBLIB_COMPRESSED = re.compile(
    rb"BZh[1-9]1AY|\xfd7zXZ\0|\x5d\0\0.\0\xff{8}|\x04\x22\x4d\x18", re.S
)

_PICKLE_HINT = """Opening one runs code, so it is never done here. Convert it where you trust it:

    import joblib, normserve
    scaler = joblib.load("scaler.pkl")
    normserve.save(normserve.from_sklearn(scaler), "scaler.norm")

Then send scaler.norm."""


def reject_pickle(prefix: bytes) -> None:
    if SAFETENSORS_SIGNATURE.match(prefix):
        return  # It starts with a length, whose bytes may match a pickle signature.
    if _PICKLE.match(prefix) or _PICKLE.match(_decompress_prefix(prefix)):
        raise UnsupportedFormat(f"This is a Python pickle. {_PICKLE_HINT}")
    if _JOBLIB_COMPRESSED.match(prefix):
        raise UnsupportedFormat(f"This is compressed, perhaps a pickle from joblib. {_PICKLE_HINT}")


def _decompress_prefix(prefix: bytes) -> bytes:
    if prefix.startswith((b"\x1f\x8b", b"\x78")):
        with suppress(zlib.error):
            return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(prefix, 64)
    return b""


_XARRAY_HINT = """This is {description}, which is not read here. Load a variable with xarray:

    data = xarray.{call}["variable"]"""
_XARRAY_FORMATS = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): ("a NetCDF file", "open_dataset({path})"),
    (b"\x89HDF\r\n\x1a\n",): (
        "an HDF5 or NetCDF-4 file",
        'open_dataset({path}, engine="h5netcdf", phony_dims="sort")',
    ),
}
_OLE2_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_IMAGE_SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")
_ZARR_FILES = ("zarr.json", ".zgroup", ".zarray", ".zmetadata")
# These formats retain the files of deleted or replaced rows. Only the log lists the live files.
_TABLE_LOGS = {
    "_delta_log": ("a Delta", "deltalake.DeltaTable(directory).to_pyarrow_table()"),
    "metadata/*.metadata.json": ("an Iceberg", "table.scan().to_arrow() of pyiceberg"),
    ".hoodie": ("a Hudi", "hudi.HudiTable(directory).read_snapshot()"),
    "_spark_metadata": ("a Spark streaming", "spark.read.parquet(directory).toArrow()"),
}
UNSUPPORTED_SUFFIXES = (".nc", ".nc4", ".h5", ".hdf5", ".xls")


def reject_unsupported_file(prefix: bytes, path: Path | None = None) -> None:
    """Raise `UnsupportedFormat` if `prefix` starts a NetCDF, HDF5, .xls or image file."""
    for signatures, (description, call) in _XARRAY_FORMATS.items():
        if prefix.startswith(signatures):
            call = call.format(path=format_value(str(path)) if path else "path")
            raise UnsupportedFormat(_XARRAY_HINT.format(description=description, call=call))
    if prefix.startswith(_OLE2_SIGNATURE):
        raise UnsupportedFormat(
            "This is an .xls workbook, or one with a password. Save it as plain .xlsx or as CSV."
        )
    if prefix.startswith(_IMAGE_SIGNATURES):
        raise UnsupportedFormat(
            "This is an image. Images are read from local files named .png or .jpg, as by "
            "`normserve fit`. Anywhere else, give the pixels as an array, such as a .npy file."
        )


def reject_zarr_store(directory: Path) -> None:
    if any((directory / name).is_file() for name in _ZARR_FILES):
        call = f"open_zarr({format_value(str(directory))})"
        raise UnsupportedFormat(_XARRAY_HINT.format(description="a Zarr store", call=call))


def reject_transactional_table(directory: Path) -> None:
    """Raise `UnsupportedFormat` if `directory` holds a table with a transaction log."""
    for log_pattern, (description, call) in _TABLE_LOGS.items():
        if any(directory.glob(log_pattern)):
            raise UnsupportedFormat(
                f"{format_value(str(directory))} is {description} table, whose log determines "
                f"which files are live. Load it with {call}, and pass the result."
            )
