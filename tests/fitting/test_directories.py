"""Which files of a directory are fitted, and the columns in Hive partition directories."""

import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import normserve
from normserve.errors import InvalidData
from tests.support import run_cli

LOADS = pd.DataFrame(
    {"site": ["a/b", "a/b", "São P", "São P"], "year": 2024, "load": [1.0, 3.0, 10.0, 30.0]}
)
WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "arrow": lambda frame, path: frame.reset_index(drop=True).to_feather(path),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.fixture
def mixed_directory(tmp_path):
    (tmp_path / "train.csv").write_text("a,b,c\n1,2,3\n3,4,5\n")
    (tmp_path / "plots").mkdir()
    Image.new("RGB", (8, 8), "white").save(tmp_path / "plots/loss.png")
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_directory_of_tables_and_images_is_rejected_with_working_globs(mixed_directory, pattern):
    with pytest.raises(InvalidData, match=r"train\.csv.*loss\.png") as caught:
        normserve.fit(mixed_directory / pattern, kind="standardize")
    table_glob, image_glob = str(caught.value).split("'")[-4::2]
    assert normserve.fit(table_glob, kind="standardize").spec["mean"] == [2, 3, 4]
    assert normserve.fit(image_glob, kind="standardize").spec["mean"] == [255] * 3


def test_an_image_fit_ignores_annotations_but_not_large_arrays(mixed_directory):
    assert normserve.fit(mixed_directory, kind="image").spec["mean"] == [255] * 3
    np.save(mixed_directory / "pixels.npy", np.zeros((9, 8, 8, 3), np.uint8))
    with pytest.raises(InvalidData, match=r"pixels\.npy"):
        normserve.fit(mixed_directory, kind="image")


def test_a_linked_directory_is_read_once(tmp_path):
    for name, value in (("data", 1), ("elsewhere", 3)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.csv").write_text(f"x\n{value}\n")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cycle").symlink_to(tmp_path / "data")
    assert normserve.fit(tmp_path / "data", kind="standardize").spec["mean"] == [2]


def test_a_pipe_is_rejected_before_any_of_it_is_lost(tmp_path):
    os.mkfifo(tmp_path / "rows.csv")
    with pytest.raises(InvalidData, match="pipe"):
        normserve.fit(tmp_path / "rows.csv", kind="standardize")


@pytest.mark.parametrize("suffix", WRITERS)
def test_partition_columns_are_groups_or_selected_features(tmp_path, suffix):
    for site, rows in (("a%2Fb", LOADS[:2]), ("S%C3%A3o%20P", LOADS[2:])):
        (directory := tmp_path / "year=2024" / f"site={site}").mkdir(parents=True)
        WRITERS[suffix](rows[["load"]], directory / f"part-0.{suffix}")
    grouped = normserve.fit(tmp_path, kind="standardize", by=["site", "year"])
    assert grouped.apply(LOADS)["load"].tolist() == [-1, 1, -1, 1]
    pooled = normserve.fit(tmp_path, kind="standardize")
    assert pooled.columns == ("load",)
    assert "'year', 'site'" in pooled.warnings[0]
    selected = normserve.fit(tmp_path, kind="maxabs", select=["year", "load"])
    assert selected.spec["max_abs"] == [2024, 30]


@pytest.mark.service
def test_the_command_line_keeps_a_data_set_partitioned(tmp_path):
    LOADS.to_parquet(tmp_path / "loads", partition_cols=["year", "site"])
    run_cli(tmp_path, "fit", "loads", "--kind", "standardize", "--by", "site", "-o", "a.norm")
    run_cli(tmp_path, "apply", "a.norm", "loads", "-o", "scaled")
    scaled = pd.read_parquet(tmp_path / "scaled").sort_values(["site", "load"])
    assert scaled.to_dict("list") == {
        "load": [-1, 1, -1, 1],
        "year": [2024] * 4,
        "site": ["São P", "São P", "a/b", "a/b"],
    }
    # Outside the directories, the group is written as a column, so that revert finds it.
    reverted = run_cli(tmp_path, "revert", "a.norm", "scaled/*/site=a*", "--to", "csv")
    assert reverted.stdout == "load,site\n1,a/b\n3,a/b\n"
    run_cli(tmp_path, "fit", "loads", "--kind", "maxabs", "--select", "year", "-o", "b.norm")
    assert (
        "'year'" in run_cli(tmp_path, "apply", "b.norm", "loads", "-o", "other", fails=True).stderr
    )


def test_a_directory_that_cannot_be_listed_is_not_skipped(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("x\n1\n")
    (tmp_path / "private").mkdir()
    scandir = os.scandir

    # Permissions do not stop root, who runs the tests in a container.
    def scan_unless_private(path):
        if str(path).endswith("private"):
            raise PermissionError(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_private)
    with pytest.raises(PermissionError, match="private"):
        normserve.fit(tmp_path, kind="standardize")


@pytest.mark.service
def test_partitioned_json_lines_keep_their_format_and_fields(tmp_path):
    for site, lines in ((0, '{"x":1}\n{"x":2}\n'), (1, '{"x":5}\n{"x":10}\n')):
        (tmp_path / f"data/site={site}").mkdir(parents=True)
        (tmp_path / f"data/site={site}/part-0.json").write_text(lines)
    run_cli(tmp_path, "fit", "data", "--kind", "maxabs", "--by", "site", "-o", "a.norm")
    run_cli(tmp_path, "apply", "a.norm", "data", "-o", "scaled")
    assert (tmp_path / "scaled/site=1/part-0.json").read_text() == '{"x":0.5}\n{"x":1.0}\n'
