"""Reads the API keys from the plain lists and from the access file."""

import re
import string
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from normserve.errors import InvalidInput
from normserve.refs import NAME_PATTERN
from normserve.utils.messages import format_value, prefix_errors, suggest_close_matches
from normserve_service.access.identity import Identity, Permission
from normserve_service.settings import Settings

_KEY = re.compile("[!-~]+")
_KEY_LIKE = re.compile("(?=.*[0-9]).{16}")
# Placeholders that the documentation of any release has shown, and their usual variants.
_PLACEHOLDER = re.compile(r"KEY|PASSWORD|\$?PRODUCTION_KEY|(?i:(replace|change)[-_]?me.*)")
SCOPES = {"read": Permission.READ, "write": Permission.WRITE}
FIELDS = ("key", "scope", "names")
_MAX_FILE_BYTES = 2**22
_NAME_START_CHARACTERS = string.ascii_letters + string.digits
# One token of a glob pattern: a character class or a single character.
_GLOB_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)


def read_keys(settings: Settings) -> dict[bytes, Identity]:
    """Return the identity of every key in `settings`."""
    reader_keys = _read_key_list("read", settings.read_keys, settings.read_keys_file)
    writer_keys = _read_key_list("write", settings.write_keys, settings.write_keys_file)
    keys = dict.fromkeys(reader_keys, Identity(Permission.READ))
    keys |= dict.fromkeys(writer_keys, Identity(Permission.WRITE))
    if settings.access_file is None:
        return keys
    with prefix_errors("In the access file", str(settings.access_file)):
        for number, (name, entry) in enumerate(
            _read_entries(settings.access_file).items(), start=1
        ):
            # The name may be a misplaced key, which must not appear in an error.
            is_name = (isinstance(entry, dict) and "key" in entry) or not _KEY_LIKE.match(name)
            with prefix_errors(
                f"In the entry {format_value(name) if is_name else f'number {number}'}"
            ):
                key, identity = _parse_entry(name, entry)
                if existing := keys.get(key):
                    owner = (
                        format_value(existing.actor)
                        if existing.actor
                        else "one of the read or write keys"
                    )
                    raise InvalidInput(f"`key` duplicates {owner}. Keys must be unique.")
                keys[key] = identity
    return keys


def _read_key_list(scope: str, inline_keys: SecretStr | None, file: Path | None) -> list[bytes]:
    texts = [] if inline_keys is None else [inline_keys.get_secret_value()]
    if file is not None:
        lines = file.read_text("utf-8-sig", "replace").splitlines()
        texts.append(",".join(line for line in lines if not line.lstrip().startswith("#")))
    keys: list[bytes] = []
    for text in texts:
        key_texts = [key for part in text.split(",") if (key := part.strip())]
        # Treating a malformed list as "no keys" would leave the service open.
        if not key_texts or not all(map(_KEY.fullmatch, key_texts)):
            raise InvalidInput(
                f"The {scope} keys must be one or more of printable ASCII without spaces, with "
                "commas or in a file line breaks between them."
            )
        with prefix_errors(f"In the {scope} keys"):
            keys += map(_encode_key, key_texts)
    return keys


def _encode_key(key: str) -> bytes:
    """Return `key` as bytes, or raise `InvalidInput` if it is a placeholder."""
    if _PLACEHOLDER.fullmatch(key):
        raise InvalidInput(
            "A key is a placeholder from an example. Generate a secret one with: "
            "openssl rand -hex 24"
        )
    return key.encode()


def _read_entries(file: Path) -> dict[str, Any]:
    """Return the `[keys.NAME]` tables of `file`. Errors omit values, which might be keys."""
    with file.open("rb") as stream:
        content = stream.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"The file exceeds the limit of {_MAX_FILE_BYTES} bytes.")
    try:
        text = content.decode("utf-8-sig")
        document = tomllib.loads(text)
    except UnicodeDecodeError:
        raise InvalidInput("Cannot decode the file. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(
            f"Invalid TOML{_describe_error_location(text, error)}: {error}."
        ) from None
    except RecursionError, ValueError:
        raise InvalidInput(
            "The TOML is nested too deeply, or has a number with too many digits."
        ) from None
    entries = document.pop("keys", None)
    if document:
        raise InvalidInput(
            f"Expected only [keys.NAME] tables, but got {_describe_unknown_field(document)}."
        )
    if not entries or not isinstance(entries, dict):
        raise InvalidInput("Expected a table [keys.NAME] for each key, but got none.")
    return entries


def _describe_error_location(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return a phrase that names the entry containing `error`, or "" if there is none."""
    line = re.search(r"at line (\d+)", str(error))
    before = "\n".join(text.split("\n")[: int(line[1])]) if line else text
    headers = re.findall(r"^\s*\[\s*keys\.([^\]\n]+)\]", before, re.MULTILINE)
    return f" in the entry {format_value(headers[-1])}" if headers else ""


def _describe_unknown_field(unknown: dict[str, object]) -> str:
    """Describe the first field of `unknown`, omitting its name if that could be a key."""
    name = next(iter(unknown))
    return (
        f"the field {format_value(name)}"
        if re.fullmatch("[A-Za-z_]{1,15}", name)
        else "another field"
    )


def _parse_entry(name: str, entry: object) -> tuple[bytes, Identity]:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidInput(
            "A key's name is up to 128 letters, digits, dots, dashes and underscores, starting "
            "with a letter or digit."
        )
    if not isinstance(entry, dict):
        raise InvalidInput("Expected a table [keys.NAME] with key and scope.")
    if unknown := {field: value for field, value in entry.items() if field not in FIELDS}:
        is_nested = isinstance(next(iter(unknown.values())), dict)
        hint = ' A name with a dot needs quotes, as in [keys."a.b"].' if is_nested else ""
        raise InvalidInput(
            f"Expected only key, scope and names, but got {_describe_unknown_field(unknown)}."
            + (hint or suggest_close_matches(FIELDS, filter(str.isalpha, unknown)))
        )
    key, scope, names = map(entry.get, FIELDS)
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise InvalidInput("`key` must be a string of printable ASCII without spaces.")
    if not isinstance(scope, str) or scope not in SCOPES:
        raise InvalidInput('`scope` must be "read" or "write".')
    patterns = None if names is None else _parse_patterns(names)
    return _encode_key(key), Identity(SCOPES[scope], name, patterns)


def _parse_patterns(names: object) -> tuple[str, ...]:
    if not isinstance(names, list) or not all(isinstance(pattern, str) for pattern in names):
        raise InvalidInput('`names` must be a list of patterns in quotes, as in ["vision-*"].')
    if not names:
        raise InvalidInput("`names` is empty. List some patterns, or omit it to allow all names.")
    for number, pattern in enumerate(names, start=1):
        if not _can_match(pattern):
            raise InvalidInput(
                f"Pattern {number} of `names` matches no valid name. A name is up to 128 letters, "
                "digits, dots, dashes and underscores, starts with a letter or digit, and has no "
                "@. A pattern may also use *, ? and [abc]."
            )
    return tuple(names)


def _can_match(pattern: str) -> bool:
    """Return whether the glob `pattern` matches any valid name, by building the shortest match."""
    tokens = _GLOB_TOKEN.findall(pattern)
    shortest = "".join(
        next(
            (
                character
                for character in f"{_NAME_START_CHARACTERS}._-"
                if fnmatchcase(character, token)
            ),
            " ",
        )
        for token in tokens
        if token != "*"
    )
    candidates = (shortest, f"a{shortest}") if pattern.startswith("*") else (shortest,)
    return any(re.fullmatch(NAME_PATTERN, name) for name in candidates)
