import json
import os
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import normserve
from normserve_client import Client
from normserve_service.cli import main
from tests.support import NUMPY_BACKEND_ENV, Server, build_divisor_spec

pytestmark = pytest.mark.service


@pytest.fixture
def run_command(server, tmp_path, monkeypatch, capsys):
    """Run a command against a real server, in this process to save the start-up time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NORMSERVE_URL", server.url)

    def run_command(arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["normserve", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run_command


def test_promote_roll_back_delete_and_prune(run_command, client, name):
    for number in range(1, 6):
        client.register(name, build_divisor_spec(number))
    run_command(f"alias {name} prod 1")
    run_command(f"alias {name} staging 3")
    assert (
        "passed \\x1b[31m"
        in run_command(f"alias {name} prod staging --comment 'passed \x1b[31m'").out
    )
    assert "at version 3" in run_command(f"rollback {name} prod --expected-version 1", 1).err
    assert run_command(f"prune {name} --keep 1 --dry-run").out.endswith("Would keep: 1, 3, 5\n")
    assert f"{name}@prod" in run_command(f"prune {name} --keep 1 --no-keep-rollback --dry-run").err
    assert run_command(f"rollback {name} prod --comment oops").out.endswith(
        "back at version 1, from 3\n"
    )
    for arguments, expected_text in (
        (f"delete {name}", "--all"),
        (f"delete {name}@prod", f"{name}@3"),
        (f"delete {name}@1", "'prod'"),
        (f"delete {name}@0", "version"),
        (f"delete {name} --all", "'prod', 'staging'"),
        (f"alias {name} prod --comment why", "--delete"),
        (f"alias {name} prod --expected-version 1", "--delete"),
        (f"alias {name} prod --delete --expected-version 0", "expected_version"),
        (f"alias {name} prod 0", "version"),
    ):
        assert expected_text in run_command(arguments, 1).err
    run_command(f"delete {name}@5")
    assert run_command(f"prune {name} --keep 1").out == "Deleted: 2\nKept: 1, 3, 4\n"
    assert client.alias_history(name, "prod")["history"][-1]["comment"] == "oops"


def test_copy_to_a_server_with_another_key(run_command, client, name, tmp_path, monkeypatch):
    original = client.fit(name, [[1.0], [3.0]], kind="robust", labels={"run": "7"})
    with (
        Server(tmp_path, env=NUMPY_BACKEND_ENV | {"NORMSERVE_WRITE_KEYS": "theirs"}) as other,
        Client(other.url, key="theirs") as target,
    ):
        copy = f"copy {name} --to-url {other.url}"
        # The target would accept this key, if it were sent there.
        monkeypatch.setenv("NORMSERVE_KEY", "theirs")
        assert "NORMSERVE_TO_KEY" in run_command(copy, 1).err
        monkeypatch.setenv("NORMSERVE_TO_KEY", "theirs")
        assert "reserved" in run_command(f"{copy} --alias latest", 1).err
        assert "--alias" in run_command(f"{copy} --comment why", 1).err
        assert target.list_normalizers() == []
        target.register(name, build_divisor_spec(2))
        assert run_command(f"{copy} --alias prod --comment why").out == f"{name}@2\n"
        copied = target.describe(f"{name}@prod")
        assert all(copied[key] == original[key] for key in ("digest", "labels", "stats"))
        monkeypatch.delenv("NORMSERVE_TO_KEY")
        within_server = f"copy {name} --url {other.url} --to-url {other.url}/ --name second"
        assert run_command(within_server).out == "second@1\n"


@pytest.mark.parametrize("file", ["a.norm", "a.json"])
def test_pull_then_push_keeps_the_labels(run_command, client, name, tmp_path, file):
    def push_and_get_labels(suffix, flags=""):
        return json.loads(run_command(f"push {name}-{suffix} {file} --json {flags}").out)["labels"]

    client.register(name, build_divisor_spec(2), labels={"run": "é:7", "by": "ci"})
    client.register(name, build_divisor_spec(2) | {"dtype": "float32"})
    run_command(f"pull {name}@1 -o {file}")
    assert push_and_get_labels(1) == {"run": "é:7", "by": "ci"}
    assert push_and_get_labels(2, "--label by:me") == {"run": "é:7", "by": "me"}
    normserve.save(normserve.from_spec(build_divisor_spec(3)), file)
    assert push_and_get_labels(3) == {}
    (tmp_path / f"{file}.labels").write_text("[1]")
    assert f"{file}.labels" in run_command(f"push {name} {file}", 1).err
    run_command(f"pull {name}@2 -o {file}")
    assert [path.name for path in tmp_path.iterdir()] == [file]


def test_apply_revert_and_inspect_take_a_ref(run_command, client, name, tmp_path, monkeypatch):
    client.register(name, build_divisor_spec(2), labels={"run": "7"})
    client.set_alias(name, "prod", 1)
    client.register(name, build_divisor_spec(4))
    (tmp_path / "x.json").write_text("[[8]]")
    assert json.loads(run_command(f"apply {name}@prod x.json").out)["data"] == [[4]]
    assert json.loads(run_command(f"revert {name} x.json").out)["data"] == [[32]]
    assert "[run:7]" in run_command(f"inspect {name}@prod").out
    assert "'mode'" in run_command(f"apply {name} x.json --mode min_max", 1).err
    url = os.environ["NORMSERVE_URL"]
    monkeypatch.delenv("NORMSERVE_URL")
    assert "--url" in run_command(f"inspect {name}@prod", 1).err
    assert json.loads(run_command(f"inspect {name} --json --url {url}").out)["version"] == 2


def test_files_are_distinguished_from_refs_by_content(run_command, client, name, tmp_path):
    half = normserve.from_spec(build_divisor_spec(2))
    for ref in (name, f"{name}.json"):
        client.register(ref, half)
    (tmp_path / "no suffix").write_bytes(normserve.dumps(half))
    (tmp_path / "stats.norm").write_text('{"a": {"min": [0], "max": [4], "count": [9]}}')
    assert "the same" in run_command(f"diff {name}.json 'no suffix'").out
    assert "differ" in run_command("diff stats.norm 'no suffix' --read mode=min_max").out
    (tmp_path / name).mkdir()
    assert "the same" in run_command(f"diff {name} {name}@1").out
    (tmp_path / name).rmdir()
    (tmp_path / name).write_text("a,b\n1,2\n")
    assert "holds no normalizer" in run_command(f"diff {name} {name}@1 --exit-code").err
    (tmp_path / name).write_bytes(normserve.dumps(half)[:-1])
    assert "checksum" in run_command(f"diff {name} {name}@1", 2).err
    (tmp_path / name).write_text(json.dumps(build_divisor_spec(3)))
    run_command(f"diff {name} {name}@1 --exit-code", 1)
    assert "As a file: There is none. As a ref: " in run_command(f"diff typo.norm {name}", 2).err


@pytest.mark.parametrize("kind", ["standardize", "quantile", "fill", "clip,log,minmax"])
def test_a_tolerance_bounds_the_real_change(run_command, kind):
    rows = np.random.default_rng(0).lognormal(0, 2, (3000, 1))
    rows[::17] = np.nan
    # Only the small values move, which evenly spaced inputs would not notice.
    fits = [normserve.fit(data, kind=kind) for data in (rows, np.where(rows < 1, rows / 2, rows))]
    normserve.save(fits[0], "a")
    normserve.save(fits[1], "b")
    change = np.nanmax(abs(fits[0].apply(rows) - fits[1].apply(rows)))
    assert "more than" in run_command(f"diff a b --exit-code --tolerance {0.9 * change}", 1).out
    report = json.loads(run_command("diff a b --json").out)
    assert report["largest_effect"] == pytest.approx(change, rel=0.1)
    assert "within" in run_command(f"diff a b --exit-code --tolerance {1.1 * change}").out


def test_no_tolerance_covers_other_options_or_groups(run_command):
    rows = [{"shop": shop, "x": x} for shop in "abc" for x in (1.0, 2.0)]
    fit = {"kind": "minmax", "by": "shop"}
    normserve.save(normserve.fit(rows, **fit), "a")
    for other in (normserve.fit(rows[:4], **fit), normserve.fit(rows, **fit, dtype="float16")):
        normserve.save(other, "b")
        assert not json.loads(run_command("diff a b --tolerance 1e9 --json").out)[
            "within_tolerance"
        ]
    assert "no tolerance covers" in run_command("diff a b --tolerance 1e9").out
    assert "at least 0" in run_command("diff a b --tolerance nan", 2).err
