"""The store's revision, the lease durations, and the refs that changed since a revision."""

from time import time_ns
from typing import NamedTuple

from normserve.refs import Ref
from normserve_service.store.database import Query
from normserve_service.store.records import VersionKey

# One statement, so that the revision and the refs come from one snapshot.
_SELECT_CHANGES = """
    SELECT r.number, n.name, v.version, v.checksum, a.alias FROM revision r
    LEFT JOIN names n ON n.changed_at > ?
    LEFT JOIN versions v ON v.name = n.name
    LEFT JOIN aliases a ON a.name = v.name AND a.version = v.version
    ORDER BY v.version
"""


class RefChanges(NamedTuple):
    """The names that were changed after the revision `since`, as of `revision`."""

    since: int
    revision: int
    # All refs of each changed name. A name without versions has none.
    refs_by_name: dict[str, dict[Ref, VersionKey]]


def read_ref_changes(query: Query, since: int) -> RefChanges:
    rows = query(_SELECT_CHANGES, since)
    refs_by_name: dict[str, dict[Ref, VersionKey]] = {}
    for _, name, version, checksum, alias in rows:
        if name is None:
            continue
        refs = refs_by_name.setdefault(name, {})
        if version is not None:
            # The rows are in version order, so the last one determines the bare name.
            refs[Ref(name)] = refs[Ref(name, version)] = version_key = VersionKey(
                name, version, checksum
            )
            if alias is not None:
                refs[Ref(name, alias=alias)] = version_key
    return RefChanges(since, rows[0][0], refs_by_name)


class Revision(NamedTuple):
    # Increases with every write.
    number: int
    # How long a worker may use its cache after reading this revision.
    lease_ms: int
    # How long a write must wait. It exceeds `lease_ms` just after that was reduced.
    wait_ms: int


def read_revision(query: Query) -> Revision:
    return Revision(*query("SELECT number, lease_ms, wait_ms FROM revision")[0])


def advance_revision(query: Query, above: int = 0) -> Revision:
    """Set a new revision greater than `above`, so that every worker revalidates its cache."""
    previous = read_revision(query)
    # It follows the clock, so that a restored database never repeats a revision.
    number = max(previous.number + 1, above + 1, time_ns() // 1000)
    query("UPDATE revision SET number = ?", number)
    return previous._replace(number=number)


def set_lease(query: Query, lease_ms: int) -> Revision:
    """Set the lease duration to `lease_ms`. Writes still wait for longer leases to expire."""
    revision = advance_revision(query)
    wait_ms = max(lease_ms, revision.wait_ms)
    sql = "UPDATE revision SET lease_ms = ?, wait_ms = ?, lease_set_at = number"
    query(sql, lease_ms, wait_ms)
    return Revision(revision.number, lease_ms, wait_ms)


def shorten_wait(query: Query, lease_revision: Revision) -> None:
    """Reduce `wait_ms` to `lease_ms`, unless `set_lease` was called after `lease_revision`."""
    query("UPDATE revision SET wait_ms = lease_ms WHERE lease_set_at = ?", lease_revision.number)


def get_lease_wait_seconds(lease_ms: int) -> float:
    # The 5% margin allows for clock rate differences between machines.
    return lease_ms / 1000 * 1.05
