"""Declines every offer to upgrade the protocol, such as the `Upgrade: h2c` of Java's client.

The parser stops after the headers of such a request, and uvicorn would drop its body. So the
request is parsed again without the offer.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from normserve.utils.files import Buffer


class NeverUpgradingConnection(HttpToolsProtocol):
    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        rest: Buffer = data
        try:
            while (head_end := self._feed(rest)) is not None and self._is_offer():
                self._restart_request()
                rest = memoryview(rest)[head_end:]
        except httptools.HttpParserError:
            self.logger.warning(message := "Invalid HTTP request received.")
            self.send_400_response(message)

    def on_headers_complete(self) -> None:
        if not self._is_offer():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._is_offer():
            super().on_message_complete()

    def _feed(self, data: Buffer) -> int | None:
        """Parse bytes. If the parser stops for an upgrade, return where."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            return int(stop.args[0])
        return None

    def _is_offer(self) -> bool:
        # The parser stops after a CONNECT too, with whatever headers.
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _restart_request(self) -> None:
        """Give a new parser the last request's head, without its offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
        # The old one takes no more once it has seen `Connection: close`.
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's is.
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))
