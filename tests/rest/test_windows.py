"""Reverting with a context window: over /v1 and /v2, with the client, and with the CLI."""

import io

import httpx
import numpy as np
import pandas as pd
import pytest

import normserve
from normserve import Tensor
from normserve.errors import FeatureMismatch, NotRevertible
from normserve_client import Client
from tests.support import NUMPY_BACKEND_ENV, Server, assert_close, assert_problem, run_cli

pytestmark = pytest.mark.service


RNG = np.random.default_rng(0)
WINDOW, FORECAST = RNG.normal([10, 500], [1, 40], (20, 2)), RNG.normal(size=(6, 2))
SPEC = {"kind": "per_sample", "over": 0, "center": "last"}
EXPECTED = FORECAST * WINDOW.std(0) + WINDOW[-1]
MULTI = {"kind": "multi", "members": [{"name": "load", **SPEC}, {"name": "id", "kind": "identity"}]}


def make_input(name, values):
    return {"name": name, "shape": values.shape, "datatype": "FP64", "data": values.tolist()}


def test_another_replica_reverts_the_forecast(tmp_path):
    with (
        Server(tmp_path, env=NUMPY_BACKEND_ENV) as first,
        Server(tmp_path, env=NUMPY_BACKEND_ENV) as second,
        Client(first.url) as applying,
        Client(second.url) as reverting,
    ):
        applying.register("load", SPEC)
        applied = applying.transform("load", WINDOW)
        # The forecast is that the last six steps come again.
        reverted = reverting.revert(applied.ref, applied.data[-6:], context=WINDOW)
    assert_close(reverted, WINDOW[-6:], 1e-12)


def test_the_client_sends_any_context(client, name):
    client.register(name, SPEC)
    padded = Tensor.of(np.r_[WINDOW, [[0, 0]]], mask=np.arange(42).reshape(21, 2) < 40)
    assert_close(client.revert(name, FORECAST, context=padded), EXPECTED, 1e-12)
    window, forecast = pd.DataFrame(WINDOW, columns=["a", "b"]), pd.DataFrame({"b": FORECAST[:, 1]})
    assert_close(client.revert(name, forecast, context=window), EXPECTED[:, 1:], 1e-12)
    with pytest.raises(NotRevertible, match="context"):
        client.revert(name, FORECAST)
    with pytest.raises(FeatureMismatch, match=r"\(n, 2\)"):
        client.revert(name, FORECAST, context=WINDOW[:, :1])
    client.register(name, MULTI)
    actual = client.revert(name, {"load": FORECAST, "id": [7]}, context={"load": WINDOW})
    assert_close(actual["load"], EXPECTED, 1e-12)


def test_json(client, http, name):
    client.register(name, SPEC)
    body = {"data": FORECAST.tolist(), "context": WINDOW.tolist()}
    reply = http.post(f"/{name}/revert?columns=a,b", json=body).json()
    assert_close(reply["data"], EXPECTED, 1e-12)
    assert "context" not in reply
    assert_problem(http.post(f"/{name}/apply", json=body), 422, "invalid_tensor", "no context")
    for bad in ("text", {"data": [[1, 2]], "context": [[1, 2]]}, [[1], [2, 3]]):
        reply = http.post(f"/{name}/revert", json=body | {"context": bad})
        assert_problem(reply, 422, "invalid_tensor", "In the context")


def test_none_in_a_query_is_the_center_none(http, name):
    http.post(f"/{name}/fit?kind=per_sample&center=none&scale=mean_abs", json=[[1, 3]])
    assert http.post(f"/{name}/apply", json=[[1, 3]]).json()["data"] == [[0.5, 1.5]]


@pytest.mark.parametrize(
    ("spec", "names"), [(SPEC, ("y", "context")), (MULTI, ("load", "load_context"))]
)
def test_infer_takes_the_context_as_a_second_input(server, client, name, spec, names):
    client.register(name, spec)
    inputs = list(map(make_input, names, (FORECAST, WINDOW), strict=True))[::-1]
    body = {"inputs": inputs, "parameters": {"direction": "revert"}}
    [output] = httpx.post(f"{server.url}/v2/models/{name}/infer", json=body).json()["outputs"]
    assert output["name"] == names[0]
    assert_close(output["data"], EXPECTED.ravel(), 1e-12)


def test_the_command_line(tmp_path):
    normserve.save(normserve.from_spec(SPEC), tmp_path / "window.norm")
    pd.DataFrame(WINDOW, columns=["a", "b"]).assign(day="x").to_csv(tmp_path / "x.csv", index=False)
    pd.DataFrame({"b": FORECAST[:, 1]}).to_csv(tmp_path / "y.csv", index=False)
    result = run_cli(tmp_path, "revert", "window.norm", "y.csv", "--context", "x.csv")
    assert_close(pd.read_csv(io.StringIO(result.stdout)), EXPECTED[:, 1:], 1e-12)


def test_the_command_line_takes_records_as_the_context(tmp_path):
    normserve.save(normserve.from_spec(SPEC), tmp_path / "window.norm")
    for name, rows in (("x.json", WINDOW), ("y.json", FORECAST)):
        pd.DataFrame(rows, columns=["a", "b"]).assign(day="x").to_json(
            tmp_path / name, orient="records"
        )
    result = run_cli(
        tmp_path, "revert", "window.norm", "y.json", "--context", "x.json", "--columns", "a,b"
    )
    assert_close(pd.read_json(io.StringIO(result.stdout))[["a", "b"]], EXPECTED, 1e-9)


def test_a_window_down_a_table_spans_the_parts_that_it_is_read_in(tmp_path):
    normserve.save(normserve.from_spec(SPEC), tmp_path / "window.norm")
    x = np.arange(3e5)[:, None] * np.ones(4)
    pd.DataFrame(x, columns=list("abcd")).to_parquet(tmp_path / "x.parquet", row_group_size=50_000)
    run_cli(tmp_path, "apply", "window.norm", "x.parquet", "--output", "y.parquet")
    assert_close(pd.read_parquet(tmp_path / "y.parquet"), (x - x[-1]) / x.std(0), 1e-9)
