"""`python -m tests.ui.screenshots DIRECTORY` captures each page: light, dark and phone."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from normserve_client import Client
from tests.drift.data import sample_crops
from tests.drift.test_service import wait_until_sampled
from tests.support import Server
from tests.ui.conftest import launch_chromium
from tests.ui.support import click_button, drop_file, populate_server

DISPLAY_MODES = {
    "light": {"viewport": {"width": 1200, "height": 800}},
    "dark": {"viewport": {"width": 1200, "height": 800}, "color_scheme": "dark"},
    "phone": {"viewport": {"width": 320, "height": 700}},
}


def upload_existing_name(page):
    drop_file(page, "tumours.csv", "size\n1\n2\n")
    click_button(page, "Add")
    page.get_by_role("dialog").wait_for()


def main(output_directory):
    with (
        TemporaryDirectory() as scratch,
        Server(Path(scratch)) as server,
        launch_chromium() as browser,
    ):

        def take_screenshots(name, path, prepare=lambda page: None):
            for mode, options in DISPLAY_MODES.items():
                page = browser.new_page(**options)
                page.goto(f"{server.url}/ui{path}")
                prepare(page)
                page.screenshot(path=f"{output_directory}/{name}-{mode}.png", full_page=True)
                if (name, mode) == ("normalizer", "light"):
                    page.screenshot(path=f"{output_directory}/readme.png")
                page.close()

        take_screenshots("empty", "")
        with Client(server.url) as client:
            populate_server(server, client)
            client.apply("resnet-50", sample_crops(100, np.random.default_rng(0)))
            wait_until_sampled(client, "resnet-50", 100)
        take_screenshots("normalizer", "/normalizers/tumours@prod")
        take_screenshots("list", "")
        take_screenshots("taken", "", upload_existing_name)
        take_screenshots("image", "/normalizers/resnet-50")
        take_screenshots("compare", "/normalizers/tumours/compare?before=1&after=2")
        take_screenshots("versions", "/normalizers/tumours/versions")
        take_screenshots("rollback", "/normalizers/tumours/rollback?alias=prod")
        take_screenshots("delete", "/normalizers/tumours/delete?version=1")


if __name__ == "__main__":
    main(*sys.argv[1:])
