import base64
import json
import re

import httpx
import jsonschema
import msgpack
import pytest
from openapi_spec_validator import validate

from tests.kinds.test_contract import FITTED
from tests.support import ROOT, pack_tensor

pytestmark = pytest.mark.service


DOCUMENT = json.loads((ROOT / "openapi/openapi.json").read_text())


def check_schema(value, schema):
    jsonschema.validate(value, schema | {"components": DOCUMENT["components"]})


def check_reply(reply, path, method):
    described = DOCUMENT["paths"][f"/v1/normalizers{path}"][method]["responses"][
        str(reply.status_code)
    ]
    check_schema(reply.json(), described["content"][reply.headers["Content-Type"]]["schema"])


def test_the_committed_document_is_current_and_valid(server):
    assert httpx.get(f"{server.url}/openapi.json").json() == DOCUMENT, "run: make openapi"
    validate(DOCUMENT)


@pytest.mark.parametrize("direction", ["apply", "revert"])
def test_the_examples_are_what_the_server_answers(http, name, direction):
    paths = DOCUMENT["paths"]
    spec = paths["/v1/normalizers/{ref}"]["put"]["requestBody"]["content"]["application/json"]
    check_schema(spec["example"], spec["schema"])
    http.put(f"/{name}", json=spec["example"]).raise_for_status()
    operation = paths[f"/v1/normalizers/{{ref}}/{direction}"]["post"]
    request_content, response_content = (
        operation["requestBody"]["content"],
        operation["responses"]["200"]["content"],
    )
    for content in (*request_content.values(), *response_content.values()):
        for example in content.get("examples", {}).values():
            check_schema(example["value"], content["schema"])

    def get_example(content, media_type):
        return content[f"application/{media_type}"]["examples"]["map"]

    def get_msgpack_example(content):
        return bytes.fromhex(get_example(content, "vnd.msgpack")["description"].split("`")[1])

    assert (
        http.post(f"/{name}/{direction}", json=get_example(request_content, "json")["value"]).json()
        == get_example(response_content, "json")["value"]
    )
    assert http.post(
        f"/{name}/{direction}", content=get_msgpack_example(request_content)
    ).content == get_msgpack_example(response_content)
    assert msgpack.unpackb(get_msgpack_example(request_content))["data"] == base64.b64decode(
        get_example(request_content, "vnd.msgpack")["value"]["data"]
    )


@pytest.mark.parametrize("spec", FITTED, ids=str)
def test_descriptions_follow_their_schema(http, name, spec):
    reply = http.post(
        f"/{name}/fit",
        params={"spec": json.dumps(spec)},
        content=pack_tensor([[[[1.0, 2.0, 3.0]]]]),
    )
    assert reply.status_code == 201
    check_reply(reply, "/{name}/fit", "post")


def test_other_replies_follow_their_schemas(http, name):
    check_reply(http.put(f"/{name}", json={"kind": "affine", "gain": [2]}), "/{ref}", "put")
    check_reply(
        http.put(f"/{name}/aliases/a", json={"version": 1}), "/{name}/aliases/{alias}", "put"
    )
    check_reply(http.get(f"/{name}/aliases/a"), "/{name}/aliases/{alias}", "get")
    check_reply(http.get(f"/{name}/versions"), "/{name}/versions", "get")
    check_reply(http.delete(f"/{name}@1"), "/{ref}", "delete")
    check_reply(http.post(f"/{name}/apply", json=[None]), "/{ref}/apply", "post")


def test_the_docs_page_needs_only_this_server(server):
    page = httpx.get(f"{server.url}/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) >= 2
    assert "://" not in page
    assert all(httpx.get(server.url + link).status_code == 200 for link in links)


def test_health(server):
    assert [httpx.get(server.url + path).json() for path in ("/healthz", "/readyz")] == [
        {"status": "ok"},
        {"status": "ready"},
    ]


def test_head_gets_its_reply_on_a_connection_that_stays_open(server):
    with httpx.Client(base_url=server.url) as session:
        assert [session.head("/healthz").status_code for _ in range(2)] == [200, 200]
