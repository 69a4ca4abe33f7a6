"""A part without rows has no groups, and changes nothing."""

import pickle

import pytest

import normserve
from normserve.errors import DamagedBlob, InvalidData
from normserve.serializer.documents import encode_summary
from normserve.serializer.native import SUMMARY_HEADER, pack_document
from tests.groups.data import FEATURES, assert_equal, compute_expected, make_shops

FRAME = make_shops().assign(till=lambda value: value.index % 2)


@pytest.mark.parametrize("by", ["shop", ["shop", "till"]])
@pytest.mark.parametrize("kind", ["standardize", "robust", "fill,log1p,robust"])
@pytest.mark.parametrize(
    "copy",
    [
        lambda value: normserve.loads_summary(normserve.dumps_summary(value)),
        lambda value: pickle.loads(pickle.dumps(value)),
    ],
    ids=["blob", "pickle"],
)
def test_a_summary_without_groups_is_stored_and_merged(copy, kind, by):
    spec = {"kind": kind, "by": by, "select": FEATURES}
    empty = copy(normserve.summarize(FRAME[:0], **spec))
    full, expected = normserve.summarize(FRAME, **spec), normserve.fit(FRAME, **spec).apply(FRAME)
    for merged in (empty.merge(full), full.merge(empty), copy(empty.merge(empty)).merge(full)):
        assert_equal(normserve.from_summary(merged).apply(FRAME)[FEATURES], expected[FEATURES])
    with pytest.raises(InvalidData, match="'sales'"):
        normserve.from_summary(empty)


@pytest.mark.service
@pytest.mark.parametrize("kind", ["standardize", "robust"])
def test_a_part_may_be_empty(client, name, kind):
    fit_id = client.open_fit(name, kind=kind, by="shop", select=FEATURES)
    for number, part in enumerate((FRAME[:0], FRAME, FRAME[:0]), 1):
        client.put_part(fit_id, number, part)
    client.commit_fit(fit_id, 3)
    assert_equal(client.apply(name, FRAME)[FEATURES], compute_expected(FRAME, kind))


@pytest.mark.parametrize("empty", [[], {}, 0])
def test_a_blob_with_empty_quantiles_is_rejected(empty):
    document = encode_summary(normserve.summarize(FRAME, kind="robust", by="shop"))
    document["summary"]["groups"]["measures"]["robust"]["quantiles"] = empty
    with pytest.raises(DamagedBlob, match=r"quantiles.*groups"):
        normserve.loads_summary(SUMMARY_HEADER + pack_document(document))
