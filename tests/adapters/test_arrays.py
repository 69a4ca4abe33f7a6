"""Array-likes, unsupported types, and data loaders."""

import re
from collections import UserList, deque
from decimal import Decimal

import netCDF4
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import normserve
from normserve.errors import InvalidSpec, InvalidTensor, UnknownMember

HALVES = normserve.from_spec({"kind": "maxabs", "max_abs": [2, 2]})
MASKED = np.ma.masked_equal([1, -999], -999)
X = np.float32([[1, 100], [3, 300]] * 2)


def fit(data, **options):
    return normserve.fit(data, kind="standardize", **options)


def test_objects_that_are_numbers(frontend):
    rows = [[Decimal("1.5"), True], [pd.NA, np.float32(3)]]
    for data in (rows, np.array(rows, object)):
        np.testing.assert_equal(frontend.serve(HALVES).apply(data), [[0.75, 0.5], [np.nan, 1.5]])
        assert frontend.fit(data, kind="maxabs").spec["max_abs"] == [1.5, 3]
    with pytest.raises(InvalidTensor, match="'2'"):
        HALVES.apply([Decimal(1), "2"])


@pytest.mark.parametrize(
    "data",
    [
        [[MASKED]],
        [[[[1, 2]], [MASKED]]],
        (deque([MASKED]),),
        UserList([MASKED]),
        np.array([1.0, np.ma.masked], object),
    ],
)
def test_a_masked_array_is_detected_at_any_depth(data):
    for call in (fit, HALVES.apply):
        with pytest.raises(InvalidTensor, match=r"mask=~x\.mask"):
            call(data)


@pytest.fixture
def variable(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("side", 2)
        variable = file.createVariable("x", "i2", ("side", "side"), fill_value=-999)
        variable[:] = [[1, -999], [3, 5]]
        yield variable


@pytest.mark.parametrize("make", [None, sparse.csr_matrix, sparse.coo_array, sparse.dok_array])
def test_the_error_suggests_a_working_conversion(make, variable, frontend):
    x = make(np.array([[1, 0], [3, 5]])) if make else variable
    calls = [frontend.serve(HALVES).apply, lambda data: frontend.fit(data, kind="minmax")]
    for call in calls:
        for data in (x, [x], [[x]]):
            with pytest.raises(InvalidTensor) as caught:
                call(data)
            line = re.search(r"Pass (.*)\.$", str(caught.value))[1]
            assert fit(eval(line, {"x": x, "numpy": np})).spec["mean"] == [2, 2.5 if make else 5]


@pytest.mark.system
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_torch_tensors_are_returned_as_arrays(torch, frontend, dtype):
    x = torch.tensor([[1.0, 3], [2, 4]], dtype=getattr(torch, dtype), requires_grad=True).T
    for data in (x, list(x)):
        result = frontend.serve(HALVES).apply(data)
        assert (type(result), result.tolist()) == (np.ndarray, [[0.5, 1], [1.5, 2]])
    assert frontend.fit(x, kind="minmax").spec["max"] == [3, 4]


@pytest.mark.system
def test_torch_tensors_that_numpy_cannot_hold(torch):
    x = torch.ones(2, 2)
    for data, pattern in (
        (x.to("meta"), r"x\.cpu"),
        (x.to_sparse(), "to_dense"),
        (x.to(torch.float8_e5m2), "Float8"),
        (torch.utils.data.TensorDataset(x, x), "DataLoader"),
    ):
        for call in (fit, HALVES.apply):
            with pytest.raises(InvalidTensor, match=pattern):
                call(data)


@pytest.mark.system
def test_a_loader_is_never_stacked(torch, frontend):
    x = torch.from_numpy(X)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x * 1000), batch_size=2)
    for data in (loader, list(loader), [tuple(map(np.asarray, batch)) for batch in loader]):
        with pytest.raises(InvalidTensor, match="item=0"):
            frontend.fit(data, kind="standardize")
        assert frontend.fit(data, kind="standardize", item=0).spec["mean"] == [2, 200]
    assert fit(next(iter(loader)), item=-1).spec["mean"] == [2000, 200_000]
    inputs_only = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=3)
    assert fit(inputs_only, feature_axis=1).spec["mean"] == [2, 200]


@pytest.mark.system
def test_a_loader_of_maps(torch, client, name):
    loader = torch.utils.data.DataLoader([{"x": row, "id": "a"} for row in X], batch_size=3)
    with pytest.raises(UnknownMember, match="item='x'"):
        fit(loader)
    opened = client.open_fit(name, kind="standardize")
    client.put_part(opened, 1, loader, item="x")
    client.put_part(opened, 2, normserve.summarize(loader, kind="standardize", item="x"))
    assert client.commit_fit(opened, 2)["spec"]["mean"] == [2, 200]


def test_a_list_of_arrays_is_batches_and_tuples_of_numbers_are_rows():
    for data in ([X, X * 3], ((2, 200), (6, 600)), [(2, 200), (6, 600)]):
        assert fit(data).spec["mean"] == [4, 400]


@pytest.mark.parametrize(
    ("data", "item", "error", "pattern"),
    [
        ([(X, X)], 2, InvalidTensor, "item=2.* 2 "),
        ([{"x": X}], "y", InvalidTensor, "item='y'.*'x'"),
        (iter([X]), 0, InvalidTensor, "item.*ndarray"),
        ([(X, X)], 1.5, InvalidSpec, r"item.*1\.5"),
        (iter([(X.tolist(), X.tolist())]), None, InvalidTensor, "item=0"),
    ],
)
def test_an_invalid_item_raises(data, item, error, pattern):
    with pytest.raises(error, match=pattern):
        fit(data, item=item)
