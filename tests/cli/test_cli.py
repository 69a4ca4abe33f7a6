import json
import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import normserve
from tests.support import run_cli


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "data/2024").mkdir(parents=True)
    (tmp_path / "data/a.csv").write_text("id;x;note\n007;0,5;ok\n8;-200;\n")
    (tmp_path / "data/2024/a.csv").write_text("note,x,id\nfine,4.5,9\n")
    run_cli(
        tmp_path,
        "fit",
        "data/**/*.csv",
        "--kind",
        "minmax",
        "--select",
        "x",
        "--na",
        "-200",
        "--range",
        "-1,1",
        "-o",
        "x.norm",
    )
    return tmp_path


@pytest.mark.service
def test_fit_apply_and_revert_on_files(directory):
    assert normserve.load(directory / "x.norm").spec["min"] == [0.5]
    assert (
        run_cli(directory, "apply", "x.norm", "data/a.csv", "--na", "-200").stdout
        == "id;x;note\n007;-1;ok\n8;;\n"
    )
    assert json.loads(run_cli(directory, "apply", "x.norm", "data/2024/a.csv", "--json").stdout)[
        "data"
    ] == [[1]]
    run_cli(directory, "apply", "x.norm", "data", "-o", "scaled", "--to", "parquet")
    assert pd.read_parquet(directory / "scaled/2024/a.parquet").to_dict("list") == {
        "note": ["fine"],
        "x": [1],
        "id": ["9"],
    }
    run_cli(directory, "revert", "x.norm", "scaled/2024/a.parquet", "-o", "back.tsv")
    assert (directory / "back.tsv").read_text() == "note\tx\tid\nfine\t4.5\t9\n"
    run_cli(directory, "apply", "x.norm", "data/2024/a.csv", "-o", "new/")
    run_cli(directory, "apply", "x.norm", "data/2024/a.csv", "-o", "a.csv.gz")
    assert pd.read_csv(directory / "a.csv.gz").equals(pd.read_csv(directory / "new/a.csv"))
    run_cli(directory, "convert", "data/a.csv", "a.parquet")
    assert pd.read_parquet(directory / "a.parquet").iloc[0].tolist() == ["007", 0.5, "ok"]
    np.save(directory / "y.npy", np.float32([[0]]))
    run_cli(directory, "revert", "x.norm", "y.npy", "-o", "y.npy", "--dtype", "float16")
    assert np.load(directory / "y.npy").tolist() == [[2.5]]


@pytest.mark.service
def test_an_error_is_one_line_and_leaves_the_output_unchanged(directory):
    (directory / "data/bad.csv").write_text("id,x,note\n1,2,a\n2,3,b\n3,oops,c\n")
    (directory / "out.csv").write_text("earlier")
    for arguments, expected_text in (
        ("apply x.norm data/bad.csv -o out.csv", "bad.csv': Row 4 has 'oops'"),
        ("fit data --kind minmax --select x -o out.csv", "bad.csv': Row 4 has 'oops'"),
        ("fit data --kind minmax", "'id'"),
        ("fit absent*.csv --kind minmax", "'absent*.csv'"),
        ("fit data/a.csv --kind minmax -o data/a.csv", "data/a.csv is an input"),
        ("fit data", "kind is required"),
        ("fit data/a.csv --kind minmax -o out.csv", "is for data"),
        ("fit data/bad.csv --kind minmax", "--na oops"),
        ("apply x.norm data/a.csv --columns x", "header"),
        ("apply x.norm data", "--output"),
        ("apply x.norm data -o data", "overwrite"),
    ):
        assert expected_text in run_cli(directory, *arguments.split(), fails=True).stderr
    assert (
        (directory / "out.csv").read_text(),
        sorted(path.name for path in directory.iterdir()),
    ) == (
        "earlier",
        ["data", "out.csv", "x.norm"],
    )


@pytest.mark.service
def test_push_pull_list_and_alias(directory, server, name):
    def run(arguments, **options):
        return run_cli(directory, *arguments.split(), env={"NORMSERVE_URL": server.url}, **options)

    assert run(f"push {name} x.norm --label of:{name}").stdout == f"{name}@1\n"
    run(f"alias {name} prod 1")
    assert run(f"list --label of:{name}").stdout.splitlines()[1].split()[:3] == [
        name,
        "1",
        "minmax",
    ]
    assert json.loads(run(f"list {name} --json").stdout)[0]["aliases"] == ["prod"]
    run(f"pull {name}@prod")
    assert (directory / f"{name}-1.norm").read_bytes() == (directory / "x.norm").read_bytes()
    assert "version 1" in run(f"alias {name} prod --delete --expected-version 2", fails=True).stderr
    assert json.loads(run(f"alias {name} prod --delete --json").stdout)["version"] is None


@pytest.mark.service
def test_another_tools_file_is_applied_with_its_options(tmp_path):
    (tmp_path / "stats.json").write_text('{"a mode=b": {"min": [0], "max": [4], "count": [9]}}')
    (tmp_path / "x.json").write_text("[[1]]")
    error_text = run_cli(tmp_path, "apply", "stats.json", "x.json", fails=True).stderr
    assert "'a mode=b'" in error_text
    assert "--mode" in error_text
    applied = run_cli(tmp_path, "apply", "stats.json", "x.json", "--mode", "min_max").stdout
    assert json.loads(applied)["data"] == [[-0.5]]


@pytest.mark.service
def test_the_flags_suggested_by_an_error_work_verbatim(tmp_path):
    (tmp_path / "a.csv").write_text("Weights\n1,5\n2,5\n")
    fit = ("fit", "a.csv", "--kind", "minmax", "--json")
    advice = run_cli(tmp_path, *fit, fails=True).stderr.rpartition(" with ")[2].split(" or ")
    fits = [json.loads(run_cli(tmp_path, *fit, *flags.split()).stdout)["spec"] for flags in advice]
    assert [spec["max"] for spec in fits] == [[2, 5], [2.5]]
    (tmp_path / "a.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')
    assert "--read processor=" in run_cli(tmp_path, "inspect", "a.json").stderr


@pytest.mark.service
def test_inspect_shows_an_image(tmp_path):
    Image.new("RGB", (5, 4)).save(tmp_path / "a.png")
    assert json.loads(run_cli(tmp_path, "inspect", "a.png", "--json").stdout)["shape"] == [4, 5, 3]


@pytest.mark.system
def test_a_terminal_gets_a_progress_bar(directory):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "normserve_service", "fit", "data/a.csv", "--kind", "maxabs"]
    subprocess.run(
        command,
        cwd=directory,
        env=os.environ | {"TERM": "xterm"},
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        check=True,
    )
    assert b"Fitting" in os.read(reader, 65536)
    os.close(reader)
    os.close(terminal)


@pytest.mark.system
def test_help_loads_nothing_heavy():
    code = (
        "import sys, normserve_service.cli; print({'numpy', 'fastapi', 'httpx'} & "
        "sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.service
def test_records_in_a_file_come_back_as_records(tmp_path):
    (tmp_path / "a.json").write_text('[{"id": "007", "x": 1}, {"x": 3, "id": "008"}]')
    run_cli(tmp_path, "fit", "a.json", "--kind", "minmax", "-o", "a.norm")
    result = json.loads(run_cli(tmp_path, "apply", "a.norm", "a.json").stdout)
    assert result == [{"id": "007", "x": 0}, {"x": 1, "id": "008"}]
