"""Versions, lists, labels, aliases, blobs, deleting and idempotency."""

from datetime import UTC, datetime

import msgpack
import pytest

import normserve
from tests.support import assert_problem

pytestmark = pytest.mark.service


def make_spec(divisor):
    return {"kind": "maxabs", "max_abs": [divisor]}


@pytest.fixture
def versions_path(http, name):
    """The path of a name whose versions divide by their own number."""
    for version in (1, 2, 3):
        assert (
            http.put(
                f"/{name}",
                json=make_spec(version),
                params={"label": [f"odd:{version % 2}", f"of:{name}"]},
            ).status_code
            == 201
        )
    return f"/{name}"


def get_served_version(http, ref):
    reply = http.post(f"{ref}/apply", json=[6]).raise_for_status()
    assert reply.json()["data"] == [6 / int(reply.headers["Normalizer-Version"])]
    return int(reply.headers["Normalizer-Version"])


def test_the_description(http, name):
    description = http.post(
        f"/{name}/fit?kind=standardize&label=run:a:b <i>", json=[[1, 5], [3, 5], [None, 5]]
    ).json()
    assert description == http.get(f"/{name}").json()
    assert abs(datetime.now(UTC) - datetime.fromisoformat(description.pop("created_at"))).days == 0
    assert description == {
        "name": name,
        "version": 1,
        "kind": "standardize",
        "digest": normserve.from_spec(description["spec"]).digest,
        "aliases": [],
        "origin": None,
        "quantiles_exact": None,
        "labels": {"run": "a:b <i>"},
        "actor": None,
        "spec": {
            "kind": "standardize",
            "mean": [2, 5],
            "std": [1, 1],
            "feature_axis": -1,
            "ddof": 0,
            "with_mean": True,
            "with_std": True,
        },
        "stats": {
            "count": [2, 3],
            "missing": [1, 0],
            "mean": [2, 5],
            "std": [1, 0],
            "min": [1, 5],
            "max": [3, 5],
        },
        "warnings": ["Constant, so divided by 1 instead of by a spread: feature 1."],
    }


def test_refs(http, versions_path):
    assert [
        get_served_version(http, versions_path + ref) for ref in ("", "@latest", "@1", "%402")
    ] == [
        3,
        3,
        1,
        2,
    ]
    assert_problem(http.get(f"{versions_path}@4"), 404, "not_found", "latest is 3")
    assert_problem(http.post(f"{versions_path}@prod/apply", json=[1]), 404, "not_found", "'prod'")
    assert_problem(http.get("/absent/versions"), 404, "not_found", "'absent'")


def test_errors_for_common_mistakes_suggest_a_fix(http, versions_path):
    assert_problem(http.get(f"{versions_path}@v1"), 404, "not_found", "number")
    assert_problem(http.get(f"{versions_path}:prod"), 422, "invalid_name", "@prod")
    in_a_form = http.post(f"{versions_path}/apply", files={"file": b"x\n1\n"})
    assert_problem(in_a_form, 415, "unsupported_format", "--data-binary")
    wrapped = http.post(f"{versions_path}/apply", json={"data": [{"x": 1}]})
    assert_problem(wrapped, 422, "invalid_tensor", "records")


def test_put_makes_a_version_only_for_something_new(http, name):
    fitted = normserve.fit([[2.0]], kind="maxabs")
    other_data = normserve.fit([[2.0], [1.0]], kind="maxabs")
    bodies = [
        msgpack.packb(make_spec(2)),
        normserve.dumps(fitted, format="spec"),
        normserve.dumps(fitted),
        normserve.dumps(fitted),
        msgpack.packb(make_spec(2)),
        normserve.dumps(other_data),
    ]
    replies = [http.put(f"/{name}", content=body) for body in bodies]
    assert [(r.status_code, r.json()["version"]) for r in replies] == [
        (201, 1),
        (200, 1),
        (201, 2),
        (200, 2),
        (200, 2),
        (201, 3),
    ]
    assert [r.json()["stats"] for r in replies[1:5]] == [None, *[fitted.stats] * 3]


def test_new_labels_make_a_new_version_that_keeps_the_summary(client, name):
    fitted = client.fit(name, [[1.0], [3.0]], kind="robust", labels={"run": "1", "by": "ci"})
    assert client.register(name, fitted["spec"], labels={"run": "1"})["version"] == 1
    for _ in range(2):
        stored = client.register(name, fitted["spec"], labels={"run": "2"})
        assert (stored["version"], stored["labels"]) == (2, {"run": "2"})
    assert (stored["digest"], stored["stats"]) == (fitted["digest"], fitted["stats"])
    assert client.describe(f"{name}@1")["labels"] == fitted["labels"]
    client.fit(name, [[11.0]], extend=True)
    assert client.apply(name, [[3.0]]).tolist() == [[0]]


def test_the_blob_and_its_etag(http, versions_path):
    reply = http.get(f"{versions_path}/blob")
    assert normserve.loads(reply.content) == normserve.from_spec(make_spec(3))
    assert http.get(f"{versions_path}@1/blob?format=spec").json()["max_abs"] == [1]
    condition = {"If-None-Match": f'"other", W/{reply.headers["ETag"]}'}
    assert http.get(f"{versions_path}/blob", headers=condition).status_code == 304
    http.put(versions_path, json=make_spec(4))
    assert http.get(f"{versions_path}/blob", headers=condition).status_code == 200
    assert_problem(
        http.get(f"{versions_path}/blob?format=pickle"), 415, "unsupported_format", "native"
    )


def test_lists_are_paged_and_filtered(http, server, versions_path, name):
    first = http.get(f"{versions_path}/versions?limit=2").json()
    second = http.get(
        f"{versions_path}/versions", params={"limit": 2, "cursor": first["next"]}
    ).json()
    assert ([item["version"] for item in first["items"] + second["items"]], second["next"]) == (
        [1, 2, 3],
        None,
    )
    assert [
        item["version"]
        for item in http.get(f"{versions_path}/versions?label=odd:1").json()["items"]
    ] == [1, 3]

    http.put(f"{versions_path}-b", json=make_spec(1), params={"label": ["odd:0", f"of:{name}"]})
    root, query = f"{server.url}/v1/normalizers", {"label": ["odd:0", f"of:{name}"], "limit": 1}
    first = http.get(root, params=query).json()
    second = http.get(root, params=query | {"cursor": first["next"]}).json()
    listed = [(item["name"], item["version"]) for item in first["items"] + second["items"]]
    assert (listed, second["next"]) == ([(name, 2), (f"{name}-b", 1)], None)


def test_an_alias_moves_and_records_its_history(http, versions_path):
    alias = f"{versions_path}/aliases/prod"
    assert http.put(alias, json={"version": 1, "expected_version": 0}).json()["version"] == 1
    assert get_served_version(http, f"{versions_path}@prod") == 1
    assert_problem(
        http.put(alias, json={"version": 3, "expected_version": 2}),
        409,
        "conflict",
        "version 1",
    )
    assert_problem(http.put(alias, json={"version": 9}), 404, "not_found")
    http.put(alias, json={"version": 2, "expected_version": 1})
    http.put(alias, json={"version": 2})
    assert (
        get_served_version(http, f"{versions_path}@prod"),
        http.get(f"{versions_path}@2").json()["aliases"],
    ) == (
        2,
        ["prod"],
    )

    assert_problem(http.delete(f"{alias}?expected_version=1"), 409, "conflict")
    assert_problem(http.request("DELETE", alias, json={"expected_version": 1}), 409, "conflict")
    both = http.request("DELETE", f"{alias}?expected_version=1", json={"expected_version": 2})
    assert_problem(both, 422, "invalid_input")
    assert http.delete(alias).status_code == 204
    assert_problem(http.post(f"{versions_path}@prod/apply", json=[6]), 404, "not_found")
    history = http.get(alias).json()
    assert [(move["previous_version"], move["version"]) for move in history["history"]] == [
        (None, 1),
        (1, 2),
        (2, None),
    ]
    assert history["version"] is None


@pytest.mark.parametrize("alias", ["apply", "blob", "versions"])
def test_an_alias_may_be_named_like_a_route(http, versions_path, alias):
    assert http.put(f"{versions_path}/aliases/{alias}", json={"version": 2}).status_code == 200
    assert get_served_version(http, f"{versions_path}@{alias}") == 2


def test_deleting(http, versions_path):
    http.put(f"{versions_path}/aliases/prod", json={"version": 1})
    assert get_served_version(http, versions_path) == 3
    assert_problem(http.delete(versions_path), 422, "invalid_input", "all=true")
    assert_problem(http.delete(f"{versions_path}@2?all=true"), 422, "invalid_input")
    assert_problem(http.delete(f"{versions_path}@latest?all=true"), 422, "invalid_name", "@3")
    assert_problem(http.delete(f"{versions_path}@1"), 409, "conflict", "'prod'")
    assert_problem(http.delete(f"{versions_path}?all=true"), 409, "conflict", "'prod'")
    assert http.delete(f"{versions_path}@3").status_code == 204
    assert get_served_version(http, versions_path) == 2
    assert_problem(http.post(f"{versions_path}@3/apply", json=[6]), 404, "not_found")

    http.delete(f"{versions_path}/aliases/prod")
    assert http.delete(f"{versions_path}?all=true").status_code == 204
    assert_problem(http.post(f"{versions_path}/apply", json=[6]), 404, "not_found")
    assert (
        http.put(versions_path, json=make_spec(4)).json()["version"]
        == get_served_version(http, versions_path)
        == 4
    )


def test_a_replay_gets_the_first_reply(http, name):
    path, key = f"/{name}/fit?kind=maxabs", {"Idempotency-Key": name}
    first = http.post(path, json=[[1]], headers=key)
    http.put(f"/{name}/aliases/prod", json={"version": 1})
    replay = http.post(path, json=[[1]], headers=key)
    assert (replay.status_code, replay.content) == (201, first.content)
    assert_problem(http.post(path, json=[[2]], headers=key), 422, "idempotency_mismatch")
    assert_problem(
        http.post(f"{path}&label=a:b", json=[[1]], headers=key), 422, "idempotency_mismatch"
    )
    assert http.post(path, json=[[1]]).json()["version"] == 2
    deletes = [
        http.delete(f"/{name}@2", headers={"Idempotency-Key": f"{name}-2"}) for _ in range(2)
    ]
    assert [reply.status_code for reply in deletes] == [204, 204]
