"""GR00T's releases, OpenVLA, Octo and LeRobot's episodes, against their formulas in NumPy."""

import json

import numpy as np
import pytest

import normserve
from normserve.errors import InvalidSpec, NormserveError
from tests.interop.support import assert_all_interfaces_read
from tests.interop.test_robots import (
    DATA,
    KEYS,
    STATS,
    X,
    Y,
    apply_gr00t_formula,
    assert_formula,
    compute_stats,
    load_features,
)
from tests.support import assert_close

OTHER = compute_stats(DATA * 2)


def apply_gr00t_n1_formula(mode, a, b, x, y):
    with np.errstate(all="ignore"):
        if mode == "mean_std":
            return np.where(b == 0, x, (x - a) / b), y * b + a
        applied = np.where(a == b, 0 if mode == "min_max" else x, 2 * (x - a) / (b - a) - 1)
    return applied if mode == "min_max" else applied.clip(-1, 1), (y + 1) / 2 * (b - a) + a


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantiles"])
@pytest.mark.parametrize(
    ("release", "formula"),
    [
        ("n1", apply_gr00t_n1_formula),
        ("N1.5", apply_gr00t_n1_formula),
        (1.6, apply_gr00t_formula),
        ("n1.7", apply_gr00t_formula),
    ],
)
def test_every_gr00t_release_has_its_formulas(release, formula, mode):
    normalizer = load_features({"a": STATS}, format="gr00t", mode=mode, release=release)
    for x in (X, DATA[:4] * [1, 1, 0.1]):
        assert_formula(normalizer, formula, mode, STATS, x, Y)


@pytest.mark.parametrize("mode", ["min_max", "quantiles"])
def test_gr00t_requires_the_release_only_where_the_formulas_differ(mode):
    spread = compute_stats(DATA[:, :2])
    features = {"flat": STATS, "spread": spread, "range": spread}
    with pytest.raises(InvalidSpec, match="release=") as error:
        load_features(features, format="gr00t", mode=f"mean_std,range:{mode}")
    assert [name for name in features if repr(name) in str(error.value)] == ["flat", "range"]
    normalizer = load_features({"spread": spread}, format="gr00t", mode="mean_std")
    for formula in (apply_gr00t_n1_formula, apply_gr00t_formula):
        assert_formula(normalizer, formula, "mean_std", spread, X[:, :2], Y[:, :2])


def test_gr00t_scales_relative_actions_by_min_and_max_instead_of_quantiles():
    nested = {"gr1": {"action": {"arm": STATS}, "relative_action": {"arm": OTHER}}}
    members = load_features(nested, mode="quantiles").members
    assert_formula(members["action.arm"], apply_gr00t_formula, "quantiles", STATS, X, Y)
    assert_formula(members["relative_action.arm"], apply_gr00t_formula, "min_max", OTHER, X, Y)


def create_metadata(stats, **described):
    return {
        "statistics": {"state": {"arm": stats}, "action": {"arm": stats}},
        "modalities": {"state": {"arm": {"rotation_type": None, "continuous": True} | described}},
        "embodiment_tag": "gr1",
    }


def test_a_gr00t_checkpoint_shows_its_release():
    early = load_features({"gr1": create_metadata(STATS)}, mode="min_max")
    assert list(early.members) == ["state.arm", "action.arm"]
    assert_formula(early.member("action.arm"), apply_gr00t_n1_formula, "min_max", STATS, X, Y)
    assert load_features(create_metadata(STATS), mode="min_max") == early
    nested = {"gr1": {"action": {"arm": STATS}, "relative_action": {"arm": OTHER}}}
    late = load_features(
        nested, mode="mean_std,action.arm:min_max", clip_outliers="relative_action.arm:true"
    )
    assert_formula(late.member("action.arm"), apply_gr00t_formula, "min_max", STATS, X, Y)
    assert late.member("relative_action.arm").clip == (-1, 1)
    assert "relative actions" in late.warnings[0]
    rotated = load_features(
        {"gr1": create_metadata(STATS, rotation_type="quaternion")}, mode="min_max"
    )
    assert "rotations 'state.arm'" in rotated.warnings[0]


@pytest.mark.service
def test_an_embodiment_in_every_interface(http, name, tmp_path):
    content = json.dumps({"gr1": create_metadata(OTHER), "1": create_metadata(STATS)}).encode()
    options = {"mode": "quantiles", "embodiment": "1", "release": "1.5"}
    normalizer = assert_all_interfaces_read(http, name, tmp_path, content, **options)
    assert_formula(normalizer.member("state.arm"), apply_gr00t_n1_formula, "quantiles", STATS, X, Y)


def apply_openvla_formula(mode, stats, x, y, zeroes=True):
    a, b = (np.array(stats[key]) for key in KEYS[mode])
    mask = np.array(stats.get("mask", True))
    if mode == "mean_std":
        return np.where(mask, (x - a) / (b + 1e-8), x), np.where(mask, y * b + a, y)
    applied = np.where(mask, np.clip(2 * (x - a) / (b - a + 1e-8) - 1, -1, 1), x)
    applied = np.where(zeroes & np.equal(stats["min"], stats["max"]), 0, applied)
    return applied, np.where(mask, (y + 1) / 2 * (b - a) + a, y)


def create_dataset(stats):
    return {"action": stats, "proprio": OTHER, "num_transitions": 500, "num_trajectories": 5}


@pytest.mark.parametrize("mode", ["mean_std", "min_max", "quantiles"])
@pytest.mark.parametrize("mask", [None, [True, False, True], [True, True, False], [False] * 3])
def test_openvla(mask, mode):
    stats = STATS | ({"mask": mask} if mask else {})
    normalizer = load_features({"bridge": create_dataset(stats)}, mode=mode)
    assert normalizer.origin.describe() == {"format": "openvla", "mode": mode, "dataset": "bridge"}
    assert list(normalizer.members) == ["action", "proprio"]
    action = normserve.loads(normserve.dumps(normalizer)).member("action")
    for x in (X, DATA[:6].reshape(2, 3, 3)):
        applied, reverted = apply_openvla_formula(mode, stats, x, Y)
        assert_close(action.apply(x), applied, 1e-12)
        assert_close(action.revert(Y), reverted, 1e-12)
    assert load_features(create_dataset(stats), mode=mode) == normalizer
    assert (
        load_features({"norm_stats": {"bridge": create_dataset(stats)}, "n_bins": 256}, mode=mode)
        == normalizer
    )


@pytest.mark.parametrize("mode", ["mean_std", "quantiles"])
def test_octo(mode):
    stats = STATS | {"mask": [False, True, True]}
    written = {key.replace("q", "p"): values for key, values in stats.items()}
    normalizer = load_features({"bridge": {"action": written}}, mode=mode)
    applied, reverted = apply_openvla_formula(mode, stats, X, Y, zeroes=False)
    assert normalizer.origin.format == "octo"
    assert_close(normalizer.apply(X), applied, 1e-12)
    assert_close(normalizer.revert(Y), reverted, 1e-12)


def test_the_lerobot_marker_takes_precedence_over_a_mask():
    counted = STATS | {"count": [500]}
    plain = load_features({"action": counted}, mode="quantiles")
    assert load_features({"action": counted | {"mask": [True] * 3}}, mode="quantiles") == plain
    with pytest.raises(InvalidSpec, match=r"mask.*lerobot"):
        load_features({"action": counted | {"mask": [True, True, False]}}, mode="quantiles")


@pytest.mark.service
def test_a_data_set_in_every_interface(http, name, tmp_path):
    stats = STATS | {"mask": [True, False, True]}
    content = json.dumps({"bridge": create_dataset(OTHER), "taco": create_dataset(stats)}).encode()
    assert_all_interfaces_read(http, name, tmp_path, content, mode="quantiles", dataset="taco")
    reply = http.post(f"/{name}/apply?member=action", json=X.tolist()).raise_for_status()
    assert_close(reply.json()["data"], apply_openvla_formula("quantiles", stats, X, Y)[0], 1e-12)


@pytest.mark.parametrize(
    ("document", "options", "mentions"),
    [
        (
            {"a": create_dataset(STATS), "b": create_dataset(STATS)},
            {},
            r"dataset=.*'a', 'b'",
        ),
        ({"a": create_dataset(STATS)}, {"dataset": "b"}, r"'b'.*dataset="),
        ({"a": create_dataset(STATS)}, {"mode": None}, "mode="),
        ({"a": create_dataset(STATS | {"mask": [True]})}, {}, r"mask.*\(3,\)"),
        ({"a": create_dataset(STATS | {"mask": ["no"] * 3})}, {}, r"mask.*\(3,\)"),
        ({"a": STATS}, {"format": "octo"}, r"datasets.*action"),
        ({"action": STATS | {"mask": [True, True, False]}}, {"format": "lerobot"}, "mask"),
        (
            {"a": create_metadata(STATS), "b": create_metadata(STATS)},
            {},
            r"embodiment=.*'a', 'b'",
        ),
        ({"a": create_metadata(STATS)}, {"clip_outliers": True}, r"n1\.5.*clip_outliers"),
        ({"a": create_metadata(STATS, continuous=False)}, {}, r"'state\.arm'.*0\.5"),
        ({"a": STATS}, {"format": "gr00t", "embodiment": "a"}, "embodiment="),
        ({"a": STATS}, {"format": "gr00t", "release": "n2"}, "n1 or n1.5 or n1.6"),
    ],
)
def test_invalid_statistics_are_rejected(document, options, mentions):
    with pytest.raises(InvalidSpec, match=mentions):
        load_features(document, **({"mode": "quantiles"} | options))


IMAGES = np.random.default_rng(0).random((500, 3, 1, 1))


def encode_episode(index, frames, **changes):
    features = {"action": DATA[frames], "camera": IMAGES[frames], "index": DATA[frames, :1]}
    stats = {name: compute_stats(x) | {"count": [len(x)]} | changes for name, x in features.items()}
    return json.dumps({"episode_index": index, "stats": stats})


EPISODES = [
    encode_episode(0, slice(7)),
    encode_episode(1, slice(7, 400)),
    encode_episode(2, slice(400, None)),
]


@pytest.mark.parametrize("mode", ["mean_std", "min_max"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(EPISODES),
        "\r\n\r\n".join([*EPISODES, ""]).encode("utf-16"),
        "\n".join([encode_episode(1, slice(2)), *EPISODES]).encode("utf-8-sig"),
        encode_episode(0, slice(None)),
    ],
    ids=["plain", "from windows", "an episode written again", "one episode"],
)
def test_episodes_merge_to_the_statistics_of_all_frames(content, mode):
    merged = normserve.loads(content, mode=mode)
    assert normserve.loads(content, format="lerobot", mode=mode) == merged
    expected = load_features(
        {"action": STATS, "camera": compute_stats(IMAGES)}, format="lerobot", mode=mode
    )
    batch = {"action": X, "camera": IMAGES[:2]}
    for member, result in expected.apply(batch).items():
        assert_close(merged.apply(batch)[member], result, 1e-9)


@pytest.mark.service
def test_episodes_in_every_interface(http, name, tmp_path):
    content = "\n".join(EPISODES).encode()
    normalizer = assert_all_interfaces_read(http, name, tmp_path, content, mode="mean_std")
    assert normalizer.origin.describe() == {
        "format": "lerobot",
        "mode": "mean_std",
        "episodes": "3",
    }


@pytest.mark.parametrize(
    ("last", "mode", "mentions"),
    [
        (EPISODES[1], "quantiles", "q01 and q99"),
        (EPISODES[1][:-9], "min_max", "line 2"),
        ('{"episode_index": 1}', "min_max", "episode_index and stats"),
        (encode_episode(1, slice(9), count=[-1]), "min_max", "count"),
        (encode_episode(1, slice(9), mean=[0]), "min_max", "mean"),
        (encode_episode(1, slice(9), std=[None] * 3), "mean_std", "std"),
        (EPISODES[1].replace('"count"', '"n"'), "min_max", "count, mean"),
    ],
    ids=lambda value: value[-16:],
)
def test_episodes_that_are_rejected(last, mode, mentions):
    with pytest.raises(NormserveError, match=mentions):
        normserve.loads(f"{EPISODES[0]}\n{last}", mode=mode)


@pytest.mark.system
def test_the_small_files_of_the_corpus(corpus):
    for file in ("foreign_stats_a.json", "robot_mask.json"):
        normalizer = normserve.load(corpus / "inputs" / file, mode="quantiles")
        assert normalizer.revert({"action": [[0.5, 0]]})["action"].tolist() == [[1, 0]]
    episodes = normserve.load(corpus / "inputs/foreign_stats_b.jsonl", mode="mean_std")
    assert_close(episodes.apply([[3.0]]), [[2**0.5]], 1e-7)
