"""Stored normalizers give the results that a43e087 gave, on every dtype, layout and container."""

import lzma
from functools import cache
from pathlib import Path

import msgpack
import numpy as np
import pytest

import normserve
from tests.compatibility.record_results import FITS
from tests.compatibility.result_cases import (
    compute_results,
    describe_result,
    list_table_cases,
    make_groups,
)
from tests.support import assert_close, assert_same_bits

# These use NumPy's transcendental functions, whose last bits depend on the processor.
INEXACT = {"log", "asinh", "logit", "box-cox", "quantile normal"}
TOLERANCES = {"float64": 1e-12, "float32": 2e-6, "float16": 2e-3, "bfloat16": 2e-2}

# a43e087 returned their frames and records in the input's order, which is wrong for the model.
REORDERED = {"sklearn columns", "sklearn remainder"}
# In these cases, the identity of a43e087 turned integer columns into floats, which rounds an id.
IDENTITY_INTEGER_CASES = {"pandas mixed", "polars", "arrow"}


@cache
def load_record():
    content = (Path(__file__).parent / "results-1/results.msgpack.xz").read_bytes()
    return msgpack.unpackb(lzma.decompress(content))


def load_array(values):
    return np.frombuffer(values["data"], values["dtype"]).reshape(values["shape"])


def move_columns_to_front(result, names):
    columns = {column["name"]: column for column in result["columns"]}
    return result | {"columns": list((dict.fromkeys(names) | columns).values())}


def assert_same_values(actual, expected, is_exact):
    assert (actual["dtype"], actual["shape"]) == (expected["dtype"], expected["shape"])
    dtype = expected["dtype"]
    actual, expected = (np.frombuffer(values["data"], dtype) for values in (actual, expected))
    if is_exact or dtype not in TOLERANCES:
        assert_same_bits(actual, expected)
    else:
        assert_close(actual, expected, TOLERANCES[dtype])


def assert_same_result(actual, expected, is_exact):
    match actual, expected:
        case {"data": _}, {"data": _}:
            assert_same_values(actual, expected, is_exact)
        case dict(), dict() if actual.keys() == expected.keys():
            for key in expected:
                assert_same_result(actual[key], expected[key], is_exact)
        case list(), list() if len(actual) == len(expected):
            for actual_item, expected_item in zip(actual, expected, strict=True):
                assert_same_result(actual_item, expected_item, is_exact)
        case _:
            assert actual == expected


@pytest.mark.system
@pytest.mark.parametrize("direction", ["apply", "revert"])
@pytest.mark.parametrize("name", load_record()["normalizers"])
def test_a_stored_normalizer_gives_the_recorded_results(name, direction):
    recorded = load_record()["normalizers"][name]
    normalizer = normserve.loads(recorded["blob"])
    assert normalizer.digest == recorded["digest"]
    inputs = {key: load_array(values) for key, values in recorded["inputs"].items()}
    window = inputs["apply"] if recorded["takes_context"] and direction == "revert" else None
    results = compute_results(normalizer, direction, inputs[direction], window)
    assert results.keys() == recorded[direction].keys()
    for case, expected in recorded[direction].items():
        if name in REORDERED and direction == "apply" and "columns" in expected:
            expected = move_columns_to_front(expected, normalizer.output_columns)
        if name == "identity" and case in IDENTITY_INTEGER_CASES:
            tables = {key: table for key, table, _ in list_table_cases(inputs[direction])}
            expected = describe_result(tables[case])
        try:
            assert_same_result(results[case], expected, name not in INEXACT)
        except AssertionError as error:
            error.add_note(f"In the case {case!r}.")
            raise


@pytest.mark.parametrize("name", FITS)
def test_a_fit_finds_the_recorded_parameters(name):
    data_set, spec = FITS[name]
    training_data = load_array(load_record()["training_sets"][data_set])
    fitted = normserve.fit(training_data, **spec)
    stored = normserve.loads(load_record()["normalizers"][name]["blob"])
    options = {"dtype": "float64"}
    if "groups" in spec:
        options["groups"] = make_groups(len(training_data))
    # A lambda is the result of a search, which stops at a tolerance.
    tolerance = 1e-6 if spec["kind"] == "power" else 1e-9
    actual, expected = (
        normalizer.apply(training_data, **options) for normalizer in (fitted, stored)
    )
    assert_close(actual, expected, tolerance)
