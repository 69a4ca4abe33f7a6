"""A group is looked up and tried in real Chromium, whatever its name."""

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.ui.support import INJECTION_STRINGS

pytestmark = pytest.mark.system


def test_a_group_is_looked_up_tried_and_compared(page, server, client, name):
    frame = pd.DataFrame({"shop": INJECTION_STRINGS * 2, "sales": [1.0, 10, 100, 3, 30, 300]})
    client.fit(name, frame, kind="minmax", by="shop")
    client.fit(name, frame.replace(30, 50), kind="minmax", by="shop")
    page.goto(f"{server.url}/ui/normalizers/{name}@1")
    for shop, lowest in zip(INJECTION_STRINGS, ("1", "10", "100"), strict=True):
        page.get_by_label("Look up a group").fill(shop)
        page.get_by_role("button", name="Look up").click()
        expect(page.locator("#group thead")).to_contain_text(shop)
        expect(page.locator("#group td").first).to_have_text(lowest)
    page.get_by_label("Look up a group").fill("nowhere")
    page.get_by_role("button", name="Look up").click()
    expect(page.get_by_role("alert")).to_contain_text("no group 'nowhere'")

    page.locator("#try textarea").fill("sales\n20")
    page.locator("#try [name=group]").fill(INJECTION_STRINGS[1])
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#result td")).to_have_text("0.5")
    page.locator("#try textarea").fill(frame[2:3].assign(sales=150).to_csv(index=False))
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#result td")).to_have_text("0.25")

    page.goto(f"{server.url}/ui/normalizers/{name}/compare?before=1&after=2")
    expect(page.get_by_role("rowheader", name="Group ")).to_contain_text([INJECTION_STRINGS[1]])
    page.get_by_role("link", name="in v2").click()
    expect(page.locator("#group td").last).to_have_text("50")
