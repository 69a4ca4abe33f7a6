"""Rewrites library and server messages to name the running command's flags."""

import re
import shlex
import sys
from functools import cache
from typing import Any

import typer

from normserve.interop.registry import FORMATS
from normserve_service.cli.application import app

# Like diff and grep, these commands report a difference with exit status 1, and errors with 2.
_COMPARISON_COMMANDS = ("drift", "diff")
# Matches quoted text, which is left alone, or `option=` with its value, if it has one.
_QUOTED = "'[^']*'|\"[^\"]*\""
_VALUE = rf"{_QUOTED}|\[[^]]*\]|\S*[^\s.,;:)]"
_OPTION = re.compile(rf"(?<!\w)(?:{_QUOTED})|(?<= )(\w+)=({_VALUE})?")


@cache
def _get_command_flags(command: str) -> dict[str, Any]:
    """Return the flags of `command`, keyed by the library's option names."""
    group: Any = typer.main.get_command(app)
    params = group.commands[command].params
    flags = {param.name: param for param in params if param.opts[0].startswith("-")}
    return flags | {"format": flags.get("source_format")}


def report_error(error: Exception) -> int:
    """Print `error` as one line, and return the exit status."""
    # Keep the line breaks of an indented code block.
    text = str(error) if "\n\n    " in str(error) else " ".join(str(error).splitlines())
    print(f"normserve: {rewrite_options_as_flags(text)}", file=sys.stderr)
    return 2 if sys.argv[1] in _COMPARISON_COMMANDS else 1


def _quote_for_shell(value: str) -> str:
    """Quote a `value` such as #DIV/0!, which a shell would parse as a comment."""
    return value if re.fullmatch(_QUOTED, value) else shlex.quote(value)


def rewrite_options_as_flags(text: str) -> str:
    """Return `text` with `mode=x` as `--mode x`, and a format's `key=x` as `--read key=x`."""
    flags = _get_command_flags(sys.argv[1])

    def format_flag(option: re.Match[str]) -> str:
        name, value = option.groups()
        if flag := flags.get(name):
            is_bare = flag.is_flag or value is None
            return str(flag.opts[0]) if is_bare else f"{flag.opts[0]} {_quote_for_shell(value)}"
        if "read" in flags and any(
            name in file_format.read_options for file_format in FORMATS.values()
        ):
            return f"--read {option[0]}"
        if "write" in flags and any(
            name in file_format.write_options for file_format in FORMATS.values()
        ):
            return f"--write {option[0]}"
        return option[0]

    return _OPTION.sub(format_flag, text)
