"""Reads an argument that names either a file or a version on a server."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import normserve
from normserve.errors import InvalidInput, InvalidName, NormserveError
from normserve.formats import detect_format, read_file
from normserve.interop.base import FileContent, Format
from normserve.interop.native import NATIVE, SPEC
from normserve.limits import LOCAL_LIMITS
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.utils.messages import format_value, format_values
from normserve_service.cli.display import print_warnings
from normserve_service.cli.remote import connect

if TYPE_CHECKING:
    from normserve_client import Client


def read_file_or_ref[Result](
    source: str,
    url: str | None,
    handle_file: Callable[[bytes], Result],
    handle_ref: Callable[[Client], Result],
) -> Result:
    """Read `source` as a file if it has a known format, and otherwise as a ref at `url`."""
    content = None
    try:
        content = read_file(Path(source))
        return handle_file(content)
    except (OSError, NormserveError) as error:
        is_missing = isinstance(error, FileNotFoundError)
        if not _is_ref(source) or (content is not None and _try_detect_format(content)):
            raise
        if url is None:
            if not is_missing:
                raise
            raise InvalidInput(
                f"There is no file {format_value(source)}. "
                "If it is a ref, give its server as --url."
            ) from error
        file_error = "There is none." if is_missing else str(error)
    try:
        with connect(url) as client:
            result = handle_ref(client)
    except NormserveError as error:
        if is_missing and "@" in source:
            raise
        raise type(error)(
            f"{format_value(source)} cannot be read. As a file: {file_error} As a ref: {error}"
        ) from error
    if content is not None:
        print_warnings(
            [f"The file {format_value(source)} holds no normalizer, so the server's is used."]
        )
    return result


def load_normalizer(source: str, url: str | None, options: dict[str, Any]) -> Normalizer:
    """Load `source` as a file with the read `options`, or as a ref, which accepts no options."""

    def handle_ref(client: Client) -> Normalizer:
        reject_file_options(options)
        return client.load(source)

    return read_file_or_ref(
        source, url, lambda content: normserve.loads(content, **options), handle_ref
    )


def load_for_comparison(source: str, url: str, options: dict[str, Any]) -> Normalizer:
    """Load one operand of `diff`. `options` apply only to files in other tools' formats."""

    def handle_file(content: bytes) -> Normalizer:
        is_normserve_format = bool(options) and _try_detect_format(content) in (NATIVE, SPEC)
        return normserve.loads(content, **({} if is_normserve_format else options))

    return read_file_or_ref(source, url, handle_file, lambda client: client.load(source))


def reject_file_options(options: dict[str, object]) -> None:
    if options:
        raise InvalidInput(
            f"A ref takes no options for reading files, but got {format_values(options)}."
        )


def _is_ref(text: str) -> bool:
    try:
        Ref.parse(text)
    except InvalidName:
        return False
    return True


def _try_detect_format(content: bytes) -> Format | None:
    try:
        return detect_format(FileContent(content, LOCAL_LIMITS))
    except NormserveError:
        return None
