"""The torch modules, scikit-learn steps, sketches and stores of a43e087 load completely."""

import json
import pickle
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import normserve
from normserve_client import Client
from normserve_service.store.backups import restore_backup
from tests.compatibility.record_objects import (
    FITS,
    FRAME,
    ROWS,
    apply_normalizer,
    get_transformer_data,
    make_probe,
    run_module,
)
from tests.compatibility.record_postgres import ALL_TIME, NO_EXPIRY_FLAGS
from tests.support import NUMPY_BACKEND_ENV, Server, assert_close, skip_unless_available

DIRECTORY = Path(__file__).parent / "objects-1"
RECORDED = json.loads((DIRECTORY / "objects.json").read_text())
# How far a result may move when its quantiles are estimated by another sketch.
SKETCH_TOLERANCE = 0.01


def load_pickle(file_name):
    return pickle.loads((DIRECTORY / file_name).read_bytes())


@pytest.fixture
def torch():
    skip_unless_available(find_spec("torch"), "torch")
    import torch

    return torch


@pytest.mark.parametrize("name", RECORDED["normalizers"])
def test_normalizers_keep_their_digests_and_results(name):
    expected = RECORDED["normalizers"][name]
    files = [normserve.load(DIRECTORY / f"{name}{suffix}") for suffix in (".norm", ".json")]
    for normalizer in (*files, load_pickle(f"{name}.used.pickle")):
        assert normalizer.digest == expected["digest"]
        assert_close(apply_normalizer(normalizer, name), expected["apply"], 1e-12)


# A window has no parameters, so its normalizer keeps no summary.
@pytest.mark.parametrize("name", [name for name in FITS if name != "window"])
def test_summaries_merge_with_new_ones(name):
    data, spec = FITS[name]
    expected = apply_normalizer(normserve.fit([data, data], **spec), name)
    tolerance = SKETCH_TOLERANCE if name.startswith("sketched") else 1e-6
    normalizers = normserve.load(DIRECTORY / f"{name}.norm"), load_pickle(f"{name}.used.pickle")
    for summary in (load_pickle(f"{name}.summary.pickle"), *(n.summary for n in normalizers)):
        merged = normserve.from_summary(summary.merge(normserve.summarize(data, **spec)))
        assert_close(apply_normalizer(merged, name), expected, tolerance)


@pytest.mark.system
@pytest.mark.parametrize("name", RECORDED["modules"])
def test_torch_modules_give_the_same_results(name, torch):
    from normserve.torch import to_module

    rebuilt = to_module(normserve.load(DIRECTORY / f"{name}.norm"))
    rebuilt.load_state_dict(torch.load(DIRECTORY / f"{name}.state.pt"))
    for module in (load_pickle(f"{name}.module.pickle"), rebuilt):
        for call, actual in run_module(module, name).items():
            assert_close(actual, RECORDED["modules"][name][call])


@pytest.mark.system
def test_a_saved_model_keeps_its_precision(torch):
    model = torch.load(DIRECTORY / "half.model.pt", weights_only=False)
    result = model(torch.tensor(make_probe("chain")[0]).half())
    expected = torch.tensor(RECORDED["modules"]["chain"]["forward"]).relu()
    assert result.dtype == torch.float16
    assert_close(result.float(), expected, 2e-3)


@pytest.mark.parametrize("name", RECORDED["transformers"])
def test_transformers_give_the_same_results(name):
    transformer, data = load_pickle(f"{name}.transformer.pickle"), get_transformer_data(name)
    assert_close(transformer.transform(data[:4]), RECORDED["transformers"][name], 1e-12)
    if name in FITS:
        counts = transformer.partial_fit(data).normalizer_.stats["count"]
        assert set(counts) == {2 * len(data)}


def test_a_tensor_keeps_its_groups():
    tensor = load_pickle("tensor.pickle")
    normalizer = normserve.fit(FRAME[:2], kind="maxabs", groups=["north", 7])
    assert normalizer.apply(tensor).tolist() == [[1, 1, 1]] * 2


@pytest.mark.service
def test_a_store_with_recipes_and_groups_serves_and_extends(tmp_path, location):
    if location.startswith("sqlite"):
        location = shutil.copy(DIRECTORY / "store.sqlite", tmp_path)
    else:
        restore_backup(DIRECTORY / "store.sqlite", location)
    with (
        Server(tmp_path, "--store", location, *NO_EXPIRY_FLAGS, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        features = client.drift("chain", window=ALL_TIME)["features"]
        for actual, expected in zip(features, RECORDED["store"]["drift"]["features"], strict=True):
            assert actual["sample_size"] == expected["sample_size"] > 0
            assert actual["mean_shift"] == pytest.approx(expected["mean_shift"])
        for name, expected in RECORDED["normalizers"].items():
            probe, options = make_probe(name)
            assert client.describe(name)["digest"] == expected["digest"]
            assert_close(client.apply(name, probe, **options), expected["apply"], 1e-12)
        for name in ("sketched_chain", "sketched_groups"):
            assert client.fit(name, FITS[name][0], extend=True)["stats"]["count"] == [2 * len(ROWS)]
        client.commit_fit(RECORDED["store"]["open_fit"], 1)
        actual = apply_normalizer(client.load("parts"), "sketched_groups")
        assert_close(actual, RECORDED["normalizers"]["sketched_groups"]["apply"], SKETCH_TOLERANCE)
