"""Promoting, rolling back and deleting, in real Chromium."""

from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect

import normserve
from normserve.errors import NotFound
from normserve_service.api.rest.descriptions import prepare_version
from normserve_service.store import open_store
from normserve_service.store.records import WriteReply
from tests.support import build_divisor_spec
from tests.ui.support import INJECTION_STRINGS, click_button, click_link, store_live_inputs

pytestmark = pytest.mark.system


@pytest.fixture
def url(server, client, name):
    """The page of a name whose version N divides by N, with prod at the first."""
    for number in (1, 2, 3):
        client.register(name, build_divisor_spec(number))
    client.set_alias(name, "prod", 1)
    return f"{server.url}/ui/normalizers/{name}"


def get_served_version(client, ref):
    return round(6 / client.apply(ref, [[6.0]]).item())


def test_a_version_is_promoted_and_rolled_back(page, client, name, url):
    page.goto(url)
    alias = page.get_by_label("Alias to point")
    for typed in ("my prod", "latest", "2", "prod "):
        alias.fill(typed)
        assert alias.evaluate("field => field.checkValidity()") == (typed == "prod ")
    click_button(page, "Promote…")
    expect(page.locator("#confirm")).to_contain_text("get v1 now, and will get v3")
    expect(page.locator(".sides tbody tr").last).to_contain_text("max_abs 3")
    assert get_served_version(client, f"{name}@prod") == 1
    page.get_by_label("Comment").fill(INJECTION_STRINGS[0])
    page.get_by_role("button", name="Promote to prod").dblclick()
    expect(page.locator(".note.good")).to_have_text(f"{name}@prod now serves v3.")
    assert get_served_version(client, f"{name}@prod") == 3

    click_link(page, "Roll back prod…")
    click_button(page, "Roll back to v1")
    expect(page.locator(".moves li")).to_contain_text(
        ["rolled back from v3 to v1", f"moved from v1 to v3 {INJECTION_STRINGS[0]}", "set to v1"]
    )
    assert get_served_version(client, f"{name}@prod") == 1
    expect(page.get_by_role("link", name="Roll back")).to_have_count(0)


def test_a_confirmation_is_refused_once_the_alias_has_moved(page, client, name, url):
    page.goto(f"{url}/promote?alias=prod&version=3")
    page.get_by_label("Comment").fill("the new fit")
    client.set_alias(name, "prod", 2)
    click_button(page, "Promote to prod")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was done")
    expect(page.locator("#confirm")).to_contain_text("get v2 now, and will get v3")
    expect(page.get_by_label("Comment")).to_have_value("the new fit")
    assert get_served_version(client, f"{name}@prod") == 2
    click_button(page, "Promote to prod")

    click_link(page, "Roll back prod to v2")
    expect(page.locator("#confirm")).to_contain_text("get v3 now, and will get v2")
    # It is at v3 again, but a rollback would now lead elsewhere.
    client.set_alias(name, "prod", 1)
    client.set_alias(name, "prod", 3)
    click_button(page, "Roll back to v2")
    expect(page.locator("#confirm")).to_contain_text("get v3 now, and will get v1")
    assert get_served_version(client, f"{name}@prod") == 3


def test_deleting_says_what_the_name_will_serve(page, client, name, url):
    page.goto(url)
    click_link(page, "Delete v3")
    expect(page.locator("#confirm")).to_contain_text("get v3 now, and will get v2")
    click_button(page, "Delete v3")
    expect(page.locator(".note.good")).to_have_text("v3 is deleted.")
    assert get_served_version(client, name) == 2

    click_link(page, "Delete all versions")
    expect(page.locator("#confirm")).to_contain_text("Move or remove these first")
    expect(page.locator("#confirm button")).to_have_count(0)
    click_link(page, "Remove prod")
    click_button(page, "Remove prod")
    expect(page.locator(".moves li").first).to_contain_text("prod removed from v1")

    click_link(page, "Delete all versions")
    page.get_by_label("to confirm").fill("yes")
    click_button(page, "Delete all 2 versions")
    expect(page.get_by_role("alert")).to_contain_text(f"type the name {name}")
    client.register(name, build_divisor_spec(4))
    page.get_by_label("to confirm").fill(name)
    click_button(page, "Delete all 2 versions")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Delete all 3 versions")
    page.get_by_label("to confirm").fill(name)
    click_button(page, "Delete all 3 versions")
    expect(page.locator(".note.good")).to_have_text(f"{name} is deleted.")
    with pytest.raises(NotFound):
        get_served_version(client, name)


def test_deleting_warns_of_callers_and_of_a_lost_rollback(http, server, client, name, url):
    client.set_alias(name, "prod", 3)
    store_live_inputs(server, f"{name}@2", [np.ones((5, 1))])
    first, second = (http.get(f"{url}/delete?version={number}").text for number in (1, 2))
    assert ("prod can no longer be rolled back" in first, "Still in use" in first) == (True, False)
    assert ("rolled back" in second, "Still in use: v2" in second) == (False, True)


def test_nothing_changes_without_a_confirmation(http, client, name, url):
    for path, status in (
        ("/promote?alias=prod&version=2", 409),
        ("/delete?version=2", 409),
        ("/remove-alias?alias=prod", 409),
        ("/rollback?alias=prod", 409),
        ("/promote?alias=latest&version=2", 422),
        ("/promote?alias=prod&version=9", 404),
    ):
        assert http.post(url + path).status_code == status, path
    assert (
        get_served_version(client, f"{name}@prod"),
        get_served_version(client, f"{name}@2"),
    ) == (1, 2)


def test_every_version_and_every_move_can_be_reached(page, server, name, url):
    new, _ = prepare_version(normserve.from_spec(build_divisor_spec(2)), {})

    def publish_version(writes):
        writes.set_alias(name, "prod", writes.add_version(name, new).version)
        return WriteReply(200)

    with closing(open_store(str(server.store))) as store:
        for _ in range(50):
            store.write(publish_version)
    page.goto(url)
    click_link(page, "All 53 versions")
    click_link(page, "Older")
    expect(page.locator(".moves li")).to_contain_text(["set to v1"])
    click_link(page, "Next")
    expect(page.locator("tbody th")).to_have_text(["v3", "v2", "v1"])
    page.get_by_role("link", name="v2", exact=True).click()
    click_button(page, "Compare")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name} v1 → v2")
