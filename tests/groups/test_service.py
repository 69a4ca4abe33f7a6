"""Groups over /v1 and /v2, in the client, on the command line and in drift."""

import io
import json
import re

import httpx
import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.errors import InvalidGroup
from normserve_client import Client
from tests.drift.test_service import wait_until_sampled
from tests.groups.data import FEATURES, assert_equal, compute_expected, make_shops
from tests.openapi.test_openapi import check_reply
from tests.support import (
    NUMPY_BACKEND_ENV,
    Server,
    assert_problem,
    run_cli,
    run_example,
    scrape_metrics,
    wait_until,
)

FRAME = make_shops()
X, SHOPS, EXPECTED = FRAME[FEATURES].to_numpy(), FRAME["shop"].tolist(), compute_expected(FRAME)
CSV = {"Content-Type": "text/csv"}


@pytest.fixture
def stored_name(client, name):
    client.fit(name, FRAME, kind="standardize", by="shop")
    return name


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    flags = "--max-groups", "2000", "--access-log", "--cache-bytes", "1000"
    with (
        Server(tmp_path_factory.mktemp("groups"), *flags, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        yield server, client


def to_parquet(frame):
    frame.to_parquet(sink := io.BytesIO())
    return sink.getvalue()


@pytest.mark.service
@pytest.mark.parametrize(
    ("write", "read"),
    [
        (
            lambda frame: frame.to_csv(index=False),
            lambda body: pd.read_csv(body, dtype={"shop": str}),
        ),
        (to_parquet, pd.read_parquet),
        (
            lambda frame: frame.to_json(orient="records", double_precision=15),
            lambda body: pd.DataFrame(json.load(body)),
        ),
    ],
    ids=["csv", "parquet", "records"],
)
def test_a_table_is_fitted_and_comes_back_with_its_groups(http, name, write, read):
    description = http.post(f"/{name}/fit?kind=standardize&by=shop", content=write(FRAME))
    check_reply(description, "/{name}/fit", "post")
    assert description.json()["spec"]["groups"] == [
        7,
        "007",
        "=1+1",
        "Zürich, Ost",
        "north",
        "south",
    ]
    reply = http.post(f"/{name}/apply", content=write(FRAME))
    result = read(io.BytesIO(reply.content))
    assert (result["shop"].tolist(), reply.headers["Normalizer-Unseen"]) == (SHOPS, "0")
    assert_equal(result[FEATURES], EXPECTED)


@pytest.mark.service
def test_requests_of_equal_shape_do_not_share_groups(http, stored_name):
    for _ in range(3):
        for row in (SHOPS.index("north"), SHOPS.index("south")):
            data = np.nan_to_num(X[row : row + 1], nan=1).tolist()
            for query, more in (({}, {"groups": [SHOPS[row]]}), ({"group": SHOPS[row]}, {})):
                reply = http.post(f"/{stored_name}/apply", params=query, json={"data": data} | more)
                assert_equal(reply.json()["data"][0][1], EXPECTED[row, 1])


@pytest.mark.service
def test_the_client_sends_groups_in_every_way(client, stored_name):
    assert_equal(client.apply(stored_name, FRAME)[FEATURES], EXPECTED)
    assert_equal(
        pd.DataFrame(client.apply(stored_name, FRAME.to_dict("records")))[FEATURES], EXPECTED
    )
    assert_equal(client.revert(stored_name, EXPECTED, groups=FRAME["shop"]), X)
    row = SHOPS.index("7")
    assert_equal(client.apply(stored_name, X[row], group=7), EXPECTED[row])
    assert_equal(client.load(stored_name).apply(FRAME)[FEATURES], EXPECTED)
    with pytest.raises(InvalidGroup, match="'west'"):
        client.apply(stored_name, X[:1], groups=["west"])


@pytest.mark.service
@pytest.mark.parametrize("kind", ["standardize", "robust", "log1p,minmax"])
def test_new_groups_may_come_in_any_part_or_extension(client, name, kind, tmp_path):
    frame = FRAME.sort_values("shop")
    fit = client.open_fit(name, kind=kind, by="shop")
    frame[:150].to_csv(tmp_path / "first.csv", index=False)
    client.put_part(fit, 2, tmp_path / "first.csv")
    client.put_part(fit, 1, normserve.summarize(frame[150:300], kind=kind, by="shop"))
    client.commit_fit(fit, 2)
    client.apply(name, frame[:1])  # A worker now caches it without the groups' moments.
    client.fit(name, frame[300:], extend=True)
    expected = normserve.fit(frame, kind=kind, by="shop")
    assert_equal(client.apply(name, frame)[FEATURES], expected.apply(frame)[FEATURES].to_numpy())
    summary = normserve.loads(client.blob(name, summary=True)).summary
    assert normserve.from_summary(summary).groups == expected.groups


@pytest.mark.service
def test_arrays_are_fitted_a_group_at_a_time_or_in_many_frames(client, http, name):
    for number, (shop, rows) in enumerate(FRAME.groupby("shop")):
        query = {"kind": "standardize", "group": shop, "extend": bool(number)}
        body = json.dumps(rows[FEATURES].to_numpy().tolist()).replace("NaN", "null")
        http.post(f"/{name}/fit", params=query, content=body).raise_for_status()
    assert_equal(client.apply(name, X, groups=SHOPS), EXPECTED)
    client.fit(name, np.tile(X, (900, 1)), groups=SHOPS * 900, kind="standardize")
    assert_equal(client.apply(name, X, groups=SHOPS), EXPECTED)


@pytest.mark.service
def test_a_fit_that_is_large_enough_to_claim_memory_is_extended(client, name):
    x, groups = np.arange(200_000.0).reshape(-1, 2), np.arange(100_000) // 2
    client.fit(name, x, groups=groups, kind="maxabs")
    client.fit(name, 2 * x[-2:], groups=[49_999, 50_000], extend=True)
    assert client.apply(name, x[-2:], groups=[49_999, 50_000]).tolist() == [[0.5, 0.5]] * 2


@pytest.mark.service
def test_groups_are_paged_and_left_out_of_a_long_description(client, http, name):
    x, groups = np.arange(2400.0)[:, None], np.arange(2400) // 2
    description = client.fit(name, x, groups=groups, kind="minmax")
    assert description["spec"]["group_count"] == 1200
    assert description["spec"].keys().isdisjoint({"groups", "min", "max"})
    check_reply(http.get(f"/{name}"), "/{ref}", "get")
    check_reply(http.get(f"/{name}/groups?limit=2"), "/{ref}/groups", "get")
    listed = client.groups(name)
    assert [item["group"] for item in listed] == [item["row"] for item in listed] == [*range(1200)]
    assert client.groups(name, group=7.0) == listed[7:8]
    assert (listed[7]["spec"]["min"], listed[7]["spec"]["max"]) == ([14], [15])
    assert_problem(http.get(f"/{name}/groups?group=007"), 404, "not_found", "'007'")
    assert_problem(
        http.put(f"/{name}", json=description["spec"]), 422, "invalid_spec", "lacks groups"
    )


@pytest.mark.service
def test_infer_takes_groups_for_all_members_or_for_one(server, client, name):
    members = [{"name": "x", "kind": "standardize"}, {"name": "y", "kind": "maxabs"}]
    price, flat = X[:, 1:], {"datatype": "FP64", "shape": [2, 1], "data": X[:2, 1].tolist()}
    client.fit(name, {"x": price, "y": price}, groups={"x": SHOPS}, kind="multi", members=members)
    inputs = [{"name": member} | flat for member in "xy"]

    def infer(*more, **parameters):
        body = {"inputs": [*inputs, *more], "parameters": parameters}
        return httpx.post(f"{server.url}/v2/models/{name}/infer", json=body)

    groups = {"datatype": "BYTES", "shape": [2], "data": SHOPS[:2]}
    for input_name in ("groups", "x_groups"):
        reply = infer(groups | {"name": input_name}).json()
        assert_equal(reply["outputs"][0]["data"], EXPECTED[:2, 1])
        assert reply["parameters"]["unseen"] == 0
    assert_equal(infer(group=SHOPS[0]).json()["outputs"][0]["data"][0], EXPECTED[0, 1])
    for rejected, expected_text in [
        (infer(), "groups"),
        (infer(groups | {"name": "z_groups"}), "z_groups"),
        (infer(groups | {"name": "groups", "shape": [3]}), "shape [3]"),
        (infer(groups | {"name": "groups"}, group=7), "groups= and group="),
    ]:
        assert expected_text in rejected.json()["error"]


@pytest.mark.service
@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        ("shop,x\n1,1\n,2\n", 422, "null"),
        ("shop,x\n1,1\n1.5,2\n", 422, "1.5"),
        ("store,x\n1,1\n2,2\n", 422, "'shop'"),
        ('{"data": [[1], [2]], "groups": [1]}', 422, "1 groups"),
        ("shop,x\n" + "".join(f"{n},1\n" for n in range(2001)), 413, "--max-groups"),
    ],
    ids=["null", "fraction", "column", "length", "many"],
)
def test_a_invalid_fit_stores_nothing(limited_server, name, body, status, expected_text):
    root = f"{limited_server[0].url}/v1/normalizers/{name}"
    reply = httpx.post(f"{root}/fit?kind=minmax&by=shop", content=body)
    assert (reply.status_code, expected_text in reply.json()["detail"]) == (status, True), (
        reply.text
    )
    assert httpx.get(root).status_code == 404


@pytest.mark.service
def test_every_write_enforces_max_groups(limited_server, name):
    client, x = limited_server[1], np.ones((1500, 1))
    client.fit(name, x, groups=np.arange(1500), kind="minmax")
    many = normserve.fit(np.r_[x, x], groups=np.arange(3000), kind="minmax")
    for attempt in (
        lambda: client.fit(name, x, groups=-np.arange(1500), extend=True),
        lambda: client.fit(name, many.summary),
        lambda: client.register(name, many),
    ):
        with pytest.raises(normserve.errors.LimitExceeded, match="2000 groups"):
            attempt()
    fit = client.open_fit(name, kind="minmax")
    for part, sign in ((1, 1), (2, -1)):
        client.put_part(fit, part, x, groups=sign * np.arange(1500))
    with pytest.raises(normserve.errors.LimitExceeded, match="2000 groups"):
        client.commit_fit(fit, 2)
    assert len(client.versions(name)) == 1


@pytest.mark.service
def test_unseen_groups_are_counted_everywhere_and_named_nowhere(limited_server, name):
    server, client = limited_server
    client.fit(name, FRAME, kind="standardize", by="shop", unseen="pooled")
    before = scrape_metrics(server.url)
    live = FRAME.replace("north", "secret-shop")
    count = int((live["shop"] == "secret-shop").sum())
    assert client.transform(name, live).unseen == count
    assert client.transform(name, X[:2], group="secret-shop").unseen == 2
    after = scrape_metrics(server.url)
    metric, misses = "normserve_unseen_group_rows_total", "normserve_cache_misses_total"
    assert after[metric] - before[metric] == count + 2
    # It is larger than the cache, but is loaded only once.
    assert after[misses] - before[misses] == 1
    report = wait_until(lambda: (result := client.drift(name))["unseen_share"] and result)
    assert report["unseen_share"] == pytest.approx(count / len(live), abs=0.01)
    assert report["status"] == "drift"
    assert "groups that the fit did not see" in report["findings"][-1]
    assert "secret" not in server.log.read_text() + str(after) + str(report)


@pytest.mark.service
@pytest.mark.parametrize("kind", ["minmax", "log1p,standardize"])
def test_drift_ignores_the_mix_of_groups_but_sees_a_shift_within_them(tmp_path, kind):
    fresh = make_shops(12_000, seed=1)
    fresh = fresh[fresh["shop"].isin(["north", "7"])]
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        for name in ("same", "shifted"):
            client.fit(name, make_shops(12_000), kind=kind, by="shop", select=["price"])
        client.apply("same", fresh)
        client.apply("shifted", fresh.assign(price=fresh["price"] + 1))
        assert wait_until_sampled(client, "same", 3000)["status"] == "ok"
        assert wait_until_sampled(client, "shifted", 3000)["status"] == "drift"


@pytest.mark.service
def test_the_command_line(tmp_path):
    FRAME.to_csv(tmp_path / "sales.csv", index=False)
    changed = FRAME[FRAME["shop"] != "south"].replace("007", "new")
    changed.loc[changed["shop"] == "north", "price"] *= 2
    changed.to_csv(tmp_path / "later.csv", index=False)
    for stem in ("sales", "later"):
        shown = run_cli(
            tmp_path,
            "fit",
            f"{stem}.csv",
            "-k",
            "standardize",
            "--by",
            "shop",
            "-o",
            f"{stem}.norm",
        )
    assert re.search(r"groups: +5\n", shown.stdout)
    result = run_cli(tmp_path, "apply", "sales.norm", "sales.csv").stdout
    assert_equal(pd.read_csv(io.StringIO(result))[FEATURES], EXPECTED)
    FRAME[FRAME["shop"] == "007"][FEATURES].to_csv(tmp_path / "one.csv", index=False)
    result = run_cli(tmp_path, "apply", "sales.norm", "one.csv", "--group", "007").stdout
    assert_equal(pd.read_csv(io.StringIO(result)), EXPECTED[FRAME["shop"] == "007"])
    assert "'new'" in run_cli(tmp_path, "apply", "sales.norm", "later.csv", fails=True).stderr
    assert (
        "1 added, 2 removed, 1 changed"
        in run_cli(tmp_path, "diff", "sales.norm", "later.norm").stdout
    )
    [group_diff] = json.loads(
        run_cli(tmp_path, "diff", "sales.norm", "later.norm", "--json").stdout
    )["groups"]
    assert (group_diff["added_groups"], group_diff["removed_groups"]) == (["new"], ["007", "south"])
    assert group_diff["changed_groups"][0]["group"] == "north"
    assert group_diff["changed_groups"][0]["effect"] > 2


@pytest.mark.system
def test_the_forecasting_example(server):
    printed = run_example("forecasting.py", server.url)
    assert "2674 series" in printed
    assert float(re.search(r"within ([0-9.]+)%", printed)[1]) < 10
    assert "'part-9999'" in printed
