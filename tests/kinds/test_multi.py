import json

import numpy as np
import pytest

import normserve
from normserve import Tensor
from normserve.errors import FeatureMismatch, InvalidData, InvalidSpec, InvalidTensor, UnknownMember
from tests.support import assert_close, assert_same_bits

# They have equal widths, so only their values reveal swapped members.
FEATURES, LABELS = np.array([[0.0, 10], [2, 30]]), np.array([[100.0, -5], [300, 5]])
IDS = np.array([2**60 + 1, 7])
MEMBERS = [
    {"name": "features", "kind": "standardize", "columns": ["a", "b"]},
    {"name": "labels", "kind": "minmax"},
    {"name": "ids", "kind": "identity"},
    {"name": "pixels", "preset": "zero_to_one"},
]
MULTI = normserve.fit({"features": FEATURES, "labels": LABELS}, kind="multi", members=MEMBERS)


@pytest.mark.parametrize(
    "multi",
    [
        MULTI,
        normserve.loads(normserve.dumps(MULTI)),
        normserve.from_spec(json.loads(json.dumps(MULTI.spec))),
    ],
)
def test_members_work_together_and_singly(multi):
    assert multi == MULTI
    results = multi.apply({"labels": LABELS, "features": FEATURES, "ids": IDS, "pixels": [[255]]})
    assert {name: array.tolist() for name, array in results.items()} == {
        "labels": [[0, 0], [1, 1]],
        "features": [[-1, -1], [1, 1]],
        "ids": IDS.tolist(),
        "pixels": [[1]],
    }
    assert multi.revert([[0.5, 0.5]], member="labels").tolist() == [[200, 0]]
    assert multi.revert({"features": [[1.0]]}, columns={"features": ["b"]})[
        "features"
    ].tolist() == [[30]]


def test_masks_are_per_member():
    data, masks = (
        {"features": FEATURES, "labels": LABELS, "ids": IDS},
        {"features": [1, 0], "labels": [0, 1], "ids": [0, 1]},
    )
    fitted = normserve.fit(data, mask=masks, kind="multi", members=MEMBERS)
    assert (
        fitted.stats["features"]["max"],
        fitted.stats["labels"]["max"],
        fitted.stats["ids"],
    ) == ([0, 10], [300, 5], None)
    assert [warning.partition(":")[0] for warning in fitted.warnings] == ["features", "labels"]
    results = MULTI.apply(data, mask=masks)
    assert [array.tolist() for array in results.values()] == [
        [[-1, -1], [0, 0]],
        [[0, 0], [1, 1]],
        [0, 7],
    ]


def test_members_may_arrive_apart_and_merge():
    batches = [
        {"features": FEATURES[:1]},
        {"labels": LABELS},
        {"features": Tensor(FEATURES[1:, ::-1], ("b", "a"))},
    ]
    assert normserve.fit(batches, kind="multi", members=MEMBERS) == MULTI
    stored = normserve.loads(normserve.dumps(MULTI))
    more = normserve.summarize({"labels": LABELS * 2}, kind="multi", members=MEMBERS)
    merged = normserve.from_summary(stored.summary.merge(more))
    assert (merged.stats["labels"]["count"], merged.stats["features"]) == (
        [4, 4],
        MULTI.stats["features"],
    )


def test_a_bare_tensor_serves_the_only_member():
    only = normserve.fit(LABELS, kind="multi", members=MEMBERS[1:2])
    assert only.apply(LABELS).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (
            lambda: MULTI.apply(FEATURES),
            UnknownMember,
            "member=.*'features', 'labels', 'ids'",
        ),
        (
            lambda: MULTI.revert(LABELS, member="label"),
            UnknownMember,
            "'label'.*'features'",
        ),
        (lambda: MULTI.apply({"x": FEATURES}), UnknownMember, "'x'"),
        (lambda: MULTI.apply({"labels": LABELS}, mask={"lables": [1, 0]}), UnknownMember, "lables"),
        (lambda: MULTI.apply({"labels": LABELS}, mask=[1, 0]), InvalidTensor, "mask is a map"),
        (lambda: MULTI.apply({"labels": [1, 2, 3]}), FeatureMismatch, "member 'labels'"),
        (
            lambda: MULTI.member("labels").apply({"labels": LABELS}),
            UnknownMember,
            "minmax",
        ),
        (
            lambda: MULTI.member("labels").apply(LABELS, member="labels"),
            UnknownMember,
            "minmax",
        ),
        (
            lambda: normserve.fit({"features": FEATURES}, kind="multi", members=MEMBERS),
            InvalidData,
            "'labels'",
        ),
        (
            lambda: normserve.fit({"x": FEATURES}, kind="multi", members=MEMBERS),
            UnknownMember,
            "'x'",
        ),
        (lambda: normserve.fit({"x": FEATURES}, kind="minmax"), UnknownMember, "kind=multi"),
        (
            lambda: normserve.from_spec({"kind": "multi", "members": MEMBERS}),
            InvalidSpec,
            "'features'.*standardize.*mean",
        ),
        (
            lambda: normserve.from_spec({"kind": "multi", "members": [{"kind": "identity"}]}),
            InvalidSpec,
            "members.*name",
        ),
        (
            lambda: normserve.from_spec({"kind": "multi", "members": MEMBERS[2:3] * 2}),
            InvalidSpec,
            "'ids', 'ids'",
        ),
        (
            lambda: normserve.from_spec({"kind": "multi", "members": [MULTI.spec | {"name": "a"}]}),
            InvalidSpec,
            "multi.*member",
        ),
        (
            lambda: normserve.from_spec(MULTI.spec | {"clip": [0, 1]}),
            InvalidSpec,
            "'clip'",
        ),
    ],
)
def test_invalid_calls_are_rejected(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


def test_identity_keeps_its_dtype_and_needs_an_unambiguous_mask():
    identity, x = (
        normserve.from_spec({"kind": "identity"}),
        np.arange(1, 5, dtype=">i2").reshape(2, 2),
    )
    assert_same_bits(identity.apply(x.T), x.T.astype(np.int16))
    assert identity.apply(x, mask=[[1], [0]]).tolist() == [[1, 2], [0, 0]]
    assert identity.apply(x[..., None], mask=[[1, 0], [0, 1]]).ravel().tolist() == [1, 0, 0, 4]
    with pytest.raises(InvalidTensor, match=r"\(2,\).*axis 0 or 1.*\(2, 2\)"):
        identity.apply(x, mask=[1, 0])


def test_presets():
    pixel = np.uint8([[[255, 0, 51]]])
    assert_close(
        normserve.preset("imagenet").apply(pixel),
        [[[0.515 / 0.229, -0.456 / 0.224, -0.206 / 0.225]]],
    )
    assert_close(normserve.preset("vgg16").apply(pixel), [[[151.061, -116.779, -72.68]]])
    assert_close(
        normserve.preset("vgg16", reverse_channels=True).apply(pixel),
        [[[-52.939, -116.779, 131.32]]],
    )
    assert normserve.preset("zero_to_one", bits=12).apply(np.uint16([[0, 4095]])).tolist() == [
        [0, 1]
    ]
    with pytest.raises(InvalidSpec, match=r"imagenet.*vgg16"):
        normserve.preset("cifar")
    with pytest.raises(InvalidSpec, match="bits"):
        normserve.preset("zero_to_one", bits=0)
