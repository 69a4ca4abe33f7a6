import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve.stats.profile import BINS, Grid


def compute_profile(data, **options):
    return normserve.summarize(data, kind="standardize", **options).profile


@given(
    st.lists(
        st.floats(-1e100, 1e100).map(lambda x: x * (abs(x) > 1e-100)) | st.integers(-3, 3),
        min_size=2,
        max_size=30,
    ),
    st.integers(1, 29),
)
def test_parts_merge_to_the_histogram_of_all_data(values, split_index):
    x = np.array(values, np.float64)[:, None]
    grid = Grid.from_bounds(x.min(axis=0), x.max(axis=0))
    expected = np.bincount(
        (np.floor(x[:, 0] / grid.width) - grid.start).astype(int), minlength=BINS
    )
    assert (
        compute_profile(x).tolist()
        == compute_profile(iter([x[:split_index], x[split_index:]])).tolist()
    )
    assert compute_profile(x)[0, :BINS].tolist() == expected.tolist()


def test_a_sample_represents_its_batch_and_is_deterministic():
    rng = np.random.default_rng(0)
    # A sample at an even stride would see only one side of this.
    large = np.tile([0.0, 1.0], 2**16)[:, None]
    weights = compute_profile(iter([large, np.full((100, 1), 3.0)]))[0, :BINS]
    np.testing.assert_allclose(weights[weights > 0], [2**16, 2**16, 100], rtol=0.1)
    x = rng.normal(size=(50_000, 3))
    assert compute_profile(x).tobytes() == compute_profile(x).tobytes()


def test_the_profile_excludes_masked_values_and_merges_by_column_name():
    x = np.array([[1.0, 5.0], [np.nan, 6.0], [9.0, 7.0]])
    assert compute_profile(x, mask=[1, 1, 0])[:, :BINS].sum(axis=1).tolist() == [1, 2]
    first, second = (
        normserve.summarize(data, kind="minmax", columns=names)
        for data, names in ((x, ["a", "b"]), (x[:, ::-1], ["b", "a"]))
    )
    assert first.merge(second).profile.tolist() == (2 * first.profile).tolist()


@pytest.mark.parametrize("features", [3, 20_000])
def test_the_profile_is_stored_but_does_not_affect_the_digest(features):
    fitted = normserve.fit(np.random.default_rng(0).normal(size=(9, features)), kind="standardize")
    assert normserve.from_spec(fitted.spec).digest == fitted.digest
    loaded_profile = normserve.loads(normserve.dumps(fitted)).summary.profile
    assert (
        loaded_profile is None
        if features > 2**14
        else loaded_profile.tolist() == fitted.summary.profile.tolist()
    )
