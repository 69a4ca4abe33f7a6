"""The group column of a file without types follows that file's number format."""

import pandas as pd
import pytest

import normserve
from tests.tables.test_workbooks import build_workbook

SALES = pd.DataFrame({"shop": [1000, 1, 1000, 1], "sold": [1.5, 100.5, 3.5, 300.5]})


@pytest.mark.parametrize(
    ("shop", "decimal", "options"),
    [
        ("1.000", ",", {"thousands": "point"}),
        ("1.000", ",", {}),
        ("1.000,00", ",", {}),
        ("1,000", ".", {}),
        ("1\xa0000", ",", {"thousands": "space"}),
        ("1'000", ".", {"thousands": "apostrophe"}),
    ],
)
def test_a_csv_group_with_a_thousands_separator(tmp_path, shop, decimal, options):
    rows = [f"{shop};1{decimal}5", f"1;100{decimal}5", f"1000;3{decimal}5", f"1;300{decimal}5"]
    (path := tmp_path / "sales.csv").write_text("\n".join(["shop;sold", *rows]))
    normalizer = normserve.fit(path, kind="standardize", by="shop", **options)
    assert list(normalizer.groups) == [1, 1000]
    assert normalizer.apply(SALES)["sold"].tolist() == [-1, -1, 1, 1]


def test_a_workbook_group_with_a_thousands_separator(tmp_path):
    rows = [["shop", "sold"], ["1.000", 1.5], [1, 100.5], [1000, 3.5], [1, 300.5]]
    (path := tmp_path / "sales.xlsx").write_bytes(build_workbook(Data=rows))
    normalizer = normserve.fit(path, kind="standardize", by="shop", thousands="point")
    assert normalizer.apply(SALES)["sold"].tolist() == [-1, -1, 1, 1]


@pytest.mark.service
def test_apply_finds_the_group_and_keeps_its_text(http, client, name):
    client.fit(name, SALES, kind="standardize", by="shop")
    reply = http.post(f"/{name}/apply", content="shop;sold\n1.000;1,5\n1;300,5\n")
    assert reply.text == "shop;sold\n1.000;-1\n1;1\n"
