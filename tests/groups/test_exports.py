"""ONNX and torch take each row's group as an index, and match the library's results."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

import normserve
from normserve.errors import InvalidGroup
from tests.groups.data import FEATURES, assert_equal, compute_expected, make_shops
from tests.groups.test_fits import SPECS
from tests.support import import_onnxruntime, skip_unless_available

pytestmark = pytest.mark.system


FRAME = make_shops(200)
X, SHOPS = FRAME[FEATURES].to_numpy(), FRAME["shop"].tolist()


def run_onnx(fitted, direction, data, rows=None):
    model = normserve.dumps(
        fitted, format="onnx", direction=direction, input_dtype="float64", rank=2
    )
    session = import_onnxruntime().InferenceSession(model)
    listed = json.loads(
        session.get_modelmeta().custom_metadata_map[f"normserve.{direction}.groups"]
    )
    names = list(map(str, listed["groups"]))
    rows = [names.index(shop) for shop in SHOPS] if rows is None else rows
    return session.run(None, {session.get_inputs()[0].name: data, "groups": np.array(rows)})[0]


def run_torch(fitted, direction, data, rows=None):
    skip_unless_available(find_spec("torch"), "torch")
    import torch

    from normserve.torch import to_module

    module = to_module(fitted)
    rows = module.group_rows(SHOPS) if rows is None else torch.tensor(rows)
    return (module if direction == "apply" else module.revert)(torch.tensor(data), groups=rows)


@pytest.mark.parametrize("run", [run_onnx, run_torch])
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_an_export_matches_the_library(run, spec):
    fitted = normserve.fit(FRAME, by="shop", **spec)
    expected = fitted.apply(X, groups=SHOPS)
    assert_equal(run(fitted, "apply", X), expected, 1e-6)
    if "unit" not in str(spec):
        assert_equal(run(fitted, "revert", expected), fitted.revert(expected, groups=SHOPS), 1e-6)


@pytest.mark.parametrize("run", [run_onnx, run_torch])
def test_a_row_number_of_no_group_gives_nan_or_the_pooled_result(run):
    x, rows = np.ones((3, 2)), [-1, 6, 10**12]
    strict, lenient = (
        normserve.fit(FRAME, kind="minmax", by="shop", unseen=unseen)
        for unseen in ("error", "pooled")
    )
    assert np.isnan(np.asarray(run(strict, "apply", x, rows))).all()
    assert_equal(run(lenient, "apply", x, rows), lenient.pooled.apply(x))


def test_a_module_is_exported_with_its_groups_and_needs_them():
    skip_unless_available(find_spec("torch"), "torch")
    import torch

    from normserve.torch import to_module

    module = to_module(normserve.fit(FRAME, kind="standardize", by="shop"))
    inputs = torch.tensor(X), module.group_rows(SHOPS)
    assert_equal(torch.export.export(module, inputs).module()(*inputs), compute_expected(FRAME))
    assert module.groups[int(inputs[1][0])] in (SHOPS[0], 7)
    for invalid in (None, inputs[1][:1], inputs[1].float()):
        with pytest.raises(InvalidGroup, match=r"\b200\b"):
            module(inputs[0], groups=invalid)
