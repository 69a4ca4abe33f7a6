"""Recipes through the service and the command line."""

import httpx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import normserve
from tests.kinds.test_recipe_fits import NAMES, make_skewed_data
from tests.kinds.test_recipes import INPUTS, MODEL, make_nested_chain
from tests.support import MSGPACK, assert_close, assert_problem, pack_tensor, run_cli, wait_until

KIND = "fill,log1p,standardize"


@pytest.mark.service
def test_a_chain_is_fitted_from_a_query_and_extended(http, client, name):
    x = make_skewed_data()
    for part, extend in ((x[:100], False), (x[100:200], True)):
        query = {"kind": KIND, "strategy": "median", "extend": extend}
        body = pack_tensor(part, columns=NAMES)
        reply = http.post(f"/{name}/fit", params=query, content=body, headers=MSGPACK)
        assert reply.status_code == 201, reply.text
    assert client.fit(name, x[200:], extend=True)["quantiles_exact"] is True
    expected = normserve.fit(x, kind=KIND, strategy="median").apply(x)
    assert_close(client.apply(name, x), expected, 1e-12)
    assert_close(client.load(name).apply(x), expected, 1e-12)


@pytest.mark.service
def test_branches_are_fitted_from_a_frame_and_a_refused_fit_stores_nothing(http, client, name):
    frame = pd.DataFrame(make_skewed_data(), columns=NAMES).assign(city="Oslo")
    spec = {"kind": "per_column", "branches": [{"columns": ["c", "b"], "kind": KIND}]}
    rejected = http.post(f"/{name}/fit?kind=log,minmax", json=[[1, 2], [3, 0]])
    assert_problem(rejected, 422, "invalid_data", "In step 1 (log), feature 1")
    assert client.fit(name, [frame[:9], frame[9:]], **spec)["version"] == 1
    pd.testing.assert_frame_equal(
        client.apply(name, frame), normserve.fit(frame, **spec).apply(frame)
    )


HALVED = {"kind": "maxabs", "max_abs": [2]}
PASSTHROUGH = {"kind": "per_column", "branches": [{"columns": ["x"], **HALVED}]}


@pytest.mark.service
@pytest.mark.parametrize(
    "spec",
    [
        PASSTHROUGH | {"columns": ["x", "id"]},
        PASSTHROUGH | {"columns": ["id", "x"], "rest": {"kind": "identity"}},
        PASSTHROUGH | {"branches": [{"columns": [1], **HALVED}]},
    ],
)
def test_an_id_that_no_step_changes_keeps_every_digit(http, client, name, spec):
    normalizer, large_id = normserve.from_spec(spec), 2**60 + 1
    client.register(name, normalizer)
    input_columns, expected = (
        {"id": [large_id, 7], "x": [1.0, 3.0]},
        {"id": [large_id, 7], "x": [0.5, 1.5]},
    )
    for apply in (normalizer.apply, lambda data, **options: client.apply(name, data, **options)):
        for frame in (pd.DataFrame, pl.DataFrame, pa.table):
            assert apply(frame(input_columns)).equals(frame(expected))
        columns = None if normalizer.columns else ["id", "x"]
        assert apply({"id": large_id, "x": None}, columns=columns) == {"id": large_id, "x": None}
    assert normalizer.revert(pd.DataFrame(expected))["id"].tolist() == [large_id, 7]
    csv = {"content": f"id,x\n{large_id},1\n", "headers": {"content-type": "text/csv"}}
    assert http.post(f"/{name}/apply", **csv).text == f"id,x\n{large_id},0.5\n"
    csv["headers"]["accept"] = "application/json"
    assert http.post(f"/{name}/apply", **csv).json()["shape"] == [1, 2]
    if normalizer.columns:
        assert http.post(f"/{name}/apply", json={"id": large_id, "x": 1}).json() == {
            "id": large_id,
            "x": 0.5,
        }
        assert normalizer.apply(pd.DataFrame(input_columns).to_xarray())["id"].values.tolist() == [
            large_id,
            7,
        ]
        for id_frame in (pd.DataFrame({"id": [7]}), pl.DataFrame({"id": [7]})):
            assert normalizer.revert(id_frame).equals(id_frame)
        csv = {"content": f"id\n{large_id}\n", "headers": {"content-type": "text/csv"}}
        assert http.post(f"/{name}/revert", **csv).text == csv["content"]


def test_a_clip_changes_a_column_that_identity_passes():
    clipped = PASSTHROUGH | {"columns": ["id", "x"], "rest": {"kind": "identity"}}
    for spec in (
        clipped | {"clip": [0, 5]},
        clipped | {"rest": {"kind": "identity", "clip": [0, 5]}},
    ):
        assert normserve.from_spec(spec).apply({"id": 7, "x": 1}) == {"id": 5, "x": 0.5}


@pytest.mark.service
def test_a_models_order_over_both_protocols_and_in_drift(server, http, client, name):
    client.register(name, MODEL | {"inputs": INPUTS})
    model = f"{server.url}/v2/models/{name}"
    metadata = httpx.get(model).json()
    [input_metadata], [result] = metadata["inputs"], metadata["outputs"]
    assert (input_metadata["shape"], result["shape"]) == ([-1, 3], [-1, 2])
    tensor = input_metadata | {"shape": [100, 3], "data": [7, 20, 9] * 100}
    [result] = httpx.post(f"{model}/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert result["data"] == [3, -2] * 100

    def get_sampled_features():
        features = {feature["name"]: feature for feature in client.drift(name)["features"]}
        return features["age"]["sample_size"] and features

    assert wait_until(get_sampled_features)["age"]["mean_shift"] == -2
    record = {"debt": None, "id": "007", "age": 50}
    assert http.post(f"/{name}/apply", json=record).json() == {"debt": 4, "id": "007", "age": 1}


@pytest.mark.service
def test_the_deepest_recipe_is_within_the_limits_of_a_body(client, name):
    client.register(name, {"kind": "multi", "members": [{"name": "x"} | make_nested_chain(8)]})
    assert client.load(name).digest == client.describe(name)["digest"]


@pytest.mark.service
def test_the_page_lists_the_steps_of_every_column(server, client, name):
    client.register(name, MODEL | {"inputs": INPUTS})
    page = httpx.get(f"{server.url}/ui/normalizers/{name}").raise_for_status().text
    assert '<span class="tag">fill</span> → <span class="tag">sqrt</span>' in page
    assert "id,age,debt\n" in page


@pytest.mark.service
def test_the_command_line_fits_a_chain_and_shows_its_steps(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n0,\n3,8\n")
    run_cli(tmp_path, "fit", "rows.csv", "--kind", KIND, "--output", "n.norm")
    assert normserve.load(tmp_path / "n.norm").apply({"a": 3, "b": None}) == {"a": 1, "b": 0}
    output = run_cli(tmp_path, "inspect", "n.norm").stdout
    assert "fill > log1p > standardize" in output
    assert "step 1 (fill):    strategy=mean" in output
