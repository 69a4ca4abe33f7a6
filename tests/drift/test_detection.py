"""Detection and false alarm rates, measured through the server's sampler."""

import json
import random
from functools import cache

import numpy as np
import pytest
from scipy import stats
from sklearn import datasets

import normserve
from normserve.data.tensor import Tensor
from normserve.drift.baseline import build_baselines
from normserve.drift.report import evaluate_drift
from normserve.drift.sampler import Sampler
from normserve_service.drift.recorder import aggregate_samples
from normserve_service.store.records import VersionKey
from tests.drift.data import draw_rows, load_table, sample_crops
from tests.support import IMAGENET

pytestmark = pytest.mark.system


VERSION_KEY = VersionKey("a", 1, "")
TABLES = ("wine", "breast_cancer", "diabetes", "iris", "digits")
# No alarm in this many trials bounds the false alarm rate below 2.4%, with 95% confidence.
TRIAL_COUNT = 125


def build_report(normalizer, data, batch=100, **tensor_options):
    random.seed(0)
    sampler = Sampler(enabled=True)
    for start in range(0, len(data), batch):
        tensor = Tensor.of(data[start : start + batch], **tensor_options)
        sampler.add_sample(VERSION_KEY, normalizer, None, tensor)
    [(_, _, timeline)] = aggregate_samples(sampler.drain(1), {VERSION_KEY: normalizer})
    return evaluate_drift(build_baselines(normalizer), {"": [timeline]})


def get_drift_causes(report):
    return {item["index"]: item["cause"] for item in report.features if item["status"] == "drift"}


@cache
def fit_table(name, kind="standardize"):
    rows, names = load_table(name)
    return normserve.fit(rows, kind=kind, columns=names)


def fit_and_draw_rows(name, kind="standardize"):
    return fit_table(name, kind), draw_rows(load_table(name)[0], 2000, np.random.default_rng(0))


def list_varying_features(name):
    """Return the indices of the features of table `name` that are not nearly constant."""
    rows, _ = load_table(name)
    return [
        index
        for index in range(rows.shape[1])
        if np.mean(rows[:, index] != np.median(rows[:, index])) > 0.3
    ]


@pytest.mark.parametrize("name", TABLES)
def test_a_shift_or_a_factor_is_detected_on_its_feature_alone(name):
    normalizer, live_rows = fit_and_draw_rows(name)
    for index in list_varying_features(name)[:13]:
        shifted, scaled = live_rows.copy(), live_rows.copy()
        shifted[:, index] += normalizer.std[index]
        scaled[:, index] *= 255
        report = build_report(normalizer, shifted)
        assert get_drift_causes(report) == {index: None}
        assert report.features[index]["mean_shift"] == pytest.approx(1, abs=0.1)
        report = build_report(normalizer, scaled)
        assert get_drift_causes(report) == {index: "scaled"}
        assert "multiplied by a constant factor of about 255" in report.findings[0]
        assert normalizer.columns[index] in report.findings[0]


@pytest.mark.parametrize("kind", ["standardize", "minmax", "quantile"])
@pytest.mark.parametrize(
    ("name", "pair"),
    [
        ("wine", (0, 12)),
        ("wine", (1, 9)),
        ("iris", (0, 3)),
        ("diabetes", (2, 3)),
        ("digits", (0, 27)),
    ],
)
def test_a_swap_names_both_columns(name, pair, kind):
    normalizer, live_rows = fit_and_draw_rows(name, kind)
    live_rows[:, pair] = live_rows[:, pair[::-1]]
    report = build_report(normalizer, live_rows)
    assert get_drift_causes(report) == dict.fromkeys(pair, "swapped")
    assert "swapped" in report.findings[0]


@pytest.mark.parametrize(
    ("change", "causes", "expected_text"),
    [
        (lambda n, x: n.apply(x), {"already_normalized"}, "already normalized"),
        (lambda n, x: np.roll(x, 1, axis=1), {"swapped"}, "swapped"),
        (lambda n, x: x / 1000, {"scaled"}, "divided by a constant factor of about 1000"),
        (lambda n, x: x * np.where(np.arange(13) == 4, -1, 1), {"scaled"}, "sign looks flipped"),
        (
            lambda n, x: np.where(np.arange(13) == 4, 98, x),
            {"stuck"},
            "stuck at 98 in feature 'magnesium'",
        ),
        (
            lambda n, x: np.where((np.arange(13) == 4) & (x[:, :1] > 13), np.nan, x),
            {"missing"},
            "missing",
        ),
        (lambda n, x: np.where(np.arange(13) == 4, np.inf, x), {None}, ""),
    ],
)
@pytest.mark.parametrize("kind", ["standardize", "minmax"])
def test_known_causes(kind, change, causes, expected_text):
    normalizer, live_rows = fit_and_draw_rows("wine", kind)
    report = build_report(normalizer, change(normalizer, live_rows))
    assert set(get_drift_causes(report).values()) - {None} == causes - {None}
    assert report.status == "drift"
    assert expected_text in " ".join(report.findings)


@pytest.mark.parametrize("change", [lambda x: x / 255, lambda x: x * 0, lambda x: x * 0 + 50])
def test_a_long_tail_or_one_outlier_hides_nothing(change):
    rng = np.random.default_rng(0)
    train = np.c_[rng.lognormal(3, 2, 50_000), rng.normal(50, 10, 50_000)]
    train[0, 1] = 99999
    assert list(
        get_drift_causes(
            build_report(normserve.fit(train, kind="standardize"), change(train[1:2001]))
        )
    ) == [0, 1]


def test_a_factor_shows_in_a_feature_that_is_mostly_zero():
    normalizer, live_rows = fit_and_draw_rows("digits")
    live_rows[:, 15] *= 255
    assert list(get_drift_causes(build_report(normalizer, live_rows))) == [15]


def test_the_pixel_scale_hint_requires_a_pixel_range():
    fractions = np.random.default_rng(0).random((2000, 4))
    assert (
        "about 100 "
        in build_report(normserve.fit(fractions, kind="minmax"), fractions * 100).findings[0]
    )
    from_parameters = normserve.from_spec({"kind": "minmax", "min": [0] * 4, "max": [255] * 4})
    assert "Do not divide by 255" in build_report(from_parameters, fractions).findings[0]


@pytest.mark.parametrize(("name", "label"), [("wine", 1), ("iris", 0), ("breast_cancer", 1)])
def test_another_population_drifts_without_a_cause(name, label):
    rows, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    live_rows = draw_rows(rows[labels == label], 2000, np.random.default_rng(0))
    report = build_report(normserve.fit(rows, kind="standardize"), live_rows)
    assert (report.status, report.faults) == ("drift", [])
    assert report.findings[0].startswith("The input has shifted in feature")


def test_metrics_match_numpy_and_scipy():
    rng = np.random.default_rng(0)
    train, live = rng.normal(5, 2, (1000, 1)), rng.normal(6, 3, (4000, 1))
    live[::10] = np.nan
    [feature] = build_report(normserve.fit(train, kind="standardize"), live).features
    numbers = live[~np.isnan(live)]
    edges = np.r_[-np.inf, np.quantile(train, np.arange(1, 10) / 10), np.inf]
    fitted_shares, live_shares = (
        np.histogram(item, edges)[0] / len(item) for item in (train, numbers)
    )
    assert feature == {
        "index": 0,
        "name": None,
        "member": None,
        "status": "drift",
        "cause": None,
        "sample_size": 4000,
        "mean_shift": pytest.approx((numbers.mean() - train.mean()) / train.std()),
        "spread_ratio": pytest.approx(numbers.std() / train.std()),
        "out_of_range": pytest.approx(
            np.mean((numbers < train.min()) | (numbers > train.max())), abs=2e-3
        ),
        "missing": 0.1,
        "psi": pytest.approx(
            stats.entropy(live_shares, fitted_shares) + stats.entropy(fitted_shares, live_shares),
            rel=0.15,
        ),
    }


def make_edge_case_rows(count, rng):
    """Return rows of 64 features: heavy tails, ties, rare events, constants, NaN and offsets."""
    columns = [
        rng.normal(size=(count, 8)),
        rng.lognormal(0, 2, (count, 8)),
        rng.standard_t(1.5, (count, 8)),
        rng.poisson(2, (count, 8)) / 10,
        rng.random((count, 8)) < np.geomspace(1e-3, 0.5, 8),
        np.full((count, 8), 0.1),
        np.where(rng.random((count, 8)) < 0.4, np.nan, rng.random((count, 8))),
        rng.normal(1e4, 1, (count, 8)),
    ]
    return np.hstack(columns)


@cache
def fit_edge_case_rows(row_count):
    """Return one independent fit per trial, since the fit's sampling error causes alarms too."""
    rng = np.random.default_rng(0)
    return [
        normserve.fit(make_edge_case_rows(row_count, rng), kind="standardize")
        for _ in range(TRIAL_COUNT)
    ]


@pytest.mark.parametrize(
    ("fit_row_count", "live_row_count"), [(60, 2000), (5000, 120), (5000, 2000)]
)
def test_undrifted_synthetic_data_raises_no_alarm(fit_row_count, live_row_count):
    rng = np.random.default_rng(1)
    for trial, normalizer in enumerate(fit_edge_case_rows(fit_row_count)):
        report = build_report(
            normalizer, make_edge_case_rows(live_row_count, rng).astype("f4"), 500
        )
        assert report.status == "ok", (trial, report.findings)


@pytest.mark.parametrize("name", ["wine", "digits"])
def test_undrifted_tables_raise_no_alarm(name):
    rng = np.random.default_rng(1)
    for trial in range(TRIAL_COUNT):
        report = build_report(fit_table(name), draw_rows(load_table(name)[0], 2000, rng), 500)
        assert report.status == "ok", (trial, report.findings)


def test_undrifted_photographs_raise_at_most_one_alarm_in_200_trials():
    rng = np.random.default_rng(1)
    normalizer = normserve.fit(sample_crops(2000, rng, 8), kind="image")
    trials = (sample_crops(rng.integers(25, 300), rng, 8) for _ in range(200))
    assert [build_report(normalizer, images, 500).status for images in trials].count("ok") >= 199


@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_photographs(layout):
    rng = np.random.default_rng(0)

    def to_layout(images):
        return images if layout == "HWC" else images.transpose(0, 3, 1, 2)

    def detect_causes(images, normalizer=None):
        return get_drift_causes(build_report(normalizer or fitted, to_layout(images), 50))

    train, live_rows = sample_crops(1000, rng, 16), sample_crops(2000, rng, 16)
    fitted = normserve.fit(to_layout(train), kind="image", layout=layout)
    all_pixel_scale = dict.fromkeys(range(3), "pixel_scale")
    assert detect_causes(live_rows) == {}
    assert detect_causes(live_rows + [0, fitted.std[1], 0]) == {1: None}  # noqa: RUF005
    assert detect_causes(live_rows / 255) == detect_causes(live_rows[:2] / 255) == all_pixel_scale
    assert (
        detect_causes(live_rows, normserve.fit(to_layout(train / 255), kind="image", layout=layout))
        == all_pixel_scale
    )
    assert set(detect_causes((live_rows - fitted.mean) / fitted.std).values()) == {
        "already_normalized"
    }
    assert detect_causes(live_rows[:3] * 0) == {}
    warm = np.array([1, 0.9, 0.75])
    tinted = normserve.fit(to_layout(train * warm), kind="image", layout=layout)
    assert detect_causes((live_rows * warm)[..., ::-1], tinted) == {0: "swapped", 2: "swapped"}


@pytest.mark.parametrize(
    "spec",
    [
        IMAGENET,
        {"preset": "vgg16"},
        {"preset": "zero_to_one"},
        IMAGENET | {"mean": 0.5, "std": 0.5},
    ],
    ids=str,
)
def test_explicit_image_constants_imply_the_pixel_range(spec):
    normalizer, photos = normserve.from_spec(spec), sample_crops(300, np.random.default_rng(0))
    assert build_report(normalizer, photos).status == "ok"
    assert "from 0 to 1" in build_report(normalizer, photos / 255).findings[0]
    assert build_report(normalizer, normalizer.apply(photos)).faults


@pytest.mark.parametrize("kind", ["standardize", "minmax", "maxabs", "robust", "quantile", "power"])
def test_explicit_parameters_determine_the_available_metrics(kind):
    fitted, live_rows = fit_and_draw_rows("wine", kind)
    from_parameters = normserve.from_spec(fitted.spec)
    assert build_report(from_parameters, live_rows).status == "ok"
    live_rows[:, 2] *= 255
    report = build_report(from_parameters, live_rows)
    assert list(get_drift_causes(report)) == [2]
    available_metrics = {
        name
        for name in ("mean_shift", "out_of_range", "psi")
        if report.features[2][name] is not None
    }
    assert available_metrics == {
        "standardize": {"mean_shift"},
        "minmax": {"out_of_range"},
        "maxabs": {"out_of_range"},
        "quantile": {"mean_shift", "out_of_range", "psi"},
    }.get(kind, set())


def build_robot_report(format, stats, rows):
    document = {"action": stats}
    document = {"norm_stats": document} if format == "openpi" else document
    options = {"release": "n1.6"} if format == "gr00t" else {}
    normalizer = normserve.loads(json.dumps(document), format=format, mode="mean_std", **options)
    sampler = Sampler(enabled=True)
    sampler.add_sample(VERSION_KEY, normalizer, "action", Tensor.of(rows))
    [(_, _, timeline)] = aggregate_samples(sampler.drain(1), {VERSION_KEY: normalizer})
    return evaluate_drift(build_baselines(normalizer), {"action": [timeline]})


@pytest.mark.parametrize("format", ["lerobot", "gr00t", "openpi", "openvla", "octo"])
def test_the_statistics_of_every_robot_count_as_measured(format):
    stats = {"mean": [0.1, 0.2, 0.3], "std": [2, 3, 4]}
    rows = np.random.default_rng(0).normal(stats["mean"], stats["std"], (2000, 3))
    assert build_robot_report(format, stats, rows).status == "ok"
    assert list(get_drift_causes(build_robot_report(format, stats, rows * [1, 0.001, 1]))) == [1]


@pytest.mark.parametrize(
    ("format", "passthrough_stats"),
    [("octo", {"mask": [True, False]}), ("gr00t", {"std": [2, 0]})],
)
def test_a_passthrough_robot_feature_is_not_expected_around_zero(format, passthrough_stats):
    stats = {"mean": [0.1, 80], "std": [2, 0.01]} | passthrough_stats
    rows = np.random.default_rng(0).normal(stats["mean"], stats["std"], (2000, 2))
    assert build_robot_report(format, stats, rows).status == "ok"
    assert list(get_drift_causes(build_robot_report(format, stats, rows + np.array([9, 0])))) == [0]


def test_too_few_rows_or_uninformative_parameters_give_insufficient_data():
    normalizer, live_rows = fit_and_draw_rows("wine")
    assert build_report(normalizer, live_rows[:1]).features[0]["mean_shift"] is None
    assert build_report(normalizer, live_rows[:20] * 9).status == "insufficient_data"
    assert (
        build_report(normserve.from_spec({"kind": "affine", "gain": [3] * 13}), live_rows).status
        == "insufficient_data"
    )


def test_columns_match_by_name_and_masked_values_do_not_count():
    normalizer, live_rows = fit_and_draw_rows("wine")
    report = build_report(
        normalizer, live_rows[:, [5, 2]], columns=[normalizer.columns[i] for i in (5, 2)]
    )
    assert [item["index"] for item in report.features if item["status"] == "ok"] == [2, 5]
    padded = np.concatenate([live_rows.reshape(200, 10, 13), np.zeros((200, 10, 13))], axis=1)
    report = build_report(normalizer, padded, mask=np.tile(np.arange(20) < 10, (100, 1)))
    assert (report.status, report.features[0]["sample_size"]) == ("ok", 2000)


def test_a_busy_name_stays_within_the_budget_and_leaves_some_for_others():
    normalizer, sampler = normserve.fit(np.eye(64), kind="minmax"), Sampler(enabled=True)
    row = Tensor(np.ones((1, 64)))

    def offer_row(name):
        if sampler.should_sample(name):
            sampler.add_sample(VersionKey(name, 1, ""), normalizer, None, row)

    spent_seconds = 0
    sampler.charge("wide", 5)
    for _ in range(20):
        for _ in range(20_000):
            offer_row("busy")
        offer_row("rare")
        buffers = sampler.drain(1)
        spent_seconds += sum(item.seconds for item in buffers.values())
        assert "rare" in {source.version_key.name for source in buffers}
    assert spent_seconds < 0.1 + 20 * 0.0075 + 0.01


def test_a_root_that_squares_negatives_expects_small_inputs():
    steps = [{"kind": "sqrt", "square_negatives": True}, {"kind": "standardize"}]
    steps[1] |= {"mean": [1.0], "std": [1.0]}
    normalizer = normserve.from_spec({"kind": "chain", "steps": steps})
    rows = np.random.default_rng(0).uniform(0, 2, (2000, 1)) ** 2
    assert build_report(normalizer, rows).status == "ok"
