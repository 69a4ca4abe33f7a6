"""Faults in the report, the policy, the history, the gauge and its rules."""

import re
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import datetime

import httpx
import numpy as np
import pytest

import normserve
from normserve.drift.baseline import build_baseline
from normserve.drift.timeline import Timeline
from normserve.errors import InvalidInput, NotFound
from normserve.stats.sampling import Sample
from normserve_client import Client
from tests.drift.servers import ShortRoundServer
from tests.drift.test_service import wait_until_sampled
from tests.openapi.test_openapi import check_reply
from tests.support import (
    NUMPY_BACKEND_ENV,
    ROOT,
    Server,
    assert_problem,
    run_cli,
    scrape_metrics,
    skip_unless_available,
    wait_until,
)

COLUMNS = ["age", "income", "height"]
RULES = ROOT / "deploy/prometheus"
DEFAULTS = {
    "mean_shift": 0.5,
    "psi": 0.25,
    "out_of_range": 0.1,
    "missing": 0.1,
    "unseen_share": 0.05,
    "ignore": [],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A separate server, since the shared one may have more names in use than get gauges."""
    with ShortRoundServer(tmp_path_factory.mktemp("alerts"), env=NUMPY_BACKEND_ENV) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as session:
        yield session


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=f"{server.url}/v1/normalizers", timeout=60) as session:
        yield session


def make_people(count, seed=1):
    return np.random.default_rng(seed).normal([40, 50_000, 170], [10, 9000, 8], (count, 3))


FITTED = normserve.fit(make_people(5000, seed=0), kind="standardize", columns=COLUMNS)
IN_CENTS, OLDER = make_people(500) * [1, 100, 1], make_people(500) + np.array([8, 0, 0])


def parse_unix_time(text):
    return datetime.fromisoformat(text).timestamp()


def read_gauge(server, kind, name):
    key = f'normserve_drift_{kind}{{name="{name}",version="1"}}'

    def get_metrics_with_key():
        metrics = scrape_metrics(server.url)
        return metrics if key in metrics else None

    return wait_until(get_metrics_with_key)[key]


def store_past_batches(server, name, batches, normalizer=FITTED):
    """Store `batches`, a map from an age in minutes to rows, as aggregates of `name`."""
    with closing(sqlite3.connect(server.store)) as database, database:
        for minutes, rows in batches.items():
            start = (int(time.time()) // 60 - minutes) * 60
            fitted_baseline, times = build_baseline(normalizer, ""), np.full(len(rows), start)
            content = Timeline.from_sample(
                Sample(rows), None, fitted_baseline, len(rows), times
            ).dumps()
            sql = "INSERT INTO drift_timelines VALUES (?, 1, '', 60, ?, ?, ?)"
            database.execute(sql, [name, start, start + 7200, content])


@pytest.mark.service
def test_a_fault_has_the_time_of_its_first_request(server, client, name, tmp_path):
    client.register(name, FITTED)
    report = client.drift(name)
    assert (report["rows_needed"], report["as_of"], report["faults"]) == (100, None, [])
    client.apply(name, make_people(500))
    before = time.time()
    client.apply(name, IN_CENTS)
    after = time.time()
    report = wait_until_sampled(client, name, 1000)
    [fault] = report["faults"]
    assert (fault["cause"], fault["features"], fault["names"]) == ("scaled", [1], ["income"])
    assert before - 0.001 <= parse_unix_time(fault["since"]) <= after
    assert (fault["until"], report["rows_needed"], report["as_of"]) == (None, 0, fault["since"])
    check_reply(httpx.get(f"{server.url}/v1/normalizers/{name}/drift"), "/{ref}/drift", "get")
    command = "drift", name, "--url", server.url, "--faults-only"
    stdout = run_cli(tmp_path, *command, fails=1, lines=0).stdout
    assert re.search(rf"scaled +'income' +{fault['since']} +it lasts", stdout)


@pytest.mark.service
@pytest.mark.parametrize(
    ("batches", "faults", "features"),
    [
        ({3: make_people(500)}, 0, 0),
        ({3: OLDER}, 0, 1),
        ({20: make_people(500), 10: IN_CENTS}, 1, 1),
        ({20: make_people(500), 3: IN_CENTS, 2: make_people(500, seed=2)}, 1, 1),
        ({20: make_people(500), 10: IN_CENTS, 9: make_people(500, seed=2)}, 0, 1),
    ],
    ids=["healthy", "a shift", "lasting", "just ended", "long ended"],
)
def test_the_gauge_counts_only_recent_faults(server, client, name, batches, faults, features):
    client.register(name, FITTED)
    store_past_batches(server, name, batches)
    assert (read_gauge(server, "faults", name), read_gauge(server, "features", name)) == (
        faults,
        features,
    )


@pytest.mark.service
def test_a_corrupt_version_does_not_affect_the_gauges_of_others(tmp_path):
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        for minutes, name in enumerate(["blob", "counts", "intact"]):
            client.register(name, FITTED)
            store_past_batches(server, name, {2 * minutes: IN_CENTS})
        with closing(sqlite3.connect(server.store)) as database, database:
            database.execute("UPDATE versions SET content = x'00' WHERE name = 'blob'")
            database.execute("UPDATE drift_timelines SET content = x'00' WHERE name = 'counts'")
        assert read_gauge(server, "faults", "intact") == 1
        assert (
            sum(key.startswith("normserve_drift_faults") for key in scrape_metrics(server.url)) == 1
        )
    assert re.findall(r"(\w+)@1 .*drift gauges", server.log.read_text()) == ["blob", "counts"]


@pytest.mark.service
def test_faults_only_and_higher_thresholds_accept_a_shift(server, client, name, tmp_path):
    client.register(name, FITTED)
    store_past_batches(server, name, {1: OLDER})
    stdout = run_cli(tmp_path, "drift", name, "--url", server.url, "--faults-only").stdout
    assert "over 1h: drift" in stdout
    client.set_drift_policy(name, mean_shift=2, psi=3)
    assert client.drift(name)["status"] == "ok"


@pytest.mark.service
def test_a_policy_is_shared_by_replicas_and_deleted_with_its_name(tmp_path, location):
    with (
        ShortRoundServer(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as first,
        ShortRoundServer(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as second,
        Client(first.url) as first_client,
        Client(second.url) as second_client,
    ):
        first_client.register("a", FITTED)
        assert second_client.drift_policy("a") == DEFAULTS
        first_client.apply("a", IN_CENTS)
        assert wait_until_sampled(second_client, "a", 500)["faults"]
        assert read_gauge(second, "faults", "a") == 1

        policy = DEFAULTS | {"psi": 0.5, "ignore": ["income"]}
        assert first_client.set_drift_policy("a", psi=0.5, ignore=["income"]) == policy
        assert second_client.drift_policy("a") == policy
        assert (second_client.drift("a")["status"], second_client.drift("a")["faults"]) == (
            "ok",
            [],
        )
        assert [item["faults"] for item in second_client.drift_history("a")["points"]] == [0]
        wait_until(lambda: read_gauge(second, "faults", "a") == 0)
        assert read_gauge(second, "max_mean_shift", "a") < 0.5
        run_cli(tmp_path, "backup", "copy.db", "--store", location)

        first_client.delete_drift_policy("a")
        assert second_client.drift("a")["status"] == "drift"
        first_client.set_drift_policy("a", ignore={1})
        first_client.register("a", {"kind": "identity"})
        first_client.delete("a@1")
        assert second_client.drift_policy("a")["ignore"] == [1]
        first_client.delete("a@2")
        with pytest.raises(NotFound):
            second_client.drift_policy("a")
        first_client.register("a", FITTED)
        assert second_client.drift_policy("a") == DEFAULTS
    with closing(sqlite3.connect(tmp_path / "copy.db")) as backup:
        assert "income" in backup.execute("SELECT policy FROM drift_policies").fetchone()[0]


@pytest.mark.service
@pytest.mark.parametrize(
    ("policy", "expected_text"),
    [
        ({"ignore": ["incme"]}, "'incme'"),
        ({"ignore": ["age", 3]}, "0 to 2"),
        ({"ignore": ["a\0b"]}, r"'a\x00b'"),
        ({"ignore": "age"}, "ignore"),
        ({"ignore": [True]}, "ignore"),
        ({"pis": 1}, "pis"),
        ({"psi": -1}, "psi"),
        ({"psi": "1"}, "psi"),
        ({"psi": 1e301}, "1000000000000,"),
        ({"missing": 10}, "missing"),
    ],
)
def test_an_invalid_policy_changes_nothing(client, http, name, policy, expected_text):
    client.register(name, FITTED)
    before = client.set_drift_policy(name, psi=1)
    assert_problem(
        http.put(f"/{name}/drift-policy", json=policy), 422, "invalid_input", expected_text
    )
    assert client.drift_policy(name) == before


@pytest.mark.service
def test_a_policy_may_name_a_feature_that_only_an_alias_still_has(client, name):
    client.register(name, FITTED)
    client.register(name, {"kind": "maxabs", "max_abs": [1], "columns": ["weight"]})
    with pytest.raises(InvalidInput, match="'age'"):
        client.set_drift_policy(name, ignore=["age", "weight"])
    client.set_alias(name, "prod", 1)
    assert client.set_drift_policy(name, ignore=["age", "weight"])["ignore"] == ["age", "weight"]


@pytest.mark.service
def test_the_history_evaluates_steps_separately(server, client, http, name):
    client.register(name, FITTED)
    assert client.drift_history(name)["points"] == []
    store_past_batches(server, name, {70: OLDER, 40: make_people(500), 20: OLDER, 2: IN_CENTS})
    reply = http.get(f"/{name}/drift/history")
    check_reply(reply, "/{ref}/drift/history", "get")
    points = reply.json()["points"]
    assert [(item["status"], item["faults"]) for item in points] == [
        ("ok", 0),
        ("drift", 0),
        ("drift", 1),
    ]
    assert np.diff([parse_unix_time(item["start"]) for item in points]) == pytest.approx(
        [1200, 1080], abs=60
    )
    shift = (OLDER[:, 0].mean() - FITTED.mean[0]) / FITTED.stats["std"][0]
    assert points[1]["features"][0]["mean_shift"] == pytest.approx(shift)

    long_history = client.drift_history(name, window="2h", step="1d", features=["height", 0])
    assert sum(item["sample_size"] for item in long_history["points"]) == 2000
    assert [item["name"] for item in long_history["points"][0]["features"]] == ["age", "height"]
    for options, expected_text in [
        ({"step": "90s"}, "step .*1m.*90s"),
        ({"step": "soon"}, "step .*'soon'"),
        ({"window": "7d", "step": "1m"}, "7d.*step .*1h.*1m"),
        ({"features": ["weight"]}, "feature .*'weight'"),
    ]:
        with pytest.raises(InvalidInput, match=expected_text):
            client.drift_history(name, **options)


@pytest.mark.service
def test_the_history_of_many_features_is_bounded(server, client, name):
    rows = np.random.default_rng(0).normal(size=(200, 3000))
    wide = normserve.fit(rows, kind="standardize")
    client.register(name, wide)
    rows[:, 2345] += 3
    store_past_batches(server, name, {1: rows}, wide)
    history = client.drift_history(name)
    [point] = history["points"]
    assert (history["step"], len(point["features"])) == ("2m", 16)
    assert [item["index"] for item in point["features"] if item["status"] == "drift"] == [2345]
    with pytest.raises(InvalidInput, match=r"step .*2m.*1m"):
        client.drift_history(name, step="1m")


@pytest.mark.system
def test_promtool_accepts_the_rules_and_they_use_real_gauges(server):
    skip_unless_available(shutil.which("promtool"), "Prometheus's promtool")
    for command in ("check rules normserve.rules.yml", "test rules normserve.rules.test.yml"):
        completed = subprocess.run(["promtool", *command.split()], cwd=RULES, capture_output=True)
        assert completed.returncode == 0, completed.stdout + completed.stderr
    rules = (RULES / "normserve.rules.yml").read_text()
    served = re.findall(r"# TYPE (\w+) gauge", httpx.get(f"{server.url}/metrics").text)
    assert set(re.findall(r"normserve_\w+", rules)) <= set(served)


@pytest.mark.service
def test_no_team_or_name_displaces_the_gauges_of_another(tmp_path):
    def scrape_as(key):
        return scrape_metrics(server.url, headers={"Authorization": f"Bearer {key}"})

    def list_gauges():
        return [key for key in scrape_as("admin") if key.startswith("normserve_drift_faults{")]

    (tmp_path / "access.toml").write_text('[keys.b]\nkey = "b"\nscope = "read"\nnames = ["b-*"]')
    env = NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "admin"}
    with (
        Server(tmp_path, "--access-file", "access.toml", env=env) as server,
        Client(server.url, key="admin") as client,
    ):
        for name in ("a-quiet", "b-quiet"):
            client.register(name, FITTED)
            store_past_batches(server, name, {10: OLDER})
        client.register("a-busy", FITTED)
        store_past_batches(server, "a-busy", {1: OLDER})
        with closing(sqlite3.connect(server.store)) as database, database:
            for table, columns in (
                ("versions", "kind, digest, checksum, created_at, content"),
                ("drift_timelines", "member, width, start, expires, content"),
            ):
                database.executemany(
                    f"INSERT INTO {table} SELECT name, ?, {columns} FROM {table}"
                    " WHERE name = 'a-busy' AND version = 1",
                    [[version] for version in range(2, 102)],
                )
        wait_until(lambda: len(list_gauges()) == 101)
        assert sum("-quiet" in gauge_name for gauge_name in list_gauges()) == 2
        assert scrape_as("admin")["normserve_drift_omitted_versions"] == 2
        assert scrape_as("b")["normserve_drift_omitted_versions"] == 0
