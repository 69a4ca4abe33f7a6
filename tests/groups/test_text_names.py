"""Different text representations of the same number are different groups."""

import pandas as pd
import polars as pl
import pytest

import normserve
from normserve.errors import InvalidGroup

CODES = pd.DataFrame({"code": ["2", "2.0", "2.00"] * 2, "cost": [1.0, 10, 100, 3, 30, 300]})
EXPECTED_COSTS = [-1, -1, -1, 1, 1, 1]


@pytest.fixture(params=["", "numpy"], autouse=True)
def kernels(request, monkeypatch):
    monkeypatch.setenv("NORMSERVE_KERNELS", request.param)


@pytest.mark.parametrize(
    "data",
    [CODES, pl.from_pandas(CODES), CODES.to_dict("records"), [CODES[i : i + 1] for i in range(6)]],
    ids=["pandas", "polars", "records", "batches"],
)
def test_number_formats_have_separate_statistics(data):
    normalizer = normserve.loads(
        normserve.dumps(normserve.fit(data, kind="standardize", by="code"))
    )
    assert list(normalizer.groups) == [2, "2.0", "2.00"]
    assert normalizer.apply(CODES)["cost"].tolist() == EXPECTED_COSTS
    assert normalizer.group(2.0).mean.tolist() == [2]
    with pytest.raises(InvalidGroup, match=r"2\.000"):
        normalizer.apply({"code": "2.000", "cost": 1})


@pytest.mark.service
def test_the_server_distinguishes_number_formats(client, http, name):
    client.fit(name, CODES, kind="standardize", by="code")
    assert client.apply(name, CODES)["cost"].tolist() == EXPECTED_COSTS
    reply = http.post(
        f"/{name}/apply",
        content=CODES.to_csv(index=False),
        headers={"Content-Type": "text/csv"},
    )
    assert [float(line.split(",")[1]) for line in reply.text.split()[1:]] == EXPECTED_COSTS


def test_a_zero_fraction_finds_a_numeric_group():
    spec = {"kind": "maxabs", "groups": [-10, 0, 7, "a"], "max_abs": [[1], [2], [4], [8]]}
    normalizer = normserve.from_spec(spec)
    result = normalizer.apply([[8.0]] * 4, groups=["-10.0", "0.00", "7.0", "a"])
    assert result.ravel().tolist() == [8, 4, 2, 1]
    for text in ("a.0", "07.0", "7.", "70", "7.0.0"):
        with pytest.raises(InvalidGroup, match=text):
            normalizer.apply([[8.0]], group=text)


def test_a_csv_with_two_fractions_of_one_number_is_rejected(tmp_path):
    CODES.to_csv(path := tmp_path / "codes.csv", index=False)
    with pytest.raises(InvalidGroup, match=r"'2\.0', '2\.00'"):
        normserve.fit(path, kind="standardize", by="code")
