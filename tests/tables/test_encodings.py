"""The encoding of a file is detected, or the error suggests `encoding=`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve import load_tensor
from normserve.errors import DecodeError
from normserve.io.csv.text_encoding import Utf8Transcoder

ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
MEGABYTES = b"name,x\n" + b"a long and plain remark,1\n" * 400_000


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["a", "é", "€", "°C", "Ã", "größe", "naïve “x”", "~{a~}"])
def test_tiny_files(name, encoding):
    tensor = load_tensor(f"{name}\n1\n".encode(encoding), format="csv")
    assert (tensor.columns, tensor.data.tolist()) == ((name,), [[1]])


@pytest.mark.parametrize("encoding", [name for name in ENCODINGS if name != "cp1252"])
@pytest.mark.parametrize("names", [("имя", "вес"), ("名前", "値"), ("α", "🙂")])  # noqa: RUF001
def test_other_scripts(names, encoding):
    assert load_tensor((",".join(names) + "\n1.5,2\n3,4\n").encode(encoding)).columns == names


@given(st.sampled_from(ENCODINGS), st.integers(0, 70), st.integers(1, 70))
def test_a_stream_may_be_split_anywhere(encoding, ascii_length, size):
    text = "a,b\n" + "1" * ascii_length + ",größe €\n" * 9
    content, stream = text.encode(encoding), Utf8Transcoder(None, 16)
    chunks = [
        stream.feed(content[offset : offset + size], False)
        for offset in range(0, len(content), size)
    ]
    assert b"".join([*chunks, stream.feed(b"", True)]).decode().lstrip("\ufeff") == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_first_accent_comes_after_megabytes(tmp_path, encoding):
    (tmp_path / "late.csv").write_bytes(MEGABYTES + "café,ø\n".encode(encoding))
    normalizer = normserve.fit(tmp_path / "late.csv", kind="minmax", na="ø")
    assert normalizer.stats["count"] == [400_000]


@pytest.mark.parametrize(
    "content",
    [
        "é,x\n".encode() + MEGABYTES[7:200_001] + "é,2\n".encode("cp1252"),
        MEGABYTES[:200_001] + "a,2\n".encode("utf-16-le") * 90_000,
        "a,b\n1,2\n".encode("utf-16")[:-1],
    ],
    ids=["UTF-8, then Windows-1252", "ASCII, then UTF-16", "half a character"],
)
def test_two_encodings_in_one_file_are_rejected(content):
    with pytest.raises(DecodeError, match="encoding="):
        load_tensor(content, format="csv")


def test_a_named_encoding_is_used():
    assert load_tensor("вес\n1\n".encode("cp1251"), encoding="cp1251").columns == ("вес",)
    assert load_tensor("a\n1\n".encode("utf-8-sig"), encoding="utf-8").columns == ("a",)
