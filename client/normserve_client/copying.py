"""The download and the upload that copy a version between servers."""

from typing import NamedTuple

from normserve.errors import Forbidden, NormserveError
from normserve_client import calls
from normserve_client.calls import Description
from normserve_client.exchange import RequestFlow


class SourceVersion(NamedTuple):
    description: Description
    blob: bytes


def fetch_source_version(ref: str, summary: bool) -> RequestFlow[SourceVersion]:
    """Fetch the description and the blob of one version, even if `ref` moves meanwhile."""
    description = yield from calls.describe(ref)
    blob = yield from calls.blob(f"{description['name']}@{description['version']}", summary=summary)
    return SourceVersion(description, blob)


def store_copy(source: SourceVersion, name: str | None) -> RequestFlow[Description]:
    """Register `source` with its labels, and check that its digest is unchanged."""
    description, blob = source
    name = description["name"] if name is None else name
    try:
        copied = yield from calls.register(name, blob, labels=description["labels"])
    except Forbidden as error:  # Say which of the two servers rejected its key.
        raise Forbidden(f"The target server rejected the copy: {error}") from error
    if copied["digest"] != description["digest"]:
        raise NormserveError(
            f"The copy {name}@{copied['version']} has another digest than the original, so do not "
            "use it. Give both servers the same release of normserve."
        )
    return copied
