"""Apply and revert on the server, for data in any container."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from normserve.data import transform_options
from normserve.data.adapters import (
    MEMBER_MAP_ADAPTER,
    get_adapter,
    get_transform_adapter,
    resolve_context,
)
from normserve.data.adapters.frames import FrameAdapter
from normserve.data.dtypes import get_dtype_name, parse_output_dtype
from normserve.data.row_groups import Groups
from normserve.data.tensor import Tensor, map_batch
from normserve.data.transform_options import Direction, Extra
from normserve.errors import InvalidInput
from normserve.io.codecs import MSGPACK
from normserve.limits import TRUSTED_LIMITS
from normserve.refs import Ref
from normserve.spec.options import OneOf, parse_value
from normserve_client.exchange import Request, RequestFlow, get_client_cache
from normserve_client.input_schema import SpecInputSchema

_NORMALIZERS_PATH = "/v1/normalizers"
_MSGPACK = MSGPACK.media_types[0]
_PREFER_MINIMAL = {"Prefer": "return=minimal"}
_UNKNOWN_SCHEMA = SpecInputSchema({})


@dataclass(frozen=True)
class Transformed:
    """The result of a transform, with the metadata of the response."""

    # The result and the names of its transformed columns. For a multi, both are dicts by member.
    data: Any
    columns: Any
    name: str
    version: int
    # Whether the server could not reach its store, so that the ref may have moved since.
    stale: bool
    # The number of rows that got the pooled statistics, because their group was not fitted.
    unseen: int = 0

    @property
    def ref(self) -> str:
        """Exactly the version that was used. Revert with this, in case an alias moves meanwhile."""
        return f"{self.name}@{self.version}"


class TransformOptions(TypedDict, total=False):
    dtype: DTypeLike | None
    mask: Any
    columns: Any
    subset: bool
    extra: Extra | None
    member: str | None
    context: Any
    groups: Any
    group: Any


def apply(ref: str, data: Any, **options: Unpack[TransformOptions]) -> RequestFlow[Any]:
    """Call `Normalizer.apply` on the server. The result comes in the same container."""
    return (yield from transform(ref, data, direction="apply", **options)).data


def revert(ref: str, data: Any, **options: Unpack[TransformOptions]) -> RequestFlow[Any]:
    """Call `Normalizer.revert` on the server. The result comes in the same container."""
    return (yield from transform(ref, data, direction="revert", **options)).data


def transform(
    ref: str,
    data: Any,
    *,
    direction: Direction = "apply",
    dtype: DTypeLike | None = None,
    mask: Any = None,
    columns: Any = None,
    subset: bool = False,
    extra: Extra | None = None,
    member: str | None = None,
    context: Any = None,
    groups: Any = None,
    group: Any = None,
) -> RequestFlow[Transformed]:
    """Apply or revert `data`, and return the result with its columns and the version used."""
    name = Ref.parse(ref).name
    direction = parse_value("direction", OneOf("apply", "revert"), direction)
    raw_options = {"mask": mask, "columns": columns, "extra": extra, "subset": bool(subset)}
    raw_options |= {"member": member, "dtype": None if dtype is None else parse_output_dtype(dtype)}
    raw_options |= {"context": context, "groups": groups, "group": group}
    options = transform_options.TransformOptions.parse(direction, raw_options)
    if isinstance(group, Mapping):
        raise InvalidInput("group= takes a single group. For a group per member, use groups=.")
    member_data = data.values() if get_adapter(data) is MEMBER_MAP_ADAPTER else [data]
    tensors = [item for item in member_data if isinstance(item, Tensor)]
    group_sources: list[Any] = [options, *(options.by_member or {}).values(), *tensors]
    has_named_groups = any(item.groups is not None and item.groups.labels for item in group_sources)
    inputs = [data, context, mask, *(tensor.mask for tensor in tensors)]
    if not (has_named_groups or any(get_adapter(x).needs_schema(x) for x in inputs)):
        return (yield from _send_transform(ref, _UNKNOWN_SCHEMA, data, options))
    cache = yield from get_client_cache()
    if cached := cache.get(ref):
        version, schema = cached
        # The ref may have moved to a version with other columns, which would explain an error.
        with suppress(InvalidInput):
            result = yield from _send_transform(ref, schema, data, options)
            if result.version == version:
                return result
    response = yield Request(
        "GET", f"{_NORMALIZERS_PATH}/{ref}/blob", {"format": "spec"}, headers=_PREFER_MINIMAL
    )
    version = response.get_version()
    schema = SpecInputSchema(response.parse_json())
    cache.put(ref, (version, schema), schema.nbytes)
    result = yield from _send_transform(f"{name}@{version}", schema, data, options)
    return replace(result, stale=result.stale or "Normalizer-Stale" in response.headers)


def _convert_member_frame(data: object, schema: SpecInputSchema, groups: Groups | None) -> Any:
    """Convert a member's frame to a tensor, since callers rely on getting an array back.

    If `schema.by` is set, `data` stays a frame, since a tensor cannot hold that column.
    """
    if schema.by or not isinstance(get_adapter(data), FrameAdapter):
        return data
    if groups is not None:
        groups.check_index(data)
    return Tensor.of(data)


def _build_request_tensor(
    tensor: Tensor,
    schema: SpecInputSchema,
    data: object,
    options: transform_options.TransformOptions,
) -> Tensor:
    """Return `tensor` with the context and the groups of `options` attached."""
    if (groups := options.for_tensor(tensor).groups) is not None:
        groups = groups.align_columns(schema.member().by, len(groups.columns))
    return Tensor.of(tensor, context=resolve_context(schema, data, options).context, groups=groups)


def format_group(group: Any) -> str | None:
    """Format `group` as a query parameter value."""
    if group is None or isinstance(group, str):
        return group
    [name] = Groups.from_name(group).tolist()
    return json.dumps(name) if isinstance(name, tuple) else "" if name is None else str(name)


def _send_transform(
    ref: str, schema: SpecInputSchema, data: Any, options: transform_options.TransformOptions
) -> RequestFlow[Transformed]:
    """Send the tensors that the adapter extracts from `data`, and repack the response."""
    schema = schema if options.member is None else schema.member(options.member)
    if get_adapter(data) is MEMBER_MAP_ADAPTER:
        data = {
            name: _convert_member_frame(value, schema.member(name), options.for_member(name).groups)
            for name, value in data.items()
        }
    batch, repack = get_transform_adapter(schema, data, options).unpack(schema, data, options)
    if isinstance(batch, Tensor):
        batch = _build_request_tensor(batch, schema, data, options)
    elif (
        options.by_member
        or options.groups is not None
        or any(value.groups is not None for value in batch.values())
    ):
        for name, value in batch.items():
            batch[name] = _build_request_tensor(
                value, schema.member(name), data[name], options.for_member(name)
            )
    query = {
        "dtype": None if options.dtype is None else get_dtype_name(options.dtype),
        "subset": options.subset or None,
        "extra": options.extra,
        "member": options.member,
        "group": format_group(options.group),
    }
    response = yield Request(
        "POST",
        f"{_NORMALIZERS_PATH}/{ref}/{options.direction}",
        query,
        b"".join(MSGPACK.encode(batch)),
        {"Content-Type": _MSGPACK, "Accept": _MSGPACK},
    )
    version_fields = (
        Ref.parse(ref).name,
        response.get_version(),
        "Normalizer-Stale" in response.headers,
    )
    unseen = int(response.headers.get("Normalizer-Unseen", 0))
    result, _ = MSGPACK.decode(response.read_content(), TRUSTED_LIMITS)
    result = map_batch(result, lambda value: replace(value, data=np.require(value.data, None, "A")))
    if isinstance(result, Tensor):
        return Transformed(repack(result), result.columns, *version_fields, unseen)
    return Transformed(
        repack(result),
        {key: value.columns for key, value in result.items()},
        *version_fields,
        unseen,
    )
