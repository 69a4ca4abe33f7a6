"""Every loop and branch of the affine kernel is bit-identical to the NumPy reference."""

from itertools import product

import numpy as np
import pytest

import normserve
from normserve.data.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from normserve.data.transform_options import TransformOptions
from normserve.engine import cpu, threads
from normserve.engine.fused import FusedPass
from normserve.engine.kernels.kernel_config import REAL_DTYPES, SPECIALIZED_CONFIGS
from normserve.errors import InvalidData
from tests.strategies import generate_values, use_numpy_backend
from tests.support import assert_same_bits

# This line length runs the loop of every vector width.
WIDTH = 32 + 8 + 4 + 2 + 1
RESULT_DTYPES = [dtype for dtype in REAL_DTYPES if dtype.kind != "b"]
NAMES = [f"c{index}" for index in range(WIDTH)]


def create_spec(axis=-1, center=50, **overrides):
    rng = np.random.default_rng(0)
    parameters = {"center": rng.normal(center, 3, WIDTH), "scale": rng.uniform(1, 9, WIDTH)}
    return {"kind": "affine", "feature_axis": axis, **parameters, **overrides}


def create_data(dtype, shape=(WIDTH, WIDTH)):
    return generate_values(
        np.random.default_rng(1), shape, np.dtype(dtype), special=(np.inf, -np.inf, -0.0)
    )


def assert_matches_reference(spec, direction, x, **options):
    """Check the result, and that nothing is written outside it. Return the pass that ran."""
    with use_numpy_backend():
        expected = getattr(normserve.from_spec(spec), direction)(x, **options)
    guarded_buffer = np.full(expected.size + 128, 7, expected.dtype)
    out, normalizer = guarded_buffer[64:-64].reshape(expected.shape), normserve.from_spec(spec)
    assert_same_bits(getattr(normalizer, direction)(x, out=out, **options), expected)
    assert np.all(guarded_buffer[:64] == 7)
    assert np.all(guarded_buffer[-64:] == 7)
    columns = options.pop("columns", None)
    return normalizer.get_plan(
        x, TransformOptions.parse(direction, options | {"columns": columns})
    ).executor


@pytest.mark.system
@pytest.mark.parametrize("work_dtype", [FLOAT32, FLOAT64])
def test_every_specialized_loop_is_reached(work_dtype):
    pairs = {
        (REAL_DTYPES[item.source], REAL_DTYPES[item.target])
        for item in SPECIALIZED_CONFIGS[work_dtype]
    }
    calls = [("apply", {}), ("apply", {"gain": 2, "shift": -1, "clip": [-9, 9]})]
    if work_dtype == FLOAT64:
        calls += [
            ("apply", {"center": 1e5}),
            ("revert", {}),
            ("revert", {"revert": {"clip": [0, 9]}}),
        ]
    reached = set()
    for (source, target), (direction, overrides), axis, step in product(
        pairs, calls, (0, 1), (1, 2, 3)
    ):
        # Rows this long are not merged into lines with one parameter per element.
        x = create_data(source, (WIDTH, step * (WIDTH + 128 * (axis == 0))))[:, ::step]
        executor = assert_matches_reference(
            create_spec(axis, **overrides), direction, x, dtype=target
        )
        if isinstance(executor, FusedPass) and executor.work == work_dtype:
            reached.add(executor.loop_number)
    expected = {
        number
        for number, config in enumerate(SPECIALIZED_CONFIGS[work_dtype])
        if REAL_DTYPES[config.target] != FLOAT16 or cpu.has_float16()
    }
    assert reached - {-1} == expected


@pytest.mark.system
@pytest.mark.parametrize("source", REAL_DTYPES, ids=str)
def test_every_pair_of_dtypes_in_either_byte_order(source):
    x = create_data(source)
    if source.kind in "iu":
        x.flat[:3] = np.iinfo(source).min, np.iinfo(source).max, np.iinfo(source).max - 1
    orders = [x] if source == BFLOAT16 else [x, x.astype(source.newbyteorder()).T]
    identity = {"kind": "maxabs", "max_abs": 1, "feature_axis": None}
    for array, target, spec in product(orders, RESULT_DTYPES, (create_spec(), identity)):
        assert_matches_reference(spec, "apply", array, dtype=target)


@pytest.mark.parametrize("dtype", [item for item in RESULT_DTYPES if item.kind in "iu"], ids=str)
def test_integer_results_round_to_even_and_saturate(dtype):
    limits = np.iinfo(dtype)
    x = np.resize([0.5, 1.5, 2.5, 2.500001, -np.inf, np.inf, -1e30, 1e30], WIDTH)
    identity = normserve.from_spec({"kind": "maxabs", "max_abs": 1, "feature_axis": None})
    expected = [0, 2, 2, 3, limits.min, limits.max, limits.min, limits.max] * WIDTH
    assert identity.revert(x, dtype=dtype).tolist() == expected[:WIDTH]


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_nan_anywhere_rejects_an_integer_result_unless_it_is_masked(monkeypatch, dtype):
    monkeypatch.setattr(threads, "ELEMENTS_PER_THREAD", 10)
    monkeypatch.setenv("NORMSERVE_THREADS", "2")
    normalizer = normserve.from_spec(create_spec())
    for row, column in product((0, 39), range(WIDTH)):
        x = np.ones((40, WIDTH), np.float32)
        x[row, column] = np.nan
        with pytest.raises(InvalidData, match="NaN"):
            normalizer.revert(x, dtype=dtype)
        assert normalizer.revert(x, dtype=dtype, mask=x == 1)[row, column] == 0


@pytest.mark.parametrize("dtype", [*REAL_DTYPES, ">f4", ">i8"], ids=str)
def test_masks_of_every_dtype_and_layout(dtype):
    valid_mask = np.random.default_rng(2).random((WIDTH, WIDTH)) < 0.5
    mask, x = np.where(valid_mask, 1, -0.0).astype(dtype), create_data("float32")
    for array in (mask, mask.T, mask[::-1], mask[0], mask[:, 0]):
        assert_matches_reference(create_spec(), "apply", x, mask=array)
        assert_matches_reference(create_spec(), "apply", x, mask=array, columns=NAMES[::-1])
        assert_matches_reference(
            create_spec(columns=NAMES), "apply", x, mask=array, columns=NAMES[::-1]
        )


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int16"])
@pytest.mark.parametrize(("axis", "run"), [(0, 3), (0, 200), (1, 1), (1, 5), (2, 9)])
def test_reordered_and_passthrough_columns(dtype, axis, run):
    names = np.random.default_rng(3).permutation([*NAMES[3:], "id", "time"]).tolist()
    shape = [2, run]
    shape.insert(axis, len(names))
    x, spec = create_data(dtype, shape), create_spec(axis, columns=NAMES, clip=[-2, 2])
    for array in (x, np.asfortranarray(x), x[::-1, ::-1, ::-1]):
        executor = assert_matches_reference(
            spec, "apply", array, columns=names, subset=True, extra="keep"
        )
        assert isinstance(executor, FusedPass) == (dtype != "int16")
        assert_matches_reference(spec, "revert", array, columns=names, extra="keep")
