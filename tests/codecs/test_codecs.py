import json
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve import Limits, NormserveError, Tensor
from normserve.data.tensor import list_tensors
from normserve.errors import DecodeError, LimitExceeded, Truncated
from normserve.io.codecs import JSON, MSGPACK, detect_codec, json_text
from normserve.io.codecs.msgpack_reader import MsgpackReader
from normserve.utils.cache import BoundedCache
from tests.strategies import dtypes, generate_values, generators, shapes
from tests.support import assert_same_bits, pack_tensor, to_tensor_map

LIMITS = Limits()
leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text(max_size=40)
    | st.binary(max_size=300)
)
documents = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=20) | st.dictionaries(st.text(max_size=4), inner, max_size=20)
    ),
    max_leaves=30,
)


@pytest.mark.system
@given(documents)
def test_the_reader_agrees_with_the_msgpack_package(document):
    packed = msgpack.packb(document)
    assert msgpack.packb(MsgpackReader(packed, LIMITS).read_all()) == packed
    with pytest.raises(Truncated) as caught:
        MsgpackReader(packed[:-1], LIMITS).read_all()
    assert caught.value.needed == len(packed)


def test_the_reader_accepts_32_bit_lengths():
    document = ["x" * 70_000, b"y" * 70_000, [0] * 70_000, {str(n): n for n in range(70_000)}, 1.5]
    assert (
        MsgpackReader(msgpack.packb(document, use_single_float=True), LIMITS).read_all() == document
    )


def test_the_reader_bounds_the_total_item_count():
    with pytest.raises(LimitExceeded, match="max_features"):
        MsgpackReader(msgpack.packb([[{}] * 30] * 30), Limits(max_features=10)).read()


@pytest.mark.parametrize("codec", [MSGPACK, JSON], ids=["msgpack", "json"])
@given(shape=shapes(max_size=60), dtype=dtypes, rng=generators)
def test_a_tensor_round_trips_through_every_codec(codec, shape, dtype, rng):
    data = generate_values(rng, shape, dtype, special=(np.nan, np.inf, -np.inf, -0.0)).T
    tensor = Tensor(data, ("ä", 'b"'), rng.random(data.shape) < 0.5)
    body = b"".join(codec.encode(tensor))
    decoded, _ = detect_codec(body).decode(body, LIMITS)
    assert_same_bits(decoded.data.astype(dtype), data)
    assert (decoded.data.dtype.name, decoded.columns, decoded.mask.tolist()) == (
        dtype.name,
        tensor.columns,
        tensor.mask.tolist(),
    )


@pytest.mark.parametrize(
    "body", [pack_tensor(np.arange(1e4)), bytearray(pack_tensor(np.arange(100.0)))], ids=len
)
def test_decoding_copies_only_short_bytes(body):
    assert np.shares_memory(MSGPACK.decode(body, LIMITS)[0].data, np.frombuffer(body, np.uint8))


@given(st.lists(st.integers(1, 200), min_size=1))
def test_frames_are_decoded_for_any_chunk_boundaries(lengths):
    batches = [np.full((rows, 2), rows, np.int16) for rows in (1, 0, 40, 3)]
    body, stream, actual = (
        b"".join(map(pack_tensor, batches)),
        MSGPACK.create_stream(Limits(max_body_bytes=200)),
        [],
    )
    for length in lengths:
        actual += stream.feed(body[:length])
        body = body[length:]
    actual += [*stream.feed(body), *stream.finish()]
    assert [tensor.data.tolist() for tensor in actual] == [batch.tolist() for batch in batches]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_is_read_in_every_unicode_encoding(encoding):
    body = '\r\n {"columns": ["größe"],\r\n "data": [[1.5]]}\r\n'.encode(encoding)
    tensor, _ = detect_codec(body).decode(body, LIMITS)
    assert (tensor.columns, tensor.data.tolist()) == (("größe",), [[1.5]])


def test_brackets_in_json_text_are_not_nesting():
    body = json.dumps({"columns": ['\\"' + "[" * 99], "data": [[1]]}).encode()
    assert JSON.decode(body, LIMITS)[0].data.tolist() == [[1]]


hostile = documents | st.lists(st.sampled_from([0, 1, 2, 3, -1, 2**31, 2**62]), max_size=4)


@given(
    st.dictionaries(
        st.sampled_from(["dtype", "shape", "data", "columns", "mask", "view", "nd", "kind"]),
        hostile,
        max_size=2,
    ),
    st.dictionaries(st.sampled_from(["strides", "spread", "offset"]), hostile),
)
def test_any_tensor_map_decodes_or_raises_normserve_error(changes, view):
    body = msgpack.packb(to_tensor_map(np.ones((2, 3)), view=view or None) | changes)
    with suppress(NormserveError):
        tensor, _ = MSGPACK.decode(body, LIMITS)
        assert (
            normserve.from_spec({"kind": "maxabs", "max_abs": [1, 1, 1]}).apply(tensor).shape
            == tensor.data.shape
        )


def test_the_cache_drops_its_oldest_entries():
    cache = BoundedCache(10)
    for key, weight in (("a", 4), ("b", 4), ("a", 4), ("c", 4)):
        cache.put(key, key, weight)
    assert [cache.get(key) for key in "abc"] == ["a", None, "c"]
    cache.put("huge", "huge", 99)
    assert (cache.get("huge"), cache.get("c"), cache.nbytes) == ("huge", None, 99)


def get_result_or_error_type(read, body):
    try:
        return read(body)
    except NormserveError as error:
        return type(error)


def describe_tensors(batch):
    return [
        (tensor.data.dtype, tensor.data.shape, tensor.data.tobytes())
        for tensor in list_tensors(batch[0])
    ]


@pytest.mark.parametrize(
    "body",
    [
        pack_tensor(np.float32([[1, 2]]), columns=["a", "b"], mask=[1, 0]),
        b"\x84\xa5dtype\xa2u1\xa5shape\x91\x01\xa4data\xc4\x01a\xa4data\xc4\x01b",
        b"\x83\xa5dtype\xa2u1\xa5shape\x91\x01\xc4\x04data\xc4\x01a",
        b"\x92\x01\xd6\xff\0\0\0\0",
        b"\x92\x01\xc7\0\x05",
        b"\x81\x01\x02",
        msgpack.packb(list(range(2000))),
    ],
    ids=range(7),
)
def test_the_package_and_the_reader_agree_on_msgpack(body):
    """Short bytes go to the package, and any other buffer to the reader."""
    for variant in (body, body[:-1], body + b"\0"):
        results = [
            get_result_or_error_type(
                lambda buffer: describe_tensors(MSGPACK.decode(buffer, LIMITS)), buffer
            )
            for buffer in (variant, bytearray(variant))
        ]
        assert results[0] == results[1]


@pytest.mark.parametrize(
    "body",
    [
        b"[[1, 2.5e-3], [-0.0, 9007199254740993]]",
        b"[1, [2]]",
        b"[[1], [2, 3]]",
        b"[true]",
        b"[1e400]",
        b"[NaN, null]",
        b"[[]]",
        b"[" + b"9" * 400 + b"]",
        b'{"data": [1], "data": [2]}',
        b'{"data": [1], "columns": ["a:b"]}',
        b'{"data": [1], "data": [2], "columns": ["\\u003a"]}',
        b'{"tensors": {"a": [1], "\\u0061": [2]}}',
    ],
)
def test_msgspec_and_the_standard_library_agree_on_json(body, monkeypatch):
    def read(body):
        batch = JSON.decode(body, LIMITS)
        return describe_tensors(batch), json.loads(b"".join(JSON.encode(batch[0])))

    msgspec_result = get_result_or_error_type(read, body)
    monkeypatch.setattr(json_text, "msgspec_json", None)
    monkeypatch.setattr(json_text, "_ROWS_DECODER", None)
    assert get_result_or_error_type(read, body) == msgspec_result


@pytest.mark.parametrize(
    "markers", [{}, {b"nd": True, b"kind": b""}, {"__ndarray__": True}], ids=len
)
def test_the_data_of_every_tensor_is_aligned(markers):
    key = b"type" if b"nd" in markers else "dtype"
    _, reply_codec = MSGPACK.decode(
        msgpack.packb(markers | {key: "u1", "shape": [], "data": b"a"}), LIMITS
    )
    for length in range(1, 17):
        first = Tensor(np.arange(length, dtype="u1"), mask=np.ones(length, bool))
        batch = {"x" * length: first, "y": Tensor(np.arange(2.0), ("a", "b" * length))}
        body = np.frombuffer(b"".join(reply_codec.encode(batch)), np.uint8).copy()
        for name, tensor in MSGPACK.decode(body.data, LIMITS)[0].items():
            assert (tensor.data.ctypes.data - body.ctypes.data) % 8 == 0
            assert tensor.data.tolist() == batch[name].data.tolist()


def test_json_lines_that_are_declared_as_json_are_named():
    with pytest.raises(DecodeError, match="JSON Lines"):
        normserve.load_tensor(b'{"a": 1}\r\n{"a": 2}\r\n', format="json")


@pytest.mark.parametrize("padding", range(1, 9))
def test_a_tensor_costs_one_copy_however_its_map_is_padded(padding):
    tensor = Tensor.of(np.ones((20_000, 1)), columns=["x" * padding])
    for batch in (tensor, {"member": tensor}):
        body = b"".join(MSGPACK.encode(batch))
        assert MSGPACK.estimate_decoding_cost(body) == len(body)
        [read] = list_tensors(MSGPACK.decode(body, LIMITS)[0])
        assert np.shares_memory(read.data, np.frombuffer(body, np.uint8))


@pytest.mark.parametrize(
    "body",
    [
        msgpack.packb([1.5] * 9),
        msgpack.packb({f"field{number}": 1.5 for number in range(16)}),
        msgpack.packb({"instances": [[1.5]]}),
        b"\xdf\0\0\0\1" + msgpack.packb({"instances": [[1.5]]})[1:],
    ],
)
def test_lists_and_records_cost_more_than_a_copy(body):
    assert MSGPACK.estimate_decoding_cost(body) > len(body)
