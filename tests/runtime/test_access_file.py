import re
import subprocess

import pytest

from normserve.errors import InvalidInput
from normserve_service.access import Identity, Permission
from normserve_service.access.keys import read_keys
from normserve_service.settings import Settings
from tests.support import ROOT, find_free_port, run_cli

SECRET = "f3a9c0d17be24a6588d1"
ENTRY = f'[keys.ci]\nkey = "{SECRET}"\nscope = "write"\n'


def read_access_file(directory, content, **settings):
    (file := directory / "access.toml").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_keys(Settings(access_file=file, **settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_windows_access_file_works_with_plain_keys(tmp_path, encoding):
    text = f'# Für CI\n{ENTRY}names = ["a-*"]\n[keys."b.c"]\nkey = "k"\nscope = "read"'
    assert read_access_file(
        tmp_path, text.replace("\n", "\r\n").encode(encoding), read_keys="plain"
    ) == {
        b"plain": Identity(Permission.READ),
        SECRET.encode(): Identity(Permission.WRITE, "ci", ("a-*",)),
        b"k": Identity(Permission.READ, "b.c"),
    }


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("", r"\[keys.NAME].*none"),
        (ENTRY.encode("utf-16"), "UTF-8"),
        (ENTRY + "names = " + "[" * 3000, "nested"),
        (ENTRY + "names = " + "1" * 5000, "digits"),
        (f'key = "{SECRET}"', r"\[keys.NAME].*'key'"),
        (ENTRY.replace("keys.", "key."), r"\[keys.NAME].*'key'"),
        (f'[keys]\nci = "{SECRET}"', "'ci'.*keys.NAME"),
        (f'[keys]\n{SECRET} = "write"', "entry number 1.*keys.NAME"),
        (f'[keys.{SECRET}]\nscope = "write"', "entry number 1.*`key` must"),
        (ENTRY.replace(f'"{SECRET}"', SECRET), "TOML.*'ci'"),
        (ENTRY + ENTRY, "TOML.*'ci'"),
        (ENTRY + ENTRY.replace("ci", "cd"), "'cd'.*`key`.*'ci'"),
        (ENTRY.replace(SECRET, "plain"), "'ci'.*`key`.*read or write"),
        (ENTRY.replace(SECRET, f"{SECRET} "), "'ci'.*`key` must"),
        (ENTRY.replace(SECRET, ""), "'ci'.*`key` must"),
        (ENTRY.replace('"write"', '"admin"'), "'ci'.*`scope`"),
        (ENTRY.replace('"write"', '["write"]'), "'ci'.*`scope`"),
        (
            ENTRY + 'name = ["a"]',
            "'ci'.*'name'",
        ),
        (ENTRY + f"{SECRET} = 1", "'ci'.*key, scope and names"),
        (ENTRY.replace("ci", "team.ci"), 'keys."a.b"'),
        (ENTRY + 'names = "a*"', "'ci'.*`names`.*list"),
        (ENTRY + "names = []", "'ci'.*`names`.*empty"),
        (ENTRY + 'names = ["a*", "b, c"]', "'ci': Pattern 2 .*`names`"),
        (ENTRY + 'names = ["a@prod"]', "'ci': Pattern 1"),
        (ENTRY + 'names = ["^a.*$"]', "'ci': Pattern 1"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_malformed_file_names_its_entry_and_no_secret(tmp_path, content, pattern):
    with pytest.raises(InvalidInput, match=pattern) as raised:
        read_access_file(tmp_path, content, read_keys="plain")
    assert SECRET not in str(raised.value)


@pytest.mark.service
def test_a_malformed_access_file_stops_startup(tmp_path):
    (tmp_path / "access.toml").write_text(ENTRY + "names = 1")
    flags = "--access-file", "access.toml", "--port", find_free_port()
    assert (
        "'access.toml': In the entry 'ci'" in run_cli(tmp_path, "serve", *flags, fails=True).stderr
    )


@pytest.mark.parametrize("key", ["REPLACE-ME", "REPLACE-ME-TOO", "changeme", "KEY", "PASSWORD"])
def test_a_placeholder_is_refused_in_every_source_of_keys(tmp_path, key):
    (access_file := tmp_path / "access.toml").write_text(ENTRY.replace(SECRET, key))
    (keys_file := tmp_path / "keys").write_text(f"{SECRET}\n{key}\n")
    for source in (
        {"access_file": access_file},
        {"write_keys_file": keys_file},
        {"read_keys": f"{SECRET},{key}"},
    ):
        with pytest.raises(InvalidInput, match="placeholder"):
            read_keys(Settings(**source))


@pytest.mark.system
def test_the_documented_access_file_has_valid_keys(tmp_path):
    [script] = re.findall(r"(?ms)^\(umask.*?^END$", (ROOT / "docs/access.md").read_text())
    subprocess.run(["sh", "-c", script], cwd=tmp_path, check=True)
    identities = read_keys(Settings(access_file=tmp_path / "access.toml")).values()
    assert [identity.actor for identity in identities] == ["vision-ci", "prometheus"]
