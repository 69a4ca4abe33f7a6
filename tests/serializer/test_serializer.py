import hashlib
import io
import struct

import msgpack
import numpy as np
import pytest

import normserve
from normserve import NormserveError, Serializer, Strategy
from normserve.errors import DamagedBlob, LimitExceeded, UnsupportedFormat
from normserve.serializer import NativeStrategy

HEADER = b"\x00\x0aNORMALIZER\x00\x00\x00\x01\x00\x06CUSTOM\x00\x10normserve.Native"
NORMALIZER = normserve.fit([[1.0, 5.0], [3.0, 5.0]], kind="standardize", columns=["größe", "b"])
BLOB = normserve.dumps(NORMALIZER)


def build_blob(document, number=1):
    content = struct.pack(">i", number) + msgpack.packb(document)
    return HEADER + content + hashlib.sha256(content).digest()


def read_document():
    return msgpack.unpackb(BLOB[len(HEADER) + 4 : -32])


def test_the_blob_is_as_documented():
    assert build_blob(read_document())[: len(HEADER) + 4] == BLOB[: len(HEADER) + 4]
    assert hashlib.sha256(BLOB[len(HEADER) : -32]).digest() == BLOB[-32:]
    assert read_document()["spec"]["mean"] == {
        "dtype": "float64",
        "shape": [2],
        "data": struct.pack("<2d", 2, 5),
    }
    assert normserve.loads(build_blob(read_document())) == NORMALIZER


def test_truncation_bit_flips_and_trailing_bytes_raise_named_errors():
    flips = [
        BLOB[:i] + bytes([BLOB[i] ^ bit]) + BLOB[i + 1 :]
        for i in range(len(BLOB))
        for bit in (1, 128)
    ]
    for damaged in [*(BLOB[:length] for length in range(len(BLOB))), *flips, BLOB + b"\0"]:
        with pytest.raises(NormserveError) as caught:
            normserve.loads(damaged)
        assert caught.value.status in (400, 415)


@pytest.mark.parametrize(
    ("path", "value", "pattern"),
    [
        (("spec", "std", "data"), bytes(16), r"std.*\b0\b"),
        (("spec",), [], "spec, summary"),
        (("warnings",), [1], "warnings"),
        (("summary", "moments"), {}, "moments"),
        (("summary", "moments", "count", "data"), bytes(16), "moments"),
        (("summary", "moments", "mean", "shape"), [1, 2], "mean.*shape"),
        (("summary", "moments", "std", "data"), np.full(2, np.nan).tobytes(), "moments"),
    ],
)
def test_values_are_checked_behind_a_good_checksum(path, value, pattern):
    node = changed = read_document()
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    with pytest.raises(DamagedBlob, match=pattern):
        normserve.loads(build_blob(changed))


def test_a_newer_format_is_rejected():
    with pytest.raises(UnsupportedFormat, match="format 2"):
        normserve.loads(build_blob(read_document(), number=2))


def test_limits_hold_for_files():
    with pytest.raises(LimitExceeded, match="max_features"):
        normserve.loads(BLOB, limits=normserve.Limits(max_features=1))


def test_paths_and_streams(tmp_path):
    path, stream = tmp_path / "scaler.norm", io.BytesIO()
    path.write_bytes(b"old")
    normserve.save(NORMALIZER, path)
    normserve.SERIALIZER.save(NORMALIZER, stream)
    assert path.read_bytes() == stream.getvalue() == BLOB
    assert list(tmp_path.iterdir()) == [path]
    assert normserve.load(str(path)) == normserve.SERIALIZER.load(io.BytesIO(BLOB)) == NORMALIZER
    with pytest.raises(FileNotFoundError, match=r"absent/x'"):
        normserve.save(NORMALIZER, tmp_path / "absent/x")


class Divisors(Strategy):
    name = "example.Divisors\0\N{GRINNING FACE}"

    def supports(self, normalizer):
        return normalizer.kind == "maxabs"

    def write(self, normalizer):
        return normalizer.max_abs.tobytes()

    def read(self, body, limits):
        return normserve.from_spec({"kind": "maxabs", "max_abs": np.frombuffer(body)})


def test_an_added_strategy_takes_what_it_supports():
    serializer = Serializer([NativeStrategy()])
    serializer.add(Divisors())
    maxabs = normserve.from_spec({"kind": "maxabs", "max_abs": [2]})
    blob = serializer.dumps(maxabs)
    assert b"Divisors\xc0\x80\xed\xa0\xbd\xed\xb8\x80" in blob
    assert serializer.loads(blob) == maxabs
    assert serializer.dumps(NORMALIZER) == BLOB
    with pytest.raises(UnsupportedFormat, match=r"example\.Divisors"):
        normserve.loads(blob)


def test_a_suffix_names_the_format(tmp_path):
    normalizer = normserve.fit([[1.0], [3.0]], kind="minmax", feature_axis="none")
    for name, format in (("a.json", "spec"), ("a.ONNX", "onnx"), ("a.bin", "native")):
        normserve.save(normalizer, tmp_path / name)
        assert (tmp_path / name).read_bytes() == normserve.dumps(normalizer, format=format)
    normserve.save_tensor(np.eye(2), tmp_path / "a.tsv", na="x")
    assert (tmp_path / "a.tsv").read_text() == "1\t0\n0\t1\n"
    with pytest.raises(normserve.errors.InvalidInput, match="tsv"):
        normserve.save(normalizer, tmp_path / "a.tsv")
    with pytest.raises(normserve.errors.InvalidInput, match=r"format=.*npy"):
        normserve.save_tensor(np.eye(2), tmp_path / "a")


def test_an_argument_of_the_wrong_type_is_rejected():
    normalizer = normserve.preset("imagenet")
    with pytest.raises(normserve.errors.InvalidInput, match="Normalizer"):
        normserve.save("a.norm", normalizer)
    for call in (normserve.from_summary, normserve.dumps_summary):
        with pytest.raises(normserve.errors.InvalidInput, match="Summary"):
            call(normalizer)
