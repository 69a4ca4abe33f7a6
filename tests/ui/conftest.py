import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from normserve_client import Client
from tests.support import NUMPY_BACKEND_ENV, Server, skip_unless_available
from tests.ui.support import populate_server

expect.set_options(timeout=30_000)

# Chromium would emulate a GPU, and start processes for an address bar that nobody sees.
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton,"
    "PreloadTopChromeWebUI,SpareRendererForSitePerProcess,RenderDocument,PaintHolding",
]


@contextmanager
def launch_chromium():
    program = shutil.which("chromium")
    skip_unless_available(program, "chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)


# Scoped to this package, because Playwright keeps an event loop running on this thread.
@pytest.fixture(scope="package")
def browser():
    with launch_chromium() as opened:
        yield opened


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A server with a few normalizers in use, not shared with the tests of other packages."""
    with (
        Server(tmp_path_factory.mktemp("site"), env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        populate_server(server, client)
        yield server, client


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a CSP violation or an external request."""
    failures = []
    # The narrowest that still has the layout of a desktop, since fewer pixels are drawn sooner.
    viewport = {"width": 920, "height": 480}
    with browser.new_context(ignore_https_errors=True, viewport=viewport) as context:
        opened = context.new_page()
        opened.on("pageerror", failures.append)
        opened.on("dialog", failures.append)
        opened.on(
            "console", lambda line: "Content Security" in line.text and failures.append(line.text)
        )
        opened.on(
            "request", lambda request: "//127.0.0.1:" in request.url or failures.append(request.url)
        )
        yield opened
    assert failures == []
