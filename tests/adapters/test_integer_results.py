"""`identity` keeps every digit of an integer, and `fill` leaves no null in an integer result."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import normserve
from normserve.errors import InvalidData

LONG_ID = 1234567890123456789
TRAINING_RECORDS = [{"shop": "a", "count": 1, "size": 10}, {"shop": "a", "count": 3, "size": 30}]
# Each builds a container from records, and reads records from one.
CONTAINERS = {
    "records": (list, list),
    "pandas": (
        lambda rows: pa.Table.from_pylist(rows).to_pandas(types_mapper=pd.ArrowDtype),
        lambda frame: pa.Table.from_pandas(frame).to_pylist(),
    ),
    "polars": (pl.from_dicts, pl.DataFrame.to_dicts),
    "arrow": (pa.Table.from_pylist, pa.Table.to_pylist),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_identity_keeps_column_values(frontend, container):
    build, read = CONTAINERS[container]
    rows = [{"id": LONG_ID, "weight": 0.1}, {"id": None, "weight": 2.0}]
    normalizer = frontend.serve(normserve.fit(build(rows), kind="identity"))
    assert read(normalizer.apply(build(rows))) == rows
    assert read(normalizer.revert(build(rows))) == rows


def test_identity_casts_a_frame_on_request():
    frame = pd.DataFrame({"label": [3], "weight": [0.5]})
    result = normserve.from_spec({"kind": "identity"}).apply(frame, dtype="float32")
    assert result.dtypes.tolist() == ["float32", "float32"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"dtype": "uint64"}, [LONG_ID, 0]), ({"clip": [-2, None]}, [LONG_ID, -2])],
)
def test_identity_casts_and_clips_long_integers_exactly(options, expected):
    normalizer = normserve.from_spec({"kind": "identity", **options})
    assert normalizer.apply(np.int64([LONG_ID, -5])).tolist() == expected


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"kind": "fill"}, {"count": 2, "size": 20}),
        ({"kind": "fill", "by": "shop"}, {"count": 2, "size": 20}),
        ({"kind": "fill,standardize"}, {"count": 0, "size": 0}),
        (
            {
                "kind": "per_column",
                "branches": [{"kind": "fill", "columns": ["size"]}],
                "rest": {"kind": "minmax"},
            },
            {"count": None, "size": 20},
        ),
    ],
    ids=["fill", "groups", "chain", "one branch"],
)
def test_a_filled_null_is_a_number_in_an_integer_result(frontend, container, spec, expected):
    build, read = CONTAINERS[container]
    normalizer = frontend.serve(normserve.fit(TRAINING_RECORDS, **spec))
    rows = build([{"shop": "a", "size": None, "count": None}, TRAINING_RECORDS[0]])
    assert read(normalizer.apply(rows, dtype="int32"))[0] == {"shop": "a", **expected}
    assert read(normalizer.revert(rows, dtype="int32"))[0]["size"] is None


@pytest.mark.service
@pytest.mark.parametrize(
    ("spec", "expected_row"),
    [({"kind": "identity"}, f"{LONG_ID},"), ({"kind": "fill", "dtype": "int32"}, "2147483647,20")],
)
def test_a_csv_body_follows_the_same_rules(client, http, name, spec, expected_row):
    client.fit(name, TRAINING_RECORDS, **spec)
    body = f"count,size\n{LONG_ID},\n"
    headers = {"Content-Type": "text/csv"}
    assert (
        http.post(f"/{name}/apply", content=body, headers=headers).text.split()[1] == expected_row
    )


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "spec",
    [
        {"kind": "fill"},
        {"kind": "fill", "by": "shop"},
        {"kind": "clip"},
        {"kind": "fill,clip"},
        {"kind": "identity", "dtype": "int64"},
    ],
)
def test_a_copied_integer_that_float64_would_round_is_rejected(frontend, spec, container):
    build_container, _ = CONTAINERS[container]
    records = [{"shop": "a", "id": LONG_ID + step, "size": 0.5 + step} for step in (0, 1)]
    normalizer = frontend.fit(records, **spec)
    with pytest.raises(InvalidData, match=r"'id'.*2\^53"):
        normalizer.apply(build_container(records))
    normalizer.apply(build_container(records), dtype="float64")


def test_large_floats_and_scaled_integers_are_not_rejected():
    frame = pd.DataFrame({"id": [LONG_ID, 0], "mass": [1e20, np.nan]})
    branches = [{"kind": "minmax", "columns": ["id"]}, {"kind": "fill", "columns": ["mass"]}]
    result = normserve.fit(frame, kind="per_column", branches=branches).apply(frame)
    assert result.to_dict("list") == {"id": [1, 0], "mass": [1e20, 1e20]}


@pytest.mark.service
def test_a_long_integer_in_a_csv_body_is_rejected(http, name):
    body = f"id,size\n{LONG_ID},1\n{LONG_ID + 1},\n"
    http.post(f"/{name}/fit?kind=fill", content=body).raise_for_status()
    problem = http.post(f"/{name}/apply", content=body).json()
    assert problem["code"] == InvalidData.code
    assert "'id'" in problem["detail"]


def test_a_long_integer_in_a_dataset_is_rejected():
    dataset = pd.DataFrame({"id": [LONG_ID, 0], "mass": [1e20, np.nan]}).to_xarray()
    with pytest.raises(InvalidData, match="'id'"):
        normserve.fit(dataset, kind="fill").apply(dataset)
    assert normserve.fit(dataset, kind="identity").apply(dataset)["id"][0] == LONG_ID
