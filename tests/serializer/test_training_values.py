"""Raw training values are written only with `summary=True`, and nothing else needs them."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest

import normserve
from normserve.errors import InvalidSpec
from tests.support import run_cli, wait_until

VALUES = np.random.default_rng(0).lognormal(size=(4400, 2))
FRAME = pd.DataFrame(VALUES, columns=["a", "b"]).assign(shop=[1, 2] * 2200)
SMALL_FRAME = FRAME[:600]
BRANCH = {"columns": ["a"], "kind": "robust", "by": "shop"}
MEMBERS = [{"name": "x", "kind": "robust"}, {"name": "y", "kind": "minmax", "by": "shop"}]
FITS = {
    "exact": (SMALL_FRAME, {"kind": "robust"}),
    "sketched": (FRAME, {"kind": "robust"}),
    "quantile": (SMALL_FRAME, {"kind": "quantile", "n_quantiles": 8}),
    "power": (SMALL_FRAME, {"kind": "power"}),
    "chain": (SMALL_FRAME, {"kind": "fill,standardize", "strategy": "median"}),
    "late clip": (SMALL_FRAME, {"kind": "standardize,clip"}),
    "groups": (SMALL_FRAME, {"kind": "standardize", "by": "shop"}),
    "sketched groups": (FRAME, {"kind": "robust", "by": "shop"}),
    "grouped branch": (SMALL_FRAME, {"kind": "per_column", "branches": [BRANCH]}),
    "multi": ({"x": SMALL_FRAME, "y": SMALL_FRAME}, {"kind": "multi", "members": MEMBERS}),
}
# The extremes of each feature and a few quantiles are statistics.
MAX_STATISTIC_COUNT = 20
parametrize_fits = pytest.mark.parametrize(("data", "spec"), FITS.values(), ids=FITS)


def count_training_values(content):
    """Return how many of `VALUES` are in `content` as float64, at any byte offset."""
    words = [np.frombuffer(content, "<f8", (len(content) - at) // 8, at) for at in range(8)]
    return np.isin(VALUES.view(np.int64), np.concatenate(words).view(np.int64)).sum()


@parametrize_fits
def test_a_saved_normalizer_has_statistics_but_no_training_values(data, spec, tmp_path):
    normalizer = normserve.fit(data, **spec)
    normserve.save(normalizer, tmp_path / "saved.norm")
    saved = (tmp_path / "saved.norm").read_bytes()
    for content in (saved, normserve.dumps(normalizer), normserve.SERIALIZER.dumps(normalizer)):
        assert count_training_values(content) <= MAX_STATISTIC_COUNT
        loaded = normserve.loads(content)
        assert (loaded, loaded.stats) == (normalizer, normalizer.stats)
        assert loaded.quantiles_exact == normalizer.quantiles_exact
    assert count_training_values(normserve.dumps(normalizer, summary=True)) >= 500


@parametrize_fits
def test_a_further_fit_needs_the_training_values(data, spec):
    normalizer, new_summary = normserve.fit(data, **spec), normserve.summarize(data, **spec)
    stripped = normserve.loads(normserve.dumps(normalizer)).summary
    for summaries in (
        [stripped],
        [stripped, new_summary],
        [new_summary, stripped],
        [stripped, stripped],
    ):
        with pytest.raises(InvalidSpec, match="summary=True"):
            normserve.from_summary(reduce(normserve.Summary.merge, summaries))
    complete = normserve.loads(normserve.dumps(normalizer, summary=True)).summary
    assert normserve.from_summary(complete.merge(new_summary)).kind == normalizer.kind


def test_moments_alone_are_enough_for_a_further_fit():
    loaded = normserve.loads(normserve.dumps(normserve.fit([[1], [2]], kind="standardize")))
    merged = loaded.summary.merge(normserve.summarize([[6]], kind="standardize"))
    assert normserve.from_summary(merged).spec["mean"] == [3]


@pytest.mark.service
@pytest.mark.parametrize("case", ["exact", "chain", "groups", "grouped branch"])
def test_drift_is_the_same_without_the_training_values(client, name, case):
    data, spec = FITS[case]
    normalizer = normserve.fit(data, **spec)
    client.register(f"{name}-whole", normalizer)
    client.register(f"{name}-saved", normserve.dumps(normalizer))
    reports = []
    for ref in (f"{name}-whole", f"{name}-saved"):
        client.apply(ref, data[:120].assign(a=data["a"] * 9))
        wait_until(lambda ref=ref: client.drift(ref)["features"][0]["sample_size"])
        reports.append(client.drift(ref))
    assert reports[0]["status"] == reports[1]["status"] == "drift"
    for complete, saved in zip(*(report["features"] for report in reports), strict=True):
        metric_keys = [key for key, value in complete.items() if isinstance(value, float)]
        assert "mean_shift" in metric_keys
        assert [saved[key] for key in metric_keys] == pytest.approx(
            [complete[key] for key in metric_keys]
        )


@pytest.mark.service
@pytest.mark.parametrize("case", ["exact", "groups"])
def test_the_store_keeps_what_an_extension_needs(client, name, case):
    data, spec = FITS[case]
    client.register(name, normserve.fit(data, **spec))
    assert count_training_values(client.blob(name)) <= MAX_STATISTIC_COUNT
    assert set(client.fit(name, data, extend=True)["stats"]["count"]) == {2 * len(data)}
    client.register(f"{name}-saved", client.blob(name))
    with pytest.raises(InvalidSpec, match="--summary"):
        client.fit(f"{name}-saved", data, extend=True)


@pytest.mark.service
def test_commands_write_training_values_only_on_request(server, client, name, tmp_path):
    np.save(tmp_path / "rows.npy", VALUES[:600])
    client.fit(name, VALUES[:600], kind="robust")
    output = tmp_path / "output.norm"
    normserve.save(normserve.fit(VALUES[:600], kind="robust"), tmp_path / "in.norm", summary=True)
    for command, flags in (
        (["fit", "rows.npy", "--kind", "robust", "-o", output], ["--summary"]),
        (["pull", name, "--url", server.url, "-o", output], ["--summary"]),
        (["convert", "in.norm", output], ["--write", "summary=true"]),
    ):
        run_cli(tmp_path, *command)
        assert count_training_values(output.read_bytes()) <= MAX_STATISTIC_COUNT
        run_cli(tmp_path, *command, *flags)
        assert count_training_values(output.read_bytes()) == 1200
