"""The adapter for a mapping from the member names of a multi to data in any container."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from normserve.data.adapters.base import (
    DataAdapter,
    FitReader,
    InputSchema,
    Transformer,
    UnpackedBatch,
)
from normserve.data.conversion import is_array_like
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import InvalidTensor, UnknownMember
from normserve.spec.options import Spec
from normserve.utils.messages import format_value, format_values, prefix_member_errors


def is_member_map(data: object, members: Collection[str]) -> bool:
    """Return whether `data`, as the input of a multi, maps `members` instead of record fields."""
    # Only a multi with one member accepts a record without `member=`.
    return isinstance(data, dict) and (len(members) > 1 or all(key in members for key in data))


def get_member_options(
    multi: Transformer, name: str, options: TransformOptions
) -> TransformOptions:
    """Return the options for member `name`. `group` applies only to members that have groups."""
    member_options = options.for_member(name)
    if (
        member_options.group is not None
        and multi.group_count
        and not multi.member(name).group_count
    ):
        return member_options._replace(group=None)
    return member_options


class MemberMapAdapter(DataAdapter):
    def __init__(self, get_adapter: Callable[[Any], DataAdapter]) -> None:
        self._get_adapter = get_adapter

    def supports_data(self, data: object) -> bool:
        return isinstance(data, Mapping) and not is_array_like(data)

    def needs_schema(self, data: Any) -> bool:
        return any(
            self._get_adapter(member_data).needs_schema(member_data)
            for member_data in data.values()
        )

    def transform(
        self, normalizer: Transformer, data: Mapping[str, Any], options: TransformOptions
    ) -> dict[str, Any]:
        if normalizer.named_members is None:
            raise UnknownMember(
                f"A {normalizer.kind} takes one tensor, but got a map of {format_values(data)}."
            )
        for name in options.by_member or ():
            normalizer.member(name)
        _check_no_shared_options(options)
        results = {}
        for name, member_data in data.items():
            member = normalizer.member(name)
            with prefix_member_errors(name):
                results[name] = member.transform(
                    member_data, get_member_options(normalizer, name, options)
                )
        return results

    def unpack(self, schema: InputSchema, data: Any, options: TransformOptions) -> UnpackedBatch:
        _check_keys("mask, columns or context", options.by_member, data)
        _check_no_shared_options(options)
        tensors = {}
        repacks = {}
        for name, member_data in data.items():
            member = schema.member(name)
            with prefix_member_errors(name):
                member_options = options.for_member(name)
                if member_options.groups is not None:
                    member_options.groups.check_index(member_data)
                unpacked = self._get_adapter(member_data).unpack(
                    member, member_data, member_options
                )
                tensors[name] = _require_tensor(unpacked.batch)
                repacks[name] = unpacked.repack
        return UnpackedBatch(
            tensors, lambda results: {name: repacks[name](results[name]) for name in repacks}
        )

    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Batch:
        if "kind" in reader.spec and not reader.has_option("members"):
            raise UnknownMember(
                f"A {reader.spec['kind']} is fitted on one tensor, but got a map of "
                f"{format_values(data)}. Select one with "
                f"item={format_value(next(iter(data), ''))}, or for several, use kind=multi."
            )
        _check_keys("mask", mask, data)
        batch = {}
        for name, member_data in data.items():
            member = reader.members.get(name) or reader.with_spec({})
            with prefix_member_errors(name):
                member_batch = self._get_adapter(member_data).read_fit_batch(
                    member_data, (mask or {}).get(name), member
                )
                batch[name] = _require_tensor(member_batch)
        return batch

    def infer_fit_options(self, data: Any, reader: FitReader) -> Spec:
        inferred_options = {
            name: self._get_adapter(data[name]).infer_fit_options(data[name], member)
            for name, member in reader.members.items()
            if name in data
        }
        if not any(inferred_options.values()) or len(reader.members) != len(reader.spec["members"]):
            return {}
        specs = reader.spec["members"]
        return {"members": [{**spec, **inferred_options.get(spec["name"], {})} for spec in specs]}


def _check_no_shared_options(options: TransformOptions) -> None:
    for key in ("mask", "columns", "out", "context"):
        if getattr(options, key) is not None:
            raise InvalidTensor(
                f"With several tensors, {key} is a map from member names to their values."
            )


def _check_keys(option: str, value: object, data: Mapping[str, Any]) -> None:
    if value is not None and not (isinstance(value, Mapping) and value.keys() <= data.keys()):
        formatted = format_values(value) if isinstance(value, Mapping) else format_value(value)
        raise InvalidTensor(
            f"With several tensors, {option} is a map from some of {format_values(data)}, but got "
            f"{formatted}."
        )


def _require_tensor(batch: Batch) -> Tensor:
    if not isinstance(batch, Tensor):
        raise InvalidTensor(f"A member takes one tensor, but got a map of {format_values(batch)}.")
    return batch
