"""The form that fits or imports a file, in real Chromium."""

import gzip
import io
import json

import httpx
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import normserve
from normserve.errors import InvalidInput
from normserve_service.ui.forms import parse_option_text
from tests.support import build_divisor_spec
from tests.ui.support import click_button, drop_file

pytestmark = pytest.mark.system


CSV = b"floor area,price,rooms\n50,100,1\n70,300,2\n"


def write_to_bytes(write, *arguments, **options):
    sink = io.BytesIO()
    write(sink, *arguments, **options)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("", {}),
        ("  select = floor area , price  ", {"select": "floor area,price"}),
        ("select=a, b, kind = minmax", {"select": "a,b", "kind": "minmax"}),
        ("?select=a&kind=minmax", {"select": "a", "kind": "minmax"}),
        ("--skip=1; --footer=2", {"skip": "1", "footer": "2"}),
        ("sep=; decimal=, thousands=.", {"sep": ";", "decimal": ",", "thousands": "."}),
        (
            "select=owner's age, R&D na='not known'",
            {"select": "owner's age,R&D", "na": "not known"},
        ),
        ("select='a, b', \"c d=e\"", {"select": '["a, b", "c d=e"]'}),
        ("select=['a', 'b'] feature_range=[-1, 1]", {"select": "a,b", "feature_range": "-1,1"}),
        (
            'spec={"select": ["a b=c"]} label=by:a, b',
            {"spec": '{"select": ["a b=c"]}', "label": "by:a, b"},
        ),
    ],
)
def test_options_are_read_as_people_type_them(text, query):
    assert parse_option_text(text) == {key: [value] for key, value in query.items()}


def test_an_option_without_a_key_is_refused():
    with pytest.raises(InvalidInput, match=r"key=value.*'minmax'"):
        parse_option_text("minmax select=a")


def test_data_is_distinguished_from_a_normalizer_by_content(server):
    frame = pd.read_csv(io.BytesIO(CSV))
    data = [
        CSV,
        CSV.decode().encode("utf-16"),
        gzip.compress(CSV),
        write_to_bytes(frame.to_parquet),
        write_to_bytes(frame.to_excel),
        write_to_bytes(np.save, np.ones((2, 3))),
        frame.to_json(orient="records").encode(),
        b'{"instances": [[1, 2]]}',
        b"[[1, 2], [3,",  # The starts of long ones.
        b'{"instances": [[1, 2], [3,',
        b'{"dtype": "float32", "shape": [9, 2], "data": [1,',
    ]
    others = [
        normserve.dumps(normserve.fit(frame, kind="robust")),
        gzip.compress(json.dumps(build_divisor_spec(2)).encode()),
        write_to_bytes(np.save, np.array([[4.0, 2], [10, 0]])),
        b" [\n 4 2\n 10 0 ]\n",
        b'{"image_mean": [0.5], "image_std": [0.5]}',
        b'{"hidden_size": 768}',
        b'{"norm_stats": {"state": {"mean": [1,',
    ]
    with httpx.Client(base_url=server.url) as http:
        detected = [
            http.post("/ui/recognize", content=content).json()["is_data"]
            for content in data + others
        ]
        assert detected == [True] * len(data) + [False] * len(others)
        assert "gzip" in http.post("/ui/recognize", content=b"\x1f\x8bxx").text
        assert "empty" in http.post("/ui/recognize").text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_header_in_brackets_is_not_taken_for_json(http, client, name, encoding):
    content = "[Unit Price],[Count]\r\n1,10\r\n3,50\r\n".encode(encoding)
    http.post(f"/{name}/fit?kind=minmax", content=content).raise_for_status()
    assert list(client.apply(name, {"[Unit Price]": 2, "[Count]": 20}).values()) == [0.5, 0.25]


@pytest.mark.parametrize(
    ("suffix", "content"), [("txt", CSV), ("csv.gz", gzip.compress(CSV))], ids=["txt", "gzip"]
)
def test_a_table_is_fitted_whatever_its_suffix(page, server, client, name, suffix, content):
    page.goto(server.url)
    drop_file(page, f"{name}.{suffix}", content)
    page.get_by_label("Options").fill("select = floor area, price  kind=minmax")
    page.get_by_role("button", name="Add").dblclick()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name} v1")
    assert client.apply(name, {"floor area": 55, "price": 200}) == {
        "floor area": 0.25,
        "price": 0.5,
    }

    page.go_back()
    expect(page.get_by_label("Name", exact=True)).to_have_value("")
    drop_file(page, "next.csv", CSV)
    expect(page.get_by_label("Name", exact=True)).to_have_value("next")
    assert len(list(client.versions(name))) == 1


def test_an_import_names_the_missing_option_and_shows_its_mode(page, server, name):
    page.goto(server.url)
    drop_file(page, f"{name}.csv", json.dumps({"norm_stats": {"state": {"mean": [1], "std": [2]}}}))
    click_button(page, "Add")
    expect(page.get_by_role("alert")).to_contain_text("mode=")
    page.get_by_label("Options").fill("mode=mean_std")
    page.keyboard.press("Enter")
    expect(page.locator("header.title")).to_contain_text("imported from openpi, mode mean_std")


def test_an_existing_name_requires_confirmation(page, server, client, name):
    client.register(name, build_divisor_spec(2))
    client.set_alias(name, "prod", 1)

    def upload_file():
        page.goto(server.url)
        drop_file(page, f"{name}.json", json.dumps(build_divisor_spec(4)))
        click_button(page, "Add")
        expect(page.get_by_role("dialog")).to_contain_text(f"callers of {name} get the new one")
        expect(page.get_by_role("dialog")).to_contain_text("prod → v1")

    upload_file()
    page.keyboard.press("Enter")  # A stray key must not agree.
    expect(page.get_by_role("button", name="Add", exact=True)).to_be_enabled()
    upload_file()
    click_button(page, f"Name it {name}-2")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name}-2 v1")
    assert client.apply(name, [[8]]).item() == 4
    upload_file()
    click_button(page, "Add a new version")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{name} v2")
    assert client.apply(name, [[8]]).item() == 2
