"""A key of the access file can read and modify only the names that its patterns match."""

import json
import re

import httpx
import numpy as np
import pytest

from normserve.errors import Forbidden
from normserve_client import Client
from tests.runtime.test_access import PUBLIC_PATHS, list_all_routes, make_bearer_header
from tests.support import (
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    build_divisor_spec,
    pack_tensor,
    scrape_metrics,
    wait_until,
)

pytestmark = pytest.mark.service


ACCESS = """
[keys.vision]
key = "vision-key"
scope = "write"
names = ["vision-*", "shared"]

[keys.risk]
key = "risk-key"
scope = "write"
names = ["fraud*", "shared"]

[keys.app]
key = "app-key"
scope = "read"
names = ["vision-?"]
"""
# The routes without a name or a fit id in their path. Add each new one to one of these sets.
LIST_ROUTES = {"/v1/normalizers", "/v2/repository/index", "/metrics", "/ui"}
NAME_IN_BODY = {"/v1/fits"}
NAMELESS_ROUTES = PUBLIC_PATHS | {"/", "/ui/", "/ui/sign-in", "/ui/sign-out", "/v2", "/v2/"}
NAMELESS_ROUTES |= {"/ui/recognize", "/v1/tensors/convert"}


@pytest.fixture(scope="module")
def team_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teams")
    (directory / "access.toml").write_text(ACCESS)
    env = NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "plain-key"}
    with (
        Server(directory, "--access-file", "access.toml", env=env) as server,
        Client(server.url, key="plain-key") as server.owner,
        httpx.Client(base_url=server.url) as server.http,
    ):
        for name in ("fraud", "vision-a"):
            server.owner.fit(name, [[1.0], [3.0]], kind="minmax")
            server.owner.set_alias(name, "prod", 1)
            server.owner.apply(name, np.ones((200, 1)))
            wait_until(lambda name=name: server.owner.drift(name)["features"][0]["sample_size"])
        server.fit_id = server.owner.open_fit("fraud", kind="minmax")
        yield server


def sign_in(server, key):
    token = httpx.post(f"{server.url}/ui/sign-in", data={"key": key}).cookies["normserve"]
    return {"Cookie": f"normserve={token}"}


@pytest.fixture(scope="module", params=["header", "cookie"])
def vision_headers(request, team_server):
    return (
        make_bearer_header("vision-key")
        if request.param == "header"
        else sign_in(team_server, "vision-key")
    )


@pytest.mark.parametrize(("method", "template"), list_all_routes())
def test_no_route_reaches_another_keys_name(team_server, vision_headers, method, template):
    def send_request(name, headers=vision_headers, body=None):
        path = re.sub("{(name|ref)}", name, template).replace("{id}", team_server.fit_id)
        path = re.sub(r"{\w+}", "1", path.replace("{alias}", "prod"))
        return team_server.http.request(method, path, headers=headers, json=body)

    if re.search("{(name|ref)}", template):
        existing, absent = send_request("fraud"), send_request("absent")
        assert existing.status_code == 403
        assert existing.text == absent.text.replace("absent", "fraud")
        for ref in ("fraud@1", "fraud@prod", "fraud%40latest", "%66raud", "fraud@vision-a"):
            assert send_request(ref).status_code == 403
        assert send_request("vision-a%2F..%2Ffraud").status_code in (400, 422)
        assert send_request("vision-absent").status_code not in (401, 403)
    elif "{id}" in template:
        reply = send_request("", body={"parts": 1} if method == "POST" else [[1.0]])
        assert (reply.status_code, "fraud" in reply.text) == (404, False)
        assert not team_server.owner.fit_progress(team_server.fit_id)["parts"]
    elif template in LIST_ROUTES:
        wait_until(lambda: "fraud" in send_request("", make_bearer_header("plain-key")).text)
        assert ("vision-a" in (text := send_request("").text), "fraud" in text) == (True, False)
    elif template in NAME_IN_BODY:
        assert (
            send_request("", body={"name": "fraud", "spec": {"kind": "minmax"}}).status_code == 403
        )
        assert (
            send_request("", body={"name": "vision-b", "spec": {"kind": "minmax"}}).status_code
            == 201
        )
    else:
        assert template in NAMELESS_ROUTES


def test_a_request_that_the_shortcuts_know_opens_nothing_for_another_key(team_server):
    tensor = {"name": "input", "datatype": "FP32", "shape": [1, 1], "data": [2]}
    bodies = {
        "/v1/normalizers/{}/apply": pack_tensor([[2.0]]),
        "/v2/models/{}/infer": json.dumps({"inputs": [tensor]}).encode(),
    }
    cases = [("risk", "fraud", 200), ("app", "fraud", 403), ("app", "vision-a", 200)]
    before = scrape_metrics(team_server.url, headers=make_bearer_header("app-key"))
    with RawConnection(team_server.port) as connection:
        for path, body in bodies.items():
            for key, name, status in cases * 2:
                for _ in range(4):
                    connection.post(path.format(name), body, f"Authorization: Bearer {key}-key")
                    assert connection.read_response()[0].status == status
    after = scrape_metrics(team_server.url, headers=make_bearer_header("app-key"))
    assert after["normserve_shortcut_replies_total"] > before["normserve_shortcut_replies_total"]


def test_pages_are_full_and_no_cursor_names_a_hidden_normalizer(team_server):
    for name in ("a", "b", "c", "shared", "t", "u", "vision-b", "vision-cc", "z"):
        team_server.owner.register(name, build_divisor_spec(2), labels={"paged": "yes"})
    pages, cursor = [], ""
    while cursor is not None:
        query = {"limit": 2, "cursor": cursor, "label": "paged:yes"}
        page = team_server.http.get(
            "/v1/normalizers", params=query, headers=make_bearer_header("vision-key")
        ).json()
        pages.append(([item["name"] for item in page["items"]], cursor := page["next"]))
    assert pages == [(["shared", "vision-b"], "vision-b"), (["vision-cc"], None)]


def test_one_keys_idempotency_key_means_nothing_to_another(team_server):
    def fit(name, key):
        headers = make_bearer_header(key) | {"Idempotency-Key": "build-1"}
        return team_server.http.post(
            f"/v1/normalizers/{name}/fit?kind=minmax", json=[[1]], headers=headers
        )

    first = fit("fraud-2", "risk-key")
    assert fit("fraud-2", "risk-key").content == first.content
    assert fit("fraud-2", "vision-key").status_code == 403
    assert fit("shared", "vision-key").json()["actor"] == "vision"


def test_versions_and_moves_record_the_keys_name(team_server):
    with Client(team_server.url, key="vision-key") as client:
        client.register("vision-x", build_divisor_spec(1))
        fit_id = client.open_fit("vision-x", kind="minmax")
        client.put_part(fit_id, 1, [[1.0], [2.0]])
        assert client.commit_fit(fit_id, 1)["actor"] == "vision"
        team_server.owner.fit("vision-x", [[5.0]], extend=True)
        client.set_alias("vision-x", "prod", 1, comment="first")
        team_server.owner.set_alias("vision-x", "prod", 2)
        client.rollback("vision-x", "prod")
        assert [record["actor"] for record in client.versions("vision-x")] == [
            "vision",
            "vision",
            None,
        ]
        moves = client.alias_history("vision-x", "prod")["history"]
        assert [record["actor"] for record in moves] == ["vision", None, "vision"]
        with pytest.raises(Forbidden, match=r"target server.*'vision'.*'fraud'"):
            client.copy("vision-x", client, name="fraud")
    wait_until(lambda: '"actor": "vision"' in team_server.log.read_text().replace('":"', '": "'))
    assert "-key" not in team_server.log.read_text()


def test_signing_out_ends_that_cookie_on_every_replica(team_server):
    ended, other = sign_in(team_server, "vision-key"), sign_in(team_server, "vision-key")
    with Server(
        team_server.store.parent, "--access-file", "access.toml", env=NUMPY_BACKEND_ENV
    ) as second:

        def get_statuses(cookie):
            paths = (
                f"{replica.url}/v1/normalizers/vision-a/apply" for replica in (team_server, second)
            )
            return [httpx.post(path, json=[[1]], headers=cookie).status_code for path in paths]

        assert get_statuses(ended) == [200, 200]
        httpx.post(f"{second.url}/ui/sign-out", headers=ended)
        assert (get_statuses(ended), get_statuses(other)) == ([401, 401], [200, 200])
