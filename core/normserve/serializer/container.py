"""The NORMALIZER container: a header that names a strategy, then that strategy's body."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

from normserve.errors import DamagedBlob, UnsupportedFormat
from normserve.io.codecs.jvm.stream import DataInputReader, encode_int32, encode_utf
from normserve.limits import LOCAL_LIMITS, Limits
from normserve.normalizer import Normalizer
from normserve.stats.grouped_summary import GroupedSummary
from normserve.utils.files import Buffer, Destination, Source, read_bytes, write_bytes
from normserve.utils.imports import STRATEGIES_GROUP, EntryPoints
from normserve.utils.messages import format_value, format_values


def strip_training_values(normalizer: Normalizer) -> Normalizer:
    """Return an equal normalizer with the same `stats` and drift baseline, but no raw values."""
    if normalizer.summary is None:
        return normalizer
    if normalizer.named_members is not None:
        members = {
            name: strip_training_values(member) for name, member in normalizer.named_members.items()
        }
        return replace(normalizer, members=members)  # type: ignore[call-arg]
    summary = normalizer.summary.drop_training_values()
    if isinstance(summary, GroupedSummary):
        # The drift baseline is computed from the sample rows, which the copy lacks.
        summary = replace(summary, normalized=normalizer.normalized_summary)
    # Unlike `replace`, a copy does not validate the parameters again.
    stripped = copy.copy(normalizer)
    object.__setattr__(stripped, "summary", summary)
    return stripped


MAGIC = encode_utf("NORMALIZER")
VERSION = 1
CUSTOM = "CUSTOM"


def encode_header(type_name: str, name: str | None = None) -> bytes:
    return (
        MAGIC
        + encode_int32(VERSION)
        + encode_utf(type_name)
        + (b"" if name is None else encode_utf(name))
    )


class Strategy(ABC):
    """Writes and reads the body for some normalizers. The plugin interface is provisional."""

    # The header's type, and the strategy name that follows it if the type is CUSTOM.
    type_name: ClassVar[str] = CUSTOM
    name: ClassVar[str | None] = None
    # The `format=` that selects it for writing.
    format: ClassVar[str] = "native"

    @abstractmethod
    def supports(self, normalizer: Normalizer) -> bool: ...

    @abstractmethod
    def write(self, normalizer: Normalizer) -> bytes: ...

    @abstractmethod
    def read(self, body: memoryview, limits: Limits) -> Normalizer: ...


class Serializer:
    """Reads and writes containers with a list of strategies. The latest added has priority.

    A strategy name in a file is only looked up in that list, and never causes an import. The plugin
    interface is provisional.
    """

    def __init__(
        self,
        strategies: Iterable[Strategy] = (),
        *,
        plugins: bool = False,
        load_fallbacks: Callable[[], Iterable[Strategy]] = tuple,
    ) -> None:
        """`load_fallbacks` returns more strategies, and is called only if no other matches."""
        self._load_fallbacks = load_fallbacks
        self.strategies = list(strategies)
        self._plugins = (
            EntryPoints(STRATEGIES_GROUP, lambda strategy: self.add(strategy()))
            if plugins
            else None
        )

    def add(self, strategy: Strategy) -> None:
        self.strategies.append(strategy)

    def dumps(
        self,
        normalizer: Normalizer,
        *,
        format: str = "native",
        summary: bool = False,
        **options: Any,
    ) -> bytes:
        """Return the normalizer as a container. `options` go to the strategy, as in `loads`.

        The strategy receives the raw training values only if `summary` is true.
        """
        if not summary:
            normalizer = strip_training_values(normalizer)
        for strategy in self._list_newest_first():
            if strategy.format == format and strategy.supports(normalizer):
                header = encode_header(strategy.type_name, strategy.name)
                return header + strategy.write(normalizer, **options)
        raise UnsupportedFormat(
            f"No strategy writes a {normalizer.kind} in the format {format_value(format)}."
        )

    def loads(self, blob: Buffer, *, limits: Limits = LOCAL_LIMITS, **options: Any) -> Normalizer:
        reader = DataInputReader(blob)
        if reader.read_bytes(len(MAGIC), "the header") != MAGIC:
            raise DamagedBlob(
                f"Expected the header NORMALIZER, "
                f"but the file starts with {format_value(bytes(blob[:12]))}."
            )
        if (version := reader.read_int32("the header's version")) != VERSION:
            raise DamagedBlob(f"The header's version must be {VERSION}, but is {version}.")
        type_name = reader.read_utf("the header's type")
        name = reader.read_utf("the strategy's name") if type_name == CUSTOM else None
        for strategy in self._list_newest_first():
            if (strategy.type_name, strategy.name) == (type_name, name):
                body = reader.read_bytes(reader.remaining, "the body")
                return strategy.read(body, limits, **options)
        known = format_values(
            strategy.name or strategy.type_name for strategy in self._list_newest_first()
        )
        raise UnsupportedFormat(
            f"The file needs the strategy {format_value(name or type_name)}, which is not "
            f"registered. The registered strategies are: {known}."
        )

    def save(
        self,
        normalizer: Normalizer,
        destination: Destination,
        *,
        format: str = "native",
        **options: Any,
    ) -> None:
        write_bytes(destination, self.dumps(normalizer, format=format, **options))

    def load(self, source: Source, *, limits: Limits = LOCAL_LIMITS) -> Normalizer:
        return self.loads(read_bytes(source), limits=limits)

    def _list_newest_first(self) -> Iterator[Strategy]:
        if self._plugins:
            self._plugins.load()
        yield from self.strategies[::-1]
        yield from self._load_fallbacks()
