"""Serializes a version's description as JSON."""

import normserve
from normserve.io.codecs.json_text import write_json
from normserve.kinds.description import describe_normalizer
from normserve.normalizer import Normalizer
from normserve_service.api.rest.schemas import VersionInfo
from normserve_service.store.records import NewVersion, Version


def get_version_info(record: Version) -> dict[str, object]:
    """Return the fields of `record` that listings show. A description starts with them too."""
    return {name: getattr(record, name) for name in VersionInfo.model_fields}


class VersionDescriber:
    """Serializes a description. The slow part runs in `__init__`, outside the write lock."""

    def __init__(self, normalizer: Normalizer) -> None:
        self._warnings = normalizer.warnings
        self._contents_json = write_json(describe_normalizer(normalizer))[1:]

    def describe(self, record: Version) -> bytes:
        metadata_json = write_json(get_version_info(record) | {"warnings": self._warnings})
        return self.append_contents(metadata_json[:-1])

    def append_contents(self, prefix: bytes) -> bytes:
        """Return the full description, given the JSON `prefix` that precedes the spec."""
        # Unlike `+`, `bytes.join` releases the GIL for large inputs.
        return b",".join([prefix, self._contents_json])


def complete_description(normalizer: Normalizer, prefix: bytes) -> bytes:
    return VersionDescriber(normalizer).append_contents(prefix)


def describe_version(normalizer: Normalizer, record: Version) -> bytes:
    return VersionDescriber(normalizer).describe(record)


def prepare_version(
    normalizer: Normalizer, labels: dict[str, str]
) -> tuple[NewVersion, VersionDescriber]:
    """Serialize `normalizer` and its description in advance, to keep the transaction short."""
    blob = normserve.dumps(normalizer, summary=True)
    new_version = NewVersion(normalizer.kind, normalizer.digest, blob, labels)
    return new_version, VersionDescriber(normalizer)
