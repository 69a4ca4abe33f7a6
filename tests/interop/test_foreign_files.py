"""Errors for files in no supported format, and for a directory where a file is expected."""

import pytest

import normserve
from normserve.errors import InvalidInput, InvalidSpec, NormserveError
from tests.interop.test_lerobot_processors import create_zip, encode_state
from tests.support import assert_problem, run_cli


@pytest.mark.parametrize("load", [normserve.load, normserve.load_tensor])
def test_the_error_lists_the_files_of_a_directory(load, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InvalidInput, match=rf"{tmp_path.name}.*'config\.json'"):
        load(tmp_path)


@pytest.mark.service
def test_the_command_line_lists_them_too(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    assert "'config.json'" in run_cli(tmp_path, "inspect", "model", fails=True).stderr


FOREIGN = {
    "plans": b'{"plans_name": "plans", "intensities": {"0": {"mean": 90.0, "std": 30.0}}}',
    "settings": b'{"name": "net", "normalization": {"mean": [0.5], "std": [0.2]}}',
    "lines": b'{"episode_index": 0, "length": 9}\n{"episode_index": 1, "length": 7}\n',
    "yaml": b"model:\n  name: net\n  sizes: [1, 2, 3]\nseed: 7\n",
    "toml": b'[model]\nname = "net"\n',
    "zip": create_zip({"notes.json": b"{}"}),
}


@pytest.mark.service
@pytest.mark.parametrize("file", FOREIGN)
def test_the_error_for_a_foreign_file_lists_the_formats(file, http, name, tmp_path):
    with pytest.raises(NormserveError, match=r"formats espnet, funasr, .*, wenet") as raised:
        normserve.loads(FOREIGN[file])
    assert "not a normalizer that normserve reads" in str(raised.value)
    reply = http.put(f"/{name}", content=FOREIGN[file])
    assert_problem(reply, raised.value.status, raised.value.code, "open_clip")
    (tmp_path / "file").write_bytes(FOREIGN[file])
    # For inspect, JSON Lines are valid data.
    arguments = ("apply", "file", "file") if file == "lines" else ("inspect", "file")
    stderr = run_cli(tmp_path, *arguments, fails=True).stderr
    assert "not a normalizer" in stderr
    assert "open_clip" in stderr


def test_a_state_file_alone_points_to_its_json():
    with pytest.raises(NormserveError, match=r"LeRobot.*JSON"):
        normserve.loads(encode_state())


@pytest.mark.system
def test_the_small_files_of_the_corpus(corpus):
    with pytest.raises(InvalidSpec, match=r"not a normalizer that normserve reads.*lerobot"):
        normserve.load(corpus / "inputs/foreign_stats_e.json")
    with pytest.raises(InvalidSpec, match=r"audio.*per_sample"):
        normserve.load(corpus / "inputs/audio_config.json")
