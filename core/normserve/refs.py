"""Names, aliases and references to stored normalizers."""

import re
from typing import NamedTuple

from normserve.errors import InvalidName
from normserve.utils.messages import format_value

NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
LATEST = "latest"
MAX_VERSION = 2**63 - 1


class Ref(NamedTuple):
    """A name and a version number or an alias; with neither, the latest version."""

    name: str
    version: int | None = None
    alias: str | None = None

    @staticmethod
    def parse(text: str) -> Ref:
        """Parse `name`, `name@latest`, `name@3` or `name@prod`."""
        name, at, selector = text.partition("@")
        if ":" in name and re.fullmatch(f"{NAME_PATTERN}:{NAME_PATTERN}", text):
            raise InvalidName(
                f"{format_value(text)} is not a valid name. Write {text.replace(':', '@')} to "
                "name a version or an alias."
            )
        check_name(name)
        if not at or selector == LATEST:
            return Ref(name)
        if not check_name(selector, "version or alias").isdecimal():
            return Ref(name, alias=selector)
        if int(selector) > MAX_VERSION:
            raise InvalidName(f"The version {format_value(selector)} is too large.")
        return Ref(name, version=int(selector))


def check_name(text: str, label: str = "name") -> str:
    if not re.fullmatch(NAME_PATTERN, text):
        raise InvalidName(
            f"{format_value(text)} is not a valid {label}. Use up to 128 letters, digits, dots, "
            "dashes and underscores, starting with a letter or digit."
        )
    return text


def check_alias(text: str) -> str:
    if check_name(text, "alias") == LATEST or text.isdecimal():
        raise InvalidName(
            f"The alias {format_value(text)} is reserved: {LATEST} and numbers name versions."
        )
    return text
