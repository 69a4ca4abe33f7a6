"""Drift on a version's page and in the list, in real Chromium."""

import re
from datetime import UTC, datetime

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.drift.test_service import wait_until_sampled
from tests.support import wait_until
from tests.ui.support import click_link, store_live_inputs, trigger_refresh

pytestmark = pytest.mark.system


def make_healthy_rows(count=400):
    return np.random.default_rng(count).normal([50, 5], [10, 1], (count, 2))


def fit_healthy_rows(client, name):
    client.fit(name, make_healthy_rows(2000), kind="standardize", columns=["size", "age"])


def test_a_refresh_shows_new_inputs_and_keeps_form_state(page, site, name):
    server, client = site
    fit_healthy_rows(client, name)
    # The clock stands still between its jumps. A jump during a refresh would time that one out.
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.goto(f"{server.url}/ui/normalizers/{name}")
    expect(page.locator("#summary")).to_contain_text("Nothing was sampled")
    first_read = page.locator("#read-at time").get_attribute("datetime")
    page.get_by_label("Rows as CSV").fill("half typed")
    page.get_by_label("Find a feature").fill("age")

    client.apply(name, make_healthy_rows(20))
    wait_until_sampled(client, name, 20)
    page.clock.fast_forward(60_000)
    expect(page.locator("#summary")).to_contain_text(re.compile("20 rows.*needs [0-9]+ more", re.S))
    expect(page.locator(".features tbody th bdi")).to_have_text(["age"])
    expect(page.get_by_label("Find a feature")).to_be_focused()
    expect(page.get_by_label("Rows as CSV")).to_have_value("half typed")
    assert page.locator("#read-at time").get_attribute("datetime") > first_read

    # The numbers stay those of the version in the title.
    fit_healthy_rows(client, name)
    page.clock.fast_forward(60_000)
    expect(page.locator("#summary")).to_contain_text(f"This is v1, but {name} now names v2")
    expect(page.locator("#summary")).to_contain_text("20 rows")

    for is_offline in (True, False):
        page.context.set_offline(is_offline)
        page.clock.fast_forward(60_000)
        expect(page.get_by_text("no longer up to date")).to_be_visible(visible=is_offline)


def test_a_fault_is_shown_with_its_start_time_and_history(page, site, name):
    server, client = site
    fit_healthy_rows(client, name)
    starts = store_live_inputs(
        server, name, [make_healthy_rows()] * 3 + [make_healthy_rows() * [1000, 1]] * 2
    )
    page.goto(f"{server.url}/ui/normalizers/{name}")
    start_text = f"{datetime.fromtimestamp(starts[3], UTC):%H:%M:%S} UTC"
    expect(page.locator(".note.fault")).to_contain_text(re.compile(f"'size'.*{start_text}"))
    expect(page.locator(".note.shift")).to_have_count(0)
    expect(page.locator("[data-label=Shift]").first).to_have_text(re.compile(r"^\+\d,\d{3}$"))
    bars = page.locator(".history rect")
    expect(bars).to_have_class(["ok"] * 3 + ["fault"] * 2)
    assert bars.first.bounding_box()["x"] < bars.last.bounding_box()["x"]
    page.get_by_text("as a table").click()
    expect(page.locator("#history-table tbody tr").nth(1)).to_contain_text(f"{start_text}Fault")

    client.set_drift_policy(name, ignore=["size"])
    trigger_refresh(page)
    expect(page.locator(".features .status")).to_have_text(["Ignored", "OK"])
    expect(page.locator("#summary")).to_contain_text("ignore size")
    expect(page.locator("#inputs .status")).to_have_text("OK")


def test_the_list_counts_filters_and_sorts(page, site):
    server, client = site
    url = f"{server.url}/ui?q=list-"
    for name in ("list-a", "list-b", "list-c", "list-d", "list-d"):
        fit_healthy_rows(client, name)
    store_live_inputs(server, "list-b", [make_healthy_rows()])
    store_live_inputs(server, "list-c", [make_healthy_rows() + np.array([9, 0])])
    store_live_inputs(server, "list-d@1", [make_healthy_rows() * [1000, 1]])
    # The list is made without the verdicts that are slow in coming.
    wait_until(lambda: httpx.get(url).text.count('class="status') == 3)
    page.goto(url)
    counts = ["All 4", "Fault 1", "Drift 1", "OK 1", "No inputs 1"]
    expect(page.locator("#counts a")).to_have_text(counts)
    click_link(page, "Drift, last 1h")
    expect(page.locator("tbody th")).to_have_text(["list-d", "list-c", "list-b", "list-a"])
    click_link(page, "Fault 1")
    expect(page.locator("tbody th")).to_have_text(["list-d"])
    expect(page.locator("tbody .latest")).to_have_text("v2")
    click_link(page, "v1 Fault")
    expect(page.get_by_role("heading", level=1)).to_have_text("list-d v1")
    expect(page.locator(".note.fault")).to_contain_text("from the first input of this window")
    page.go_back()
    click_link(page, "list-d")
    expect(page.get_by_role("heading", level=1)).to_have_text("list-d v2")
