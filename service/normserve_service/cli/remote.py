"""The commands that transfer and list versions: `push`, `pull`, `copy` and `list`."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normserve_service.cli.flags import (
    AsJson,
    FlooredStd,
    Mode,
    ReadSettings,
    SourceFormat,
    TargetFormat,
    WithStd,
    WithSummary,
    WriteSettings,
    create_output_option,
    get_file_options,
    parse_format_options,
)

if TYPE_CHECKING:
    from normserve_client import Client
    from normserve_client.calls import Description

DEFAULT_URL = "http://127.0.0.1:8000"

_URL_HELP = "The server. Its key is NORMSERVE_KEY."
_TO_URL_HELP = "The other server. Its key is NORMSERVE_TO_KEY."
Url = Annotated[str, typer.Option("--url", envvar="NORMSERVE_URL", help=_URL_HELP)]
Labels = Annotated[list[str] | None, typer.Option(help="key:value. Repeat it for several.")]
Name = Annotated[str, typer.Argument(help="The normalizer's name.")]
RefText = Annotated[str, typer.Argument(help="name, name@3 or name@alias.")]
Comment = Annotated[str | None, typer.Option(help="Why, for the alias's history.")]
NewAlias = Annotated[str | None, typer.Option(help="Point this alias at the stored version.")]


def push(
    context: typer.Context,
    name: Name,
    file: Annotated[Path, typer.Argument(help="A normalizer, in any format.")],
    label: Labels = None,
    alias: NewAlias = None,
    comment: Comment = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
    source_format: SourceFormat = None,
    floored_std: FlooredStd = None,
    mode: Mode = None,
    with_std: WithStd = None,
    read: ReadSettings = None,
) -> None:
    """Store a normalizer file on a server, as a new version. A pulled file keeps its labels."""
    from normserve.errors import InvalidInput
    from normserve.formats import read_file
    from normserve.utils.messages import format_value
    from normserve_service.cli.label_files import load_labels

    _check_alias_flags(alias, comment)
    if not file.exists() and Path(name).exists():
        raise InvalidInput(
            f"There is no file {format_value(str(file))}, but there is {format_value(name)}. "
            "The name comes first: normserve push NAME FILE."
        )
    content = read_file(file)
    labels = load_labels(file) | _parse_label_flags(label)
    with connect(url) as client:
        stored_version = client.register(name, content, labels=labels, **get_file_options(context))
        _set_alias_and_print(stored_version, client, alias, comment, as_json)


def copy(
    ref: RefText,
    to_url: Annotated[str, typer.Option(help=_TO_URL_HELP, show_default=False)],
    name: Annotated[str | None, typer.Option(help="Its name there, if that differs.")] = None,
    alias: NewAlias = None,
    comment: Comment = None,
    summary: WithSummary = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Copy a version to another server, with its digest, labels and drift reference."""
    from normserve.errors import InvalidInput, Unauthorized

    _check_alias_flags(alias, comment)
    if not to_url:  # An unset variable in a script must not select the default server.
        raise InvalidInput("--to-url is empty. Give the server to copy to.")
    # With None, the client would send NORMSERVE_KEY, which is only for the source's server.
    is_same_server = to_url.rstrip("/") == url.rstrip("/")
    to_key = os.environ.get("NORMSERVE_TO_KEY", None if is_same_server else "")
    with connect(url) as source, connect(to_url, to_key) as target:
        # Query the source first, so that `Unauthorized` below can only come from the target.
        description = source.describe(ref)
        try:
            stored_version = source.copy(
                _format_version_ref(description), target, name=name, summary=summary
            )
        except Unauthorized as error:
            raise Unauthorized(
                "The server at --to-url requires a valid key. Give it as NORMSERVE_TO_KEY."
            ) from error
        _set_alias_and_print(stored_version, target, alias, comment, as_json)


def pull(
    ref: RefText,
    output: Annotated[
        Path | None, create_output_option("The file. The default is NAME-VERSION.norm.")
    ] = None,
    to: TargetFormat = None,
    write: WriteSettings = None,
    summary: WithSummary = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Fetch one version from a server. Its labels go into FILE.labels, for a later push."""
    import normserve
    from normserve.formats import infer_format
    from normserve.interop.registry import FORMATS
    from normserve_service.cli.conversion import write_normalizer
    from normserve_service.cli.label_files import save_labels

    with connect(url) as client:
        description = client.describe(ref)
        version_ref = _format_version_ref(description)
        normalizer = normserve.loads(client.blob(version_ref, summary=summary))
    suffix = FORMATS.get(to or "", FORMATS["native"]).suffix
    output = output or Path(version_ref.replace("@", "-") + suffix)
    options = parse_format_options(write)
    if summary and (to or infer_format(output)) in ("native", None):
        options["summary"] = True
    write_normalizer(normalizer, output, to, options, default="native")
    save_labels(output, description["labels"])
    print_result(description | {"file": str(output)}, f"{version_ref} is in {output}", as_json)


def list_versions(
    name: Annotated[
        str | None, typer.Argument(help="List this name's versions instead of all names.")
    ] = None,
    label: Labels = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """List a server's normalizers, or the versions of one."""
    from normserve_service.cli.display import format_labels

    with connect(url) as client:
        list_items = partial(client.versions, name) if name else client.list_normalizers
        items = list_items(labels=_parse_label_flags(label))
    rows = [item | {"labels": format_labels(item["labels"])} for item in items]
    keys = ("name", "version", "kind", "created_at", "aliases", "labels")
    print_result_table(items, rows, (*keys, *find_nonempty_keys(rows, "actor")), as_json)


def connect(url: str, key: str | None = None) -> Client:
    from normserve_client import Client

    return Client(url, key=key)


def _format_version_ref(version: Description) -> str:
    return f"{version['name']}@{version['version']}"


def _check_alias_flags(alias: str | None, comment: str | None) -> None:
    """Validate --alias and --comment before a version is stored."""
    from normserve.errors import InvalidInput
    from normserve.refs import check_alias
    from normserve_service.store.writes import check_comment

    check_comment(comment)
    if alias is not None:
        check_alias(alias)
    elif comment is not None:
        raise InvalidInput("--comment is for the history of an alias, so it needs --alias.")


def _set_alias_and_print(
    stored_version: Description,
    client: Client,
    alias: str | None,
    comment: str | None,
    as_json: bool,
) -> None:
    """Point `alias`, if set, at `stored_version`, and print that version."""
    from normserve_service.cli.display import print_warnings

    if alias is not None:
        client.set_alias(stored_version["name"], alias, stored_version["version"], comment=comment)
        stored_version["aliases"] = sorted({*stored_version["aliases"], alias})
    print_result(stored_version, _format_version_ref(stored_version), as_json)
    print_warnings(stored_version["warnings"])


def _parse_label_flags(texts: list[str] | None) -> dict[str, str]:
    from normserve_service.api.http.queries import parse_labels

    return parse_labels(texts or ())


def print_result(response: object, line: str, as_json: bool) -> None:
    """Print `response` as JSON if `as_json`, and otherwise `line`."""
    from normserve_service.cli.display import print_json

    if as_json:
        print_json(response)
    else:
        print(line)


def find_nonempty_keys(rows: list[dict[str, object]], *keys: str) -> list[str]:
    """Return the `keys` that have a non-empty value in at least one of `rows`."""
    return [key for key in keys if any(row.get(key) for row in rows)]


def print_result_table(
    response: object, rows: list[dict[str, object]], keys: tuple[str, ...], as_json: bool
) -> None:
    """Print `response` as JSON if `as_json`, and otherwise the columns `keys` of `rows`."""
    from normserve_service.cli.display import print_json, print_table

    if as_json:
        print_json(response)
    else:
        print_table(keys, ([row.get(key) or "" for key in keys] for row in rows))
