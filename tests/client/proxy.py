"""A proxy on loopback that fails the way networks and balancers do."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def run_faulty_proxy(upstream, faults):
    """Consume one of `faults` per request: a status code to return, or `lose the reply`."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body, fault = self.read_body(), faults.pop(0) if faults else None
            status, headers, content = fault, {}, b"<h1>The balancer is sorry</h1>"
            if not isinstance(fault, int):
                forwarded = {
                    name: self.headers[name]
                    for name in ("Idempotency-Key",)
                    if name in self.headers
                }
                reply = httpx.request(
                    self.command, upstream + self.path, content=body, headers=forwarded
                )
                status, headers, content = reply.status_code, reply.headers, reply.content
            if fault != "lose the reply":
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        def read_body(self):
            if "Transfer-Encoding" not in self.headers:
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
            return body

        do_GET = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
