"""The KLL sketch: its rank error on hard inputs, its repeatability, and its byte format."""

import json
import struct
from functools import reduce

import numpy as np
import pytest

import normserve
from normserve.errors import DecodeError
from normserve.stats import quantiles
from normserve.stats.sketches import EMPTY_SKETCH, Sketch, count_checked_values
from tests.support import ROOT

RANKS = np.linspace(0, 1, 1001)
# The bound that docs/kinds.md states.
MAX_RANK_ERROR = 0.002
FIXTURES = ROOT / "tests/compatibility/objects-1"
DISTRIBUTIONS = {
    "skewed": lambda random, count: random.lognormal(0, 2, count),
    "ascending": lambda random, count: np.sort(random.normal(size=count)),
    "descending": lambda random, count: -np.arange(count, dtype=float),
    "ties": lambda random, count: random.geometric(0.3, count).astype(float),
    "constant": lambda random, count: np.full(count, 7.0),
    "periodic": lambda random, count: np.arange(count, dtype=float) % 2500,
}


def make_sketch(values):
    """Return the sketch of `values`, after a round trip through its bytes."""
    return Sketch.from_bytes(EMPTY_SKETCH.merge(Sketch.from_sorted(np.sort(values))).to_bytes())


def measure_rank_error(estimates, values):
    """Return the largest distance from a rank to the interval of ranks that its estimate has."""
    values = np.sort(values)
    lowest, highest = (values.searchsorted(estimates, side) for side in ("left", "right"))
    return np.maximum(lowest / len(values) - RANKS, RANKS - highest / len(values)).max()


def assert_accurate(sketch, values):
    estimates = sketch.estimate_quantiles(RANKS)
    assert count_checked_values(sketch.to_bytes()) == len(values)
    assert (estimates[0], estimates[-1]) == (values.min(), values.max())
    assert measure_rank_error(estimates, values) < MAX_RANK_ERROR
    assert len(sketch.to_bytes()) < 50_000


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_merges_in_any_order_keep_the_rank_error(distribution, seed):
    random = np.random.default_rng(seed)
    values = DISTRIBUTIONS[distribution](random, 300_000)
    parts = list(map(make_sketch, np.split(values, np.sort(random.integers(0, len(values), 150)))))
    assert_accurate(reduce(Sketch.merge, parts), values)
    assert_accurate(reduce(Sketch.merge, reversed(parts)), values)
    while len(parts) > 1:
        first, second = (parts.pop(random.integers(len(parts))) for _ in range(2))
        parts.append(first.merge(second))
    assert_accurate(parts[0], values)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_batches_of_one_value_keep_the_rank_error(distribution):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(0), 20_000)
    sketch = reduce(Sketch.merge, map(Sketch.from_sorted, values[:, None]), EMPTY_SKETCH)
    assert_accurate(sketch, values)


def test_copies_of_one_sketch_do_not_add_up_their_errors():
    values = np.random.default_rng(0).normal(size=5001)
    assert_accurate(reduce(Sketch.merge, [make_sketch(values)] * 300), np.tile(values, 300))


@pytest.mark.parametrize("kind", ["quantile", "power", "clip,fill,robust"])
def test_a_streamed_fit_is_repeatable(kind, monkeypatch):
    monkeypatch.setattr(quantiles, "MAX_EXACT_VALUES", 10_000)
    batches = np.split(np.random.default_rng(0).lognormal(size=(60_000, 2)), 30)
    first, second = (normserve.fit(iter(batches), kind=kind) for _ in range(2))
    assert not first.quantiles_exact
    assert normserve.dumps(first, summary=True) == normserve.dumps(second, summary=True)


@pytest.mark.parametrize("count", [1, 3, 2000, 2001, 400_000])
def test_a_sketch_of_datasketches_gives_that_librarys_quantiles(count):
    expected = json.loads((FIXTURES / "objects.json").read_text())["sketches"][str(count)]
    content = (FIXTURES / f"{count}.kll").read_bytes()
    assert count_checked_values(content) == count
    for readable in (content, Sketch.from_bytes(content).to_bytes()):
        actual = Sketch.from_bytes(readable).estimate_quantiles(np.linspace(0, 1, 101))
        assert actual.tolist() == expected


def test_the_bytes_are_those_of_the_datasketches_format():
    assert make_sketch(np.empty(0)).to_bytes() == (FIXTURES / "0.kll").read_bytes()
    single = (FIXTURES / "1.kll").read_bytes()
    assert make_sketch(np.frombuffer(single[8:])).to_bytes() == single
    header = bytes.fromhex("05010f02d0070800 0300000000000000 d0070100 cd070000")
    assert make_sketch(np.array([3.0, 1, 2])).to_bytes() == header + struct.pack(
        "<5d", 1, 3, 1, 2, 3
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-8],
        lambda content: content[:-3],
        lambda content: content[:19],
        lambda content: content + bytes(8),
        lambda content: content[:-8] + struct.pack("<d", np.nan),
        lambda content: content[:-8] + struct.pack("<d", -1),
        lambda content: content[:-8] + struct.pack("<d", 1e9),
        lambda content: content[:4] + struct.pack("<H", 200) + content[6:],
    ],
)
def test_a_damaged_sketch_is_rejected(damage):
    with pytest.raises(DecodeError, match="sketch"):
        count_checked_values(damage(make_sketch(np.arange(9000.0)).to_bytes()))


def test_a_merge_tree_of_equal_sized_parts_with_ties_does_not_add_up_their_errors():
    """Most values are 0, so the levels of all parts have the same size and the same median."""
    errors = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        shape = 256, random.integers(2001, 6000)
        values = random.lognormal(size=shape) * (random.random(shape) > 0.6)
        parts = list(map(make_sketch, values))
        while len(parts) > 1:
            parts = list(map(Sketch.merge, parts[::2], parts[1::2], strict=True))
        errors.append(measure_rank_error(parts[0].estimate_quantiles(RANKS), values.ravel()))
    assert max(errors) < MAX_RANK_ERROR / 4


def test_the_sign_of_zeros_does_not_change_a_sketched_fit(monkeypatch):
    """A sort leaves -0.0 and 0.0 in an order that depends on the processor."""
    monkeypatch.setattr(quantiles, "MAX_EXACT_VALUES", 10_000)
    random = np.random.default_rng(0)
    signed = random.normal(size=(60_000, 2)) * (random.random((60_000, 2)) > 0.3)
    first, second = (
        normserve.fit(iter(np.split(values, 30)), kind="quantile")
        for values in (signed, signed + 0.0)
    )
    assert not first.quantiles_exact
    assert first.quantiles.tobytes() == second.quantiles.tobytes()
