"""Stores a pulled file's labels in a sidecar file, so that `push` can send them again.

The pulled file is left unchanged, and its format may not support labels.
"""

import hashlib
import json
from pathlib import Path

from normserve.errors import InvalidInput
from normserve.utils.files import write_bytes
from normserve_service.cli.display import print_warnings


def save_labels(file: Path, labels: dict[str, str]) -> None:
    if not file.is_file():  # It is a pipe or a device.
        return
    if labels:
        document = {"sha256": _compute_checksum(file), "labels": labels}
        write_bytes(_get_labels_path(file), json.dumps(document, indent=2).encode() + b"\n")
    else:
        _get_labels_path(file).unlink(missing_ok=True)


def load_labels(file: Path) -> dict[str, str]:
    """Return the labels saved for `file`, or no labels if its checksum has changed."""
    if not file.is_file() or not (path := _get_labels_path(file)).is_file():
        return {}
    try:
        document = json.loads(path.read_bytes())
    except ValueError, RecursionError:
        document = None
    match document:
        case {"sha256": str(checksum), "labels": dict(labels)} if all(
            isinstance(value, str) for value in labels.values()
        ):
            if checksum == _compute_checksum(file):
                return labels
            print_warnings([f"{file} has changed since it was pulled, so {path.name} is not used."])
            return {}
    raise InvalidInput(
        f"{path} must be JSON with a sha256, and with labels as a map of strings. Pull {file.name} "
        "again, or remove that file."
    )


def _get_labels_path(file: Path) -> Path:
    resolved = file.resolve()
    return resolved.with_name(f"{resolved.name}.labels")


def _compute_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
