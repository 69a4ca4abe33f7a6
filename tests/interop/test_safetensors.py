"""Reading and writing safetensors, against the safetensors library."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import normserve
from normserve.data.dtypes import DTYPES
from normserve.errors import DecodeError, InvalidTensor, LimitExceeded
from tests.support import assert_same_bits, run_cli

X = np.arange(12, dtype="f4").reshape(4, 3)
MEDIA_TYPE = "application/x-safetensors"


def encode_safetensors(dtype, shape, data):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    return len(header).to_bytes(8, "little") + header.encode() + data


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "complex128"])
def test_every_dtype(dtype):
    array = X.astype(DTYPES[dtype])
    content = safetensors.numpy.save({"x": array})
    read = normserve.load_tensor(content)["x"].data
    assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert normserve.dumps_tensor({"x": array}, format="safetensors") == content


@pytest.mark.parametrize(
    "array", [X.T, X[::-2, 1:], X.astype(">f4"), X[:0], X[0, 0, ...]], ids=lambda a: str(a.shape)
)
def test_any_layout_is_written_in_row_major_order(array):
    content = normserve.dumps_tensor(array, format="safetensors")
    assert_same_bits(safetensors.numpy.load(content)["arr_0"], array.astype("f4"))
    assert_same_bits(normserve.load_tensor(content).data, array.astype("f4"))


def test_no_length_of_the_header_passes_for_another_format():
    # The file starts with the header length, and 640 and 66176 look like a pickle's first bytes.
    for padding in (*range(0, 1500, 8), *range(66000, 66200, 8)):
        content = safetensors.numpy.save({"x": X}, {"note": "." * padding})
        assert_same_bits(normserve.load_tensor(content, array="x").data, X)


@pytest.mark.service
def test_fit_and_apply_in_every_interface(http, name, tmp_path):
    (tmp_path / "data").mkdir()
    safetensors.numpy.save_file({"x": X, "y": -X}, tmp_path / "data/a.safetensors")
    content = (tmp_path / "data/a.safetensors").read_bytes()
    expected = normserve.fit(X, kind="minmax")
    assert normserve.fit(tmp_path / "data", kind="minmax", array="x") == expected
    fitted = http.post(f"/{name}/fit?kind=minmax&array=x", content=content)
    assert fitted.json()["digest"] == expected.digest
    reply = http.post(
        f"/{name}/apply?array=x", content=content, headers={"content-type": MEDIA_TYPE}
    )
    assert reply.headers["content-type"] == MEDIA_TYPE
    assert_same_bits(safetensors.numpy.load(reply.content)["x"], expected.apply(X))
    run_cli(tmp_path, "convert", "data/a.safetensors", "a.npz")
    run_cli(tmp_path, "convert", "a.npz", "b.safetensors")
    assert (tmp_path / "b.safetensors").read_bytes() == content


def test_data_files_in_a_directory_take_precedence_over_weights(tmp_path):
    safetensors.numpy.save_file({"weight": -X}, tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", X)
    assert normserve.fit(tmp_path, kind="minmax") == normserve.fit(X, kind="minmax")


@pytest.mark.parametrize(
    ("content", "options", "error", "mentions"),
    [
        (encode_safetensors("F32", [2], bytes(8))[:-1], {}, DecodeError, "truncated"),
        (encode_safetensors("F32", [2**40], bytes(8)), {}, DecodeError, "damaged"),
        (encode_safetensors("F8_E4M3", [2], bytes(2)), {}, InvalidTensor, "F8_E4M3"),
        (encode_safetensors("BOOL", [1], b"\2"), {}, InvalidTensor, "0 or 1"),
        (encode_safetensors("F32", [0, 2**62, 2**62], b""), {}, InvalidTensor, "overflows"),
        (encode_safetensors("U8", [1] * 40, b"\0"), {}, LimitExceeded, "max_rank"),
        (encode_safetensors("U8", [1], b"\0"), {"array": "y"}, InvalidTensor, "only 'x'"),
    ],
    ids=range(7),
)
def test_files_that_are_rejected(content, options, error, mentions):
    with pytest.raises(error, match=mentions):
        normserve.load_tensor(content, **options)


@pytest.mark.parametrize(
    "data",
    [
        X.astype("c16"),
        normserve.Tensor(X, None, X > 1),
        normserve.Tensor.of(X, groups=list("abab")),
    ],
)
def test_what_the_format_cannot_hold(data):
    with pytest.raises(InvalidTensor, match="msgpack"):
        normserve.dumps_tensor(data, format="safetensors")


@pytest.mark.system
def test_the_library_is_imported_only_when_needed():
    code = (
        'import sys, normserve; normserve.loads(\'{"kind": "identity"}\');'
        "normserve.load_tensor(b'[1]'); sys.exit('safetensors' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
