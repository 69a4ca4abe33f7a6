"""The operator's commands: `backup`, `restore`, `serve` and `openapi`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

StoreOption = Annotated[
    str, typer.Option(envvar="NORMSERVE_STORE", help="A SQLite file, or a postgresql:// URL.")
]


def backup(
    file: Annotated[Path, typer.Argument(help="The new backup, which is a SQLite store itself.")],
    store: StoreOption = "normserve.db",
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an older file.")] = False,
) -> None:
    """Back up a store to a file. The store may be in use."""
    from normserve_service.store import backups

    _print_row_counts(backups.create_backup(store, file, replace=replace), "backed up")


def restore(
    file: Annotated[Path, typer.Argument(help="A backup, or any SQLite store.")],
    store: StoreOption = "normserve.db",
) -> None:
    """Fill a new store from a backup, with the same version numbers and aliases."""
    from normserve_service.store import backups

    _print_row_counts(backups.restore_backup(file, store), "restored")


def _print_row_counts(counts: dict[str, int], action: str) -> None:
    print(f"{action}: {counts['versions']} versions, {counts['aliases']} aliases")


def serve(context: typer.Context) -> None:
    """Run the service. Each option is also a variable: --max-rank is NORMSERVE_MAX_RANK."""
    from pydantic import ValidationError

    from normserve.errors import InvalidInput
    from normserve.utils.messages import format_value
    from normserve_service.server.runner import run_server
    from normserve_service.settings import ENV_PREFIX, Settings

    # Workers are separate processes, which read the flags from the environment.
    for name, value in context.obj.items():
        os.environ[ENV_PREFIX + name.upper()] = str(value)
    try:
        settings = Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        raise InvalidInput(
            f"--{name.replace('_', '-')} or {ENV_PREFIX}{name.upper()}: "
            f"{first_error['msg']}, but got {format_value(first_error['input'])}."
        ) from error
    run_server(settings)


def openapi() -> None:
    """Print the service's OpenAPI document."""
    from normserve_service.server.app import create_api

    print(json.dumps(create_api().openapi(), indent=2))
