"""Faults are distinguished from seasonal variation, and detected anywhere in the window."""

import numpy as np
import pandas as pd
import pytest

import normserve
from benchmarks.seasons.tables import load_beijing
from benchmarks.seasons.trials import build_report, generate_trials
from normserve.drift.baseline import build_baselines
from normserve.drift.policy import Policy
from normserve.drift.report import evaluate_drift
from normserve.drift.timeline import Timeline
from normserve.errors import InvalidInput
from normserve.stats.sampling import Sample

COLUMNS = ["month", "heat", "pressure", "wind", "rain", "heating"]
MONTH, HEAT, PRESSURE, WIND, RAIN, HEATING = range(6)


def make_weather(month, rows=720, seed=0):
    """Return one `month` of strongly seasonal weather data, without rain in winter."""
    rng, summer = np.random.default_rng([seed, month]), -np.cos((month - 1) * np.pi / 6)
    columns = [
        np.full(rows, month),
        rng.normal(12 + 15 * summer, 4, rows),
        rng.normal(1015 - 10 * summer, 5, rows),
        0.5 + rng.lognormal(1.5 - 0.5 * summer, 1.2, rows),
        (rng.random(rows) < 0.06 * (summer + 0.6)) * rng.geometric(0.25, rows),
        np.full(rows, summer < -0.4),
    ]
    return np.column_stack(columns).astype(float)


def fit_year(**options):
    year = np.vstack([make_weather(month, seed=1) for month in range(1, 13)])
    return normserve.fit(pd.DataFrame(year, columns=COLUMNS), **options)


@pytest.fixture(scope="module")
def fitted():
    return fit_year(kind="standardize")


def modify_feature(rows, feature, change):
    rows = rows.copy()
    rows[:, feature] = change(rows[:, feature])
    return rows


def list_faults(report):
    return [(fault.cause, fault.features) for fault in report.faults]


def replace_every(step, value):
    return lambda values: np.where(np.arange(len(values)) % step == 0, value, values)


FAULTS = {
    "times 10": ("scaled", [HEAT], lambda x: x * 10, "multiplied"),
    "a tenth": ("scaled", [HEAT], lambda x: x / 10, "divided"),
    "pascals": ("scaled", [PRESSURE], lambda x: x * 100, "about 100 in feature 'pressure'"),
    "a long tail": ("scaled", [WIND], lambda x: x / 1000, "divided"),
    "a swap": ("swapped", [HEAT, PRESSURE], lambda x: x[:, ::-1], "'heat', 'pressure'"),
    "stuck": ("stuck", [WIND], lambda x: x * 0 + 3.5, "stuck at 3.5"),
    "dead": ("stuck", [PRESSURE], lambda x: x * 0, "stuck at 0"),
    "a sentinel": (
        "sentinel",
        [HEAT],
        lambda x: replace_every(50, -999)(x.ravel())[:, None],
        "value -999 fills",
    ),
    "zeros": (
        "sentinel",
        [PRESSURE],
        lambda x: replace_every(5, 0)(x.ravel())[:, None],
        "0 fills 20",
    ),
    "missing values": ("missing", [WIND], lambda x: x * np.nan, "100%"),
}


@pytest.mark.parametrize("from_parameters", [False, True])
def test_seasons_are_described_but_are_no_faults(fitted, from_parameters):
    normalizer = normserve.from_spec(fitted.spec) if from_parameters else fitted
    months = [make_weather(month) for month in range(1, 13)]
    for rows in [*months, np.vstack(months)]:
        report = build_report(normalizer, rows)
        assert list_faults(report) == []
        assert (report.status == "drift") == bool(report.findings)
    assert "feature 'heat': its mean is 1.3 standard deviations below" in " ".join(
        build_report(normalizer, months[0]).findings
    )


@pytest.mark.parametrize("month", [1, 4, 7])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_in_any_season(fitted, fault, month):
    cause, features, change, expected_text = FAULTS[fault]
    report = build_report(fitted, modify_feature(make_weather(month, 2000), features, change))
    assert list_faults(report) == [(cause, features)]
    assert expected_text in report.findings[0]
    assert (report.faults[0].since, report.faults[0].until) == (0, None)


@pytest.mark.system
@pytest.mark.parametrize(("healthy", "batch"), [(200, 4096), (9000, 4096), (1500, 30)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_after_healthy_rows_is_reported_with_its_start(fitted, fault, healthy, batch):
    cause, features, change, _ = FAULTS[fault]
    rows = np.vstack(
        [make_weather(5, healthy, 2), modify_feature(make_weather(5, 1800), features, change)]
    )
    report = build_report(fitted, rows, batch)
    assert list_faults(report) == [(cause, features)]
    assert report.faults[0].since == pytest.approx(healthy, abs=60)
    assert report.faults[0].until is None
    assert "This began at 1970-01-01 0" in report.findings[0]


def test_an_ended_fault_has_an_end_time_and_an_ongoing_one_has_none(fitted):
    rows = make_weather(5, 3000)
    rows[500:1000, PRESSURE] /= 10
    rows[2000:, PRESSURE] = 1013
    first, second = build_report(fitted, rows, 250).faults
    assert (first.cause, first.since, first.until) == ("scaled", 500, 999)
    assert "began at 1970-01-01 00:08:20 UTC and ended at 1970-01-01 00:16:39 UTC" in first.message
    assert (second.cause, second.since, second.until) == (
        "stuck",
        pytest.approx(2000, abs=50),
        None,
    )


@pytest.mark.system
def test_a_fault_in_rows_that_come_one_at_a_time(fitted):
    rows = make_weather(5, 700)
    rows[250:, HEAT] /= 10
    [fault] = build_report(fitted, rows, 1).faults
    assert (fault.cause, fault.features) == ("scaled", [HEAT])
    assert fault.since == pytest.approx(250, abs=10)


@pytest.mark.parametrize("month", [1, 7])
@pytest.mark.parametrize(
    "options",
    [
        *({"kind": kind} for kind in ("standardize", "minmax", "robust", "quantile", "power")),
        {
            "kind": "per_column",
            "branches": [{"kind": "standardize", "columns": COLUMNS[1:5]}],
            "rest": {"kind": "identity"},
        },
    ],
    ids=lambda options: options["kind"],
)
def test_rows_with_flags_and_sparse_columns_are_normalized_twice(options, month):
    normalizer = fit_year(**options)
    normalized = normalizer.apply(pd.DataFrame(make_weather(month, 2000), columns=COLUMNS))[COLUMNS]
    report = build_report(normalizer, normalized.to_numpy())
    assert [fault.cause for fault in report.faults] == ["already_normalized"]


@pytest.mark.parametrize("from_parameters", [False, True])
@pytest.mark.parametrize("zeros", [0.95, 0.98])
@pytest.mark.parametrize("values", ["lognormal", "normal", "random"])
def test_a_factor_is_detected_among_zeros(zeros, values, from_parameters):
    rng = np.random.default_rng(0)
    rows = getattr(rng, values)(size=(22_000, 3)) * 50 * (rng.random((22_000, 3)) > zeros)
    normalizer = normserve.fit(rows[2000:], kind="standardize")
    normalizer = normserve.from_spec(normalizer.spec) if from_parameters else normalizer
    assert build_report(normalizer, rows[:2000]).findings == []
    report = build_report(normalizer, rows[:2000] / [1, 1000, 1])
    assert (report.status, list_faults(report)) == ("drift", [("scaled", [1])])
    assert "divided by a constant factor of about 1000 " in report.findings[0]


@pytest.mark.parametrize(
    "change", [lambda x: x + 8, lambda x: x - 25, lambda x: x + 60, lambda x: 2 * x - 12]
)
def test_a_real_distribution_change_is_a_shift(fitted, change):
    report = build_report(fitted, modify_feature(make_weather(7, 2000), HEAT, change))
    assert list_faults(report) == []
    assert report.features[HEAT]["status"] == "drift"


@pytest.mark.parametrize("features", [1, 8])
@pytest.mark.parametrize("offset", [-2.4, 2.4, 4, 10])
def test_standard_data_that_shifts_is_no_fault(features, offset):
    rows = np.random.default_rng(0).normal(size=(7000, features))
    report = build_report(normserve.fit(rows[2000:], kind="standardize"), rows[:2000] + offset)
    assert (report.status, list_faults(report)) == ("drift", [])


@pytest.mark.parametrize(
    ("factor", "step", "expected_text"),
    [(100, 10, "multiplied by a constant factor of about 100 in 10%"), (0.1, 2, "10 in 50%")],
)
def test_a_factor_in_the_rows_of_one_caller_among_others(fitted, factor, step, expected_text):
    rows = make_weather(5, 2000)
    rows[::step, PRESSURE] *= factor
    report = build_report(fitted, rows)
    assert list_faults(report) == [("scaled", [PRESSURE])]
    assert expected_text in report.findings[0]


def test_a_weak_winter_sun_is_not_divided_by_ten():
    hours = np.arange(2 * 8760)
    winter, clouds = np.cos(hours / 8760 * 2 * np.pi), np.random.default_rng(0).uniform(0.3, 1, 730)
    height = np.maximum(0, -np.cos(hours / 24 * 2 * np.pi) - 0.45 * winter)
    sun = (900 * height * (1 - 0.8 * winter) * clouds.repeat(24))[:, None]
    assert (
        list_faults(build_report(normserve.fit(sun[:8760], kind="standardize"), sun[8760:9480]))
        == []
    )


def test_a_month_without_a_name_is_not_stuck():
    year = np.vstack([make_weather(month, seed=1) for month in range(1, 13)])
    assert list_faults(build_report(normserve.fit(year, kind="standardize"), make_weather(5))) == []


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_period_without_outliers_does_not_end_a_fault_in_a_long_tail(fitted, has_ended):
    rows = make_weather(5, 2600)
    rows[2000:, WIND] = np.minimum(rows[2000:, WIND], 6)
    rows[: 2000 if has_ended else None, WIND] *= 10
    [fault] = build_report(fitted, rows).faults
    assert fault.until == (pytest.approx(2000, abs=10) if has_ended else None)


@pytest.mark.parametrize("change", [lambda x: x * 10, lambda x: x / 1000, replace_every(10, -9999)])
def test_with_groups_a_fault_is_detected_without_a_factor(change):
    rows, shops = make_weather(5, 6000)[:, [HEAT, PRESSURE]], np.arange(6000) % 3
    rows *= 1 + shops[:, None]
    normalizer = normserve.fit(rows[:3000], kind="standardize", groups=shops[:3000])
    rows, shops = rows[3000:], shops[3000:]
    assert build_report(normalizer, normalizer.apply(rows, groups=shops)).status == "ok"
    report = build_report(
        normalizer, normalizer.apply(modify_feature(rows, 1, change), groups=shops)
    )
    assert list_faults(report) == [("scaled", [1])]
    assert "far off their fitted scale" in report.findings[0]


def test_one_outlier_in_the_fit_does_not_make_all_inputs_look_small():
    rows = np.random.default_rng(0).normal(size=(7000, 2))
    rows[-1] = 1e5
    assert build_report(normserve.fit(rows[2000:], kind="standardize"), rows[:2000]).status == "ok"


def test_insufficient_data_reports_the_rows_needed(fitted):
    for rows, needed in (1, 99), (99, 1):
        report = build_report(fitted, make_weather(5, rows))
        assert (report.status, report.rows_needed) == ("insufficient_data", needed)
    assert report.findings == ["A verdict needs 1 more row."]
    assert evaluate_drift(build_baselines(fitted), {}).rows_needed == 100
    assert build_report(fitted, make_weather(5, 100)).rows_needed == 0
    unknown = normserve.from_spec({"kind": "affine", "gain": [3] * 6})
    assert build_report(unknown, make_weather(5)).rows_needed is None


def build_timeline(normalizer, rows):
    times = np.arange(len(rows), dtype=float)
    return Timeline.from_sample(
        Sample(rows), None, build_baselines(normalizer)[""], len(rows), times
    )


def test_a_policy_moves_the_thresholds_of_shifts_and_hides_no_fault_unless_ignored(fitted):
    timeline = build_timeline(fitted, modify_feature(make_weather(7), PRESSURE, lambda x: x * 100))

    def list_drifting_names(**policy):
        report = evaluate_drift(build_baselines(fitted), {"": [timeline]}, Policy(**policy))
        return [item["name"] for item in report.features if item["status"] == "drift"]

    lax_thresholds = {"mean_shift": 1e9, "psi": 1e9, "out_of_range": 1}
    assert {"heat", "pressure"} <= set(list_drifting_names())
    assert list_drifting_names(**lax_thresholds, ignore=["month", HEATING]) == ["pressure"]
    assert list_drifting_names(**lax_thresholds, ignore=["month", HEATING, "pressure"]) == []


def test_segments_add_up_to_the_rows_and_round_trip(fitted):
    rows = make_weather(5, 1000)
    rows[400:, PRESSURE] *= 100
    rows[::7, HEAT] = -999
    timeline = Timeline.parse(build_timeline(fitted, rows).dumps(), len(COLUMNS))
    assert 400 in [item.start_time for item in timeline.segments]
    total = Timeline.merge_all([timeline, timeline.shift_times(1000)], max_segments=1).total
    np.testing.assert_allclose(total.moments.mean, rows.mean(axis=0))
    np.testing.assert_allclose(total.moments.std, rows.std(axis=0), atol=1e-12)
    assert (
        total.extreme_counts[:, 0].tolist() == (2 * (rows == rows.min(axis=0)).sum(axis=0)).tolist()
    )
    with pytest.raises(InvalidInput, match="1 to 6"):
        Timeline.parse(timeline.dumps()[:-9], len(COLUMNS))


@pytest.mark.system
@pytest.mark.parametrize("month", range(1, 13))
def test_a_real_year_has_no_faults_and_injected_faults_are_detected(corpus, month):
    table = load_beijing(corpus)
    normalizer, rows = normserve.fit(table.fitted, kind="standardize"), table.months[month]
    assert list_faults(build_report(normalizer, rows.to_numpy())) == []
    for trial in generate_trials(normalizer, rows.to_numpy()):
        # Snow and rain have too few values in some months, and only pressure is unlike all others.
        is_dense = max(trial.features or [0]) < 5
        if is_dense and (trial.cause != "swapped" or 3 in trial.features):
            assert trial.is_reported_in(build_report(normalizer, trial.rows)), trial[:3]
