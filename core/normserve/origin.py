"""The provenance of an imported normalizer."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    """The source of a normalizer. The digest excludes it, so it does not affect equality."""

    format: str
    # The file's metadata, and the options that it was read with.
    details: dict[str, str] = field(default_factory=dict)
    # The original bytes, for formats that are re-exported unchanged.
    content: bytes | None = field(default=None, repr=False)

    def describe(self) -> dict[str, str]:
        return {"format": self.format} | self.details
