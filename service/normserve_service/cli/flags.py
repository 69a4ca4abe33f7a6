"""Flags shared by several commands, and command classes that generate flags.

Generated flags come from the library's option tables, or from the service's settings.
"""

import inspect
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from normserve.spec.options import Option

_create_import_option = partial(typer.Option, rich_help_panel="Reading other tools' files")
_FROM_HELP = "The normalizer's or tensor's format, if it cannot be detected from the content."
_TO_HELP = "The new file's format, if it cannot be inferred from the suffix."
_WRITE_HELP = "An option of the new format, as in direction=revert."
_SUMMARY_HELP = "Include the raw training values that a further fit of quantiles or groups needs."
_READ_HELP = "Any other, as in processor=ViTImageProcessor."
_FLOOR_HELP = "ND4J: divide a std at the floor by epsilon, or by one."
_MODE_HELP = (
    "Robot policies: mean_std, min_max, quantiles, quantiles10 or identity. For each "
    "member: action:min_max,state:mean_std"
)

_REF_URL_HELP = "The server, if the normalizer is a ref. Its key is NORMSERVE_KEY."

RefUrl = Annotated[str | None, typer.Option("--url", envvar="NORMSERVE_URL", help=_REF_URL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
SourceFormat = Annotated[str | None, typer.Option("--from", help=_FROM_HELP)]
TargetFormat = Annotated[str | None, typer.Option("--to", help=_TO_HELP)]
WithSummary = Annotated[bool, typer.Option("--summary", help=_SUMMARY_HELP)]
WriteSettings = Annotated[list[str] | None, typer.Option("--write", help=_WRITE_HELP)]
ReadSettings = Annotated[list[str] | None, _create_import_option("--read", help=_READ_HELP)]
FlooredStd = Annotated[str | None, _create_import_option(help=_FLOOR_HELP)]
Mode = Annotated[str | None, _create_import_option(help=_MODE_HELP)]
WithStd = Annotated[
    str | None, _create_import_option(help="Kaldi: true if the variance was scaled, or false.")
]


def create_output_option(help_text: str) -> Any:
    """Declare the `--output` flag with `help_text`."""
    return typer.Option("--output", "-o", help=help_text)


def get_set_flags(context: typer.Context, *names: str) -> dict[str, Any]:
    """Return the values of the flags in `names` that were set."""
    values = context.params
    return {name: values[name] for name in names if values.get(name) not in (None, ())}


def get_read_options(context: typer.Context) -> dict[str, Any]:
    """Return the options for reading a normalizer file, from --read and the dedicated flags."""
    flag_values = get_set_flags(context, "floored_std", "mode", "with_std")
    settings = context.params.get("read") or ()
    return parse_format_options(
        [*settings, *(f"{key}={text}" for key, text in flag_values.items())]
    )


def get_file_options(context: typer.Context) -> dict[str, Any]:
    """Return the result of `get_read_options`, plus `format` if --from is set."""
    source_format = context.params.get("source_format")
    return ({} if source_format is None else {"format": source_format}) | get_read_options(context)


def parse_format_options(settings: list[str] | None) -> dict[str, Any]:
    """Parse `settings` of the form key=value like query parameters."""
    from normserve.errors import InvalidInput
    from normserve.limits import LOCAL_LIMITS
    from normserve.utils.messages import format_value
    from normserve_service.api.http.queries import parse_query_options

    query: dict[str, list[str]] = {}
    for setting in settings or ():
        key, equals, value = setting.partition("=")
        if not equals:
            raise InvalidInput(f"Expected an option as key=value, but got {format_value(setting)}.")
        query.setdefault(key, []).append(value)
    return parse_query_options(query, LOCAL_LIMITS)


class GeneratedCommand(TyperCommand):
    """A command with extra, generated flags. `context.obj` holds the values of those set.

    The flags are generated lazily, because importing their tables would slow `normserve --help`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._declared_params = vars(self).pop("params")

    def generate_flags(self) -> Iterator[inspect.Parameter]:
        """Yield the extra flags, as function parameters with Typer annotations."""
        raise NotImplementedError

    @cached_property
    def params(self) -> list[Any]:  # type: ignore[override]
        def command() -> None: ...

        vars(command)["__signature__"] = inspect.Signature(list(self.generate_flags()))
        command.__annotations__ = {flag.name: flag.annotation for flag in self.generate_flags()}
        app = typer.Typer(add_completion=False)
        app.command()(command)
        return [*self._declared_params, *typer.main.get_command(app).params]

    def invoke(self, ctx: Any) -> Any:
        flag_values = {flag.name: ctx.params.pop(flag.name) for flag in self.generate_flags()}
        ctx.obj = {
            name: value for name, value in flag_values.items() if value not in (None, (), [])
        }
        return super().invoke(ctx)


class DataReadingCommand(GeneratedCommand):
    """A command with a flag for each option in `READ_OPTIONS`."""

    def generate_flags(self) -> Iterator[inspect.Parameter]:
        from normserve.io.files.sources import READ_OPTIONS

        return _generate_option_flags(READ_OPTIONS, "Reading data, where detection is not enough")


class ConvertCommand(DataReadingCommand):
    """A command that reads data, but no image files."""

    def generate_flags(self) -> Iterator[inspect.Parameter]:
        return (flag for flag in super().generate_flags() if flag.name != "image_mode")


class TransformCommand(DataReadingCommand):
    """A command that also has a flag for each option of apply and revert."""

    def generate_flags(self) -> Iterator[inspect.Parameter]:
        from normserve.data.transform_options import TRANSFORM_OPTIONS

        yield from _generate_option_flags(TRANSFORM_OPTIONS, "Options")
        yield from super().generate_flags()


class ServeCommand(GeneratedCommand):
    """A command with a flag for each non-secret field of `Settings`."""

    def generate_flags(self) -> Iterator[inspect.Parameter]:
        from normserve_service.settings import Settings

        for name, field in Settings.model_fields.items():
            if field.json_schema_extra:
                displayed_default, panel = cast(Any, field.json_schema_extra)["flag"]
                displayed_default = displayed_default or _format_default(field.default) or False
                help_text = field.description
                flag = typer.Option(
                    help=help_text, show_default=displayed_default, rich_help_panel=panel
                )
                value_type = field.annotation if field.annotation in (bool, int, float) else str
                yield _create_parameter(name, value_type, flag)


def _generate_option_flags(table: dict[str, Option], panel: str) -> Iterator[inspect.Parameter]:
    from normserve.data.tables.number_format import parse_markers
    from normserve.spec import options

    # Other values are passed as strings to the option's parser.
    types: dict[object, Any] = {options.flag: bool, parse_markers: list[str]}
    for name, option in table.items():
        flag = typer.Option(f"--{name.replace('_', '-')}", help=option.help, rich_help_panel=panel)
        yield _create_parameter(name, types.get(option.parse, str), flag)


def _format_default(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return "" if default is None else str(default)


def _create_parameter(name: str, value_type: Any, flag: Any) -> inspect.Parameter:
    annotation = cast(Any, Annotated)[value_type | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
