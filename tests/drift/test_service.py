import asyncio
import json
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.drift.baseline import build_baseline
from normserve.drift.sampler import MAX_SAMPLED_NAMES, SampleBuffer, Sampler, SampleSource
from normserve.drift.timeline import Timeline
from normserve.stats.sampling import Sample
from normserve_client import Client
from normserve_service.drift import recorder
from normserve_service.store.records import VersionKey
from tests.drift.data import draw_rows, load_table, sample_crops
from tests.drift.servers import ShortRoundServer
from tests.openapi.test_openapi import check_reply
from tests.support import (
    NUMPY_BACKEND_ENV,
    Server,
    assert_problem,
    build_divisor_spec,
    run_cli,
    scrape_metrics,
    wait_until,
)

WINE, NAMES = load_table("wine")


def wait_until_sampled(client, ref, size):
    def get_complete_report():
        drift_report = client.drift(ref)
        return (
            max(item["sample_size"] for item in drift_report["features"]) >= size and drift_report
        )

    return wait_until(get_complete_report)


@pytest.fixture(scope="module")
def dedicated_server(tmp_path_factory):
    """A server with short rounds, which samples only the requests of this module."""
    with (
        ShortRoundServer(tmp_path_factory.mktemp("drift"), env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        yield server, client


@pytest.mark.service
def test_replicas_sum_their_counts_and_deleting_a_version_spares_the_others(tmp_path, location):
    live_rows = draw_rows(WINE, 2000, np.random.default_rng(0))
    live_rows[:, [0, 12]] = live_rows[:, [12, 0]]
    with (
        ShortRoundServer(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as first,
        ShortRoundServer(tmp_path, "--store", location, env=NUMPY_BACKEND_ENV) as second,
        Client(first.url) as first_client,
        Client(second.url) as second_client,
    ):
        for _ in range(2):
            first_client.fit("wine", WINE, kind="standardize", columns=NAMES)
        assert first_client.drift("wine")["status"] == "insufficient_data"
        for number, batch in enumerate(np.split(live_rows, 20)):
            (first_client, second_client)[number % 2].apply("wine@1", batch)
            second_client.revert("wine@1", batch)
        report = wait_until_sampled(first_client, "wine@1", 2000)
        assert (
            report
            == second_client.drift("wine@1")
            == first_client.drift("wine@1", window="7d") | {"window": "1h"}
        )
        assert report["findings"] == ["These look swapped: features 'alcohol', 'proline'."]
        assert {item["sample_size"] for item in report["features"]} == {2000}
        assert first_client.drift("wine@2")["status"] == "insufficient_data"
        assert scrape_metrics(second.url)['normserve_drift_features{name="wine",version="1"}'] == 2

        result = run_cli(tmp_path, "drift", "wine@1", "--url", first.url, fails=1, lines=0)
        assert "wine@1 over 1h: drift\nThese look swapped" in result.stdout
        first_client.apply("wine@1", live_rows)
        first_client.delete("wine@1")
        first_client.apply("wine@2", WINE)
        assert wait_until_sampled(first_client, "wine@2", len(WINE))["status"] == "ok"


@pytest.mark.service
def test_every_apply_route_is_sampled(dedicated_server, name):
    server, client = dedicated_server
    members = [
        {"name": "x", "kind": "minmax", "columns": NAMES},
        {"name": "photo", "kind": "image"},
        {"name": "id", "kind": "identity"},
    ]
    photos = sample_crops(30, np.random.default_rng(0))
    client.fit(name, {"x": WINE, "photo": photos}, kind="multi", members=members)
    plain_rows = WINE[::6]
    client.fit(f"{name}-plain", plain_rows, kind="minmax")
    client.apply(name, {"x": WINE, "photo": photos / 255, "id": [1]})
    client.apply(name, pd.DataFrame(WINE, columns=NAMES).iloc[:, ::-1], member="x")
    report = wait_until_sampled(client, name, 2 * len(WINE))
    assert {(item["member"], item["status"]) for item in report["features"]} == {
        ("x", "ok"),
        ("photo", "drift"),
    }
    assert report["findings"][0].startswith("photo: The input runs from 0 to 1")

    infer_input = {"name": "x", "shape": [1, 13], "datatype": "FP64"}
    with httpx.Client(base_url=server.url) as http:
        for row in plain_rows:  # All but the first of each protocol repeat an earlier request.
            client.apply(f"{name}-plain", row)
            http.post(
                f"/v2/models/{name}-plain/infer",
                json={"inputs": [infer_input | {"data": row.tolist()}]},
            )
        wait_until_sampled(client, f"{name}-plain", 2 * len(plain_rows))
        reply = http.get(f"/v1/normalizers/{name}-plain/drift")
    assert reply.json()["features"][0]["mean_shift"] == pytest.approx(0, abs=1e-9)
    check_reply(reply, "/{ref}/drift", "get")


@pytest.mark.service
def test_members_of_a_multi_too_wide_for_one_write_are_counted_once(tmp_path):
    rows = {f"m{number}": WINE[:, :1] for number in range(70)}
    members = [{"name": name, "kind": "maxabs", "max_abs": [15]} for name in rows]
    with ShortRoundServer(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        client.register("wide", {"kind": "multi", "members": members})
        client.apply("wide", rows)

        def get_sample_sizes():
            sample_sizes = [item["sample_size"] for item in client.drift("wide")["features"]]
            return all(sample_sizes) and sample_sizes

        assert wait_until(get_sample_sizes) == [len(WINE)] * 70


@pytest.mark.service
def test_windows_and_exit_statuses(dedicated_server, name, tmp_path):
    server, client = dedicated_server
    client.fit(name, WINE, kind="robust")

    def run_drift_command(expected, *flags):
        return run_cli(
            tmp_path,
            "drift",
            name,
            "--url",
            server.url,
            *flags,
            fails=expected,
            lines=int(expected == 2),
        )

    run_drift_command(3)
    client.apply(name, WINE)
    wait_until_sampled(client, name, len(WINE))
    assert json.loads(run_drift_command(0, "--json").stdout)["status"] == "ok"
    assert "drift_retention_seconds" in run_drift_command(2, "--window", "8d").stderr
    with closing(sqlite3.connect(server.store)) as database, database:
        database.execute(
            "UPDATE drift_timelines SET start = start - 3 * 3600 WHERE name = ?", [name]
        )
    assert [client.drift(name, window=duration)["status"] for duration in ("1m", "1h", "1d")] == [
        "insufficient_data",
        "insufficient_data",
        "ok",
    ]
    for window in ("0s", "1", "1w", "-1h"):
        assert_problem(
            httpx.get(f"{server.url}/v1/normalizers/{name}/drift?window={window}"),
            422,
            "invalid_input",
            "window",
        )


@pytest.mark.service
def test_counts_survive_an_outage_and_a_shutdown_and_then_expire(tmp_path):
    def execute_sql(sql):
        with closing(sqlite3.connect(tmp_path / "normserve.db", isolation_level=None)) as database:
            return database.execute(sql).fetchall()

    with ShortRoundServer(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        client.register("a", build_divisor_spec(2))
        execute_sql("ALTER TABLE drift_timelines RENAME TO unavailable")
        client.apply("a", np.ones((7, 1)))
        wait_until(lambda: re.search(r'"level": "warning".*drift', server.log.read_text()))
        execute_sql("ALTER TABLE unavailable RENAME TO drift_timelines")
        wait_until_sampled(client, "a", 7)
    execute_sql("UPDATE drift_timelines SET expires = 0, start = 0 WHERE width = 5")
    # This server stops before its first round, so only the flush at shutdown stores these rows.
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        client.apply("a", np.ones((3, 1)))
    assert execute_sql("SELECT COUNT(*) FROM drift_timelines WHERE expires = 0") == [(0,)]
    with (
        Server(tmp_path, "--no-drift", env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        client.apply("a", np.ones((5, 1)))
    with Server(tmp_path, env=NUMPY_BACKEND_ENV) as server, Client(server.url) as client:
        assert client.drift("a")["features"][0]["sample_size"] == 10


@pytest.mark.service
def test_diff(dedicated_server, name, tmp_path):
    server, client = dedicated_server
    before = {"kind": "minmax", "min": [0, 0, 0], "max": [10, 4, 1], "columns": ["a", "b", "gone"]}
    client.register(name, before)
    client.register(name, before | {"max": [2, 10, 1], "columns": ["b", "a", "new"]})
    normserve.save(normserve.from_spec(before), tmp_path / "a.norm")
    flags = ("--url", server.url, "--exit-code")
    diff = json.loads(
        run_cli(
            tmp_path, "diff", f"{name}@1", f"{name}@2", *flags, "--json", fails=1, lines=0
        ).stdout
    )
    assert [item["option"] for item in diff["options"]] == ["columns"]
    assert {item["name"]: item["effect"] for item in diff["features"]} == {
        "gone": None,
        "new": None,
        "b": 1,
    }
    assert "min=0, max=2" in run_cli(tmp_path, "diff", "a.norm", name, "--url", server.url).stdout
    assert run_cli(tmp_path, "diff", "a.norm", f"{name}@1", *flags).stdout == "They are the same.\n"


def test_a_busy_name_is_sampled_throughout_a_round_and_a_large_input_bypasses_the_pause():
    sampler, normalizer = Sampler(enabled=True), normserve.from_spec(build_divisor_spec(2))

    def offer_input(value, rows):
        data = np.full((rows, 1), value)
        if sampler.should_sample("a", data.nbytes):
            sampler.add_sample(VersionKey("a", 1, ""), normalizer, None, normserve.Tensor(data))

    sampler.charge("a", 0.05)
    for _ in range(20_000):
        offer_input(1.0, 100)
    wait_until(lambda: sampler.should_sample("a"))
    offer_input(2.0, 100)
    offer_input(3.0, 2000)
    [buffer] = sampler.drain(1).values()
    assert [sample.values[0, 0] for _, sample in buffer.samples[-3:]] == [1, 2, 3]
    assert len(buffer.samples) < 10_000


def test_many_names_are_all_sampled_unless_the_worker_is_busy():
    sampler, normalizer = Sampler(enabled=True), normserve.from_spec(build_divisor_spec(2))
    row = normserve.Tensor(np.ones((1, 1)))

    def count_samples_in_round(idle):
        for name in list(map(str, range(40))) * 5:
            if sampler.should_sample(name):
                sampler.add_sample(VersionKey(name, 1, ""), normalizer, None, row)
        return sum(len(item.samples) for item in sampler.drain(2, idle).values())

    assert [count_samples_in_round(idle=2) for _ in range(30)] == [200] * 30
    assert 0 < sum([count_samples_in_round(idle=0) for _ in range(60)][30:]) < 30 * 50


def test_hundreds_of_names_share_one_debt_limit():
    sampler, normalizer = Sampler(enabled=True), normserve.from_spec(build_divisor_spec(2))
    row, rounds = normserve.Tensor(np.ones((1, 1))), []
    for _ in range(20):
        for name in filter(sampler.should_sample, map(str, range(500))):
            sampler.add_sample(VersionKey(name, 1, ""), normalizer, None, row)
        rounds.append(len(sampler.drain(2)))
    assert rounds == [500] + [0] * 19
    sampler.drain(200)
    assert all(map(sampler.should_sample, map(str, range(500))))


def test_a_failed_round_refunds_its_estimate(monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(recorder, "aggregate_samples", raise_memory_error)
    sampler, buffer = Sampler(enabled=True), SampleBuffer()
    buffer.seconds = 100
    sampler.merge_buffers({SampleSource(VersionKey("a", 1, ""), "", None, (1,)): buffer}, nbytes=8)
    assert not sampler.should_sample("a")
    registry = SimpleNamespace(get_cached=lambda _: None)
    with pytest.raises(MemoryError):
        asyncio.run(recorder.DriftRecorder(sampler, registry, None, retention_seconds=3600).close())
    assert sampler.should_sample("a")


def test_a_large_write_throttles_its_version_until_the_clock_has_advanced():
    now = 1e9
    version_key, write_times = VersionKey("a", 1, ""), []
    rows = np.random.default_rng(0).normal(size=(200, 300))
    baseline = build_baseline(normserve.fit(rows, kind="standardize"), "")
    timeline = Timeline.from_sample(Sample(rows), None, baseline, len(rows), np.full(200, now))
    table = Mock(**{"get.return_value": None})

    def write_drift(merge):
        merge(table)
        write_times.append(now)

    drift_recorder = recorder.DriftRecorder(
        Sampler(enabled=True),
        None,
        SimpleNamespace(write_drift=write_drift),
        retention_seconds=3600,
        clock=lambda: now,
        round_seconds=0.001,
    )

    async def wait_for_writes(count):
        async with asyncio.timeout(60):
            while len(write_times) < count:
                await asyncio.sleep(0.001)
        await asyncio.sleep(0.1)  # Many more rounds, in which nothing must be written.
        assert len(write_times) == count

    async def run_rounds():
        nonlocal now
        task = asyncio.create_task(drift_recorder.run())
        for aggregates_id in ("first", "second"):
            drift_recorder.receive_aggregates(version_key, aggregates_id, [("", timeline)])
            await wait_for_writes(1)
        now += 240
        await wait_for_writes(2)
        task.cancel()
        await drift_recorder.close()

    asyncio.run(run_rounds())
    assert write_times == [1e9, 1e9 + 240]


def test_the_number_of_sampled_names_is_bounded():
    sampler, normalizer = Sampler(enabled=True), normserve.from_spec(build_divisor_spec(2))
    row = normserve.Tensor(np.ones((1, 1)))

    def count_sampled_names(names):
        for name in names:
            if sampler.should_sample(name):
                sampler.add_sample(VersionKey(name, 1, ""), normalizer, None, row)
        return len(sampler.drain(1e6))

    assert count_sampled_names(map(str, range(3 * MAX_SAMPLED_NAMES))) == MAX_SAMPLED_NAMES
    assert count_sampled_names(["previously skipped"]) == 1
