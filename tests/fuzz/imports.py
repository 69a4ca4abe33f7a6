"""Targets for the files of robot policies, speech models and open_clip."""

from contextlib import suppress

import numpy as np

import normserve
from normserve.errors import NormserveError
from normserve.formats import import_normalizer
from normserve.io.codecs.json_text import read_json
from tests.fuzz.base import LIMITS, ROWS, Target, build_zip, create_json_seeds
from tests.fuzz.recipes import exercise_normalizer

STATS = {"mean": [1, 2], "std": [1, 0], "min": [0, 2], "max": [3, 2], "q01": [0, 2], "q99": [2, 2]}


def fuzz_import(data):
    """The first line has the options as JSON, and the rest is the file."""
    line, _, content = data.partition(b"\n")
    if isinstance(options := read_json(line, LIMITS), dict):
        format = options.pop("format", None)
        exercise_normalizer(
            import_normalizer(content, None if format is None else str(format), LIMITS, options)
        )


def create_import_target(*pairs):
    """Return a target whose seeds are these options and files. A file may be a JSON value."""

    def encode_value(value):
        return value if isinstance(value, bytes) else create_json_seeds(value)()[0]

    return Target(fuzz_import, lambda: [b"\n".join(map(encode_value, pair)) for pair in pairs])


def _build_checkpoint(directory, **modes):
    features = {"a": {"type": "STATE", "shape": [2]}, "b": {"type": "ACTION"}}
    features |= {"camera": {"type": "VISUAL", "shape": [3, 4, 4]}}
    config = {"eps": 1e-8, "features": features, "norm_map": modes}
    steps = [
        {"registry_name": "rename_observations_processor", "config": {"rename_map": {}}},
        {"registry_name": "normalizer_processor", "config": config, "state_file": "a.safetensors"},
    ]
    after = steps[1] | {"registry_name": "unnormalizer_processor"}
    pre, post = create_json_seeds({"name": "pre", "steps": steps}, {"steps": [after]})()
    state = {f"{name}.{key}": np.float32(STATS[key]) for name in ("a", "action") for key in STATS}
    state |= {"camera.mean": ROWS[:, 0], "camera.std": ROWS[:, 1].reshape(3, 1, 1)}
    entries = {"policy_preprocessor.json": pre, "policy_postprocessor.json": post}
    entries["a.safetensors"] = normserve.dumps_tensor(state, format="safetensors")
    return pre, build_zip({directory + name: content for name, content in entries.items()})


def fuzz_safetensors(data):
    read = normserve.loads_tensor(data, format="safetensors", limits=LIMITS)
    with suppress(NormserveError):
        normserve.loads(data, limits=LIMITS)
    normserve.dumps_tensor(read, format="safetensors")


def build_safetensors_seeds():
    members = {"a": ROWS.astype("f2"), "b": ROWS > 2, "c": np.empty((0, 2), "u1")}
    [head] = create_json_seeds(
        {"__metadata__": {"a": "b"}, "x": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}
    )()
    seeds = [normserve.dumps_tensor(data, format="safetensors") for data in (ROWS, members)]
    return [*seeds, len(head).to_bytes(8, "little") + head + b"\x80\x3f\x00\x40"]


_CAMERA = {key: [[[0.5]]] * 3 for key in STATS} | {"count": [4]}
_EPISODES = create_json_seeds(
    *(
        {"episode_index": index, "stats": {"a": STATS | {"count": [2]}, "camera": _CAMERA}}
        for index in range(3)
    )
)
_DATA_SET = {"action": STATS | {"mask": [True, False]}, "proprio": STATS, "num_transitions": 2}
_OCTO = {key.replace("q", "p"): values for key, values in STATS.items()}
_JOINTS = {"state": {"arm": STATS}, "action": {"hand": STATS}}
_MODALITIES = {"state": {"arm": {"continuous": True, "rotation_type": "quaternion"}}}
_SPLICE = b"<Nnet>\n<Splice> 2 2\n[ 0 ]\n"
_SHIFT = b"<AddShift> 2 2\n<LearnRateCoef> 0 [ -8 1e1 ]\n<Rescale> 2 2\n[ 0.5 2 ]\n"

TARGETS = {
    "processors": create_import_target(
        ({}, _build_checkpoint("", STATE="MIN_MAX", ACTION="QUANTILES", VISUAL="MEAN_STD")[1]),
        (
            {"mode": "a:mean_std"},
            _build_checkpoint("model/", STATE="MIN_MAX", VISUAL="IDENTITY")[1],
        ),
        ({}, _build_checkpoint("", STATE="IDENTITY")[0]),
    ),
    "episodes": create_import_target(
        ({"mode": "mean_std"}, b"\n".join(_EPISODES())),
        ({"mode": "min_max,camera:identity"}, b"\r\n".join(_EPISODES()[:2])),
    ),
    "openvla": create_import_target(
        ({"mode": "quantiles"}, {"set": _DATA_SET}),
        ({"mode": "min_max", "dataset": "b"}, {"norm_stats": {"a": _DATA_SET, "b": _DATA_SET}}),
        ({"mode": "mean_std", "format": "octo"}, _DATA_SET | {"action": _OCTO}),
    ),
    "gr00t": create_import_target(
        ({"mode": "min_max"}, {"robot": {"statistics": _JOINTS, "modalities": _MODALITIES}}),
        (
            {"mode": "quantiles", "clip_outliers": True, "embodiment": "b"},
            {"a": _JOINTS, "b": _JOINTS | {"relative_action": {"arm": STATS}}},
        ),
        ({"mode": "mean_std", "release": "n1"}, {"embodiment_tag": "a", "statistics": _JOINTS}),
        ({"mode": "mean_std", "release": "n1.7"}, {"a": STATS, "__fingerprints__": {}}),
    ),
    "funasr": create_import_target(
        ({}, _SPLICE + _SHIFT + b"</Nnet>"), ({"format": "funasr"}, _SHIFT)
    ),
    "open_clip": create_import_target(
        ({}, {"preprocess_cfg": {"mean": [0.5, 0.4, 0.3], "std": [2, 1, 3], "size": [2, 2]}}),
        ({"format": "open_clip"}, {"preprocess_cfg": {"mean": 0.5, "std": None}}),
        ({}, {"model_cfg": {"vision_cfg": {"image_size": 224}}}),
    ),
    "safetensors": Target(fuzz_safetensors, build_safetensors_seeds),
}
