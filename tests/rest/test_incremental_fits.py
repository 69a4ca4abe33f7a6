"""Extending a fit, and fitting in parts."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import normserve
from normserve import errors
from normserve_client import Client
from tests.kinds.test_multi import FEATURES, LABELS, MEMBERS, MULTI
from tests.support import Server, assert_problem

pytestmark = pytest.mark.service


X = np.random.default_rng(0).lognormal(0, 1, (800, 3))
PARTS = np.split(X, 8)


def assert_same_fit(description, expected):
    for key in ("mean", "std", "count"):
        np.testing.assert_allclose(description["stats"][key], expected.stats[key], rtol=1e-13)
    assert (description["spec"], description["quantiles_exact"]) == (expected.spec, True)


def test_concurrent_extends_lose_no_rows(client, name):
    client.fit(name, PARTS[0], kind="robust", quantiles=[0.1, 0.9])
    with ThreadPoolExecutor(7) as pool:
        descriptions = list(pool.map(lambda part: client.fit(name, part, extend=True), PARTS[1:]))
    assert sorted(item["version"] for item in descriptions) == list(range(2, 9))
    assert_same_fit(client.describe(name), normserve.fit(X, kind="robust", quantiles=[0.1, 0.9]))


def test_an_incompatible_extend_is_rejected(client, http, name):
    def assert_rejected(query, status, code, expected_text, data=((1, 2, 3),)):
        assert_problem(
            http.post(f"/{name}/fit?extend=true&{query}", json=data), status, code, expected_text
        )

    assert_rejected("kind=minmax", 404, "not_found", name)
    client.register(name, normserve.fit(X, kind="robust").spec)
    assert_rejected("kind=robust", 422, "invalid_input", "summary")
    client.fit(name, X, kind="robust")
    assert_rejected("kind=minmax", 422, "invalid_spec", "robust")
    assert_rejected("quantiles=0,1", 422, "invalid_spec", "[0.25, 0.75]")
    assert_rejected("", 422, "feature_mismatch", "(3,)", data=[[1, 2]])
    assert client.register(name, client.blob(name))["version"] == 2
    client.register(f"{name}-bare", client.blob(name))
    with pytest.raises(errors.InvalidSpec, match="summary=true"):
        client.fit(f"{name}-bare", X, extend=True)
    client.register(f"{name}-whole", client.blob(name, summary=True))
    assert client.fit(f"{name}-whole", X, extend=True)["stats"]["count"] == [1600] * 3


def test_parts_from_many_writers(client, name):
    fit = client.open_fit(name, kind="quantile", columns=["a", "b", "c"], labels={"run": "1"})
    client.put_part(fit, 1, X * 100)

    def send_part(number):
        part = PARTS[number - 1]
        client.put_part(
            fit, number, part if number % 2 else normserve.summarize(part, kind="quantile")
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send_part, (1, 2, 4, 5, 7, 8)))
    with pytest.raises(errors.Conflict, match=r": 3, 6\."):
        client.commit_fit(fit, 8)
    with pytest.raises(errors.Conflict, match=r": 4, 5, 7, 8\."):
        client.commit_fit(fit, 2)
    with pytest.raises(errors.InvalidTensor, match="In part 3"):
        client.put_part(fit, 3, X[:, :2])
    with pytest.raises(errors.InvalidSpec, match=r"In part 3.*kind"):
        client.put_part(fit, 3, normserve.summarize(X, kind="robust"))
    assert client.fit_progress(fit)["parts"] == [1, 2, 4, 5, 7, 8]
    with pytest.raises(errors.NotFound):
        client.describe(name)

    send_part(3)
    send_part(6)
    with ThreadPoolExecutor(3) as pool:
        descriptions = list(pool.map(lambda _: client.commit_fit(fit, 8), range(3)))
    assert descriptions == [client.commit_fit(fit, 8)] * 3
    assert (
        descriptions[0]["version"],
        descriptions[0]["labels"],
        client.fit_progress(fit)["version"],
    ) == (
        1,
        {"run": "1"},
        1,
    )
    assert_same_fit(descriptions[0], normserve.fit(X, kind="quantile", columns=["a", "b", "c"]))
    with pytest.raises(errors.Conflict, match="committed"):
        send_part(1)


def test_a_part_must_be_mergeable_with_the_others(client, name):
    fit = client.open_fit(name, kind="minmax")
    client.put_part(fit, 2, X)
    with pytest.raises(errors.FeatureMismatch, match=r"Part 1 .* part 2"):
        client.put_part(fit, 1, X[:, :2])
    client.abandon_fit(fit)
    with pytest.raises(errors.NotFound, match="abandoned"):
        client.commit_fit(fit, 2)
    with pytest.raises(errors.InvalidSpec, match="'rnage'"):
        client.open_fit(name, kind="minmax", rnage=[0, 1])


def test_members_may_be_sent_in_separate_parts(client, server, name):
    fit = client.open_fit(name, kind="multi", members=MEMBERS)
    httpx.put(
        f"{server.url}/v1/fits/{fit}/parts/1?member=labels",
        content=normserve.dumps_tensor(LABELS, format="nd4j"),
    ).raise_for_status()
    client.put_part(
        fit, 2, normserve.summarize({"features": FEATURES}, kind="multi", members=MEMBERS)
    )
    assert client.commit_fit(fit, 2)["digest"] == MULTI.digest
    assert client.fit(name, {"labels": LABELS}, extend=True)["stats"]["labels"]["count"] == [4, 4]


def test_streams_pass_the_body_limit_and_idle_fits_expire(tmp_path):
    with (
        Server(tmp_path, "--max-body-bytes", "5000", "--fit-idle-seconds", "1") as server,
        Client(server.url) as client,
    ):
        fit = client.open_fit("a", kind="minmax")
        rows = b"a,b\n" + b"1,2.5\n" * 400_000
        assert (
            httpx.post(
                f"{server.url}/v1/normalizers/a/fit?kind=minmax", content=rows, timeout=60
            ).json()["stats"]["count"]
            == [400_000] * 2
        )
        time.sleep(1.1)
        with pytest.raises(errors.NotFound, match="expired"):
            client.put_part(fit, 1, [[1.0]])
