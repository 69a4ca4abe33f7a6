"""`load(ref, watch=True)`, against a real server."""

import asyncio
import base64
import copy
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
import zlib
from dataclasses import replace

import dask.array
import httpx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import normserve
from normserve.drift import backlog
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import build_baseline
from normserve.drift.sampler import Sampler
from normserve.drift.timeline import Timeline
from normserve.stats.sampling import Sample
from normserve_client import AsyncClient, Client
from tests.client.proxy import run_faulty_proxy
from tests.drift.data import sample_crops
from tests.drift.test_alerts import COLUMNS, FITTED, make_people, parse_unix_time
from tests.drift.test_service import wait_until_sampled
from tests.support import NUMPY_BACKEND_ENV, Server, assert_problem, assert_same_bits, wait_until

ROWS = make_people(200)
FRAME = pd.DataFrame(ROWS, columns=COLUMNS)
SHOPS = np.repeat(["a", "b"], 100)
BY_SHOP = normserve.fit(FRAME.assign(shop=SHOPS), kind="standardize", by=["shop"], unseen="pooled")
LONE_MEMBER = normserve.fit({"x": ROWS}, kind="multi", members=[{"name": "x", "kind": "minmax"}])
MEMBERS = [{"name": "x", "kind": "minmax"}, {"name": "id", "kind": "identity"}]
MULTI = normserve.fit({"x": ROWS}, kind="multi", members=MEMBERS)


def apply_rows_slowly(apply, rows):
    """Call `apply` on each of `rows`, with pauses long enough that every row is sampled."""
    for row in rows:
        apply(row)
        time.sleep(0.0005)


def apply_in_place(normalizer):
    rows = ROWS.copy()
    normalizer.apply(rows, out=rows)
    normalizer.revert(rows)


def apply_masked(normalizer):
    padded = np.stack([ROWS, 0 * ROWS], axis=1)
    normalizer.apply(padded, mask=np.tile([1, 0], (200, 1)))


APPLY_VARIANTS = {
    "array": (FITTED, lambda n: n.apply(ROWS)),
    "list": (FITTED, lambda n: n.apply(ROWS.tolist())),
    "in place": (FITTED, apply_in_place),
    "masked": (FITTED, apply_masked),
    "rows": (FITTED, lambda n: apply_rows_slowly(n.apply, np.asfortranarray(ROWS))),
    "batches of a row": (FITTED, lambda n: apply_rows_slowly(n.apply, ROWS[:, None].astype(">f8"))),
    "named": (FITTED, lambda n: n.apply(ROWS[:, ::-1], columns=COLUMNS[::-1])),
    "records": (FITTED, lambda n: n.apply(FRAME.to_dict("records"))),
    "each record": (
        FITTED,
        lambda n: apply_rows_slowly(n.apply, FRAME.iloc[:, ::-1].to_dict("records")),
    ),
    "pandas": (FITTED, lambda n: n.apply(FRAME.iloc[:, ::-1].assign(id="x"))),
    "polars": (FITTED, lambda n: n.apply(pl.from_pandas(FRAME))),
    "xarray": (FITTED, lambda n: n.apply(xr.DataArray(ROWS, dims=["row", "feature"]))),
    "dask": (FITTED, lambda n: n.apply(dask.array.from_array(ROWS, chunks=50)).compute()),
    "multi": (MULTI, lambda n: n.apply({"x": ROWS, "id": [1]})),
    "member": (MULTI, lambda n: apply_rows_slowly(n.member("x").apply, ROWS)),
    "lone member": (LONE_MEMBER, lambda n: n.apply(ROWS)),
    "copy": (FITTED, lambda n: copy.deepcopy(n).apply(ROWS)),
}


@pytest.mark.service
def test_every_way_of_applying_is_counted_as_the_server_counts_it(server, client, name):
    with Client(server.url) as watching_client:
        for number, (normalizer, apply) in enumerate(APPLY_VARIANTS.values()):
            watching_client.register(f"{name}-{number}", normalizer)
            apply(watching_client.load(f"{name}-{number}", watch=True))
    for number, (variant, (normalizer, _)) in enumerate(APPLY_VARIANTS.items()):
        features = wait_until_sampled(client, f"{name}-{number}", 200)["features"]
        stats = normalizer.member(*list(normalizer.named_members or ())[:1]).stats
        shifts = (ROWS.mean(axis=0) - stats["mean"]) / stats["std"]
        assert [feature["sample_size"] for feature in features] == [200] * 3, variant
        assert [feature["mean_shift"] for feature in features] == pytest.approx(shifts, abs=1e-9), (
            variant
        )


@pytest.mark.service
def test_groups_and_images(client, name):
    rows = FRAME.assign(shop=SHOPS)
    rows.loc[:49, "shop"] = "new"
    photos = sample_crops(30, np.random.default_rng(0))
    client.register(name, BY_SHOP)
    client.fit(f"{name}-photos", photos, kind="image")
    by_shop, pixels = (client.load(item, watch=True) for item in (name, f"{name}-photos"))
    by_shop.apply(rows)
    apply_rows_slowly(by_shop.apply, rows.to_dict("records"))
    pixels.apply(photos[0] / 255)
    by_shop.close()
    pixels.close()
    report = wait_until_sampled(client, name, 400)
    shifts = BY_SHOP.apply(rows)[COLUMNS].mean()
    assert report["unseen_share"] == pytest.approx(0.25)
    assert [item["mean_shift"] for item in report["features"]] == pytest.approx(shifts, abs=1e-3)
    [fault] = wait_until_sampled(client, f"{name}-photos", 1)["faults"]
    assert fault["cause"] == "pixel_scale"


@pytest.mark.service
@pytest.mark.parametrize("fitted", [FITTED, BY_SHOP, MULTI], ids=["plain", "groups", "multi"])
def test_a_watched_normalizer_equals_the_plain_one(client, name, fitted):
    client.register(name, fitted)
    plain, watched = client.load(name), client.load(name, watch=True)
    assert (type(watched), watched, repr(watched)) == (type(plain), plain, repr(plain))
    assert normserve.dumps(watched) == normserve.dumps(plain)
    options = {"group": "a"} if fitted.groups else {"member": "x"} if fitted is MULTI else {}
    for normalizer in (watched, pickle.loads(pickle.dumps(watched))):
        assert_same_bits(normalizer.apply(ROWS, **options), plain.apply(ROWS, **options))
    watched.close()
    assert_same_bits(watched.apply(ROWS, **options), plain.apply(ROWS, **options))


@pytest.mark.service
def test_a_fault_in_a_tight_loop_is_sent_unasked_and_on_the_servers_clock(
    server, client, name, monkeypatch
):
    client.register(name, FITTED)
    now, bodies = time.time, []
    hooks = {"request": [lambda request: bodies.append(request.content)]}
    rows = make_people(6000)
    rows[4000:, 1] *= 100
    with Client(server.url, event_hooks=hooks) as watching_client:
        watched, before = watching_client.load(name, watch=True), now()
        monkeypatch.setattr(time, "time", lambda: now() - 86400)
        for row in rows:
            watched.apply(row)
        [fault] = wait_until(lambda: client.drift(name)["faults"])
    assert (fault["cause"], fault["names"]) == ("scaled", ["income"])
    assert before <= parse_unix_time(fault["since"]) <= now()
    parts = [part for body in bodies if body for part in json.loads(body)["parts"]]
    sent = b"".join(zlib.decompress(base64.b64decode(part["content"])[8:]) for part in parts)
    # Only the extremes of each time segment are actual input values.
    assert sum(value.tobytes() in sent for value in rows[:, 0]) <= 12 * len(parts)


@pytest.mark.service
@pytest.mark.parametrize("has_transport", [False, True])
def test_the_asyncio_client_and_its_follower(server, client, name, has_transport):
    client.register(name, FITTED)

    async def main():
        options = {"transport": httpx.AsyncHTTPTransport()} if has_transport else {}
        async with AsyncClient(server.url, **options) as watching_client:
            (await watching_client.load(name, watch=True)).apply(ROWS)
            follower = await watching_client.load(name, watch=True, follow=60)
            follower.apply(ROWS)
            await watching_client.register(name, LONE_MEMBER)
            await follower.refresh()
            follower.apply(ROWS[:50])

    asyncio.run(main())
    sizes = {f"{name}@1": 400, f"{name}@2": 50}
    for ref, size in sizes.items():
        assert wait_until_sampled(client, ref, size)["features"][0]["sample_size"] == size


def apply_rows(normalizer):
    normalizer.apply(ROWS)
    return sum(thread.name.startswith("normserve watch") for thread in threading.enumerate())


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_and_pickled_copies_send_their_inputs_once(server, client, name):
    client.register(name, FITTED)
    context = multiprocessing.get_context("fork")
    with Client(server.url) as watching_client:
        follower = watching_client.load(name, watch=True, follow=60)
        follower.apply(ROWS)
        (child := context.Process(target=follower.apply, args=[ROWS])).start()
        child.join()
        with context.Pool(1) as pool:
            assert pool.map(apply_rows, [follower.current.normalizer] * 3, 1) == [1, 1, 1]
            pool.close()
            pool.join()
        program = "import pickle, sys; one, rows = pickle.load(sys.stdin.buffer); one.apply(rows)"
        completed = subprocess.run(
            [sys.executable, "-W", "error", "-c", program],
            input=pickle.dumps((follower.current.normalizer, ROWS)),
            capture_output=True,
        )
        assert (completed.returncode, completed.stderr) == (0, b"")
    assert wait_until_sampled(client, name, 1200)["features"][0]["sample_size"] == 1200


@pytest.mark.service
def test_aggregates_outlast_an_outage_and_count_once(server, client, name, caplog):
    client.register(name, FITTED)
    faults = []
    with run_faulty_proxy(server.url, faults) as url, Client(url, retries=0) as watching_client:
        watched = watching_client.load(name, watch=True)
        faults.append("lose the reply")
        watched.apply(ROWS)
        wait_until(lambda: "were not sent" in caplog.text)
        watched.apply(ROWS[:50])
    assert wait_until_sampled(client, name, 250)["features"][0]["sample_size"] == 250


def test_a_backlog_drops_its_oldest(monkeypatch):
    timeline = Timeline.from_aggregate(0, InputAggregate.from_share(1, 2))
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 3 * timeline.nbytes)
    queue = backlog.Backlog()
    queue.add((("a", slot), timeline) for slot in (5, 1, 2, 3, 4))
    assert queue.list_keys() == [("a", 3), ("a", 4), ("a", 5)]


@pytest.mark.service
def test_no_failure_reaches_apply(client, name, monkeypatch, caplog):
    client.register(name, FITTED)
    watched = client.load(name, watch=True)
    watched.apply(ROWS)
    client.delete(name, all=True)
    monkeypatch.setattr(Sampler, "add_sample", None)
    for _ in range(2):
        assert_same_bits(watched.apply(ROWS), FITTED.apply(ROWS))
    watched.close()
    sampling, sending = (record.getMessage() for record in caplog.records)
    assert "could not be sampled" in sampling
    assert f"'{name}'" in sending


@pytest.mark.service
def test_outliving_the_client_gives_one_warning(server, client, name, caplog):
    client.register(name, FITTED)
    with Client(server.url) as watching_client:
        left_open, closed = (
            watching_client.load(name, watch=True),
            watching_client.load(name, watch=True),
        )
        closed.close()
    for normalizer in (closed, left_open, left_open):
        assert_same_bits(normalizer.apply(ROWS), FITTED.apply(ROWS))
    assert caplog.messages == [f"{name}@1 is no longer watched, as its client has been closed."]


@pytest.mark.service
def test_keys_and_no_drift(tmp_path, caplog):
    keys = '[keys.ci]\nkey = "w"\nscope = "write"\n[keys.a]\nkey = "r"\nscope = "read"\n'
    (tmp_path / "access.toml").write_text(f'{keys}names = ["a"]')
    flags = "--access-file", "access.toml"
    with (
        Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV) as server,
        Server(tmp_path, *flags, "--no-drift", env=NUMPY_BACKEND_ENV) as no_drift_server,
        Client(server.url, key="w") as writer,
    ):
        for name in "ab":
            writer.register(name, FITTED)
        for url in (no_drift_server.url, server.url):
            with Client(url, key="r") as reader:
                reader.load("a", watch=True).apply(ROWS)
        assert "--no-drift" in caplog.text
        assert wait_until_sampled(writer, "a", 200)["features"][0]["sample_size"] == 200
        url = f"{server.url}/v1/normalizers/b/drift/aggregates"
        reply = httpx.post(url, json=build_payload(), headers={"Authorization": "Bearer r"})
        assert_problem(reply, 403, "forbidden")


def build_timeline(rows=ROWS, fitted=FITTED):
    return Timeline.from_sample(
        Sample(rows), None, build_baseline(fitted, ""), len(rows), np.zeros(len(rows))
    )


def build_payload(content=None, copies=1, part=None, **overrides):
    content = base64.b64encode(content or build_timeline().dumps()).decode()
    parts = [{"content": content} | (part or {})] * copies
    return {"id": "1", "digest": FITTED.digest, "clock": 0, "parts": parts} | overrides


def dump_modified_timeline(**fields):
    return Timeline.from_aggregate(0, replace(build_timeline().total, **fields)).dumps()


INVALID_PAYLOADS = {
    "another version": (build_payload(digest="0" * 64), 409, "Load it again"),
    "another width": (
        build_payload(Timeline.from_aggregate(0, InputAggregate.from_share(1, 2)).dumps()),
        422,
        "3 features",
    ),
    "another member": (build_payload(part={"member": "x"}), 422, "'x' is not watched"),
    "no groups": (build_payload(part={"of": "unseen_groups"}), 422, "no groups"),
    "no base64": (build_payload(part={"content": "é"}), 422, "base64"),
    "cut short": (build_payload(build_timeline().dumps()[:-9]), 422, "1 to 6"),
    "inflating": (
        build_payload(dump_modified_timeline()[:8] + zlib.compress(bytes(2**24))),
        422,
        "1 to 6",
    ),
    "fewer rows than values": (
        build_payload(dump_modified_timeline(rows=10, evidence=10)),
        422,
        "contradict",
    ),
    "too much evidence": (build_payload(dump_modified_timeline(evidence=1e9)), 422, "contradict"),
    "too many rows": (
        build_payload(dump_modified_timeline(rows=2**32 - 1)),
        413,
        "counts 4294967295",
    ),
    "the future": (build_payload(clock=-1), 422, "later time"),
    "no clock": (build_payload(clock="now"), 422, "clock"),
    "many parts": (build_payload(copies=257), 422, "256"),
}


@pytest.mark.service
@pytest.mark.parametrize(
    ("body", "status", "expected_text"), INVALID_PAYLOADS.values(), ids=INVALID_PAYLOADS
)
def test_bad_aggregates_are_refused(client, http, name, body, status, expected_text):
    client.register(name, FITTED)
    reply = http.post(f"/{name}/drift/aggregates", json=body)
    assert (reply.status_code, expected_text in reply.json()["detail"]) == (status, True), (
        reply.text
    )


@pytest.mark.service
def test_parts_that_inflate_too_far_are_refused(client, http, name):
    rows = np.random.default_rng(0).normal(size=(2, 2000))
    client.register(name, wide := normserve.fit(rows, kind="minmax"))
    body = build_payload(build_timeline(rows, wide).dumps(), copies=6, digest=wide.digest)
    assert_problem(http.post(f"/{name}/drift/aggregates", json=body), 413, "limit_exceeded")


@pytest.mark.service
def test_late_aggregates_keep_their_time_and_a_refused_request_counts_for_nothing(
    client, http, name
):
    client.register(name, FITTED)
    half_bad = build_payload(id="bad")
    half_bad["parts"].append({"content": "AAAA"})
    bodies = half_bad, build_payload(id="ancient", clock=1e12), build_payload(clock=1800)
    statuses = [http.post(f"/{name}/drift/aggregates", json=body).status_code for body in bodies]
    assert statuses == [422, 204, 204]
    report = wait_until_sampled(client, name, 200)
    assert report["features"][0]["sample_size"] == 200
    assert parse_unix_time(report["as_of"]) == pytest.approx(time.time() - 1800, abs=120)
    assert client.drift(name, window="15m")["as_of"] is None
