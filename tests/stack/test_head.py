import httpx
import pytest

from tests.support import build_divisor_spec

pytestmark = pytest.mark.service


@pytest.mark.parametrize(
    "path",
    ["/v1/normalizers/{}", "/v1/normalizers/{}/blob", "/v1/normalizers/absent", "/v2/health/ready"],
)
def test_head_has_the_headers_of_get_and_no_body(server, client, name, path):
    client.register(name, build_divisor_spec(2))
    # On one connection, a body after HEAD would spoil the next reply.
    with httpx.Client(base_url=server.url, headers={"X-Request-ID": "same"}) as session:
        head, get = session.head(path.format(name)), session.get(path.format(name))
    del head.headers["Date"], get.headers["Date"]
    assert (head.status_code, head.headers) == (get.status_code, get.headers)


def test_head_is_allowed_wherever_get_is(server):
    assert httpx.head(f"{server.url}/metrics").status_code == 200
    assert httpx.post(f"{server.url}/metrics").headers["Allow"] == "GET, HEAD"
    refused = httpx.head(f"{server.url}/v1/normalizers/a/apply")
    assert (refused.status_code, refused.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/ui/sign-in", "GET, HEAD, POST"),
        ("/ui/normalizers/a", "GET, HEAD, POST"),
        ("/docs", "GET, HEAD"),
        ("/static/ui/page.js", "GET, HEAD"),
    ],
)
def test_a_page_or_a_form_lists_its_allowed_methods(server, path, allowed):
    assert httpx.delete(server.url + path).headers["Allow"] == allowed
