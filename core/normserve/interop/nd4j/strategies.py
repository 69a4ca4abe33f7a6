"""Reads and writes the bodies of ND4J's six normalizer types, as strategies of the serializer.

They are parsed here because their only library is ND4J itself, which needs a JVM.
"""

import re
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from normserve.data.dtypes import Array
from normserve.errors import DecodeError, LimitExceeded, NormserveError, NotExportable
from normserve.interop.nd4j import arithmetic
from normserve.interop.nd4j.arithmetic import (
    Range,
    from_statistics,
    get_target_range,
    to_pixel_scaler,
)
from normserve.io.codecs.jvm.nd4j import ALLOCATION_MODES, read_array, write_array
from normserve.io.codecs.jvm.stream import (
    DataInputReader,
    encode_boolean,
    encode_float64,
    encode_int32,
)
from normserve.kinds import Identity, Multi
from normserve.kinds.multi import MAX_MEMBERS
from normserve.limits import TRUSTED_LIMITS, Limits
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.serializer.container import Strategy
from normserve.spec.options import OneOf
from normserve.utils.files import Buffer
from normserve.utils.messages import format_values, prefix_member_errors

FORMAT_NAME = "nd4j"
GENERATION = OneOf("G2", "G4")
_SIDES = ("input", "output")
_NULL, _STANDARDIZE, _MIN_MAX = range(3)

MembersByIndex = dict[int, Normalizer]


class BodyReader(DataInputReader):
    """Reads the compound fields of a normalizer's body, such as a pair of statistics."""

    def __init__(self, body: Buffer, limits: Limits, floored_std: str | None) -> None:
        super().__init__(body)
        self._limits = limits
        self._floored_std = floored_std
        self.generations: set[str] = set()

    def read_array_pair(self) -> tuple[Array, Array]:
        (first, generation), (second, _) = (read_array(self, self._limits) for _ in range(2))
        self._limits.check_features(first.shape)
        self.generations.add(generation)
        return first, second

    def read_normalizer(self, target: Range | None) -> Normalizer:
        return self.build_normalizer(self.read_array_pair(), target)

    def build_normalizer(self, pair: tuple[Array, Array], target: Range | None) -> Normalizer:
        # Only the releases that write G4 differ in the divisor of a floored std.
        default = None if "G4" in self.generations else "epsilon"
        return from_statistics(*pair, target, floored_std=self._floored_std or default)

    def read_target_range(self) -> Range:
        return self.read_float64("the target range"), self.read_float64("the target range")

    def read_member_index(self, description: str) -> int:
        if (number := self.read_count(description)) > MAX_MEMBERS:
            raise LimitExceeded(
                f"The file is damaged or too large: {description} is {number}, but the maximum is "
                f"{MAX_MEMBERS} members."
            )
        return number


class Nd4jStrategy(Strategy):
    """Reads and writes one ND4J type.

    It stores the body, so that an import exports byte for byte.
    """

    format = FORMAT_NAME

    def supports(self, normalizer: Normalizer) -> bool:
        origin = normalizer.origin if get_original_body(normalizer) else None
        return self.type_name == (
            origin.details["type"] if origin else _choose_type_name(normalizer)
        )

    def read(self, body: memoryview, limits: Limits, floored_std: str | None = None) -> Normalizer:
        reader = BodyReader(body, limits, floored_std)
        # Trailing bytes are ignored, as in ND4J.
        normalizer = self.parse_body(reader)
        details = {"type": self.type_name, "floored_std": floored_std or "epsilon"}
        if reader.generations:
            details["generation"] = max(reader.generations)
        return replace(normalizer, origin=Origin(FORMAT_NAME, details, bytes(body)))

    def write(self, normalizer: Normalizer, generation: str | None = None) -> bytes:
        body = get_original_body(normalizer)
        origin = normalizer.origin
        if body and origin and generation in (None, origin.details.get("generation")):
            return body
        return self.encode_body(normalizer, generation or "G4")

    @abstractmethod
    def parse_body(self, reader: BodyReader) -> Normalizer: ...

    @abstractmethod
    def encode_body(self, normalizer: Normalizer, generation: str) -> bytes: ...


class StandardizeStrategy(Nd4jStrategy):
    type_name = "STANDARDIZE"
    has_target = False
    # The byte offset of the first array, which identifies the type of a headerless file.
    first_array_offset = 1

    def parse_body(self, reader: BodyReader) -> Normalizer:
        has_labels = reader.read_boolean("fitLabel")
        target = reader.read_target_range() if self.has_target else None
        features = reader.read_normalizer(target)
        if not has_labels:
            return features
        return Multi(members={"features": features, "labels": reader.read_normalizer(target)})

    def encode_body(self, normalizer: Normalizer, generation: str) -> bytes:
        members = _get_members_with_statistics(normalizer)
        return encode_boolean(len(members) > 1) + _encode_statistics(
            members, self.has_target, generation
        )


class MinMaxStrategy(StandardizeStrategy):
    type_name = "MIN_MAX"
    has_target = True
    first_array_offset = 17


class MultiStandardizeStrategy(Nd4jStrategy):
    type_name = "MULTI_STANDARDIZE"
    has_target = False
    first_array_offset = 9

    def parse_body(self, reader: BodyReader) -> Normalizer:
        has_labels = reader.read_boolean("fitLabel")
        input_count = reader.read_member_index("the number of inputs")
        output_count = reader.read_member_index("the number of outputs") if has_labels else 0
        if not has_labels:
            reader.read_int32("the number of outputs")  # It is -1, and ND4J ignores it.
        target = reader.read_target_range() if self.has_target else None
        names = [f"input{n}" for n in range(input_count)] + [
            f"output{n}" for n in range(output_count)
        ]
        return Multi(members={name: reader.read_normalizer(target) for name in names})

    def encode_body(self, normalizer: Normalizer, generation: str) -> bytes:
        inputs, outputs = _split_inputs_and_outputs(normalizer)
        counts = (
            encode_boolean(bool(outputs))
            + encode_int32(len(inputs))
            + encode_int32(len(outputs) or -1)
        )
        members = _get_members_with_statistics(normalizer)
        return counts + _encode_statistics(members, self.has_target, generation)


class MultiMinMaxStrategy(MultiStandardizeStrategy):
    type_name = "MULTI_MIN_MAX"
    has_target = True
    first_array_offset = 25


class ImageMinMaxStrategy(Nd4jStrategy):
    type_name = "IMAGE_MIN_MAX"

    def parse_body(self, reader: BodyReader) -> Normalizer:
        return arithmetic.build_pixel_scaler(
            *reader.read_target_range(), reader.read_float64("the largest pixel")
        )

    def encode_body(self, normalizer: Normalizer, generation: str) -> bytes:
        return b"".join(map(encode_float64, to_pixel_scaler(normalizer) or ()))


class MultiHybridStrategy(Nd4jStrategy):
    type_name = "MULTI_HYBRID"

    def parse_body(self, reader: BodyReader) -> Normalizer:
        def read_method() -> tuple[int, Range | None]:
            tag = _read_method_tag(reader, _NULL)
            return tag, reader.read_target_range() if tag == _MIN_MAX else None

        def read_indexed_map(read_value: Callable[[], Any]) -> dict[int, Any]:
            size = reader.read_member_index("the size of a map")
            return {reader.read_member_index("an index"): read_value() for _ in range(size)}

        statistics = [
            read_indexed_map(
                lambda: (_read_method_tag(reader, _STANDARDIZE), reader.read_array_pair())
            )
            for _ in _SIDES
        ]
        defaults = [read_method() for _ in _SIDES]
        methods = [read_indexed_map(read_method) for _ in _SIDES]
        members: dict[str, Normalizer] = {}
        for side, stored, default, overrides in zip(
            _SIDES, statistics, defaults, methods, strict=True
        ):
            for index in range(max([*stored, *overrides], default=-1) + 1):
                name, (tag, target) = f"{side}{index}", overrides.get(index, default)
                if tag == _NULL:
                    members[name] = Identity()
                elif index in stored and stored[index][0] == tag:
                    members[name] = reader.build_normalizer(stored[index][1], target)
                elif index in stored or index in overrides:
                    raise DecodeError(
                        f"{name} has no statistics for its method. Fit the normalizer before it is "
                        "saved."
                    )
        return Multi(members=members)

    def encode_body(self, normalizer: Normalizer, generation: str) -> bytes:
        statistics, methods = b"", b""
        for side, members in zip(_SIDES, _split_inputs_and_outputs(normalizer), strict=True):
            statistics += encode_int32(
                sum(not _is_plain_identity(member) for member in members.values())
            )
            methods += encode_int32(len(members))
            for index, member in members.items():
                target = get_target_range(member)
                tag = _NULL if _is_plain_identity(member) else _MIN_MAX if target else _STANDARDIZE
                methods += (
                    encode_int32(index)
                    + encode_int32(tag)
                    + b"".join(map(encode_float64, target or ()))
                )
                if tag != _NULL:
                    arrays = _encode_member_arrays(f"{side}{index}", member, target, generation)
                    statistics += encode_int32(index) + encode_int32(tag) + arrays
        return statistics + encode_int32(_NULL) * 2 + methods


_HEADERLESS = (
    StandardizeStrategy(),
    MinMaxStrategy(),
    MultiStandardizeStrategy(),
    MultiMinMaxStrategy(),
)
STRATEGIES = (*_HEADERLESS, ImageMinMaxStrategy(), MultiHybridStrategy())


def detect_headerless_strategy(head: bytes) -> Nd4jStrategy | None:
    """Return the strategy if `head` starts a headerless body, as ND4J 0.7.2 wrote them, or None."""
    matches = (
        strategy
        for strategy in _HEADERLESS
        if head[strategy.first_array_offset :].startswith(ALLOCATION_MODES)
    )
    return next(matches, None) if head[:1] in (b"\0", b"\1") else None


def get_original_body(normalizer: Normalizer) -> bytes | None:
    """Return the body that `normalizer` was imported from, if it still parses to an equal one."""
    origin = normalizer.origin
    if origin is None or origin.format != FORMAT_NAME or origin.content is None:
        return None
    for strategy in STRATEGIES:
        if strategy.type_name == origin.details.get("type"):
            with suppress(NormserveError):
                floored_std = origin.details.get("floored_std")
                reader = BodyReader(origin.content, TRUSTED_LIMITS, floored_std)
                return origin.content if strategy.parse_body(reader) == normalizer else None
    return None


def _read_method_tag(reader: DataInputReader, lowest: int) -> int:
    tag = reader.read_int32("a method's tag")
    if not lowest <= tag <= _MIN_MAX:
        raise DecodeError(f"The file is damaged: {tag} is not a valid method tag.")
    return tag


def _is_plain_identity(normalizer: Normalizer) -> bool:
    return normalizer.get_settings() == {"kind": Identity.kind}


def _split_inputs_and_outputs(normalizer: Normalizer) -> tuple[MembersByIndex, MembersByIndex]:
    """Return the members input0, input1, ... and output0, ... as two dicts by index."""
    members = normalizer.members if isinstance(normalizer, Multi) else {}
    sides: dict[str, MembersByIndex] = {side: {} for side in _SIDES}
    for name, member in members.items():
        if not (match := re.fullmatch(r"(input|output)(0|[1-9][0-9]{0,2})", name)):
            raise NotExportable(
                "ND4J does not store member names. The members must be features and labels, or "
                f"input0, input1, ... and output0, ..., but are {format_values(members)}."
            )
        sides[match[1]][int(match[2])] = member
    return dict(sorted(sides["input"].items())), dict(sorted(sides["output"].items()))


def _is_dataset_normalizer(normalizer: Normalizer) -> bool:
    return not isinstance(normalizer, Multi) or set(normalizer.members) - {"labels"} == {"features"}


def _get_members_with_statistics(normalizer: Normalizer) -> dict[str, Normalizer]:
    """Return the members of `normalizer` whose statistics are written, in file order."""
    if not isinstance(normalizer, Multi):
        return {"": normalizer}
    if _is_dataset_normalizer(normalizer):
        labels = normalizer.members.get("labels", Identity())
        features = {"features": normalizer.members["features"]}
        return features if _is_plain_identity(labels) else features | {"labels": labels}
    sides = zip(_SIDES, _split_inputs_and_outputs(normalizer), strict=True)
    return {f"{side}{n}": member for side, members in sides for n, member in members.items()}


def _choose_type_name(normalizer: Normalizer) -> str:
    members = _get_members_with_statistics(normalizer).values()
    targets = {get_target_range(member) for member in members}
    has_shared_range = len(targets) == 1 and None not in targets
    if _is_dataset_normalizer(normalizer):
        # Members without one shared min-max range are written as a mean and a std instead.
        if to_pixel_scaler(normalizer):
            return "IMAGE_MIN_MAX"
        return "MIN_MAX" if has_shared_range else "STANDARDIZE"
    inputs, outputs = _split_inputs_and_outputs(normalizer)
    is_complete = inputs and all(list(side) == list(range(len(side))) for side in (inputs, outputs))
    if is_complete and not any(map(_is_plain_identity, members)) and len(targets) == 1:
        return "MULTI_MIN_MAX" if has_shared_range else "MULTI_STANDARDIZE"
    return "MULTI_HYBRID"


def _encode_statistics(members: dict[str, Normalizer], has_target: bool, generation: str) -> bytes:
    """Encode the shared target range if `has_target`, and two arrays for each of `members`."""
    target = get_target_range(next(iter(members.values()))) if has_target else None
    arrays = (
        _encode_member_arrays(name, member, target, generation) for name, member in members.items()
    )
    return b"".join([*map(encode_float64, target or ()), *arrays])


def _encode_member_arrays(
    name: str, normalizer: Normalizer, target: Range | None, generation: str
) -> bytes:
    with prefix_member_errors(name) if name else nullcontext():
        first, second, _ = arithmetic.to_statistics(normalizer, target)
    return b"".join([*write_array(first, generation), *write_array(second, generation)])
