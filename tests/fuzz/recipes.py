"""Fuzz targets for records, recipes and groups. Accepted input is also exercised."""

from contextlib import suppress
from functools import cache

import msgpack
import numpy as np

import normserve
from normserve.data.tensor import Tensor
from normserve.drift.baseline import build_baselines
from normserve.errors import NormserveError
from normserve.fitting.fitter import Fitter
from normserve.io.codecs import JSON, JSON_LINES, MSGPACK, detect_codec
from normserve.io.codecs.json_text import read_json, write_json
from normserve.kinds.description import describe_normalizer
from normserve.serializer.native import SUMMARY_HEADER
from normserve_service.api.rest.transforms import parse_transform_route
from normserve_service.serving.transform import transform_batch
from tests.fuzz.base import (
    LIMITS,
    ROWS,
    Target,
    check_storable,
    create_json_seeds,
    update_checksum,
)

RECORDS = [
    {"shop": "north", "till": 7, "a": 1, "b": 20.5},
    {"shop": "süd", "till": 8, "a": 3, "b": None},
    {"shop": "north", "till": 7, "a": 4, "b": 60},
    {"shop": "süd", "till": 8, "a": 9, "b": 2},
]
_SKEWED = [{"kind": "fill", "strategy": "median"}, {"kind": "log1p"}, {"kind": "maxabs"}]
RECIPES = [
    {"kind": "fill,log1p,standardize", "select": ["a", "b"]},
    {
        "kind": "per_column",
        "branches": [{"columns": ["b"], "kind": "chain", "steps": _SKEWED}],
        "rest": {"kind": "minmax", "range": [-1, 1]},
    },
    {
        "kind": "chain",
        "steps": [
            {"kind": "clip", "quantiles": [0.1, 0.9]},
            {"kind": "power", "columns": ["a"]},
            {"kind": "quantile", "n_quantiles": 3, "columns": ["b"]},
        ],
    },
]
GROUPED = [
    {"kind": "standardize", "by": "shop", "select": ["a", "b"], "unseen": "pooled"},
    {"kind": "robust", "by": ["shop", "till"], "min_count": 2},
    {"kind": "fill,sqrt,minmax", "by": "till"},
    {"kind": "per_column", "branches": [{"columns": ["a"], "kind": "maxabs", "by": "shop"}]},
]
_REORDERING = {
    "kind": "per_column",
    "order": "branches",
    "inputs": ["till", "a", "b"],
    "branches": [
        {"columns": ["b"], "kind": "chain", "steps": [{"kind": "fill", "value": 1}, _SKEWED[1]]},
        {"columns": ["a"], "kind": "standardize", "mean": [4], "std": [2]},
    ],
}


@cache
def _get_fitted_normalizers():
    return [normserve.fit(RECORDS, **spec) for spec in (*RECIPES, *GROUPED)]


@cache
def _get_served_normalizers():
    plain = normserve.fit(RECORDS, kind="standardize")
    by_number = normserve.fit(ROWS, kind="minmax", groups=[7, 8, 7])
    return [plain, normserve.from_spec(_REORDERING), by_number, *_get_fitted_normalizers()]


def exercise_normalizer(normalizer):
    """Store, describe, watch, apply and revert `normalizer`. Only the last two may raise."""
    check_storable(normalizer)
    write_json(describe_normalizer(normalizer))
    build_baselines(normalizer)
    for member in normalizer.get_members("").values():
        group = {"group": next(iter(member.groups))} if member.group_count else {}
        for data, options in ((np.ones((2, *member.feature_shape)), group), (RECORDS, {})):
            for transform in (member.apply, member.revert):
                with suppress(NormserveError):
                    transform(data, **options)


def fuzz_request(data):
    """The first line is a query, and the rest a body. It goes to each of several normalizers."""
    query, _, body = data.partition(b"\n")
    detected = detect_codec(body)
    codec = detected if detected in (MSGPACK, JSON_LINES) else JSON
    other = JSON if codec is MSGPACK else MSGPACK
    for direction, uses_request_format in (("apply", True), ("apply", False), ("revert", True)):
        options = parse_transform_route("", "a", direction, query).options
        for normalizer in _get_served_normalizers():
            batch, reply_codec = codec.read_body(body, LIMITS)
            with suppress(NormserveError):
                target = reply_codec if uses_request_format else other
                target.write_body(transform_batch(normalizer, batch, options))


def build_record_seeds():
    bodies = (
        RECORDS[0] | {"note": [1.10, {"c": None}]},
        RECORDS[:2],
        {"instances": RECORDS[2:], "parameters": {}},
    )
    queries = (b"", b"dtype=int8&extra=keep", b"subset=true&dtype=float16")
    encoded = [*create_json_seeds(*bodies)(), *map(msgpack.packb, bodies)]
    lines = b"\n".join([b"", *create_json_seeds(*RECORDS)()])
    return [lines, *(b"\n".join(pair) for pair in zip(queries * 2, encoded, strict=True))]


def build_group_key_seeds():
    group_lists = [["north", "süd", "x"], [7, 8, 7], [("north", 7), ("süd", 8), ("north", 7)]]
    tensors = [Tensor.of(ROWS, groups=groups) for groups in group_lists]
    seeds = [
        b"\n" + b"".join(codec.encode(tensor)) for codec in (JSON, MSGPACK) for tensor in tensors
    ]
    queries = (b"group=north", b"group=north,7", b'group=["north",7]', b"columns=till,a,b")
    return seeds + [query + b"\n[[7, 2" + b", 3" * (b"till" in query) + b"]]" for query in queries]


def fuzz_recipe(data):
    """Load the spec in `data`, or fit it if it lacks parameters."""
    try:
        normalizer = normserve.loads(data, format="spec", limits=LIMITS)
    except NormserveError:
        if not isinstance(spec := read_json(data, LIMITS), dict):
            raise
        Fitter(spec, LIMITS)  # Rejects keys such as `data`, which are parameters of `fit`.
        normalizer = normserve.fit(RECORDS, **spec)
    exercise_normalizer(normalizer)


def build_spec_seeds(specs, fitted):
    return [
        *create_json_seeds(*specs)(),
        *(normserve.dumps(normalizer, format="spec") for normalizer in fitted),
    ]


def fuzz_blob(data):
    if not (data := update_checksum(data)).startswith(SUMMARY_HEADER):
        return exercise_normalizer(normserve.loads(data, limits=LIMITS))
    summary = normserve.loads_summary(data, limits=LIMITS)
    normserve.dumps_summary(summary)
    with suppress(NormserveError):
        exercise_normalizer(normserve.from_summary(summary))
    return exercise_normalizer(normserve.from_summary(summary.merge(summary)))


def build_blob_seeds(fitted):
    summaries = (normserve.dumps_summary(normalizer.summary) for normalizer in fitted)
    return [*(normserve.dumps(normalizer, summary=True) for normalizer in fitted), *summaries]


_FIRST_GROUPED = len(RECIPES)
TARGETS = {
    "records": Target(fuzz_request, build_record_seeds),
    "recipes": Target(
        fuzz_recipe,
        lambda: build_spec_seeds(
            [*RECIPES, _REORDERING], _get_fitted_normalizers()[:_FIRST_GROUPED]
        ),
    ),
    "recipe_blobs": Target(
        fuzz_blob, lambda: build_blob_seeds(_get_fitted_normalizers()[:_FIRST_GROUPED])
    ),
    "group_keys": Target(fuzz_request, build_group_key_seeds),
    "group_specs": Target(
        fuzz_recipe, lambda: build_spec_seeds(GROUPED, _get_fitted_normalizers()[_FIRST_GROUPED:])
    ),
    "group_blobs": Target(
        fuzz_blob, lambda: build_blob_seeds(_get_fitted_normalizers()[_FIRST_GROUPED:])
    ),
}
