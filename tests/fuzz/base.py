"""The `Target` type, and helpers that several fuzz targets share."""

import hashlib
import io
import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import normserve
from normserve.errors import NormserveError
from normserve.limits import Limits
from normserve.serializer.container import encode_header
from normserve.serializer.native import SUMMARY_HEADER

LIMITS = Limits(max_body_bytes=2**20, max_result_bytes=2**22, max_features=2**12)
ROWS = np.array([[1.0, 20.0], [3.0, 50.0], [4.0, 60.0]])
CHECKSUMMED_HEADERS = (encode_header("CUSTOM", "normserve.Native"), SUMMARY_HEADER)


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]

    def run(self, data):
        with suppress(NormserveError):
            self.parse(data)


def create_json_seeds(*documents):
    return lambda: [json.dumps(document).encode() for document in documents]


def build_zip(entries):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def update_checksum(data):
    """Recompute the checksum of the blob in `data`, which a fuzzer could never guess."""
    for start in CHECKSUMMED_HEADERS:
        if data.startswith(start):
            return data[:-32] + hashlib.sha256(data[len(start) : -32]).digest()
    return data


def check_storable(normalizer):
    try:
        assert normserve.loads(normserve.dumps(normalizer)) == normalizer
    except NormserveError as error:
        raise AssertionError("The normalizer was accepted, but cannot be stored.") from error
