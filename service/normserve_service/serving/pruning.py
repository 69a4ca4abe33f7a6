"""Selects the old versions of a name to delete."""

from contextlib import suppress
from typing import NamedTuple

from normserve.errors import Conflict
from normserve_service.store.reads import ReadTransaction


class PruningPlan(NamedTuple):
    name: str
    deleted: list[int]
    kept: list[int]
    warnings: list[str]


def plan_pruning(store: ReadTransaction, name: str, keep: int, keep_rollback: bool) -> PruningPlan:
    """Keep the newest `keep` versions, alias targets and, if `keep_rollback`, rollback targets."""
    version_numbers = store.list_version_numbers(name)
    aliases = store.get_aliases(name)
    rollback_targets = {}
    # A rollback also restores a deleted alias.
    for alias in store.list_aliases_with_history(name):
        with suppress(Conflict):
            rollback_targets[alias] = store.find_rollback_target(name, alias)
    kept = {
        *version_numbers[-keep:],
        *aliases.values(),
        *(rollback_targets.values() if keep_rollback else ()),
    }
    warnings = [
        f"Without version {version}, {name}@{alias} cannot be rolled back. To keep such "
        "versions, leave keep_rollback=true."
        for alias, version in rollback_targets.items()
        if version not in kept
    ]
    return PruningPlan(
        name,
        [version for version in version_numbers if version not in kept],
        sorted(kept),
        warnings,
    )
