"""Two replicas on PostgreSQL, behind a HAProxy that ends TLS and takes turns between them."""

import shutil
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

import normserve
from normserve_client import Client
from tests.faults.test_deployment import PATH
from tests.support import (
    NUMPY_BACKEND_ENV,
    Server,
    build_divisor_spec,
    find_free_port,
    skip_unless_available,
    start_process,
)
from tests.ui.support import click_button, click_link, drop_file, sign_in, trigger_refresh

pytestmark = pytest.mark.system


ACCESS = """
[keys.admin]
key = "admin-key"
scope = "write"
[keys.vision]
key = "vision-key"
scope = "write"
names = ["vision-*"]
[keys.houses]
key = "houses-key"
scope = "write"
names = ["House-*"]
[keys.sounds]
key = "sounds-key"
scope = "write"
names = ["sound"]
[keys.viewer]
key = "viewer-key"
scope = "read"
"""
PROXY = """
defaults
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
listen proxy
    bind 127.0.0.1:{} ssl crt both.pem
    balance roundrobin
    server first 127.0.0.1:{}
    server second 127.0.0.1:{}
"""
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
    "-keyout key.pem -out cert.pem && cat cert.pem key.pem > both.pem"
)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, postgres):
    directory, env = tmp_path_factory.mktemp("teams"), {"NORMSERVE_READ_KEYS": "reader-key"}
    (directory / "access.toml").write_text(ACCESS)
    flags = "--access-file", "access.toml", "--store", postgres.create_database()
    with (
        Server(directory, *flags, env=NUMPY_BACKEND_ENV | env) as first,
        Server(directory, *flags, env=NUMPY_BACKEND_ENV | env) as second,
    ):
        yield first, second


@pytest.fixture(scope="module")
def admin(replicas):
    with Client(replicas[0].url, key="admin-key") as client:
        for name in ("vision-a", "speech-a"):
            client.register(name, build_divisor_spec(2))
            client.register(name, build_divisor_spec(4))
            client.set_alias(name, "prod", 1)
        yield client


@pytest.fixture(scope="module")
def url(tmp_path_factory, replicas, admin):
    haproxy = shutil.which("haproxy", path=PATH)
    skip_unless_available(haproxy, "haproxy")
    directory, port = tmp_path_factory.mktemp("proxy"), find_free_port()
    subprocess.run(CERTIFICATE, shell=True, check=True, cwd=directory, capture_output=True)
    (directory / "config").write_text(PROXY.format(port, *(replica.port for replica in replicas)))
    with start_process([haproxy, "-f", "config"], f"https://127.0.0.1:{port}/readyz", directory):
        yield f"https://127.0.0.1:{port}/ui"


def sign_out_elsewhere(page, replicas):
    """End the browser's sign-in on one replica, and leave it the cookie."""
    [cookie] = page.context.cookies()
    assert cookie["secure"]
    headers = {"Cookie": f"normserve={cookie['value']}"}
    httpx.post(f"{replicas[0].url}/ui/sign-out", headers=headers)
    for replica in replicas:
        reply = httpx.put(
            f"{replica.url}/v1/normalizers/vision-z", json=build_divisor_spec(2), headers=headers
        )
        assert reply.status_code == 401


def test_from_an_empty_list_through_sign_in_to_a_fit(page, replicas):
    server = replicas[0]
    assert page.goto(server.url).status == 401
    sign_in(page, "guess")
    expect(page.get_by_role("alert")).to_have_text("That key is not known.")
    sign_in(page, "houses-key")
    expect(page.locator("main")).to_contain_text("Drop a CSV of your training data")
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], "-key" in cookie["value"]) == (
        True,
        "Strict",
        False,
    )

    drop_file(page, "House prices (2).csv", "id;floor area;price\nA;50,5;100\nB;70,5;300\n")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("House-prices-2 v1")
    page.get_by_label("Rows as CSV").fill("price,floor area\n400,60.5")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#result td")).to_have_text(["0", "2"])
    with page.expect_download() as download:
        page.get_by_role("link", name="native").click()
    assert normserve.load(download.value.path()).columns == ("floor area", "price")

    def get_put_status(value, **headers):
        return httpx.put(
            f"{server.url}/v1/normalizers/House-a",
            json=build_divisor_spec(2),
            headers={"Cookie": f"normserve={value}", **headers},
        ).status_code

    assert get_put_status(cookie["value"], Origin="http://127.0.0.1:1") == 403
    assert get_put_status("9" + cookie["value"]) == 401
    page_url = page.url.partition("#")[0]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    assert get_put_status(cookie["value"]) == 401
    page.goto(page_url)
    sign_in(page, "reader-key")
    expect(page).to_have_url(page_url)
    assert get_put_status(page.context.cookies()[0]["value"]) == 403
    page.goto(server.url + "/ui")
    expect(page.locator("#add")).to_have_count(0)
    expect(page.locator("aside")).to_contain_text("Your key may only read. To fit or import")
    page.goto(server.url + "/ui/sign-in")
    expect(page).to_have_url(server.url + "/ui")


def test_an_empty_list_follows_the_store_and_leaves_the_form_alone(page, url, admin):
    page.goto(f"{url}?deleted=speech-a")
    sign_in(page, "sounds-key")
    expect(page.locator(".snippet")).to_contain_text("/normalizers/NAME/fit")
    expect(page.get_by_text("is deleted")).to_have_count(0)
    page.get_by_label("Options").fill("half typed")
    admin.register("sound", build_divisor_spec(2))
    trigger_refresh(page)
    expect(page.get_by_role("rowheader")).to_have_text(["sound"])
    expect(page.get_by_label("Search by name")).to_be_visible()
    admin.delete("sound@1")
    trigger_refresh(page)
    expect(page.get_by_text("No normalizers yet")).to_be_visible()
    expect(page.get_by_label("Search by name")).to_be_hidden()
    expect(page.get_by_label("Options")).to_have_value("half typed")


def test_an_ended_sign_in_keeps_what_was_typed(page, url, replicas, admin):
    page.goto(url)
    sign_in(page, "vision-key")
    page.get_by_label("Options").fill("kind=maxabs")
    drop_file(page, "vision-b.csv", "size\n1\n8\n")
    sign_out_elsewhere(page, replicas)
    click_button(page, "Add")
    sign_in(page, "guess")
    expect(page.get_by_role("dialog")).to_contain_text("That key is not known.")
    sign_in(page, "vision-key")
    expect(page.locator("header.title")).to_contain_text("by vision")

    page.get_by_label("Rows as CSV").fill("size\n2")
    sign_out_elsewhere(page, replicas)
    trigger_refresh(page)
    expect(page.locator(".stale")).to_contain_text("no longer up to date. Your sign-in has ended")
    click_button(page, "Apply")
    click_button(page, "Cancel")
    expect(page.get_by_role("alert")).to_contain_text("nothing was done")
    click_button(page, "Apply")
    sign_in(page, "vision-key")
    expect(page.locator("#result td")).to_have_text("0.25")

    page.get_by_label("Alias to point").fill("prod")
    click_button(page, "Promote…")
    page.get_by_label("Comment").fill("first release")
    sign_out_elsewhere(page, replicas)
    click_button(page, "Promote to prod")
    sign_in(page, "viewer-key")
    expect(page.get_by_role("alert")).to_contain_text("the key may only read")
    sign_out_elsewhere(page, replicas)
    click_button(page, "Promote to prod")
    sign_in(page, "vision-key")
    expect(page.locator(".moves li")).to_contain_text(["first release"])
    expect(page.locator(".moves small")).to_contain_text("by vision")
    assert admin.apply("vision-b@prod", [[4.0]]).item() == 0.5
    admin.delete_alias("vision-b", "prod")
    admin.delete("vision-b@1")


def test_a_key_sees_and_counts_only_its_names(page, url, admin):
    admin.apply("speech-a", [[1.0]] * 200)
    page.goto(url)
    sign_in(page, "vision-key")
    expect(page.locator("tbody th")).to_have_text(["vision-a"])
    expect(page.locator("#counts a")).to_have_text(["All 1", "No inputs 1"])
    drop_file(page, "speech-a.csv", "size\n1\n8\n")
    click_button(page, "Add")
    expect(page.get_by_role("alert")).to_contain_text("Its names are 'vision-*'")
    for path in ("", "/versions", "/drift?version=1", "/delete", "/promote?alias=a&version=1"):
        assert page.request.get(f"{url}/normalizers/speech-a{path}").status == 403


def test_the_page_explains_why_a_read_key_cannot_release(page, url):
    page.goto(f"{url}/normalizers/speech-a/promote?alias=prod&version=2")
    sign_in(page, "viewer-key")
    expect(page.locator("#confirm")).to_contain_text("Your key may only read")
    expect(page.locator("#confirm button")).to_have_count(0)
    click_link(page, "Back")
    expect(page.locator("aside")).to_contain_text("To promote, roll back or delete, sign out")
    expect(page.get_by_role("link", name="Delete")).to_have_count(0)
