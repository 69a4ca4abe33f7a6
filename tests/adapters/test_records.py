from collections import Counter, defaultdict
from decimal import Decimal

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.data.adapters.base import run_tensor
from normserve.data.adapters.records import transform_records
from normserve.data.tables.records import NumericFieldSelector
from normserve.data.transform_options import APPLY
from normserve.errors import FeatureMismatch, InvalidData, InvalidTensor, UnknownMember
from normserve.fitting.batches import BatchStream

SPEC = {"kind": "standardize", "mean": [30, 100], "std": [10, 50], "columns": ["age", "income"]}
PEOPLE = normserve.from_spec(SPEC)


@pytest.fixture
def people(frontend):
    return frontend.serve(PEOPLE)


def test_a_record_keeps_its_order_and_its_other_fields(people):
    other = {"id": "007", "long": 2**70 + 1, "price": Decimal("1.10"), "data": [object()]}
    record = {"income": 200, **other, "age": 20}
    result = people.apply(record)
    assert list(result.items()) == [("income", 2.0), *other.items(), ("age", -1.0)]
    assert all(result[key] is value for key, value in other.items())
    assert people.revert(result) == record == {"income": 200, **other, "age": 20}


def test_records_match_by_name_in_any_field_order(people):
    records = [{"age": 40, "income": None}, {"note": "", "income": 0, "age": 30.0}]
    assert people.apply(records) == [
        {"age": 1, "income": None},
        {"note": "", "income": -2, "age": 0},
    ]
    assert people.apply(records, dtype="int8")[0] == {"age": 1, "income": None}
    assert np.isnan(people.apply({"age": np.nan, "income": pd.NA})["age"])


@pytest.mark.parametrize(
    "one", [1, True, np.True_, Decimal("1.0"), np.int8(1), np.float16(1), ml_dtypes.bfloat16(1)]
)
def test_every_number_type_is_accepted(one):
    assert PEOPLE.apply({"age": one, "income": one}) == {"age": -2.9, "income": -1.98}


@pytest.mark.parametrize(
    "cell",
    ["31", np.str_("31"), b"1", [1], 1j, np.timedelta64(1, "s"), 10**400, Decimal("1e400")],
    ids=lambda cell: type(cell).__name__,
)
def test_a_non_numeric_cell_error_names_its_record(cell):
    with pytest.raises(InvalidData, match=r"[Rr]ecord 2 .*'income'"):
        PEOPLE.apply([{"age": 1, "income": 1}, {"age": 1, "income": cell}])


@pytest.mark.parametrize("make", [dict, Counter, lambda fields: defaultdict(float, fields)])
def test_a_missing_field_error_suggests_a_close_match(people, make):
    with pytest.raises(FeatureMismatch, match=r"[Rr]ecord 2 .*'income'.*'Incme'"):
        people.apply([{"age": 1, "income": 1}, make({"age": 1, "Incme": 1})])


def test_a_subset_of_the_fields(people):
    assert people.revert([{"income": 1}, {"age": 1, "id": 5}]) == [
        {"income": 150},
        {"age": 40, "id": 5},
    ]
    assert people.apply({"income": 150}, subset=True) == {"income": 1}
    for records in ([{"id": 1}], [{"age": 1}, {"id": 1}]):
        with pytest.raises(FeatureMismatch, match=f"[Rr]ecord {len(records)} .*'age'"):
            people.revert(records)
    with pytest.raises(FeatureMismatch, match=r"[Rr]ecord 1 .*'id'.*extra=keep"):
        people.apply({"age": 1, "income": 1, "id": 1}, extra="error")


def test_fields_never_match_by_position_unasked():
    unnamed = normserve.from_spec(SPEC | {"columns": None})
    record = {"income": 200, "age": 20}
    with pytest.raises(FeatureMismatch, match=r"standardize.*columns="):
        unnamed.apply(record)
    assert unnamed.apply(record, columns=["age", "income"]) == {"income": 2, "age": -1}
    with pytest.raises(FeatureMismatch, match=r"axis 0.*feature_axis=-1"):
        normserve.from_spec(SPEC | {"feature_axis": 0}).apply([record, record])


def test_keys_need_not_be_text():
    bands = normserve.from_spec(SPEC | {"columns": ["450", "550"]})
    assert bands.apply({550: 200, 450: 20}) == {550: 2, 450: -1}
    with pytest.raises(InvalidTensor, match="'450'"):
        bands.apply({550: 200, 450: 20, "450": 1})


def test_the_runner_gets_one_tensor_in_the_fitted_order():
    seen = []

    def run(normalizer, tensor, options):
        seen.append((tensor.columns, tensor.data.tolist()))
        return run_tensor(normalizer, tensor, options)

    assert transform_records(PEOPLE, [], APPLY, run) == []
    transform_records(PEOPLE, [{"income": 2, "age": 1}] * 2, APPLY, run)
    assert seen == [(("age", "income"), [[1, 2], [1, 2]])]


def test_a_fit_requires_the_fields_of_its_first_batch():
    fields = NumericFieldSelector()
    first = fields.extract_tensor([{"a": 1, "id": "007", "b": None}])
    assert (first.columns, first.left_out) == (("a", "b"), ("id",))
    assert fields.extract_tensor([{"b": 4, "id": 7, "a": 3}]).data.tolist() == [[3, 4]]
    with pytest.raises(InvalidData, match=r"[Rr]ecord 3 .*'x'.*'b'"):
        fields.extract_tensor([{"a": 1, "b": "x"}])
    with pytest.raises(FeatureMismatch, match=r"[Rr]ecord 4 .*'b'"):
        fields.extract_tensor([{"a": 1}])
    with pytest.raises(FeatureMismatch, match="'c'"):
        fields.extract_tensor([{"a": 1, "b": 1, "c": 1}])


def test_records_fit_as_a_frame_does(frontend):
    records = [{"id": f"00{n}", "x": n, "y": None if n == 2 else n / 2} for n in range(5)]
    for data in (records, tuple(records), iter(records), [records[:2], records[2:]]):
        fitted = frontend.fit(data, kind="minmax")
        assert (fitted.columns, fitted.spec["max"]) == (("x", "y"), [4, 2])
        assert fitted.stats["missing"] == [0, 1]
    assert frontend.fit(records, kind="minmax", select=["y"]).columns == ("y",)
    assert normserve.fit(records, kind="minmax").warnings == (
        "Left out, as they are not numeric features: 'id'.",
    )
    marked = [{"x": 1}, {"x": "none"}, {"x": -200}]
    assert frontend.fit(marked, kind="minmax", na=["none", -200]).stats["missing"] == [2]


def test_a_generator_of_records_is_batched_even_if_it_reuses_one_dict():
    def records():
        record = {}
        for record["x"] in range(1000):
            yield record

    [batch] = BatchStream(records(), None, {"kind": "minmax"}, {})
    assert batch.data.ravel().tolist() == list(range(1000))


def test_maps_of_members_and_records(frontend):
    price = {"name": "price", "kind": "maxabs", "max_abs": 10, "feature_axis": None}
    multi = frontend.serve(
        normserve.from_spec({"kind": "multi", "members": [SPEC | {"name": "person"}, price]})
    )
    record = {"age": 40, "income": 0}
    result = {"age": 1, "income": -2}
    assert multi.apply({"person": record, "price": 5.0}) == {"person": result, "price": 0.5}
    assert multi.apply({"person": [record]}) == {"person": [result]}
    assert multi.apply(record, member="person") == result
    with pytest.raises(UnknownMember, match="'age'"):
        multi.apply(record)
    alone = normserve.from_spec({"kind": "multi", "members": [SPEC | {"name": "age"}]})
    assert frontend.serve(alone).apply(record) == result
    members = [{"name": "person", "kind": "minmax", "select": ["age"]}]
    fitted = frontend.fit({"person": [record, result]}, kind="multi", members=members)
    assert fitted.member("person").spec["max"] == [40]


@pytest.mark.service
def test_the_client_follows_a_ref_to_other_columns(client, name):
    record = {"age": 40, "income": 0, "height": 4}
    client.register(name, PEOPLE)
    assert client.apply(name, record) == {"age": 1, "income": -2, "height": 4}
    client.register(name, {"kind": "maxabs", "max_abs": [2, 8], "columns": ["age", "height"]})
    assert client.apply(name, record) == {"age": 20, "income": 0, "height": 0.5}
    client.register(name, {"kind": "maxabs", "max_abs": [1, 1, 3], "columns": list(record)})
    assert client.revert(name, record)["height"] == 12
