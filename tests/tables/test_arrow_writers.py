"""Arrow files in the layouts of writers other than pyarrow."""

import io

import pyarrow as pa
import pytest

import normserve
from normserve.errors import Truncated
from normserve.io.codecs import CODECS

TABLE = pa.table({"shop": pa.array(["a", "b", "a"]).dictionary_encode(), "x": [1.0, 2.0, 6.0]})
END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"


def write_file(table):
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def pad_magic(content):
    """Pad the magic to 64 bytes, as DataFusion does."""
    return content[:8] + bytes(56) + content[8:]


def drop_schema_message(content):
    """Leave the schema only in the footer, as Arrow JS does."""
    return content[:8] + content[16 + int.from_bytes(content[12:16], "little") :]


def drop_end_marker(content):
    offset = len(content) - 10 - int.from_bytes(content[-10:-6], "little")
    assert content[offset - 8 : offset] == END_MARKER
    return content[: offset - 8] + content[offset:]


LAYOUTS = {
    "padded magic": pad_magic,
    "schema in the footer": drop_schema_message,
    "no end marker": drop_end_marker,
    "all": lambda content: pad_magic(drop_schema_message(drop_end_marker(content))),
}


@pytest.mark.service
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_at_once_and_in_chunks(http, name, layout):
    content = LAYOUTS[layout](write_file(TABLE))
    stream = CODECS["arrow"].create_stream(normserve.Limits())
    chunks = (content[start : start + 5] for start in range(0, len(content), 5))
    batches = [*(batch for chunk in chunks for batch in stream.feed(chunk)), *stream.finish()]
    assert [batch.data.tolist() for batch in batches] == [[[1], [2]], [[6]]]
    http.post(f"/{name}/fit?kind=maxabs&by=shop", content=content).raise_for_status()
    result = pa.ipc.open_file(http.post(f"/{name}/apply", content=content).content).read_all()
    assert result.to_pydict() == {"shop": ["a", "b", "a"], "x": pytest.approx([1 / 6, 1, 1])}


def test_a_file_without_batches_has_the_columns_of_its_footer():
    content = drop_schema_message(write_file(pa.schema({"x": pa.float64()}).empty_table()))
    assert normserve.load_tensor(content).columns == ("x",)


@pytest.mark.parametrize("convert", [bytes, drop_schema_message])
def test_a_file_that_ends_after_a_batch_is_truncated(convert):
    content = convert(write_file(TABLE))
    with pytest.raises(Truncated):
        normserve.load_tensor(content[: content.rindex(END_MARKER)])


@pytest.mark.system
@pytest.mark.parametrize("file_name", ["datafusion.arrow", "arrow_js.arrow"])
def test_a_file_of_another_writer(corpus, file_name):
    assert normserve.fit(corpus / "inputs" / file_name, kind="standardize").spec["mean"] == [2, 6]
