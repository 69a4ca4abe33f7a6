"""ND4J arrays, jblas matrices and npy files."""

import io
import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normserve import NormserveError, Tensor, dumps_tensor, load_tensor, save_tensor
from normserve.data.dtypes import DTYPES
from normserve.errors import DecodeError, InvalidLayout, InvalidTensor, Truncated, UnsupportedFormat
from tests.interop.jvm_files import encode_big_endian, encode_ints, encode_nd4j_array, encode_utf
from tests.strategies import generate_values, generators, shapes

MATRIX = [[1, 2, 3], [4, 5, 6]]
BY_COLUMN = np.array([1, 4, 2, 5, 3, 6], np.float64)
EARLY = encode_ints(2, 2, 3, 1, 2)
JBLAS_JAR = Path("/usr/share/java/jblas.jar")


def encode_npy(array, **options):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.asarray(array), **options)
    return stream.getvalue()


FILES = {
    "G0": (
        EARLY
        + encode_utf("float")
        + encode_utf("real")
        + encode_big_endian(BY_COLUMN.astype("f4")),
        "float32",
    ),
    "G0 of doubles": (
        EARLY + encode_utf("double") + encode_utf("real") + encode_big_endian(BY_COLUMN),
        "float64",
    ),
    "G1": (
        EARLY
        + encode_utf("float")
        + encode_utf("real")
        + encode_utf("DIRECT")
        + encode_ints(6)
        + encode_utf("DOUBLE")
        + encode_big_endian(BY_COLUMN),
        "float64",
    ),
    **{
        generation: (encode_nd4j_array(BY_COLUMN, (2, 3), (1, 2), generation), "float32")
        for generation in ("G2", "G3", "G4")
    },
    "writeComplex": (
        encode_ints(2, 2, 3, 2, 4)
        + encode_utf("double")
        + encode_utf("complex")
        + encode_big_endian(BY_COLUMN + 0j),
        "complex128",
    ),
    "jblas": (
        encode_utf("double") + encode_ints(3, 2, 6) + encode_big_endian(BY_COLUMN),
        "float64",
    ),
    "complex jblas": (
        encode_utf("float") + encode_ints(3, 2, 12) + encode_big_endian(BY_COLUMN.astype("c8")),
        "complex64",
    ),
    "npy": (encode_npy(np.asfortranarray(MATRIX, ">i2")), "int16"),
    "npy 3": (encode_npy(np.float16(MATRIX), version=(3, 0)), "float16"),
}


@pytest.mark.parametrize("case", FILES)
def test_every_encoding_is_read_and_its_truncations_are_rejected(case):
    content, dtype = FILES[case]
    data = load_tensor(content).data
    assert (data.tolist(), data.dtype, data.flags.writeable) == (MATRIX, dtype, True)
    for damaged in [*(content[:length] for length in range(len(content))), content + b"\0"]:
        with pytest.raises(DecodeError):
            load_tensor(damaged)


@given(st.sampled_from(list(FILES.values())), st.data())
def test_corrupt_files_raise_only_normserve_errors(file, data):
    damaged = bytearray(file[0])
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(
            st.sampled_from([0, 1, 2, 127, 128, 255])
        )
    with suppress(NormserveError):
        assert load_tensor(damaged).data.nbytes <= 2 * len(damaged)


def test_files_whose_writers_had_their_widths_wrong():
    assert (
        load_tensor(
            encode_utf("float") + encode_ints(3, 2, 6) + encode_big_endian(BY_COLUMN)
        ).data.tolist()
        == MATRIX
    )
    assert (
        load_tensor(
            EARLY + encode_utf("float") + encode_utf("real") + encode_big_endian(BY_COLUMN)
        ).data.tolist()
        == MATRIX
    )
    narrow = (
        EARLY
        + encode_utf("double")
        + encode_utf("real")
        + encode_big_endian(BY_COLUMN.astype("f4"))
    )
    assert load_tensor(narrow, swapped_widths=True).data.tolist() == MATRIX
    with pytest.raises(Truncated, match="swapped_widths"):
        load_tensor(narrow)


@pytest.mark.parametrize(
    ("dtype", "name", "extras"),
    [
        ("float16", "HALF", 4096),
        ("int8", "BYTE", 32768),
        ("int16", "SHORT", 65536),
        ("int32", "INT", 131072),
        ("int64", "LONG", 262144),
        ("bool", "BOOL", 524288),
        ("uint8", "UBYTE", 8421376),
        ("uint16", "UINT16", 8454144),
        ("uint32", "UINT32", 8519680),
        ("uint64", "UINT64", 8650752),
    ],
)
def test_every_dtype_has_its_name_and_flag_bits(dtype, name, extras):
    content = encode_nd4j_array([0, 1], dtype=dtype, name=name, extras=extras)
    assert dumps_tensor(np.array([[0, 1]], dtype), format="nd4j") == content
    assert load_tensor(content).data.dtype == dtype


def test_bfloat16_is_the_upper_half_of_a_float():
    content = encode_nd4j_array([0x3FC0], dtype="u2", name="BFLOAT16", extras=2048)
    assert load_tensor(content).data.tolist() == [[1.5]]
    assert dumps_tensor(load_tensor(content), format="nd4j") == content


def test_scalars_and_empty_arrays():
    assert load_tensor(encode_nd4j_array([7], (), ())).data.shape == ()
    without_data = encode_nd4j_array([], (0, 3), (3, 1), extras=8192 | 8).rpartition(
        encode_utf("MIXED_DATA_TYPES")
    )[0]
    assert load_tensor(without_data).data.shape == (0, 3)


WRITTEN = [{"format": "nd4j", "generation": g} for g in ("G1", "G2", "G4")] + [
    {"format": f} for f in ("jblas", "npy", "json", "msgpack")
]


@given(st.sampled_from(WRITTEN), st.sampled_from(list(DTYPES.values())), shapes(2, 200), generators)
def test_a_round_trip_keeps_every_number(options, dtype, shape, rng):
    shape = shape[:2] if options["format"] == "jblas" else shape
    data = generate_values(rng, shape, dtype).T
    data = data + 1j * data[::-1] if dtype.kind == "c" else data
    reloaded = load_tensor(dumps_tensor(data, **options)).data
    assert reloaded.tolist() == data.tolist()
    if options["format"] == "npy":
        assert np.load(io.BytesIO(dumps_tensor(data, **options))).tolist() == data.tolist()


def test_an_old_float_matrix_cannot_hold_what_a_float_cannot():
    with pytest.raises(DecodeError, match=r"float matrix.*too large"):
        load_tensor(b"\0\5float" + b"\0\0\0\1" * 3 + np.array(1e300, ">f8").tobytes())


def test_a_real_matrix_is_complex_on_request():
    assert (
        load_tensor(FILES["jblas"][0], complex=True).data.tolist()
        == (np.array(MATRIX) + 0j).tolist()
    )


@pytest.mark.parametrize(
    ("content", "error", "mentions"),
    [
        (encode_nd4j_array([1], name="COMPRESSED"), UnsupportedFormat, "compressed"),
        (encode_nd4j_array([1], name="UTF8"), UnsupportedFormat, "UTF8"),
        (encode_nd4j_array([1], extras=2), UnsupportedFormat, "sparse"),
        (encode_nd4j_array([1], extras=16384), DecodeError, "dtype"),
        (encode_nd4j_array([1], generation="G2", extras=3), DecodeError, "offset 3"),
        (encode_nd4j_array([1, 2, 3], (1, 2)), DecodeError, "3 elements"),
        (encode_nd4j_array([1] * 4, (2, 2), (1, 1)), DecodeError, "strides"),
        (encode_nd4j_array([1] * 4, (2, 2), (9, 1)), InvalidLayout, "0 to 10"),
        (encode_utf("LONG_SHAPE") + b"\x7f" * 8 + encode_utf("LONG"), Truncated, r"\b0\b"),
        (encode_utf("double") + encode_ints(2**15, 2**15, 2**30), Truncated, r"\b0\b"),
        (encode_utf("double") + encode_ints(3, 2, 7), DecodeError, r"\b7\b"),
        (encode_utf("double") + encode_ints(-3, 2, 6), DecodeError, "is -3"),
        (encode_npy([None]), InvalidTensor, "unpickled"),
        (encode_npy(["a"]), InvalidTensor, "Unsupported dtype"),
    ],
)
def test_invalid_files_are_rejected(content, error, mentions):
    with pytest.raises(error, match=mentions):
        load_tensor(content)


@pytest.mark.parametrize(
    ("data", "format", "mentions"),
    [
        (np.ones((1, 1, 1)), "jblas", "two axes"),
        ([2**53 + 1], "jblas", "round"),
        (Tensor(np.ones(1), mask=np.ones(1)), "npy", "mask"),
        ({"a": [1]}, "nd4j", "members"),
    ],
)
def test_what_an_encoding_cannot_hold_is_rejected(data, format, mentions):
    with pytest.raises(InvalidTensor, match=mentions):
        dumps_tensor(data, format=format)


@pytest.mark.system
def test_real_files_have_the_values_of_their_manifest(corpus, subtests):
    files = [
        file
        for file in json.loads((corpus / "nd4j/manifest.json").read_text())
        if file["file"].startswith(("arrays", "jblas"))
    ]
    assert len(files) == 27
    for file in files:
        with subtests.test(file["file"]):
            path, decoded = corpus / "nd4j" / file["file"], file["decoded"]
            data = load_tensor(path).data
            expected = np.array(decoded.get("values", decoded.get("rows_values")), object).astype(
                float
            )
            expected = expected.view(complex) if decoded.get("complex") else expected
            np.testing.assert_array_equal(
                data,
                expected.reshape(decoded.get("shape") or (decoded["rows"], decoded["columns"])),
            )
            if file["format"] == "jblas":
                assert dumps_tensor(data, format="jblas") == path.read_bytes()


@pytest.mark.system
def test_jblas_reads_what_we_write(tmp_path):
    if not (JBLAS_JAR.exists() and shutil.which("javac")):
        pytest.skip("needs a JDK and jblas (apt-get install default-jdk-headless jblas)")
    save_tensor(np.float64(MATRIX), tmp_path / "double", format="jblas")
    save_tensor(np.float32(MATRIX), tmp_path / "float", format="jblas")
    save_tensor(np.array(MATRIX) * (1 + 10j), tmp_path / "complex", format="jblas")
    (tmp_path / "Read.java").write_text("""
        import org.jblas.*;
        public class Read { public static void main(String[] arguments) throws Exception {
            DoubleMatrix d = new DoubleMatrix("double");
            ComplexDoubleMatrix c = new ComplexDoubleMatrix("complex");
            System.out.print(d.rows + " " + d.get(0, 2) + " " + new FloatMatrix("float").get(1, 0));
            System.out.print(" " + c.get(0, 1).real() + " " + c.get(0, 1).imag());
            d.transpose().save("back");
        } }""")
    output = subprocess.check_output(
        ["java", "-cp", JBLAS_JAR, "Read.java"], cwd=tmp_path, text=True
    )
    assert output == "2 3.0 4.0 2.0 20.0"
    assert load_tensor(tmp_path / "back").data.T.tolist() == MATRIX
