"""Pickles go through the stored format, and name no internal class."""

import copy
import io
import os
import pickle
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.errors import InvalidSpec, UnsupportedFormat
from normserve.sklearn import NormalizerTransformer
from tests.project.test_docs import find_code_blocks
from tests.serializer.test_training_values import (
    FITS,
    MAX_STATISTIC_COUNT,
    SMALL_FRAME,
    VALUES,
    count_training_values,
    parametrize_fits,
)
from tests.support import ROOT, assert_same_bits, skip_unless_available

STEP_CASES = ["exact", "sketched", "chain", "groups"]


class RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("normserve"):
            self.paths.add(f"{module}.{name}")
        return super().find_class(module, name)


def round_trip(value, *public_paths):
    """Return `value` after pickling, and assert which paths of normserve the pickle names."""
    unpickler = RecordingUnpickler(io.BytesIO(pickle.dumps(value)))
    unpickler.paths = set()
    loaded = unpickler.load()
    assert unpickler.paths == {"normserve._unpickle", *public_paths}
    return loaded


def fit_step(case, **parameters):
    data, spec = FITS[case]
    options = {key: value for key, value in spec.items() if key != "kind"}
    return NormalizerTransformer(spec["kind"], options=options, **parameters).fit(data), data


@parametrize_fits
def test_a_pickled_normalizer_has_no_training_values(data, spec):
    normalizer = normserve.fit(data, **spec)
    normalizer.apply(data)
    assert count_training_values(pickle.dumps(normalizer)) <= MAX_STATISTIC_COUNT
    loaded = round_trip(normalizer)
    assert (loaded, loaded.stats) == (normalizer, normalizer.stats)
    assert normserve.dumps(loaded) == normserve.dumps(normalizer)
    with pytest.raises(InvalidSpec, match="summary=True"):
        round_trip(loaded.summary).merge(normalizer.summary)


@parametrize_fits
def test_a_pickled_summary_and_a_copy_keep_the_training_values(data, spec):
    normalizer = normserve.fit(data, **spec)
    expected = normserve.dumps_summary(normalizer.summary)
    assert normserve.dumps_summary(round_trip(normalizer.summary)) == expected
    for duplicate in (copy.copy(normalizer), copy.deepcopy(normalizer)):
        assert normserve.from_summary(duplicate.summary) == normalizer


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol(protocol):
    normalizer = normserve.fit(SMALL_FRAME, kind="robust", by="shop")
    assert pickle.loads(pickle.dumps(normalizer, protocol)) == normalizer


def test_a_pickle_of_a_later_format_is_rejected():
    function, (format_number, *arguments) = normserve.preset("imagenet").__reduce__()
    with pytest.raises(UnsupportedFormat, match=f"format {format_number + 1}"):
        function(format_number + 1, *arguments)


@pytest.mark.parametrize("case", STEP_CASES)
def test_a_pickled_step_has_training_values_only_on_request(case):
    step, data = fit_step(case)
    assert count_training_values(pickle.dumps(step)) <= MAX_STATISTIC_COUNT
    loaded = round_trip(step, "normserve.sklearn.NormalizerTransformer")
    assert_same_bits(loaded.transform(data), step.transform(data))
    with pytest.raises(InvalidSpec, match="summary=True"):
        loaded.partial_fit(data)
    with_summary = round_trip(
        fit_step(case, summary=True)[0], "normserve.sklearn.NormalizerTransformer"
    )
    assert set(with_summary.partial_fit(data).normalizer_.stats["count"]) == {2 * len(data)}


@pytest.mark.parametrize("summary", [False, True])
@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_a_copied_step_is_fitted_further(copy_function, summary):
    step, data = fit_step("sketched", summary=summary)
    extended = copy_function(step).partial_fit(data[:9]).normalizer_
    assert extended.quantiles_exact
    assert extended == step.partial_fit(data[:9]).normalizer_


def test_a_tensor():
    groups = pd.DataFrame({"shop": ["north", "é"], "till": [1, 2]}, index=[5, 6])
    context = normserve.Tensor.of(VALUES[2:5], mask=[1, 0, 1])
    tensor = normserve.Tensor.of(VALUES[:2], columns=["a", "b"], context=context, groups=groups)
    loaded = round_trip(tensor)
    assert (loaded.columns, loaded.context.mask.tolist()) == (("a", "b"), [1, 0, 1])
    assert_same_bits(loaded.data, tensor.data)
    fitted = normserve.fit(loaded, kind="maxabs", by=["till", "shop"])
    assert list(fitted.groups) == [(1, "north"), (2, "é")]
    assert not np.shares_memory(copy.deepcopy(tensor).data, tensor.data)


@pytest.mark.system
@pytest.mark.parametrize("case", ["chain", "multi"])
def test_a_torch_module_keeps_its_dtype_mode_and_attributes(case):
    skip_unless_available(find_spec("torch"), "torch")
    import torch

    from normserve.torch import to_module

    data, spec = FITS[case]
    module = to_module(normserve.fit(data, **spec)).half().eval()
    module.label = "front"
    module.register_buffer("extra", torch.ones(1))
    assert count_training_values(pickle.dumps(module)) <= MAX_STATISTIC_COUNT
    loaded = round_trip(module)
    assert (loaded.training, loaded.label, repr(loaded)) == (False, "front", repr(module))
    assert loaded.state_dict().keys() == module.state_dict().keys()
    rows = torch.tensor(SMALL_FRAME[:3].to_numpy()).half()
    options = {"member": "x"} if case == "multi" else {}
    torch.testing.assert_close(loaded(rows, **options), module(rows, **options), rtol=0, atol=0)
    stream = io.BytesIO()
    torch.save(module, stream)
    moved = torch.load(io.BytesIO(stream.getvalue()), map_location="meta", weights_only=False)
    assert all(buffer.is_meta for buffer in moved.buffers())


WRITE_PLUGIN_PICKLES = """
import pickle, normserve
from log_scale import LogScale, LogScaleStrategy
pickle.dump(LogScale(unit=[2.0]), open("unregistered", "wb"))
normserve.register_kind(LogScale)
normserve.SERIALIZER.add(LogScaleStrategy())
rows, members = [[1.0], [3.0]], [{"name": "x", "kind": "fill,log_scale"}]
pickle.dump(normserve.fit(rows, kind="log_scale"), open("fitted", "wb"))
pickle.dump(normserve.fit(rows, kind="multi", members=members), open("nested", "wb"))
"""
READ_PLUGIN_PICKLE = """
import math, pickle, sys
loaded = pickle.load(open(sys.argv[1], "rb"))
assert math.isclose(loaded.apply([[2.0]]).item(), math.log(2))
assert bool(loaded.stats) == (sys.argv[1] != "unregistered")
"""


@pytest.mark.system
def test_a_plugin_is_unpickled_where_it_is_not_registered(tmp_path):
    (tmp_path / "log_scale.py").write_text(find_code_blocks(ROOT / "docs/plugins.md", "python")[0])
    environment = os.environ | {"NORMSERVE_KERNELS": "numpy"}
    readers = [[READ_PLUGIN_PICKLE, name] for name in ("unregistered", "fitted", "nested")]
    for arguments in ([WRITE_PLUGIN_PICKLES], *readers):
        subprocess.run(
            [sys.executable, "-c", *arguments], cwd=tmp_path, env=environment, check=True
        )
