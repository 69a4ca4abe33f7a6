"""The processors of a checkpoint, in the layout that LeRobot saves."""

import io
import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import normserve
from normserve.errors import DecodeError, InvalidInput, InvalidSpec, LimitExceeded
from tests.interop.support import assert_all_interfaces_read
from tests.interop.test_robots import KEYS, STATS, X, Y
from tests.support import assert_close, assert_problem, run_cli

EPSILON = 1e-3
FEATURES = {
    "observation.state": {"type": "STATE", "shape": [3]},
    "observation.images.top": {"type": "VISUAL", "shape": [3, 4, 4]},
    "observation.environment_state": {"type": "ENV", "shape": [3]},
    "action": {"type": "ACTION", "shape": [3]},
}
MODES = {"STATE": "MEAN_STD", "VISUAL": "MEAN_STD", "ACTION": "MIN_MAX"}
CAMERA = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "min": [0.9] * 3}
PRE, POST = "policy_preprocessor.json", "policy_postprocessor.json"


def encode_state(**features):
    features = {
        "observation.state": STATS,
        "observation.images.top": CAMERA,
        "action": STATS,
    } | features
    return safetensors.numpy.save(
        {
            f"{name}.{key}": np.array(values, "f4")
            for name, stats in features.items()
            for key, values in stats.items()
        }
    )


def encode_processor(
    step="normalizer_processor", state_file="pre.safetensors", others=(), **changes
):
    config = {"eps": EPSILON, "features": FEATURES, "norm_map": MODES} | changes
    steps = [
        {"registry_name": "rename_observations_processor", "config": {"rename_map": {}}},
        {"registry_name": "device_processor", "config": {"device": "cpu"}},
        {"registry_name": step, "config": config, "state_file": state_file},
        *others,
    ]
    return json.dumps({"name": "policy_preprocessor", "steps": steps}, indent=2).encode()


CHECKPOINT = {
    "config.json": b'{"type": "act"}',
    "train_config.json": b'{"steps": 100000}',
    POST: encode_processor(
        "unnormalizer_processor", "post.safetensors", features={"action": FEATURES["action"]}
    ),
    PRE: encode_processor(),
    "pre.safetensors": encode_state(),
    "post.safetensors": encode_state(),
}


def create_zip(files, directory=""):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(directory + name, content)
    return stream.getvalue()


def write_files(directory, files):
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def load_processor(content, **options):
    return normserve.loads(create_zip({PRE: content, "pre.safetensors": encode_state()}), **options)


@pytest.mark.parametrize(
    ("lerobot_mode", "mode"),
    list(zip(("MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"), KEYS, strict=True)),
)
def test_the_file_gives_the_mode_and_the_epsilon(lerobot_mode, mode):
    action = load_processor(encode_processor(norm_map={"ACTION": lerobot_mode})).member("action")
    a, b = (np.array(STATS[key], "f4").astype("f8") for key in KEYS[mode])
    if mode == "mean_std":
        applied, reverted = (X - a) / (b + EPSILON), Y * b + a
    else:
        width = np.where(a == b, EPSILON, b - a)
        applied, reverted = 2 * (X - a) / width - 1, (Y + 1) / 2 * width + a
    assert_close(action.apply(X), applied, 1e-12)
    assert_close(action.revert(Y), reverted, 1e-12)


def test_cameras_and_features_that_are_left_alone():
    normalizer = load_processor(
        encode_processor(normalize_observation_keys=["observation.images.top"])
    )
    image = np.random.default_rng(0).random((2, 3, 3, 3))
    mean, std = (np.reshape(CAMERA[key], (3, 1, 1)) for key in ("mean", "std"))
    expected = (image - mean) / (std + EPSILON)
    assert_close(normalizer.member("observation.images.top").apply(image), expected, 1e-6)
    kinds = [member.kind for member in normalizer.members.values()]
    assert kinds == ["identity", "affine", "identity", "affine"]
    assert not any(
        "cannot be true" in warning or "other steps" in warning for warning in normalizer.warnings
    )


def test_other_steps_are_named():
    others = [
        {"registry_name": "relative_actions_processor", "config": {"enabled": False}},
        {"registry_name": "tokenizer_processor", "state_file": "/not/read"},
        {"class": "my.own.NormalizerProcessorStep"},
    ]
    warning = load_processor(encode_processor(others=others)).warnings[0]
    assert warning.endswith("job: 'tokenizer_processor', 'my.own.NormalizerProcessorStep'.")


@pytest.mark.service
def test_a_path_a_directory_and_a_zip_in_every_interface(server, http, name, tmp_path):
    content = create_zip(CHECKPOINT | {"__MACOSX/._a.json": b"\0\5\x16\7"}, "pretrained_model/")
    expected = assert_all_interfaces_read(http, name, tmp_path, content)
    assert list(expected.members) == list(FEATURES)
    directory = write_files(tmp_path / "model", CHECKPOINT)
    assert (
        normserve.load(directory) == normserve.load(directory / PRE, format="lerobot") == expected
    )
    assert normserve.load(directory / POST).member() == expected.member("action")
    description = json.loads(run_cli(tmp_path, "inspect", f"model/{PRE}", "--json").stdout)
    pushed = run_cli(tmp_path, "push", name, f"model/{PRE}", "--json", "--url", server.url)
    assert description["digest"] == json.loads(pushed.stdout)["digest"] == expected.digest


def test_the_links_of_a_hub_cache(tmp_path):
    blobs = write_files(tmp_path / "blobs", {"a": encode_processor(), "b": encode_state()})
    snapshot = tmp_path / "main"
    snapshot.mkdir()
    (snapshot / PRE).symlink_to(blobs / "a")
    (snapshot / "pre.safetensors").symlink_to(blobs / "b")
    assert normserve.load(snapshot / PRE) == load_processor(encode_processor())


@pytest.mark.service
def test_a_state_file_is_only_looked_up_in_the_directory_of_its_json(
    http, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(write_files(tmp_path, {"pre.safetensors": encode_state()}))
    directory = write_files(tmp_path / "model", {PRE: encode_processor()})
    split_zip = create_zip({f"model/{PRE}": encode_processor(), "pre.safetensors": encode_state()})
    for source in (directory / PRE, encode_processor(), split_zip):
        with pytest.raises(InvalidInput, match=r"'pre\.safetensors'.*missing"):
            normserve.load(source)
    assert_problem(
        http.put(f"/{name}", content=encode_processor()), 422, "invalid_input", "one zip"
    )
    for state_file in ("../pre.safetensors", str(tmp_path / "pre.safetensors"), "notes.txt", 7):
        content = encode_processor(state_file=state_file)
        for source in (write_files(directory, {PRE: content}) / PRE, create_zip({PRE: content})):
            with pytest.raises(InvalidSpec, match="state_file"):
                normserve.load(source)


def test_a_feature_without_statistics_is_an_error_unless_that_is_meant():
    content = encode_processor(norm_map=MODES | {"ENV": "MIN_MAX"})
    with pytest.raises(InvalidSpec, match=r"'observation\.environment_state'.*mode=NAME:identity"):
        load_processor(content)
    assert load_processor(content, mode="observation.environment_state:identity") == load_processor(
        encode_processor()
    )
    with pytest.raises(InvalidSpec, match=r"nothing.*mode=NAME:identity"):
        load_processor(encode_processor(state_file=None))
    assert len(normserve.loads(encode_processor(state_file=None, norm_map={})).members) == 4


@pytest.mark.parametrize(
    ("changes", "error", "mentions"),
    [
        (
            {"post.safetensors": encode_state(action=STATS | {"min": [-9] * 3})},
            InvalidSpec,
            r"policy_postprocessor.*'action'",
        ),
        ({"pre.safetensors": encode_state(action={"min": [0] * 3})}, InvalidSpec, r"max.*'min'"),
        ({"pre.safetensors": encode_state()[:-1]}, DecodeError, "state file 'pre.safetensors'"),
        ({"pre.safetensors": bytes(2**21)}, LimitExceeded, "max_body_bytes"),
        ({PRE: encode_processor(norm_map={"ACTION": "LOG"})}, InvalidSpec, "MEAN_STD"),
        ({PRE: encode_processor(norm_map={"Action": "MIN_MAX"})}, InvalidSpec, "type 'Action'"),
        ({PRE: encode_processor(features={"a": {"type": "state"}})}, InvalidSpec, "type 'state'"),
        ({PRE: encode_processor(eps="small")}, InvalidSpec, "eps"),
        ({PRE: encode_processor(features=[])}, InvalidSpec, "features"),
        (
            {PRE: encode_processor(others=json.loads(encode_processor())["steps"])},
            InvalidSpec,
            "several",
        ),
        (
            {PRE: encode_processor("masked_normalizer"), POST: b""},
            InvalidSpec,
            "'masked_normalizer'",
        ),
    ],
)
def test_invalid_checkpoints_are_rejected(changes, error, mentions):
    with pytest.raises(error, match=mentions):
        normserve.loads(
            create_zip(CHECKPOINT | changes), limits=normserve.Limits(max_body_bytes=2**20)
        )


@pytest.mark.system
def test_the_processor_of_the_corpus(corpus):
    with pytest.raises(InvalidInput, match=r"step\.safetensors"):
        normserve.load(corpus / "inputs/foreign_stats_d.json")
