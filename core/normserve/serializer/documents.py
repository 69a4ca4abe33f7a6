"""Encodes normalizers and summaries as maps of arrays, and decodes them with full validation."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from normserve.data.dtypes import Array
from normserve.data.features import to_axis_tuple
from normserve.engine.groups.names import GroupNames
from normserve.errors import DecodeError
from normserve.kinds.base import Kind
from normserve.kinds.groups.grouped import Grouped
from normserve.kinds.groups.grouping import split_grouping
from normserve.kinds.multi import Multi
from normserve.kinds.registry import from_spec, select_kind_variant, split_spec
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.serializer.group_documents import (
    decode_group_names,
    decode_group_part,
    encode_group_names,
    encode_group_part,
)
from normserve.spec.columns import parse_columns
from normserve.spec.options import Spec, to_json_value
from normserve.stats.grouped_summary import GroupedSummary
from normserve.stats.moments import Moments
from normserve.stats.profile import BINS
from normserve.stats.quantiles import Quantiles
from normserve.stats.recipe_summary import RecipeSummary
from normserve.stats.sketches import TAIL_SIZE
from normserve.stats.summary import ColumnSummary, FeatureSummary, MultiSummary, Summary

Document = dict[str, Any]

# Summary fields that are stored only if they are not empty.
_OPTIONAL_COLUMN_KEYS = ("empty", "long_integers")
_STATISTICS_CLASSES = (FeatureSummary, GroupedSummary)


def encode_normalizer(normalizer: Normalizer) -> Document:
    origin, summary = normalizer.origin, normalizer.summary
    document: Document = {"warnings": normalizer.warnings, "origin": origin and vars(origin)}
    if normalizer.named_members is not None:
        members = {
            name: encode_normalizer(member) for name, member in normalizer.named_members.items()
        }
        return document | {"members": members}
    statistics = _encode_statistics(summary) if isinstance(summary, _STATISTICS_CLASSES) else None
    if statistics and summary and type(summary) is not FeatureSummary:
        # The fitted spec does not show which steps were fixed, or which were fitted per group.
        statistics["options"] = to_json_value(summary.options)
    if statistics and (normalized := normalizer.normalized_summary):
        statistics["normalized"] = _encode_statistics(normalized)
    groups = normalizer.groups
    return document | {
        "spec": normalizer.get_settings()
        | ({"groups": encode_group_names(groups)} if groups else {}),
        "summary": statistics,
        "quantiles_exact": normalizer.quantiles_exact,
    }


def decode_normalizer(document: object) -> Normalizer:
    match document:
        case {"members": dict(members), "warnings": list(warnings), "origin": origin}:
            normalizer: Normalizer = Multi(
                members={name: decode_normalizer(member) for name, member in members.items()}
            )
        case {
            "spec": dict(spec),
            "summary": statistics,
            "quantiles_exact": None | bool() as exact,
            "warnings": list(warnings),
            "origin": origin,
        }:
            if "groups" in spec and issubclass(split_spec(spec)[0], Grouped):
                spec["groups"] = decode_group_names(spec["groups"])
            normalizer = from_spec(spec)
            summary = (
                None if statistics is None else _decode_normalizer_summary(normalizer, statistics)
            )
            normalizer = replace(normalizer, summary=summary, quantiles_exact=exact)
        case _:
            raise DecodeError("Expected a map of spec, summary, warnings and origin.")
    if not all(isinstance(warning, str) for warning in warnings):
        raise DecodeError("warnings must be a list of strings.")
    return replace(normalizer, warnings=tuple(warnings), origin=_decode_origin(origin))


def _decode_normalizer_summary(normalizer: Normalizer, statistics: object) -> Summary:
    kind, options = split_spec(normalizer.get_option_values())
    if kind.summary_class is not FeatureSummary:
        if not isinstance(statistics, dict) or not isinstance(statistics.get("options"), dict):
            raise DecodeError("The summary lacks the options of its fit.")
        options = statistics["options"] | {"columns": normalizer.columns}
    summary = _decode_statistics(
        kind, kind.parse_fit_options(options), statistics, normalizer.groups
    )
    moments = summary.sources[kind.kind].moments
    is_empty = type(summary.sources[kind.kind]) is FeatureSummary and np.any(moments.count < 1)
    if moments.shape != normalizer.feature_shape or is_empty:
        raise DecodeError("The summary does not have values for each of the features.")
    return summary


def encode_summary(summary: Summary) -> Document:
    spec = to_json_value(summary.fit_spec)
    if isinstance(summary, MultiSummary):
        return {
            "spec": spec,
            "members": {name: encode_summary(member) for name, member in summary.members.items()},
        }
    if isinstance(summary, ColumnSummary) and summary.left_out:
        return {"spec": spec, "left_out": list(summary.left_out)}
    if not isinstance(summary, _STATISTICS_CLASSES):
        return {"spec": spec}
    document = {
        "spec": spec | {"columns": summary.sources[summary.kind].columns},
        "summary": _encode_statistics(summary),
    }
    if isinstance(summary, GroupedSummary):
        document["groups"] = (
            encode_group_names(summary.merged_part.names) if summary.parts else None
        )
    return document


def decode_summary(document: Any) -> Summary:
    kind, rest = split_spec(document.get("spec") if isinstance(document, dict) else None)
    stored_names = document.get("groups")
    names = None if stored_names is None else decode_group_names(stored_names, may_be_empty=True)
    kind = select_kind_variant(kind, "groups" in document)
    options = kind.parse_fit_options(rest)
    if issubclass(kind.summary_class, _STATISTICS_CLASSES):
        return _decode_statistics(kind, options, document.get("summary"), names)
    if kind.summary_class is ColumnSummary:
        left_out = parse_columns(document.get("left_out", ()))
        return ColumnSummary(
            kind.kind, kind.get_summary_options(options), options["columns"], left_out
        )
    if kind.summary_class is Summary:
        return Summary(kind.kind, kind.get_summary_options(options))
    specs = {spec.pop("name"): spec for spec in kind.get_summary_options(options)["members"]}
    if not isinstance(stored := document.get("members"), dict) or not stored.keys() <= specs.keys():
        raise DecodeError("The summary's members do not match those of its spec.")
    members = {name: decode_summary(member) for name, member in stored.items()}
    for name, member in members.items():
        member.check_options(specs[name].pop("kind"), specs[name])
    return MultiSummary(kind.kind, kind.get_summary_options(options), members)


def _decode_origin(stored: object) -> Origin | None:
    match stored:
        case None:
            return None
        case {
            "format": str(name),
            "details": dict(details),
            "content": None | memoryview() as content,
        } if all(isinstance(text, str) for text in details.values()):
            return Origin(name, details, None if content is None else bytes(content))
    raise DecodeError("The origin is not a map of format, details and content.")


def _encode_statistics(summary: FeatureSummary | GroupedSummary) -> Document:
    if isinstance(summary, GroupedSummary):
        groups = encode_group_part(summary.merged_part) if summary.parts else None
        return _encode_statistics(summary.pooled) | {"groups": groups}
    quantiles = summary.quantiles.compact() if summary.quantiles else None
    document = {
        "ranks": sorted(summary.ranks),
        "left_out": list(dict.fromkeys(summary.left_out)),
        **{key: list(names) for key in _OPTIONAL_COLUMN_KEYS if (names := getattr(summary, key))},
        "moments": summary.moments.to_dict(),
        "profile": None if summary.profile is None else summary.profile.astype(np.float32),
        "quantiles": quantiles
        and (
            quantiles.chunks[0]
            if quantiles.is_exact
            else {"sketches": quantiles.sketches, "tails": quantiles.tails}
        ),
    }
    if not isinstance(summary, RecipeSummary):
        return document
    stages = {
        label: {"columns": stage.columns} | _encode_statistics(stage)
        for label, stage in summary.stages.items()
    }
    mixed = {"mixed": summary.mixed} if summary.mixed else {}
    return document | {"stages": stages, "by_position": summary.by_position} | mixed


def _decode_statistics(
    kind: type[Kind], options: Spec, statistics: Any, names: GroupNames | None
) -> FeatureSummary | GroupedSummary:
    if not issubclass(kind, Grouped):
        return _decode_ungrouped_summary(kind, options, statistics)
    pooled = _decode_ungrouped_summary(kind.plain_kind, split_grouping(options)[0], statistics)
    parts = None
    if (stored := statistics.get("groups")) is not None:
        if names is None:
            raise DecodeError("The summary lacks its groups.")
        parts = (decode_group_part(names, stored, pooled, _decode_quantiles),)
    summary = GroupedSummary(kind.kind, kind.get_summary_options(options), pooled, parts)
    if not isinstance(stored := statistics.get("normalized"), dict):
        return summary
    normalized = _decode_feature_summary(kind, options | {"columns": pooled.columns}, stored)
    if normalized.moments.shape != pooled.moments.shape:
        raise DecodeError("The shape of the normalized summary does not match that of the summary.")
    return replace(summary, normalized=normalized)


def _decode_ungrouped_summary(kind: type[Kind], options: Spec, statistics: Any) -> FeatureSummary:
    raw = _decode_feature_summary(kind, options, statistics)
    if kind.summary_class is not RecipeSummary:
        return raw
    match statistics:
        case {"stages": dict(stored), "by_position": bool(by_position)} if all(
            isinstance(label, str) and isinstance(stage_document, dict)
            for label, stage_document in stored.items()
        ):
            stages = {}
            for label, stage_document in stored.items():
                names = (
                    None
                    if stage_document.get("columns") is None
                    else parse_columns(stage_document["columns"])
                )
                stage = _decode_feature_summary(kind, options | {"columns": names}, stage_document)
                stages[label] = replace(stage, options={})
            mixed = parse_columns(statistics.get("mixed", ()))
            return RecipeSummary(**vars(raw), stages=stages, by_position=by_position, mixed=mixed)
    raise DecodeError("The summary of a recipe lacks the summaries of its steps.")


def _decode_feature_summary(kind: type[Kind], options: Spec, statistics: Any) -> FeatureSummary:
    match statistics:
        case {
            "ranks": list(ranks),
            "left_out": left_out,
            "moments": dict(arrays),
            "quantiles": stored,
        } if all(type(rank) is int and rank >= 0 for rank in ranks):
            moments, columns = _decode_moments(arrays), options["columns"]
            axes = len(to_axis_tuple(options.get("feature_axis", -1)))
            if (
                len(moments.shape) != axes
                or (columns is not None and moments.shape[-1:] != (len(columns),))
                or not moments.count.size
            ):
                raise DecodeError(
                    "The summary's shape does not match its feature_axis and columns."
                )
            quantiles = None if stored is None else _decode_quantiles(stored, moments)
            return FeatureSummary(
                kind.kind,
                kind.get_summary_options(options),
                columns,
                frozenset(ranks),
                moments,
                quantiles,
                parse_columns(left_out),
                _decode_profile(statistics.get("profile"), moments),
                *(parse_columns(statistics.get(key, ())) for key in _OPTIONAL_COLUMN_KEYS),
            )
    raise DecodeError("The summary is not a map of ranks, left_out, moments and quantiles.")


def _decode_profile(stored: object, moments: Moments) -> Array | None:
    if stored is None:
        return None
    expected = (np.float32, (*moments.shape, 2 * BINS))
    if not isinstance(stored, np.ndarray) or (stored.dtype, stored.shape) != expected:
        raise DecodeError(f"The summary's profile is not {2 * BINS} weights for each feature.")
    if not np.all((stored >= 0) & (stored < 2.0**63)):
        raise DecodeError("The summary's profile has weights outside the range from 0 to 2^63.")
    return stored.copy()


def _decode_quantiles(stored: object, moments: Moments) -> Quantiles:
    feature_count = moments.count.size
    match stored:
        case np.ndarray(ndim=2) if stored.dtype in (np.float32, np.float64):
            quantiles = Quantiles(feature_count, chunks=(stored.copy(),))
        case {"sketches": [_, *_] as sketches, "tails": np.ndarray() as tails} if (
            tails.shape,
            tails.dtype,
        ) == ((feature_count, 2, TAIL_SIZE), np.float64) and all(
            isinstance(sketch, memoryview) for sketch in sketches
        ):
            quantiles = Quantiles(feature_count, (), tuple(map(bytes, sketches)), tails.copy())
        case _:
            raise DecodeError("The summary's quantiles are neither values nor sketches.")
    quantiles.check_counts(moments.count)
    return quantiles


def _decode_moments(arrays: Document) -> Moments:
    if arrays.keys() != {field.name for field in fields(Moments)}:
        raise DecodeError("The summary does not have the fields of moments.")
    for name, array in arrays.items():
        dtype = np.int64 if name in ("count", "missing") else np.float64
        if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (
            dtype,
            np.shape(arrays["count"]),
        ):
            raise DecodeError(f"The summary's {name} has the wrong dtype or shape.")
    moments = Moments(**{name: array.copy() for name, array in arrays.items()})
    if not moments.is_plausible():
        raise DecodeError("The summary's moments are inconsistent.")
    return moments
