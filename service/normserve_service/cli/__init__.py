"""The `normserve` command. Commands import their dependencies lazily, to keep `--help` fast."""

import sys
from functools import partial
from typing import Annotated

import typer

from normserve_service.cli.admin import backup, openapi, restore, serve
from normserve_service.cli.application import app
from normserve_service.cli.comparison import diff, drift
from normserve_service.cli.flags import (
    ConvertCommand,
    DataReadingCommand,
    ServeCommand,
    TransformCommand,
)
from normserve_service.cli.local import convert, fit, inspect, transform
from normserve_service.cli.releases import alias, delete, prune, rollback
from normserve_service.cli.remote import copy, list_versions, pull, push

__all__ = ["app", "main"]
_add_local_command = partial(app.command, rich_help_panel="On local files")
_add_transform_command = partial(_add_local_command, cls=TransformCommand)
_APPLY_HELP = "Normalize data files. A table keeps its other columns."
_add_local_command(cls=DataReadingCommand)(fit)
_add_transform_command("apply", help=_APPLY_HELP)(transform)
_add_transform_command("revert", help="Undo apply on data files.")(transform)
_add_local_command(cls=DataReadingCommand)(inspect)
_add_local_command(cls=ConvertCommand)(convert)
_add_server_command = partial(app.command, rich_help_panel="With a server")
_add_server_command(cls=ServeCommand)(serve)
_add_server_command()(push)
_add_server_command()(pull)
_add_server_command("list")(list_versions)
_add_server_command()(copy)
_add_server_command()(alias)
_add_server_command()(rollback)
_add_server_command()(delete)
_add_server_command()(prune)
_add_server_command()(drift)
_add_server_command()(diff)
_add_server_command()(openapi)
_add_store_command = partial(app.command, rich_help_panel="On a store")
_add_store_command()(backup)
_add_store_command()(restore)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"normserve {version('normserve')}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _declare_global_options(_: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Fit, store and apply tensor normalizers."""


def main() -> None:
    try:
        app(prog_name="normserve")
    except Exception as error:
        from normserve.errors import NormserveError
        from normserve_service.cli.messages import report_error

        if not isinstance(error, NormserveError | OSError):
            raise
        sys.exit(report_error(error))
