"""The list, version and comparison pages, in real Chromium."""

import re
import subprocess
import sys
from contextlib import closing

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import normserve
from normserve_service.api.rest.descriptions import prepare_version
from normserve_service.store import open_store
from normserve_service.store.records import WriteReply
from tests.compatibility.record import make_normalizers
from tests.drift.test_service import wait_until_sampled
from tests.support import build_divisor_spec
from tests.ui.support import INJECTION_STRINGS

pytestmark = pytest.mark.system


def test_by_keyboard_from_the_search_to_the_worst_feature(page, site):
    page.goto(site[0].url + "/ui")
    for _ in range(4):
        page.keyboard.press("Tab")
    page.keyboard.type("TUM")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"tumours.*prod.*Fault", re.S)])
    page.get_by_role("link", name="tumours").press("Enter")
    expect(page.locator(".features .status")).to_have_text(["Fault"] * 3 + ["Drift"] + ["OK"] * 6)
    expect(page.locator(".note.bad")).to_contain_text(["swapped", "divided"])
    expect(page.locator(".note.shift")).to_contain_text("mean texture")
    last = page.locator(".features tbody tr").last
    assert all(
        last.locator(f"path.{css_class}").bounding_box()["height"] > 20
        for css_class in ("fitted", "live")
    )
    page.get_by_role("button", name="Compare").press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("tumours v1 → v2")
    expect(page.locator("tbody tr")).to_have_count(12)


def test_names_are_escaped(page, site):
    server, client = site
    rows = np.random.default_rng(0).normal(size=(200, 3))
    members = [{"name": INJECTION_STRINGS[2], "kind": "standardize", "columns": INJECTION_STRINGS}]
    for factor in (1, [2, 2, 0]):
        client.fit(
            "nasty",
            rows * factor,
            kind="multi",
            members=members,
            labels={"note": INJECTION_STRINGS[0]},
        )
    client.apply("nasty", rows * 255)
    wait_until_sampled(client, "nasty", 200)
    for path in (
        "/normalizers/nasty/compare?before=1&after=2",
        f"?q={INJECTION_STRINGS[0]}",
        "/normalizers/nasty",
    ):
        page.goto(f"{server.url}/ui{path}")
        expect(page.locator("main")).to_contain_text(INJECTION_STRINGS[0])
        expect(page.locator("main img, main script")).to_have_count(0)
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#result th")).to_have_text(INJECTION_STRINGS)
    curl, _, python = page.locator(".snippet code").all_inner_texts()
    assert '"shape":[1,3]' in subprocess.check_output(curl, shell=True, text=True)
    subprocess.run([sys.executable, "-c", python], check=True)


def test_pages_fit_a_phone_and_follow_the_color_scheme(page, site):
    page.set_viewport_size({"width": 320, "height": 700})
    suffixes = ("", "/compare?before=1&after=2", "/versions", "/rollback?alias=prod")
    for path in (*(f"/normalizers/tumours{suffix}" for suffix in suffixes), "?q=wine"):
        page.goto(f"{site[0].url}/ui{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 320, path
    assert page.get_by_role("rowheader", name="wine-quality").bounding_box()["width"] > 240
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        red = re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert (int(red[0]) < 128) == is_dark


def test_scripts_must_be_revalidated(site):
    assert httpx.get(f"{site[0].url}/static/ui/uploads.js").headers["Cache-Control"] == "no-cache"


def test_every_kind_has_a_page_and_can_be_compared(site):
    server, client = site
    with httpx.Client(base_url=f"{server.url}/ui/normalizers") as http:
        for normalizer in (
            *make_normalizers().values(),
            normserve.fit(np.ones((2, 2, 2)), kind="quantile", feature_axis=[1, 2]),
        ):
            version = client.register("all", normalizer)["version"]
            text = http.get("/all").raise_for_status().text
            rows = (
                re.search(r"<textarea[^>]*>(.*)</textarea>", text, re.S)[1] or "[[[1, 1], [1, 1]]]"
            )
            assert 'id="result"' in http.post("/all", data={"rows": rows}).text
            assert 'role="alert"' in http.post("/all", data={"rows": "[[1], 2]"}).text
            http.get(
                f"/all/compare?before={max(1, version - 1)}&after={version}"
            ).raise_for_status()
        for path, status in (
            ("/absent", 404),
            ("/all?window=x", 422),
            ("/all/compare", 422),
            ("/all?page=0", 422),
        ):
            reply = http.get(path)
            assert (reply.status_code, reply.headers["Content-Type"]) == (
                status,
                "text/html; charset=utf-8",
            )


def test_long_lists_are_paginated(page, site):
    server, client = site
    new, _ = prepare_version(normserve.from_spec(build_divisor_spec(2)), {})
    with closing(open_store(str(server.store))) as store:
        store.write(
            lambda writes: WriteReply(
                len([writes.add_version(f"z{n:04}", new) for n in range(1000)])
            )
        )
    client.fit("wide", np.random.default_rng(0).normal(size=(20, 10_000)), kind="standardize")
    page.goto(f"{server.url}/ui?q=z0")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody th")).to_have_text([f"z{n:04}" for n in range(50, 100)])
    page.goto(f"{server.url}/ui/normalizers/wide")
    expect(page.locator(".features svg")).to_have_count(50)
    page.get_by_label("Find a feature").fill("9999")
    expect(page.locator(".features tbody th")).to_contain_text(["#9999"])
