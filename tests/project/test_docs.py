"""Runs the examples of the README and the docs as they are written."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from benchmarks import chart
from tests.support import NUMPY_BACKEND_ENV, ROOT, Server, import_onnxruntime, skip_unless_available

pytestmark = pytest.mark.system


_ADDRESS = "127.0.0.1:8000"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if find_code_blocks(page, "(?:console|pycon)")],
    ids=lambda page: page.name,
)
def test_the_examples(page, tmp_path):
    if "onnxruntime" in "".join(find_code_blocks(page, "pycon")):
        import_onnxruntime()
    if "$ node " in page.read_text():
        modules = Path(sys.prefix, "node/node_modules")
        skip_unless_available(modules.exists(), "Node and npm")
        (tmp_path / "node_modules").symlink_to(modules)
    for name, source in re.findall(
        r"This is `(.+?)`:\n\n```\w+\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE
    ):
        (tmp_path / name).write_text(source)
    with (
        Server(tmp_path, env=NUMPY_BACKEND_ENV)
        if _ADDRESS in page.read_text()
        else nullcontext() as server
    ):

        def run(*command):
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            url = {"NORMSERVE_URL": server.url} if server else {}
            result = subprocess.run(
                command,
                cwd=tmp_path,
                env=os.environ | NUMPY_BACKEND_ENV | {"PATH": path} | url,
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stdout

        def replace_address(text):
            return text.replace(_ADDRESS, f"127.0.0.1:{server.port}") if server else text

        for step in re.split(
            r"^\$ ", replace_address("".join(find_code_blocks(page, "console"))), flags=re.MULTILINE
        )[1:]:
            command, expected_output = re.fullmatch(r"((?:.*\\\n)*.*)\n((?s:.*))", step).groups()
            pattern = ".*".join(map(re.escape, expected_output.strip().split("...")))
            assert re.fullmatch(
                pattern, printed := run("bash", "-ec", command).strip(), re.DOTALL
            ), printed

        (tmp_path / "examples.txt").write_text(
            replace_address("\n".join(find_code_blocks(page, "pycon")))
        )
        run(
            sys.executable,
            "-m",
            "doctest",
            "-o",
            "ELLIPSIS",
            "-o",
            "NORMALIZE_WHITESPACE",
            "examples.txt",
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_chart_shows_the_figures_of_its_page():
    """`python -m benchmarks.chart` regenerates it."""
    assert chart.CHART.read_text() == chart.draw_chart(chart.PAGE.read_text())
