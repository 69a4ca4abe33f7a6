"""Imported robot statistics, against each project's formula in NumPy."""

import json

import numpy as np
import pytest

import normserve
from normserve.errors import FeatureMismatch, InvalidSpec
from tests.support import assert_close, assert_problem, assert_same_bits, run_cli

DATA = np.random.default_rng(0).normal([1, -50, 5], [2, 0.01, 0], (500, 3))
X = DATA[:4] + np.array([3, 0.05, 1])
Y = np.array([[-3.0, 0.5, 2.0], [0.2, 1.5, -0.3]])
KEYS = {
    "mean_std": ("mean", "std"),
    "min_max": ("min", "max"),
    "quantiles": ("q01", "q99"),
    "quantiles10": ("q10", "q90"),
}


def compute_stats(data):
    stats = {name: getattr(data, name)(axis=0) for name in ("mean", "std", "min", "max")}
    stats |= {f"q{rank:02}": np.quantile(data, rank / 100, axis=0) for rank in (1, 10, 90, 99)}
    return {name: values.tolist() for name, values in stats.items()}


STATS = compute_stats(DATA)


def load_features(features, **options):
    return normserve.loads(json.dumps(features), **options)


def apply_lerobot_formula(mode, a, b, x, y):
    if mode == "mean_std":
        return (x - a) / (b + 1e-8), y * b + a
    d = np.where(b - a == 0, 1e-8, b - a)
    return 2 * (x - a) / d - 1, (y + 1) * d / 2 + a


def apply_gr00t_formula(mode, a, b, x, y):
    with np.errstate(all="ignore"):
        if mode == "mean_std":
            return np.where(b == 0, x, (x - a) / b), np.where(b == 0, y, y * b + a)
        applied = np.where(np.isclose(b, a), 0, 2 * (x - a) / (b - a) - 1)
    return applied.clip(-1, 1), (y.clip(-1, 1) + 1) / 2 * (b - a) + a


def apply_openpi_formula(mode, a, b, x, y):
    if mode == "mean_std":
        return (x - a) / (b + 1e-6), y * (b + 1e-6) + a
    return 2 * (x - a) / (b - a + 1e-6) - 1, (y + 1) * (b - a + 1e-6) / 2 + a


FORMAT_NAMES = {
    apply_lerobot_formula: "lerobot",
    apply_gr00t_formula: "gr00t",
    apply_openpi_formula: "openpi",
}
CASES = [
    *((apply_lerobot_formula, mode) for mode in KEYS),
    *((apply_gr00t_formula, mode) for mode in ("mean_std", "min_max", "quantiles")),
    *((apply_openpi_formula, mode) for mode in ("mean_std", "quantiles")),
]


def assert_formula(normalizer, formula, mode, stats, x, y):
    applied, reverted = formula(mode, *(np.array(stats[key]) for key in KEYS[mode]), x, y)
    assert_close(normalizer.apply(x), applied, 1e-12)
    assert_close(normalizer.revert(y), reverted, 1e-12)


@pytest.mark.parametrize(("formula", "mode"), CASES)
def test_every_formula_in_both_directions(formula, mode):
    options = {"format": FORMAT_NAMES[formula], "mode": mode}
    if formula is apply_gr00t_formula:
        options["release"] = "n1.6"
    normalizer = load_features({"state": STATS}, **options)
    assert_formula(normalizer, formula, mode, STATS, X, Y)
    assert normalizer.origin.describe() == options
    assert not any("cannot be true" in warning for warning in normalizer.warnings)
    assert any("Without a spread" in warning for warning in normalizer.warnings)
    rebuilt = normserve.from_spec(normalizer.spec)
    assert_same_bits(rebuilt.revert(Y), normalizer.revert(Y))


@pytest.mark.parametrize("shape", [(1,), (3, 1, 1), (4, 3)])
def test_statistics_broadcast_as_they_are_shaped(shape):
    rng = np.random.default_rng(0)
    stats = compute_stats(rng.random((50, *shape)))
    x = rng.random((2, 3, 4, 3))
    assert_formula(
        load_features({"a": stats}, format="lerobot", mode="min_max"),
        apply_lerobot_formula,
        "min_max",
        stats,
        x,
        x,
    )


@pytest.mark.parametrize(("mode", "gain"), [("mean_std", 1.000001), ("quantiles", 1)])
def test_openpi_takes_narrower_input_and_wider_output(mode, gain):
    normalizer = load_features({"norm_stats": {"actions": STATS}}, mode=mode)
    assert_same_bits(normalizer.apply(X[:, :2]), normalizer.apply(X)[:, :2])
    wide = normalizer.revert(np.hstack([Y, Y]))
    assert_same_bits(wide, np.hstack([normalizer.revert(Y), Y * gain]))
    with pytest.raises(FeatureMismatch):
        normalizer.apply(np.hstack([X, X]))
    with pytest.raises(FeatureMismatch):
        normalizer.revert(Y[:, :2])


def test_gr00t_clips_unless_clip_outliers_is_false():
    options = {"format": "gr00t", "release": "n1.6"}
    mixed = load_features(
        {"a": STATS, "b": STATS}, **options, mode="min_max", clip_outliers="a:false"
    )
    assert [member.clip for member in mixed.members.values()] == [None, (-1, 1)]
    normalizer = load_features({"a": STATS}, **options, mode="min_max")
    assert normalizer.apply(X * 100).tolist()[0] == [1, -1, 0]
    names = {"action": "mean_std", "state": "mean_std", "other": "identity"}
    members = load_features(dict.fromkeys(names, STATS), **options, mode=names).members
    assert [member.clip for member in members.values()] == [(-1, 1), None, None]


def test_the_format_is_detected_or_required():
    assert load_features({"a": STATS | {"count": [5]}}, mode="min_max").origin.format == "lerobot"
    fingerprinted = {"a": STATS, "__fingerprints__": {}}
    assert load_features(fingerprinted, mode="min_max", release="n1.6").origin.format == "gr00t"
    with pytest.raises(InvalidSpec, match="format=lerobot or format=gr00t"):
        load_features({"a": STATS}, mode="min_max")


@pytest.mark.service
def test_per_member_modes_in_every_interface(client, http, name, tmp_path):
    features = {"a": STATS | {"count": [500]}, "b:c": STATS, "index": compute_stats(DATA[:, :1])}
    modes, text = {"a": "min_max", "b:c": "mean_std"}, "a:min_max,b:c:mean_std"
    expected = load_features(features, mode=modes)
    assert list(expected.members) == ["a", "b:c"]
    assert_formula(expected.member("b:c"), apply_lerobot_formula, "mean_std", STATS, X, Y)
    assert load_features(features, mode="mean_std,a:min_max").member("a") == expected.member("a")
    body = json.dumps(features).encode()
    assert client.register(name, body, mode=modes)["digest"] == expected.digest
    assert http.put(f"/{name}?mode={text}", content=body).json()["digest"] == expected.digest
    assert_problem(http.put(f"/{name}", content=body), 422, "invalid_spec", "quantiles10")
    (tmp_path / "stats.json").write_bytes(body)
    run_cli(tmp_path, "convert", "stats.json", "a.norm", "--mode", text)
    assert normserve.load(tmp_path / "a.norm") == expected


@pytest.mark.parametrize(
    ("changes", "options", "mentions"),
    [
        ({}, {"mode": None}, "mean_std, min_max, quantiles, quantiles10"),
        ({}, {"mode": "zscore"}, "mean_std or min_max"),
        ({}, {"mode": "b:min_max"}, "'b'"),
        ({}, {"mode": "min_max,mean_std"}, "once"),
        ({}, {"format": "openpi"}, r"openpi.*min_max"),
        ({"min": None}, {}, r"\bmin\b.*'mean'"),
        ({"min": [0, 1]}, {}, "shape"),
        ({"min": [0, None, 1]}, {}, r"min.*feature 1"),
        ({"min": ["0"] * 3}, {}, "number"),
    ],
)
def test_invalid_statistics_are_rejected(changes, options, mentions):
    with pytest.raises(InvalidSpec, match=mentions):
        load_features(
            {"a": STATS | changes}, **({"format": "lerobot", "mode": "min_max"} | options)
        )


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [
        ({"std": [0.1, 0.01, 0]}, "std is far too small"),
        ({"std": [90, 0.01, 0]}, "std is above half"),
        ({"std": [-2, 0.01, 0]}, "std is negative"),
        ({"mean": [70, -50, 5]}, "mean lies outside"),
        ({"q99": [70, -49.98, 5]}, "q99 is above max"),
    ],
)
def test_statistics_that_cannot_be_true(changes, mentions):
    warnings = load_features({"a": STATS | changes}, format="lerobot", mode="mean_std").warnings
    assert any(mentions in warning and "feature 0" in warning for warning in warnings)


@pytest.mark.system
def test_real_files(corpus):
    files = [*corpus.glob("configs/lerobot/*"), *corpus.glob("configs/openpi/*")]
    assert len(files) == 3
    for path, mode in ((path, mode) for path in files for mode in ("mean_std", "quantiles")):
        # The reference formula does not clip mean_std, which GR00T does for actions.
        gr00t_options = {"release": "n1.6", "clip_outliers": mode != "mean_std"}
        options = gr00t_options if "gr00t" in path.name else {}
        normalizer = normserve.load(path, mode=mode, **options)
        document = json.loads(path.read_text())
        assert not any("cannot be true" in warning for warning in normalizer.warnings)
        for name, member in normalizer.members.items():
            stats = document.get("norm_stats", document)[name]
            x = np.random.default_rng(0).normal(size=(5, len(stats["mean"])))
            assert_formula(
                member,
                apply_openpi_formula if "norm_stats" in document else apply_gr00t_formula,
                mode,
                stats,
                x,
                x,
            )
