"""Scores the difference between two runs of rows, and detects change points."""

from typing import NamedTuple

import numpy as np

from normserve.data.dtypes import Array, Floats
from normserve.stats.moments import Moments

# A run's variance is shrunk towards the pooled variance, with the weight of this many rows.
_PRIOR_ROWS = 4
_BLOCK_COUNT = 32
# The aggregate of a shorter run would reveal too much about its individual rows.
_MIN_RUN_ROWS = 10


class RunStatistics(NamedTuple):
    """The sufficient statistics of a run of rows. Each array's last axis is the features."""

    valid_count: Array
    missing: Array
    mean: Floats
    variance: Floats

    @staticmethod
    def from_moments(moments: Moments) -> RunStatistics:
        return RunStatistics(moments.count, moments.missing, moments.mean, moments.std**2)

    @staticmethod
    def from_sums(sums: Floats) -> RunStatistics:
        count, missing, total, squares = sums
        mean = total / np.maximum(count, 1)
        return RunStatistics(
            count, missing, mean, np.maximum(squares / np.maximum(count, 1) - mean**2, 0)
        )


def compute_change_score(before: RunStatistics, after: RunStatistics) -> Floats:
    """Return each feature's log likelihood ratio, times 2, for a change between two runs.

    It compares separate normal distributions for `before` and `after` with a common one, and
    includes the share of NaN.
    """
    with np.errstate(all="ignore"):
        count = before.valid_count + after.valid_count
        share = before.valid_count / count
        within_variance = share * before.variance + (1 - share) * after.variance
        variance = within_variance + share * (1 - share) * (before.mean - after.mean) ** 2
        score = _compute_missing_deviance(count, before.missing + after.missing)
        for run in (before, after):
            variance_ratio = (run.valid_count * run.variance / variance + _PRIOR_ROWS) / (
                run.valid_count + _PRIOR_ROWS
            )
            score -= np.nan_to_num(
                run.valid_count * np.log(variance_ratio)
            ) + _compute_missing_deviance(run.valid_count, run.missing)
    return score


def is_change(score: float, row_count: float) -> bool:
    """Return whether `score` is significant and material. `row_count` is the shorter run's."""
    return score > max(30, 0.2 * row_count)


def find_change_points(values: Floats, valid_mask: Array, max_count: int) -> list[int]:
    """Return up to `max_count` sorted change point indices, chosen by descending score."""
    runs = {(0, len(values)): _find_best_change_point(values, valid_mask)}
    while len(runs) <= max_count:
        (start, stop), (score, change_point) = max(runs.items(), key=lambda item: item[1])
        if not score:
            break
        del runs[start, stop]
        for run in (start, start + change_point), (start + change_point, stop):
            runs[run] = _find_best_change_point(values[slice(*run)], valid_mask[slice(*run)])
    return sorted(start for start, _ in runs if start)


def _find_best_change_point(values: Floats, valid_mask: Array) -> tuple[float, int]:
    """Return the score and row index of the strongest change point, or (0, 0) if there is none."""
    row_count = len(values)
    if row_count < 2 * _MIN_RUN_ROWS:
        return 0, 0
    # A coarse search over blocks selects the feature, and a search of that one finds the exact row.
    feature = [
        _score_change_points(values, valid_mask, -(-row_count // _BLOCK_COUNT)).max(axis=0).argmax()
    ]
    scores = _score_change_points(values[:, feature], valid_mask[:, feature], 1)[:, 0]
    change_point = _MIN_RUN_ROWS + int(
        scores[_MIN_RUN_ROWS - 1 : row_count - _MIN_RUN_ROWS].argmax()
    )
    score = float(scores[change_point - 1])
    return (
        (score, change_point)
        if is_change(score, min(change_point, row_count - change_point))
        else (0, 0)
    )


def _score_change_points(values: Floats, valid_mask: Array, step: int) -> Floats:
    """Return each feature's score for a change point after every `step` rows."""
    finite_mask = valid_mask & (np.abs(values) < 1e100)
    # Subtracting one of the values avoids cancellation when the mean is large relative to the std.
    with np.errstate(all="ignore"):
        origin = values[finite_mask.argmax(axis=0), np.arange(values.shape[1])]
        centered = np.where(finite_mask, values - origin, 0.0)
    terms = (finite_mask, valid_mask & ~finite_mask, centered, centered**2)
    starts = range(0, len(values), step)
    sums = np.array([np.add.reduceat(term, starts, dtype=np.float64) for term in terms]).cumsum(1)
    return compute_change_score(
        RunStatistics.from_sums(sums[:, :-1]), RunStatistics.from_sums(sums[:, -1:] - sums[:, :-1])
    )


def _compute_missing_deviance(count: Array, missing: Array) -> Floats:
    """Return the binomial deviance of `count` values and `missing` NaN at their observed share."""
    terms = (part * np.log(np.maximum(part, 1)) for part in (count + missing, count, missing))
    total_term, *part_terms = terms
    return np.asarray(2 * (total_term - sum(part_terms)))
