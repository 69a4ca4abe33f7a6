import io
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import normserve
from normserve.errors import DecodeError, FeatureMismatch, InvalidData, LimitExceeded
from normserve.io.codecs import CODECS
from tests.support import assert_problem

FRAME = pd.DataFrame(
    {
        "b": [10, 30],
        "name": ["x", None],
        "day": pd.to_datetime(["2024-01-01"] * 2),
        "a": np.float32([1, 3]),
        "id": [2**60 + 1, 2],
    },
    index=["first", "second"],
)
FITTED = normserve.fit(FRAME, kind="standardize", select=["a", "b"])


@pytest.mark.service
@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        pl.from_pandas,
        lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    ],
)
def test_a_frame_comes_back_as_a_frame(convert, client, name):
    frame = convert(FRAME)
    description = client.fit(name, frame, kind="standardize")
    assert (
        description["warnings"]
        == list(normserve.fit(frame, kind="standardize").warnings)
        == [
            "Left out, as they are not numeric features: 'name', 'day'.",
            "Rounded, as they are whole numbers past 2^53. If they are ids, select the other "
            "columns: 'id'.",
        ]
    )
    client.register(name, FITTED)
    expected = convert(FRAME.assign(a=[-1.0, 1.0], b=[-1.0, 1.0]))
    for result in (FITTED.apply(frame), client.apply(name, frame)):
        assert result.equals(expected)
    assert client.revert(name, expected).equals(convert(FRAME.astype({"a": float, "b": float})))
    assert frame.equals(convert(FRAME))


def test_columns_are_matched_by_name_also_for_one_row():
    assert FITTED.apply(FRAME[["b", "a"]].iloc[1] + [10, 0]).tolist() == [1, 2]
    assert FITTED.revert(FRAME[["a"]] * 0)["a"].tolist() == [2, 2]
    with pytest.raises(FeatureMismatch, match="'b'"):
        FITTED.apply(FRAME[["a"]])
    with pytest.raises(FeatureMismatch, match="'name'"):
        FITTED.apply(FRAME, extra="error")
    with pytest.raises(InvalidData, match=r"Row second .*'oops'"):
        FITTED.apply(FRAME.assign(a=[1, "oops"]))


@pytest.mark.service
def test_a_frame_without_names_is_matched_by_position(client, name):
    frame = pd.DataFrame([[1.0, 10.0], [3.0, 30.0]])
    client.register(name, FITTED)
    assert (
        FITTED.apply(frame).to_numpy().tolist()
        == client.apply(name, frame).to_numpy().tolist()
        == [[-1, -1], [1, 1]]
    )


def test_numbered_columns_and_an_index_are_not_mistaken(tmp_path):
    frame = pd.DataFrame([[1.0, 100], [2, 300]])
    assert normserve.fit(frame, kind="minmax").apply(frame[[1, 0]]).to_numpy().tolist() == [
        [0, 0],
        [1, 1],
    ]
    assert normserve.fit(frame, kind="minmax", columns=["a", "b"]).spec["max"] == [2, 300]
    pd.DataFrame({"a": [1.0, 2]}, index=pd.Index([5, 70], name="id")).to_parquet(
        tmp_path / "a.parquet"
    )
    assert normserve.fit(tmp_path, kind="minmax").columns == ("a",)


def test_markers_apply_to_arrays_too():
    assert normserve.fit(np.int16([[1], [-200]]), kind="minmax", na=-200).stats["missing"] == [1]


@pytest.mark.service
def test_the_client_names_the_file_that_differs(client, name, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "b.csv").write_text("x,z\n1,2\n")
    with pytest.raises(FeatureMismatch, match=r"b\.csv.*'y'"):
        client.fit(name, tmp_path, kind="minmax")
    assert client.fit(name, tmp_path, kind="minmax", select=["x"])["version"] == 1


def write_arrow_stream(frame):
    table, sink = pa.Table.from_pandas(frame), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return sink.getvalue()


def write_feather(frame):
    frame.to_feather(sink := io.BytesIO())
    return sink.getvalue()


@pytest.mark.service
@pytest.mark.parametrize(
    ("write", "read"),
    [
        (pd.DataFrame.to_parquet, pd.read_parquet),
        (write_feather, pd.read_feather),
        (write_arrow_stream, lambda stream: pa.ipc.open_stream(stream).read_pandas()),
        (
            lambda frame: frame.to_csv(index=False, sep=";", decimal=",").encode(),
            lambda stream: pd.read_csv(stream, sep=";", decimal=","),
        ),
    ],
)
def test_a_table_is_a_body_and_a_file(write, read, http, name, tmp_path):
    frame = pd.DataFrame(
        {"kind": pd.Categorical(["u;v", "w", "w"]), "x": [0.5, -200, 4.5], "id": [7, 8, 9]}
    )
    content = write(frame)
    (tmp_path / "table").write_bytes(content)
    description = http.post(f"/{name}/fit?kind=minmax&select=x&na=-200", content=content).json()
    assert (
        description["digest"]
        == normserve.fit(tmp_path / "table", kind="minmax", select=["x"], na=-200).digest
    )
    result = read(
        io.BytesIO(http.post(f"/{name}/apply?na=-200", content=content).raise_for_status().content)
    )
    assert result.fillna({"x": 9}).to_dict("list") == {
        "kind": ["u;v", "w", "w"],
        "x": [0, 9, 1],
        "id": [7, 8, 9],
    }
    reply = http.post(
        f"/{name}/revert", content=content, headers={"Accept": "application/json"}
    ).json()
    assert (reply["columns"], reply["data"][0]) == (["x"], [2.5])
    if b"kind;" not in content:
        for length in range(8, len(content) // 3, 37):
            assert http.post(f"/{name}/fit?kind=minmax", content=content[:length]).status_code in (
                400,
                422,
            )


@pytest.mark.service
def test_a_tensor_is_answered_as_a_table(http, name):
    http.put(f"/{name}", json=FITTED.spec)
    assert (
        http.post(f"/{name}/apply", json=[[3, 15]], headers={"Accept": "text/csv"}).text
        == "a,b\n1,-0.5\n"
    )
    assert_problem(http.post(f"/{name}/apply?sep=;", json=[[3, 15]]), 422, "invalid_spec", "'sep'")


def test_arrays_in_files(tmp_path):
    x = np.random.default_rng(0).random((3, 500_000))
    np.save(tmp_path / "a.npy", x)
    np.savez_compressed(tmp_path / "b.npz", features=x[:, :9], labels=x[:, :2])
    assert normserve.fit(tmp_path / "a.npy", kind="minmax", feature_axis=0) == normserve.fit(
        x, kind="minmax", feature_axis=0
    )
    assert normserve.fit(str(tmp_path / "*.npz"), kind="minmax", array="labels") == normserve.fit(
        x[:, :2], kind="minmax"
    )
    members = [{"name": member_name, "kind": "minmax"} for member_name in ("features", "labels")]
    assert normserve.fit(tmp_path / "b.npz", kind="multi", members=members).feature_shape == (11,)
    with pytest.raises(FeatureMismatch, match=r"In '.*b\.npz'"):
        normserve.fit(tmp_path, kind="minmax", array="labels")


def test_a_directory_of_images_of_mixed_sizes(tmp_path):
    rng = np.random.default_rng(0)
    color, gray = rng.integers(0, 256, (5, 7, 3), np.uint8), rng.integers(0, 256, (9, 2), np.uint8)
    (tmp_path / "cats").mkdir()
    Image.fromarray(color).save(tmp_path / "cats/a.PNG")
    Image.fromarray(gray).save(tmp_path / "b.bmp")
    (tmp_path / "labels.csv").write_text("a,b\n1,2\n")
    (tmp_path / "._a.png").write_text("A resource fork.")
    pixels = np.concatenate([color.reshape(-1, 3), np.repeat(gray.reshape(-1, 1), 3, axis=1)])
    for layout in ("HWC", "CHW"):
        np.testing.assert_allclose(
            normserve.fit(tmp_path, kind="image", layout=layout).std, pixels.std(axis=0), rtol=1e-13
        )
    (tmp_path / "c.jpg").write_text("Not an image.")
    with pytest.raises(DecodeError, match=r"c\.jpg"):
        normserve.fit(tmp_path, kind="image")
    Image.fromarray(np.uint16([[300, 60_000]])).save(tmp_path / "depth.png")
    assert normserve.fit(tmp_path / "depth.png", kind="image").stats["max"] == [60_000]


def test_a_parquet_file_never_loses_rows_silently():
    content = pd.DataFrame({"x": [1.0, 2, 3]}).to_parquet(index=False, compression=None)
    # Each offset at which Thrift encodes the number 3, including the row and value counts.
    for offset in (match.start() for match in re.finditer(b"[\x15\x16]\x06", content)):
        with suppress(DecodeError):
            assert (
                len(
                    normserve.load_tensor(
                        content[: offset + 1] + b"\0" + content[offset + 2 :]
                    ).data
                )
                == 3
            )


def write_polars_file(frame):
    frame.write_ipc(file := io.BytesIO(), record_batch_size=10)
    return file.getvalue()


POLARS = pl.DataFrame({"a": np.arange(200.0), "text": ["x", "y", None, "z"] * 50}).with_columns(
    category=pl.col("text").cast(pl.Categorical),
    nested=pl.concat_list(pl.col("text").cast(pl.Enum(["z", "y", "x"]))),
)


@pytest.mark.service
@pytest.mark.parametrize("frame", [POLARS, POLARS.select("a", "text")], ids=["categories", "plain"])
def test_an_arrow_file_from_polars_is_read(frame, http, name):
    content = write_polars_file(frame)
    stream = CODECS["arrow"].create_stream(normserve.Limits())
    parts = [
        part
        for offset in range(0, len(content), 7)
        for part in stream.feed(content[offset : offset + 7])
    ]
    actual = np.concatenate([part.data for part in (*parts, *stream.finish())])
    assert actual.ravel().tolist() == frame["a"].to_list()
    http.put(f"/{name}", json={"kind": "maxabs", "max_abs": [2], "columns": ["a"]})
    headers = {"Content-Type": "application/vnd.apache.arrow.file"}
    reply = http.post(f"/{name}/apply?extra=keep", content=content, headers=headers)
    assert pl.read_ipc(reply.content).rows() == frame.with_columns(pl.col("a") / 2).rows()


def test_batches_that_wait_for_their_dictionaries_are_bounded_and_never_dropped():
    content = write_polars_file(POLARS)
    with pytest.raises(LimitExceeded, match="dictionaries"):
        list(CODECS["arrow"].create_stream(normserve.Limits(max_body_bytes=4000)).feed(content))
    for cut in list(re.finditer(b"\xff{4}.{2}\0\0", content[:-1000], re.DOTALL))[1:4]:
        with pytest.raises(DecodeError):
            normserve.load_tensor(content[: cut.start()])
