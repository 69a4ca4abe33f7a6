"""The Typer application, on which the package registers its commands.

It has its own module so that `messages` can look up a command's flags without an import cycle.
"""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
