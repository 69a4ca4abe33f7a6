"""The commands that move aliases, and delete versions."""

from typing import Annotated

import typer

from normserve_service.cli.flags import AsJson
from normserve_service.cli.remote import (
    DEFAULT_URL,
    Comment,
    Name,
    Url,
    connect,
    find_nonempty_keys,
    print_result,
    print_result_table,
)

_TARGET_HELP = "A version, or another alias. Without this, the history is shown."
_KEEP_ROLLBACK_HELP = "Keep the version that a rollback of each alias would restore."

AliasName = Annotated[str, typer.Argument(help="Such as prod.")]
ExpectedVersion = Annotated[int | None, typer.Option(help="Fail unless it points here now.")]


def alias(
    name: Name,
    alias: AliasName,
    version: Annotated[str | None, typer.Argument(help=_TARGET_HELP)] = None,
    expected_version: ExpectedVersion = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the alias.")] = False,
    comment: Comment = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Point an alias at a version, remove it, or show its moves."""
    from normserve.errors import InvalidInput
    from normserve.refs import Ref

    # Fail if a script omits the version by accident, such as through an unset variable.
    if version is None and not delete and (comment, expected_version) != (None, None):
        flag = "--expected-version" if comment is None else "--comment"
        raise InvalidInput(f"{flag} is for a move, so it needs a version or --delete.")
    with connect(url) as client:
        version_number = None
        if version is not None:
            ref = f"{name}@{version}"
            version_number = Ref.parse(ref).version or client.describe(ref)["version"]
        if delete:
            expected = version_number if expected_version is None else expected_version
            client.delete_alias(name, alias, expected_version=expected, comment=comment)
        elif version_number is not None:
            client.set_alias(
                name, alias, version_number, expected_version=expected_version, comment=comment
            )
        response = client.alias_history(name, alias)
    moves = response["history"]
    optional_keys = find_nonempty_keys(moves, "rollback", "actor", "comment")
    print_result_table(
        response, moves, ("moved_at", "previous_version", "version", *optional_keys), as_json
    )


def rollback(
    name: Name,
    alias: AliasName,
    expected_version: ExpectedVersion = None,
    comment: Comment = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Undo an alias's last move. A second rollback undoes the move before that."""
    with connect(url) as client:
        response = client.rollback(name, alias, expected_version=expected_version, comment=comment)
    origin_text = f", from {previous}" if (previous := response["previous_version"]) else ""
    print_result(
        response, f"{name}@{alias} is back at version {response['version']}{origin_text}", as_json
    )


def delete(
    ref: Annotated[str, typer.Argument(help="name@3, or with --all a name.")],
    all: Annotated[bool, typer.Option("--all", help="Delete every version of the name.")] = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Delete a version permanently. This fails while an alias points at it."""
    with connect(url) as client:
        client.delete(ref, all=all)
    print_result({"deleted": ref}, f"Deleted {ref}", as_json)


def prune(
    name: Name,
    keep: Annotated[
        int, typer.Option(min=1, help="How many of the newest versions stay.", show_default=False)
    ],
    keep_rollback: Annotated[
        bool, typer.Option("--keep-rollback/--no-keep-rollback", help=_KEEP_ROLLBACK_HELP)
    ] = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be deleted.")
    ] = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Delete a name's old versions permanently. Versions with an alias are kept."""
    from normserve.utils.messages import join_truncated
    from normserve_service.cli.display import print_warnings

    with connect(url) as client:
        pruned = client.prune(name, keep=keep, keep_rollback=keep_rollback, dry_run=dry_run)
    deleted, kept = (
        join_truncated(map(str, pruned[key]), len(pruned[key]), max_items=30) or "none"
        for key in ("deleted", "kept")
    )
    verbs = ("Would delete", "Would keep") if dry_run else ("Deleted", "Kept")
    print_result(pruned, f"{verbs[0]}: {deleted}\n{verbs[1]}: {kept}", as_json)
    print_warnings(pruned["warnings"])
