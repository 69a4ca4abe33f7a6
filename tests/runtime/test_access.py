import json
import re
import ssl
import subprocess

import httpx
import numpy as np
import pytest

from normserve.errors import Forbidden, Unauthorized, Unavailable
from normserve_client import Client
from normserve_service.server.app import create_api
from tests.support import (
    NUMPY_BACKEND_ENV,
    RawConnection,
    Server,
    assert_problem,
    build_divisor_spec,
    pack_tensor,
    run_cli,
)

PUBLIC_PATHS = {
    "/healthz",
    "/readyz",
    "/v2/health/live",
    "/v2/health/ready",
    "/docs",
    "/docs/oauth2-redirect",
    "/openapi.json",
}
READ_ONLY_POSTS = (
    "/apply",
    "/revert",
    "/infer",
    "/convert",
    "/aggregates",
    "/index",
    "/sign-out",
    "/recognize",
    "/ui/normalizers/{ref}",
)


def list_all_routes():
    """Return all (method, path) pairs, including undocumented routes and the transform routes."""
    api = create_api()
    routes = {
        (method.upper(), path)
        for path, operations in api.openapi()["paths"].items()
        for method in operations
    }
    pending = list(api.routes)
    for route in pending:
        pending += getattr(getattr(route, "original_router", None), "routes", ())
        routes |= {(method, route.path) for method in getattr(route, "methods", None) or ()}
    return sorted(routes)


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    (directory / "keys").write_bytes(b"\xef\xbb\xbf# The training job's\r\nwriter-key\r\n\r\n")
    env = NUMPY_BACKEND_ENV | {"NORMSERVE_READ_KEYS": "old-reader-key, reader-key"}
    with (
        Server(directory, "--write-keys-file", "keys", "--access-log", env=env) as server,
        Client(server.url, key="writer-key") as client,
        httpx.Client(base_url=server.url) as server.http,
    ):
        client.fit("a", [[1.0], [3.0]], kind="robust")
        yield server


def make_bearer_header(key):
    return {"Authorization": f"Bearer {key}"}


def test_the_walk_finds_undocumented_routes_too():
    assert {("GET", "/v2/"), ("POST", "/v1/normalizers/{ref}/apply")} <= set(list_all_routes())


@pytest.mark.service
@pytest.mark.parametrize(("method", "template"), list_all_routes())
def test_every_route_needs_its_key(keyed_server, method, template):
    def get_status(headers):
        return keyed_server.http.request(
            method, re.sub(r"{\w+}", "1", template), headers=headers
        ).status_code

    invalid_headers = [
        {},
        make_bearer_header("reader"),
        make_bearer_header("reader-key2"),
        {"Authorization": "Basic reader-key"},
    ]
    if template == "/ui/sign-in":  # Its key comes in the form.
        assert get_status({}) == 401
        return
    assert {get_status(headers) for headers in invalid_headers} == {
        200 if template in PUBLIC_PATHS else 401
    }
    is_write = method not in ("GET", "HEAD") and not template.endswith(READ_ONLY_POSTS)
    assert (get_status(make_bearer_header("reader-key")) == 403) == is_write
    assert get_status(make_bearer_header("writer-key")) not in (401, 403)


@pytest.mark.service
@pytest.mark.parametrize(
    "path",
    ["/static/../metrics", "/healthz/../metrics", "/static/%2e%2e/metrics", "/docs/../metrics"],
)
def test_an_open_path_leads_nowhere_else(keyed_server, path):
    reply = keyed_server.http.get("/", extensions={"target": path.encode()})
    assert reply.status_code in (401, 404)


@pytest.mark.service
def test_a_summary_needs_a_write_key(keyed_server):
    with (
        Client(keyed_server.url, key="reader-key") as reader,
        Client(keyed_server.url, key="writer-key") as writer,
    ):
        assert len(reader.blob("a")) < len(writer.blob("a", summary=True))
        with pytest.raises(Forbidden):
            reader.blob("a", summary=True)
    with Client(keyed_server.url) as anonymous, pytest.raises(Unauthorized):
        anonymous.apply("a", [1.0])
    assert (
        "a "
        in run_cli(
            ".", "list", "--url", keyed_server.url, env={"NORMSERVE_KEY": "reader-key"}
        ).stdout
    )


@pytest.mark.service
def test_no_key_reaches_the_log(keyed_server):
    for key in ("reader-key", "writer-key", "mistyped-key"):
        keyed_server.http.put(
            f"/v1/normalizers/b?key={key}", json={}, headers=make_bearer_header(key)
        )
    keyed_server.http.get("/healthz")
    text = keyed_server.log.read_text()
    assert "-key" not in text
    assert {401, 403, 422} <= {json.loads(line).get("status") for line in text.splitlines()}


@pytest.mark.service
def test_a_repeated_request_is_checked_like_the_first(tmp_path):
    with (
        Server(tmp_path, env=NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "key"}) as server,
        httpx.Client(base_url=f"{server.url}/v1/normalizers") as http,
    ):
        http.put("/a", json=build_divisor_spec(2), headers=make_bearer_header("key"))
        for key, status in [("key", 200), ("key", 200), ("other", 401)] * 20:
            reply = http.post(
                "/a/apply", content=pack_tensor(np.ones(1)), headers=make_bearer_header(key)
            )
            assert reply.status_code == status
        assert reply.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.service
@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, True),
        ({"Host": "[::1]:8000"}, True),
        ({"Host": "LOCALHOST."}, True),
        ({"Origin": "https://other.example"}, False),
        ({"Origin": "null"}, False),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, False),
        ({"Host": "other.example", "Origin": "http://other.example"}, False),
        ({"Host": "127.0.0.1.other.example"}, False),
        ({"Host": "localhost:80@other.example"}, False),
    ],
    ids=str,
)
def test_without_keys_another_sites_page_is_kept_out(http, name, headers, allowed):
    http.put(f"/{name}", json=build_divisor_spec(2))
    for _ in range(2):
        http.post(f"/{name}/apply", content=pack_tensor(np.ones(1)))
    for reply in (
        http.post(f"/{name}/apply", content=pack_tensor(np.ones(1)), headers=headers),
        http.post(f"/{name}/fit?kind=minmax", content="[[1]]", headers=headers),
        http.get(f"/{name}", headers=headers),
    ):
        if allowed:
            assert reply.is_success
        else:
            assert_problem(reply, 403, "forbidden")


@pytest.mark.service
@pytest.mark.parametrize(
    ("flags", "env", "expected_text"),
    [
        (["--host", "0.0.0.0"], {"NORMSERVE_WRITE_KEYS": ""}, "--allow-unauthenticated"),
        ([], {"NORMSERVE_READ_KEYS": " , "}, "read keys"),
        ([], {"NORMSERVE_WRITE_KEYS": "two words"}, "write keys"),
        (["--read-keys-file", "absent"], {}, "absent"),
        (["--ssl-keyfile", "key.pem"], {}, "--ssl-certfile"),
        (["--ssl-certfile", "absent"], {}, "TLS certificate"),
        (["--preload", "absent@prod"], {}, "preload"),
        (["--store", "postgresql://a:pass%zzword@[/"], {}, "Percent-encode"),
        (["--store", "postgresql://a:pass/zzword@db"], {}, "Percent-encode"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unsafe_or_broken_start_is_refused(tmp_path, flags, env, expected_text):
    stderr = run_cli(tmp_path, "serve", *flags, env=env, fails=True).stderr
    assert expected_text in stderr
    assert "two words" not in stderr
    assert "zzword" not in stderr


@pytest.mark.service
def test_a_port_that_is_taken_is_refused_in_one_line(tmp_path, server):
    stderr = run_cli(tmp_path, "serve", "--port", server.port, fails=True).stderr
    assert str(server.port) in stderr
    assert "--port" in stderr


@pytest.mark.system
def test_tls_and_a_listed_host(tmp_path):
    subprocess.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
        shell=True,
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    flags = (
        "--ssl-certfile",
        "cert.pem",
        "--ssl-keyfile",
        "key.pem",
        "--allowed-hosts",
        "models.test",
    )
    ssl_context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with Server(tmp_path, *flags, env=NUMPY_BACKEND_ENV) as server:
        with Client(server.url, verify=ssl_context, headers={"Host": "models.test:443"}) as client:
            client.register("a", build_divisor_spec(2))
            assert [client.apply("a", [2.0 * x])[0] for x in range(5)] == list(range(5))
        with (
            Client(server.url, retries=0) as verifying_client,
            pytest.raises(Unavailable, match="CERTIFICATE"),
        ):
            verifying_client.ready()


@pytest.mark.service
def test_the_client_takes_its_server_and_key_from_the_environment(tmp_path, monkeypatch):
    with Server(tmp_path, env=NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "right"}) as server:
        monkeypatch.setenv("NORMSERVE_URL", server.url)
        with Client() as client, pytest.raises(Unauthorized, match="NORMSERVE_KEY"):
            client.list_normalizers()
        monkeypatch.setenv("NORMSERVE_KEY", "right")
        with Client() as client:
            assert client.list_normalizers() == []


@pytest.mark.service
def test_an_accepted_request_head_does_not_authorize_another_key(tmp_path):
    env = NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "right"}
    with Server(tmp_path, env=env) as server, Client(server.url, key="right") as client:
        client.register("a", build_divisor_spec(2))
        with RawConnection(server.port) as connection:
            for key, status in [("right", 200), ("wrong", 401), ("", 401)] * 5:
                for _ in range(3):
                    connection.post(
                        "/v1/normalizers/a/apply",
                        pack_tensor([4.0]),
                        f"Authorization: Bearer {key}",
                    )
                    assert connection.read_response()[0].status == status
            cookie = httpx.post(f"{server.url}/ui/sign-in", data={"key": "right"}).cookies[
                "normserve"
            ]
            for cookie_value, status in [(cookie, 200), ("", 401)] * 3:
                for _ in range(3):
                    connection.post(
                        "/v1/normalizers/a/apply",
                        pack_tensor([4.0]),
                        f"Cookie: normserve={cookie_value}",
                    )
                    assert connection.read_response()[0].status == status
