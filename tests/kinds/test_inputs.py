"""Columns, masks, `out`, and inputs of the wrong shape or type."""

import numpy as np
import pytest

import normserve
from normserve import Tensor
from normserve.data.transform_options import APPLY
from normserve.errors import FeatureMismatch, InvalidData, InvalidSpec, InvalidTensor
from tests.support import IMAGENET, assert_close

NAMED = normserve.from_spec(
    {"kind": "maxabs", "max_abs": [1, 10, 100], "columns": ["a", "b", "c"], "clip": [-50, 50]}
)


def test_apply_returns_the_fitted_order():
    assert NAMED.apply([[300.0, 1.0, 20.0]], columns=["c", "a", "b"]).tolist() == [[1, 2, 3]]
    assert NAMED.apply([[300.0, 1.0]], columns=["c", "a"], subset=True).tolist() == [[1, 3]]


def test_revert_takes_any_columns_and_keeps_their_order():
    assert NAMED.revert([[3.0, 1.0]], columns=["c", "a"]).tolist() == [[300, 1]]


def test_extra_columns_pass_through_unclipped():
    x, columns = np.array([[999.0, 300, 20, 1]]), ("id", "c", "b", "a")
    assert NAMED.apply(x, columns=columns, extra="keep").tolist() == [[1, 2, 3, 999]]
    assert NAMED.get_plan(x, APPLY._replace(columns=columns, extra="keep")).columns == (
        "a",
        "b",
        "c",
        "id",
    )
    assert NAMED.revert([[999.0, 3]], columns=["id", "c"], extra="keep").tolist() == [[999, 300]]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_columns_and_masks_move_together_across_blocks(axis):
    rng = np.random.default_rng(axis)
    x = np.moveaxis(rng.normal(0, 1, (7, 90, 400)) + np.arange(7)[:, None, None], 0, axis)
    mask, names, order = rng.random(x.shape) < 0.9, np.array(list("abcdefg")), rng.permutation(7)
    normalizer = normserve.fit(x, kind="standardize", feature_axis=axis, columns=names)
    actual = normalizer.apply(
        x.take(order, axis), columns=names[order], mask=mask.take(order, axis)
    )
    assert np.array_equal(actual, np.where(mask, normalizer.apply(x), 0))


def test_without_names_on_one_side_columns_match_by_position():
    assert NAMED.apply([1.0, 20.0, 300.0]).tolist() == [1, 2, 3]
    unnamed = normserve.from_spec({"kind": "maxabs", "max_abs": [1, 10]})
    assert unnamed.apply([1.0, 20.0], columns=["z", "y"]).tolist() == [1, 2]


def test_batches_of_a_fit_match_by_name():
    batches = [Tensor(np.array([[1.0, 10]]), ("a", "b")), Tensor(np.array([[30.0, 3]]), ("b", "a"))]
    assert normserve.fit(batches, kind="standardize").spec["mean"] == [2, 20]
    assert normserve.fit(batches, kind="standardize", columns=["b", "a"]).spec["mean"] == [20, 2]
    with pytest.raises(FeatureMismatch, match="'b'"):
        normserve.fit([*batches, Tensor(np.ones((1, 2)), ("a", "z"))], kind="standardize")
    with pytest.raises(FeatureMismatch, match=r"'b'.*'a'.*select"):
        normserve.fit(batches, kind="standardize", columns=["a"])


def test_select_leaves_other_columns_out_entirely():
    fitted = normserve.fit(
        [[1, np.inf, 5], [3, 0, 7]], kind="minmax", columns=["a", "b", "c"], select=["c", "a"]
    )
    assert (fitted.columns, fitted.spec["min"]) == (("c", "a"), [5, 1])
    with pytest.raises(InvalidSpec, match=r"select.*feature axis"):
        normserve.fit([[1.0]], kind="minmax", select=["a"])


def test_a_rank_1_input_is_one_sample_whatever_the_axis():
    normalizer = normserve.from_spec({"kind": "maxabs", "max_abs": [1, 10], "feature_axis": 1})
    assert normalizer.apply([1.0, 20.0]).tolist() == [1, 2]


def test_a_field_of_packed_records_works():
    records = np.zeros(4, [("flag", "u1"), ("x", "f4", 3)])
    records["x"] = [1, 20, 300]
    assert NAMED.apply(records["x"]).tolist() == [[1, 2, 3]] * 4
    assert normserve.fit(records["x"], kind="minmax").spec["max"] == [1, 20, 300]


def test_a_broadcast_view_works():
    assert (
        NAMED.apply(np.broadcast_to(np.float32(10), (50, 3))).tolist()
        == [[10, 1, np.float32(0.1)]] * 50
    )


def test_out_may_overlap_the_input():
    x = np.arange(3000.0).reshape(-1, 3) / 100
    expected = NAMED.apply(x)
    assert np.array_equal(NAMED.apply(x[:-1], out=x[1:]), expected[:-1])
    expected = NAMED.apply(x)
    assert NAMED.get_plan(x, APPLY._replace(out=x)).can_run_in_place(x, x)
    assert np.array_equal(NAMED.apply(x, out=x), expected)
    expected = NAMED.apply(x, columns=["c", "a", "b"])
    assert np.array_equal(NAMED.apply(x, columns=["c", "a", "b"], out=x), expected)


def test_a_passthrough_column_stays_exact_or_is_rejected():
    x, options = (
        np.array([2**53 + 1, 300]),
        {"columns": ["id", "c"], "extra": "keep", "subset": True},
    )
    assert NAMED.apply(x, dtype="int64", **options).tolist() == [3, 2**53 + 1]
    for dtype in ("float64", "int8"):
        with pytest.raises(InvalidData, match="9007199254740993"):
            NAMED.apply(x, dtype=dtype, **options)
    assert NAMED.apply(x, mask=[0, 1], **options).tolist() == [3, 0]


def test_none_in_a_list_is_missing():
    assert np.isnan(NAMED.apply([1, None, 3])).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("data", "options", "error", "pattern"),
    [
        (
            np.ones((3, 2)),
            {},
            FeatureMismatch,
            r"3 features.*axis -1.*\(3, 2\).*feature_axis=0",
        ),
        (np.ones(5), {}, FeatureMismatch, r"\(5,\).*rank-1"),
        (1.0, {}, FeatureMismatch, r"\b0 ax"),
        (np.ones((1, 2)), {"subset": True}, FeatureMismatch, r"\(1, 2\).*columns"),
        (np.ones(2), {"columns": ["a", "b"]}, FeatureMismatch, "'c'"),
        (np.ones(3), {"columns": ["a", "b", "C"]}, FeatureMismatch, "'C'"),
        (
            np.ones(1),
            {"columns": ["z"], "subset": True, "extra": "keep"},
            FeatureMismatch,
            "'a'",
        ),
        (np.ones(3), {"columns": ["a", "b"]}, InvalidTensor, r"\b2 column"),
        (np.ones(3), {"extra": "drop"}, InvalidSpec, r"extra.*'drop'"),
        (np.ones(3, complex), {}, InvalidTensor, "complex"),
        (["1", "2", "3"], {}, InvalidTensor, "dtype"),
        ("rows.csv", {}, InvalidTensor, r"\bfile\b"),
        ([1, None, "3"], {}, InvalidTensor, "'3'"),
        ([np.ma.masked_array([1, 2, 3])], {}, InvalidTensor, "masked array"),
        (np.ones(3), {"dtype": ["f4"]}, InvalidTensor, "dtype"),
        (np.ones(3), {"dtype": np.floating}, InvalidTensor, "dtype"),
        (np.ones(3), {"dtype": ">f4"}, InvalidTensor, "little-endian"),
        ([[1], [2, 3]], {}, InvalidTensor, "array"),
        (np.ma.masked_array([1, 2, 3]), {}, InvalidTensor, "masked array"),
        (np.ones((2, 3)), {"mask": [1, 1, 1]}, InvalidTensor, r"\(2,\)"),
        (np.ones((2, 3)), {"mask": [1, 0.5]}, InvalidTensor, r"0\.5"),
        (np.ones(3), {"dtype": bool}, InvalidTensor, "bool"),
        (np.ones(3), {"out": np.ones(4)}, InvalidTensor, r"out.*\(3,\)"),
        (np.ones(3), {"out": np.ones(3), "dtype": "float32"}, InvalidTensor, r"out.*float64"),
        (np.ones(3), {"out": np.broadcast_to(1.0, 3)}, InvalidTensor, "writable"),
        (np.ones(3), {"out": np.ones(3, ">f8")}, InvalidTensor, "byte order"),
    ],
)
def test_an_invalid_call_is_rejected_with_its_cause(data, options, error, pattern):
    with pytest.raises(error, match=pattern):
        NAMED.apply(data, **options)


def test_an_image_layout_is_never_guessed():
    with pytest.raises(FeatureMismatch, match=r"3 channels.*axis -1 \(HWC\).*CHW"):
        normserve.from_spec(IMAGENET).apply(np.zeros((3, 8, 8), np.uint8))
    with pytest.raises(FeatureMismatch, match=r"\(8, 3\).*rank 2"):
        normserve.from_spec(IMAGENET).apply(np.zeros((8, 3), np.uint8))


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_rank_2_is_one_channel(layout):
    gray = np.array([[0, 4, 0, 4]], np.uint8)
    assert normserve.fit(gray, kind="image", layout=layout).apply(gray).tolist() == [[-1, 1, -1, 1]]
    padded = normserve.fit(gray, kind="image", out_layout=layout, pad=True, mask=[[1, 1, 0, 0]])
    assert padded.apply(gray).shape == {"HWC": (1, 4, 2), "CHW": (2, 1, 4)}[layout]
    with pytest.raises(FeatureMismatch, match=r"\bpad\b"):
        padded.revert(gray)


def test_a_fitted_image_is_standard_after_its_flip_and_rescale():
    bgr = np.random.default_rng(0).integers(0, [50, 120, 256], (9, 8, 3)).astype(np.uint8)
    normalizer = normserve.fit(bgr, kind="image", reverse_channels=True, rescale=1 / 255)
    rgb = bgr[..., ::-1] / 255
    assert_close(normalizer.apply(bgr), (rgb - rgb.mean((0, 1))) / rgb.std((0, 1)))
    assert np.array_equal(normalizer.revert(normalizer.apply(bgr), dtype="uint8"), bgr)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float64"])
def test_an_image_without_rescale_is_a_float32_subtract_and_divide(dtype):
    x = np.random.default_rng(0).uniform(0, 255, (20, 20, 3)).astype(dtype)
    mean, std = [1e4 + 0.1, 116.28, -3.3], [0.001, 57.12, 7]
    expected = (x.astype(np.float32) - np.float32(mean)) / np.float32(std)
    assert (
        normserve.from_spec({"kind": "image", "mean": mean, "std": std}).apply(x).tobytes()
        == expected.tobytes()
    )


@pytest.mark.parametrize("strides", [(0, 4), (4, 4), (8, 0)])
def test_an_out_that_overlaps_itself_is_rejected(strides):
    out = np.lib.stride_tricks.as_strided(np.zeros(4, np.float32), (2, 2), strides)
    with pytest.raises(normserve.errors.InvalidTensor, match=r"\bout\b.*shape=\(2, 2\), strides="):
        normserve.fit(np.eye(2), kind="minmax").apply(np.eye(2), out=out)


def test_an_empty_extra_is_the_default():
    assert NAMED.apply(np.ones(3), extra="").tolist() == NAMED.apply(np.ones(3)).tolist()
