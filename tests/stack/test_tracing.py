"""The real SDK under `opentelemetry-instrument`, which exports to a collector on loopback."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import NUMPY_BACKEND_ENV, Server, build_divisor_spec, scrape_metrics

pytestmark = pytest.mark.service


SERVE = (sys.executable, "-m", "normserve_service")
INSTRUMENTED = (str(Path(sys.executable).with_name("opentelemetry-instrument")), *SERVE)
CALLER, GROUP = "00f067aa0ba902b7", "a-patients-name"
INFER = {"inputs": [{"name": "x", "shape": [1, 1], "datatype": "FP32", "data": [4]}]}


@contextmanager
def run_collector():
    """Yield the environment for an SDK, and the bodies that it has exported for each signal."""
    received = {"/v1/traces": [], "/v1/metrics": [], "/v1/logs": []}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.02,)).start()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{listening.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            # So only the flush at the stop can deliver the spans.
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
        }
        try:
            yield NUMPY_BACKEND_ENV | env, received
        finally:
            listening.shutdown()


def format_trace_id(number):
    return f"{number:032x}"


@pytest.fixture(scope="module", params=["1", "2"], ids=["one worker", "two workers"])
def trace_export(request, tmp_path_factory):
    """The spans and the log of a server after its shutdown. Each request is a separate trace."""
    directory, flags = (
        tmp_path_factory.mktemp("traced"),
        ("--workers", request.param, "--access-log"),
    )
    with (
        run_collector() as (env, received),
        Server(directory, *flags, env=env, command=INSTRUMENTED) as server,
        httpx.Client(base_url=server.url, timeout=60) as session,
    ):

        def send(number, method, path, body=None, sampled="01"):
            headers = {"traceparent": f"00-{format_trace_id(number)}-{CALLER}-{sampled}"}
            session.request(method, path, json=body, headers=headers)

        send(1, "PUT", "/v1/normalizers/a", build_divisor_spec(2))
        for number in (2, 3, 4):
            send(number, "POST", "/v1/normalizers/a@latest/apply", [[4]])
        send(5, "POST", "/v2/models/a/infer", INFER)
        send(6, "POST", f"/v1/normalizers/a/revert?group={GROUP}", [[4]])
        send(7, "GET", f"/v1/normalizers/a/groups?group={GROUP}")
        send(8, "POST", "/v1/normalizers/absent/apply", [[4]])
        send(9, "POST", "/v1/normalizers/a/apply", [[4]], sampled="00")
        send(10, "GET", "/readyz")
        send(11, "POST", "/v1/normalizers/a/apply", [[4]] * 200_000)
    spans = {}
    for body in received["/v1/traces"]:
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                spans.setdefault(int.from_bytes(span.trace_id), []).append(span)
    return SimpleNamespace(spans=spans, received=received, log=server.log.read_text())


def get_attributes(span):
    return {
        attribute.key: attribute.value.string_value or attribute.value.int_value
        for attribute in span.attributes
    }


@pytest.mark.parametrize(
    ("number", "name", "status", "expected_version"),
    [
        (1, "PUT /v1/normalizers/{name}", 201, ("a", 1)),
        *((number, "POST /v1/normalizers/{ref}/apply", 200, ("a", 1)) for number in (2, 3, 4, 11)),
        (5, "POST /v2/models/{ref}/infer", 200, ("a", 1)),
        (6, "POST /v1/normalizers/{ref}/revert", 422, ("a", 1)),
        (8, "POST /v1/normalizers/{ref}/apply", 404, ("absent", None)),
    ],
)
def test_a_request_is_one_span_in_its_callers_trace(
    trace_export, number, name, status, expected_version
):
    [span] = trace_export.spans[number]
    assert (span.name, span.kind, span.parent_span_id.hex()) == (
        name,
        Span.SPAN_KIND_SERVER,
        CALLER,
    )
    span_attributes = get_attributes(span)
    assert span_attributes["http.response.status_code"] == status
    assert (
        span_attributes["normserve.name"],
        span_attributes.get("normserve.version"),
    ) == expected_version
    [line] = (
        json.loads(log_line)
        for log_line in trace_export.log.splitlines()
        if format_trace_id(number) in log_line
    )
    assert (line["trace_id"], line["span_id"]) == (format_trace_id(number), span.span_id.hex())
    assert line["request_id"] == span_attributes["normserve.request_id"]


def test_probes_and_unsampled_requests_have_no_span(trace_export):
    assert sorted(trace_export.spans) == [1, 2, 3, 4, 5, 6, 7, 8, 11]


def test_no_query_is_exported_or_logged(trace_export):
    exported = b"".join(body for bodies in trace_export.received.values() for body in bodies)
    assert b"/a/groups" in exported
    assert GROUP.encode() not in exported
    assert GROUP not in trace_export.log


@pytest.mark.parametrize(
    ("command", "disabled", "is_traced"),
    [(SERVE, "false", False), (INSTRUMENTED, "true", False), (INSTRUMENTED, "false", True)],
    ids=["no SDK", "disabled SDK", "SDK"],
)
def test_only_an_sdk_takes_requests_off_the_shortcuts(tmp_path, command, disabled, is_traced):
    with (
        run_collector() as (env, received),
        Server(tmp_path, env=env | {"OTEL_SDK_DISABLED": disabled}, command=command) as server,
        httpx.Client(base_url=f"{server.url}/v1/normalizers") as session,
    ):
        session.put("/a", json=build_divisor_spec(2)).raise_for_status()
        for _ in range(20):
            session.post("/a/apply", json=[[4]]).raise_for_status()
        assert (scrape_metrics(server.url)["normserve_shortcut_replies_total"] == 0) == is_traced
    assert b"".join(received["/v1/traces"]).count(b"/v1/normalizers/a/apply") == 20 * is_traced
    assert ("trace_id" in server.log.read_text()) == is_traced
