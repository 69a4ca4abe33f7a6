"""The service below a prefix, behind a HAProxy that strips it and serves nothing else."""

import html
import re
import shutil
from urllib.parse import urldefrag, urljoin

import httpx
import pandas as pd
import pytest
from playwright.sync_api import expect

from normserve_client import Client
from tests.faults.test_deployment import PATH
from tests.support import (
    NUMPY_BACKEND_ENV,
    ROOT,
    Server,
    find_free_port,
    run_cli,
    skip_unless_available,
    start_process,
)
from tests.ui.conftest import launch_chromium, page  # noqa: F401 (a fixture)

pytestmark = pytest.mark.service


PREFIX, KEY = "/ml/norm", "k" * 32
PROXY = """
defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen proxy
    bind 127.0.0.1:{port}
    http-request deny deny_status 410 unless {{ path_beg {prefix}/ }} || {{ path {prefix} }}
    http-request replace-path '^{prefix}(/|$)(.*)' '/\\2'
    server normserve 127.0.0.1:{behind}
"""


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    haproxy = shutil.which("haproxy", path=PATH)
    skip_unless_available(haproxy, "haproxy")
    directory, port = tmp_path_factory.mktemp("proxy"), find_free_port()
    url, env = f"http://127.0.0.1:{port}{PREFIX}", NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": KEY}
    with Server(directory, "--root-path", f"{PREFIX}/", env=env) as server:
        (directory / "config").write_text(
            PROXY.format(port=port, prefix=PREFIX, behind=server.port)
        )
        with (
            start_process([haproxy, "-f", "config"], f"{url}/readyz", directory),
            Client(url, key=KEY) as client,
        ):
            frame = pd.DataFrame({"shop": ["a", "b"] * 2, "sales": [1.0, 10, 3, 30]})
            client.fit("shops", frame, kind="minmax", by="shop")
            client.fit("shops", frame.replace(30, 50), kind="minmax", by="shop")
            client.register("wide", {"kind": "maxabs", "max_abs": [2] * 300})
            yield url


@pytest.fixture
def session(url):
    with httpx.Client(headers={"Authorization": f"Bearer {KEY}"}) as opened:
        yield opened


def test_every_link_and_form_stays_below_the_prefix(url, session):
    starts = ("/ui", "/docs", "/ui/normalizers/shops/compare?before=1&after=2", "/ui/absent")
    pending_urls, seen = [url + path for path in starts], set()
    while pending_urls:
        if (page_url := pending_urls.pop()) in seen:
            continue
        seen.add(page_url)
        reply = session.get(page_url)
        assert reply.status_code != 410, page_url
        assert reply.is_success or not re.search("/static/|/v1/", page_url), page_url
        if "html" in reply.headers.get("Content-Type", ""):
            for link in re.findall(r'(?:href|src|action)="([^"]*)"', reply.text):
                pending_urls.append(urldefrag(urljoin(page_url, html.unescape(link))).url)
                assert pending_urls[-1].startswith(f"{url}/"), page_url
    for part in ("shops@2?group=b", "page=2", "/blob?", "swagger-ui-bundle.js", "sign-out"):
        assert any(part in seen_url for seen_url in seen), part


def test_redirects_examples_and_errors_name_the_prefix(url, session):
    assert session.get(f"{url}/").headers["Location"] == f"{PREFIX}/ui"
    assert session.get(f"{url}/openapi.json").json()["servers"] == [{"url": PREFIX}]
    assert f"{url}/v1/normalizers/wide/apply" in session.get(f"{url}/ui/normalizers/wide").text
    assert f"'/absent'. See {PREFIX}/docs" in session.get(f"{url}/absent").json()["detail"]
    assert "error" in session.get(f"{url}/v2/absent").json()
    assert session.put(f"{url}/v1/normalizers").headers["Allow"] == "GET, HEAD"
    assert 'route="/v1/normalizers/{name}/fit"' in session.get(f"{url}/metrics").text


def test_the_documented_rule_takes_the_bare_prefix_too(url, session):
    [rule] = re.findall("http-request replace-path.*", PROXY)
    assert rule.format(prefix="/normserve") in (ROOT / "docs/operations.md").read_text()
    assert session.get(url).headers["Location"] == f"{PREFIX}/ui"


def test_a_prefix_that_was_not_stripped_is_pointed_out(url, session):
    assert f"{PREFIX} (--root-path)" in session.get(f"{url}{PREFIX}/ui").json()["detail"]
    assert "--root-path" not in session.get(f"{url}{PREFIX}al").json()["detail"]


def test_a_browser_signs_in_fits_and_tries(url, page):  # noqa: F811
    page.goto(f"{url}/ui?q=s")
    page.get_by_label("Key").fill(KEY)
    page.get_by_role("button", name="Sign in").click()
    expect(page).to_have_url(f"{url}/ui?q=s")
    assert [cookie["path"] for cookie in page.context.cookies()] == [PREFIX]
    page.goto(url)
    expect(page).to_have_url(f"{url}/ui")
    file = {"name": "sizes.csv", "mimeType": "text/csv", "buffer": b"size\n1\n3\n"}
    page.locator("[type=file]").set_input_files(file)
    page.get_by_role("button", name="Add").click()
    expect(page).to_have_url(f"{url}/ui/normalizers/sizes@1")
    page.locator("#try textarea").fill("size\n4")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#result td")).to_have_text("2")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    page.goto(f"{url}/docs")
    expect(page.locator(".opblock").first).to_contain_text("apply")


@pytest.mark.parametrize("path", ["//example", "/a/../b", "/a b", '/"', "https://example/a"])
def test_a_prefix_must_be_a_plain_path(tmp_path, path):
    refused = run_cli(tmp_path, "serve", "--port", "0", "--root-path", path, fails=True)
    assert "--root-path" in refused.stderr
