"""Trying a few rows, and the numbers and snippets around it."""

import html
import re
import subprocess

import httpx
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.support import build_divisor_spec
from tests.ui.support import click_button

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def submit_trial(server, client):
    """A function that submits the trial form, and returns the result's cells or the error."""
    frame = pd.DataFrame({"age": [20.0, 40], "income": [1000.0, 3000]})
    client.fit("try-named", frame, kind="minmax")
    client.fit("try-bare", frame.to_numpy(), kind="minmax")
    client.register("try-any", {"kind": "log1p"})
    client.register("try-window", {"kind": "per_sample"})

    def run(name, rows, options="", direction="apply"):
        form = {"rows": rows, "options": options, "direction": direction}
        text = http.post(f"/try-{name}", data=form).raise_for_status().text
        if error := re.search('role="alert">(.+?)</p>', text):
            return html.unescape(error[1])
        return re.findall('<td class="number">(.*?)</td>', text.partition('id="result"')[2])

    with httpx.Client(base_url=f"{server.url}/ui/normalizers") as http:
        yield run


@pytest.mark.parametrize(
    ("name", "rows", "expected_text"),
    [
        ("named", "age,income\n3o,2000", "'3o'"),
        ("named", "age,incme\n30,2000", "'incme'"),
        ("named", "30,2000\n30,2ooo", "Row 2 has '2ooo'"),
        ("named", "3o,2000", "'3o'"),
        ("bare", "a,b\n3o,2000", "Row 2 has '3o' in the numeric column 'a'"),
        ("any", "a,b\n3o,2000", "Row 2 has '3o'"),
        ("named", "age,income\n", "no rows"),
        ("named", "[]", "no rows"),
    ],
)
def test_a_typo_is_named(submit_trial, name, rows, expected_text):
    assert expected_text in (error := submit_trial(name, rows))
    assert "select=" not in error


@pytest.mark.parametrize(
    ("rows", "result"),
    [
        ("age,income\nnot known,2000", ["\N{EN DASH}", "0.5"]),
        ("age\n25", ["0.25"]),
        ("age;income\n25;1 500", ["0.25", "0.25"]),
        (
            '{"dtype": "float32", "shape": [1, 3], "data": [25, 1000, 7], '
            '"columns": ["age", "income", "id"]}',
            ["0.25", "0", "7"],
        ),
    ],
)
def test_what_an_error_advises_can_be_entered(submit_trial, rows, result):
    [advice, *_] = re.findall(r"\w+=(?:'.*?'|\w+)", submit_trial("named", rows))
    assert submit_trial("named", rows, advice) == result


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("named", "id,income,city,age\n7,2000,Oslo,25"),
        ("named", '[{"income": 2000, "age": 25, "city": "Oslo"}]'),
        ("named", "25\t2000"),
        ("bare", "city,a,b\nOslo,25,2000"),
    ],
)
def test_rows_are_taken_as_apply_takes_them(submit_trial, name, rows):
    assert submit_trial(name, rows) == ["0.25", "0.5"]


def test_columns_are_named_in_the_order_in_which_they_are_typed(submit_trial):
    for rows in ("2000,25", "income,age\n2000,25"):
        assert sorted(submit_trial("named", rows, "columns=income, age")) == ["0.25", "0.5"]
    assert "columns=" in submit_trial("named", "income,age\n2000,25", "columns=age, income")


def test_a_revert_takes_its_context_as_the_page_says(submit_trial, server):
    text = httpx.get(f"{server.url}/ui/normalizers/try-window").text
    [example] = re.findall("applied: <code>(.*?)</code>", text)
    assert submit_trial("window", example, direction="revert") == ["6", "7"]


def test_an_infinity_is_not_shown_as_missing(submit_trial):
    assert submit_trial("named", "age,income\ninf,") == ["\N{INFINITY}", "\N{EN DASH}"]


def test_a_truncated_result_is_marked_and_a_snippet_sends_the_file(
    page, server, client, name, tmp_path
):
    client.fit(name, pd.DataFrame({"size": [0.0, 4]}), kind="minmax")
    page.goto(f"{server.url}/ui/normalizers/{name}")
    rows = "id,size\n" + "a,1\n" * 30
    page.get_by_label("Rows as CSV").fill(rows)
    click_button(page, "Apply")
    expect(page.locator("#outcome")).to_contain_text("Only the first 20 of 30 rows are shown")
    expect(page.locator("#outcome")).to_contain_text("Not transformed, and so not shown: id")
    page.get_by_label("Rows as CSV").fill("1" * 300_000)
    click_button(page, "Apply")
    expect(page.get_by_role("alert")).to_contain_text("use the snippet below")

    (tmp_path / "input.csv").write_text(rows)
    curl = page.locator(".snippet", has_text="with a file").locator("code").inner_text()
    subprocess.run(curl, shell=True, check=True, cwd=tmp_path)
    assert pd.read_csv(tmp_path / "output.csv").to_numpy().tolist() == [["a", 0.25]] * 30


@pytest.mark.parametrize("has_scripts", [True, False])
def test_apply_uses_the_member_and_version_shown(browser, server, client, name, has_scripts):
    members = [{"name": "half"} | build_divisor_spec(2), {"name": "tenth"} | build_divisor_spec(10)]
    client.register(name, {"kind": "multi", "members": members})
    with browser.new_context(java_script_enabled=has_scripts) as context:
        page = context.new_page()
        page.goto(f"{server.url}/ui/normalizers/{name}")
        page.get_by_label("Rows as CSV").fill("20")
        client.register(
            name, build_divisor_spec(5)
        )  # The form stays with the version in the title.
        for member, result in (("tenth", "2"), ("half", "10")):
            page.get_by_label("Member").select_option(member)
            click_button(page, "Apply")
            expect(page.locator("#result td")).to_have_text(result)
            expect(page.locator(".snippet").first).to_contain_text(f"member={member}")


def test_values_that_differ_only_in_their_last_digits_are_distinguishable(
    page, server, client, name
):
    frame = pd.DataFrame({"at": [1_700_000_000.0, 1_700_003_600], "north": [47.60012, 47.60038]})
    client.fit(name, frame, kind="standardize")
    client.fit(name, frame + np.array([60, 1e-6]), kind="standardize")
    page.goto(f"{server.url}/ui/normalizers/{name}@1")
    expect(page.locator(".features th small")).to_contain_text(["1,700,001,800", "47.60025"])
    expect(page.locator(".chart span")).to_have_text(
        ["1,700,000,000", "1,700,003,600", "47.60012", "47.60038"]
    )
    expect(page.get_by_label("Rows as CSV")).to_have_value("at,north\n1700001800,47.60025\n")
    page.get_by_label("Rows as CSV").fill("1,1")
    click_button(page, "Revert")
    expect(page.locator("#result td")).to_have_text(["1,700,003,600", "47.60038"])
    click_button(page, "Compare")
    expect(page.locator(".sides")).to_contain_text("mean 47.600251")
