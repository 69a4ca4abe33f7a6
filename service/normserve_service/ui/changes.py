"""The release operations of the web page. Each can be previewed before it is applied."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from normserve.errors import Conflict
from normserve.refs import Ref
from normserve_service.store.reads import ReadTransaction
from normserve_service.store.records import Version
from normserve_service.store.writes import WriteTransaction
from normserve_service.ui.rendering import add_query


class ChangeEffect(NamedTuple):
    """The effect that a change would have on the current store."""

    # The version that the alias (for a deletion, the bare name) resolves to before and after.
    before: Version | None
    after: Version | None
    # For a deletion: the deleted versions, the aliases that block it, and the aliases whose
    # rollback target it removes.
    deleted: tuple[int, ...] = ()
    blocking_aliases: tuple[str, ...] = ()
    aliases_losing_rollback: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        """A string that changes whenever the confirmation page would change."""
        version_numbers = (record.version if record else 0 for record in (self.before, self.after))
        counts = map(len, (self.deleted, self.blocking_aliases, self.aliases_losing_rollback))
        return "-".join(map(str, (*version_numbers, *counts)))


@dataclass(frozen=True)
class Change(ABC):
    # The name of the confirmation template.
    action: ClassVar[str]
    name: str

    @abstractmethod
    def preview(self, store: ReadTransaction) -> ChangeEffect: ...

    @abstractmethod
    def apply(self, store: WriteTransaction, comment: str | None) -> str:
        """Apply the change to `store`, and return the path of the page that shows its result."""


@dataclass(frozen=True)
class Promote(Change):
    action = "promote"
    alias: str
    version: int

    def preview(self, store: ReadTransaction) -> ChangeEffect:
        current_version = store.get_alias_target(self.name, self.alias)
        before = (
            None if current_version is None else store.get_version(Ref(self.name, current_version))
        )
        return ChangeEffect(before, store.get_version(Ref(self.name, self.version)))

    def apply(self, store: WriteTransaction, comment: str | None) -> str:
        store.set_alias(self.name, self.alias, self.version, comment=comment)
        return add_query(f"/ui/normalizers/{self.name}@{self.version}", moved=self.alias)


@dataclass(frozen=True)
class RollBack(Change):
    action = "rollback"
    alias: str

    def preview(self, store: ReadTransaction) -> ChangeEffect:
        before = store.get_version(Ref(self.name, alias=self.alias))
        target = store.find_rollback_target(self.name, self.alias)
        return ChangeEffect(before, store.get_version(Ref(self.name, target)))

    def apply(self, store: WriteTransaction, comment: str | None) -> str:
        version = store.roll_back_alias(self.name, self.alias, comment=comment)
        return add_query(f"/ui/normalizers/{self.name}@{version}", moved=self.alias)


@dataclass(frozen=True)
class RemoveAlias(Change):
    action = "remove"
    alias: str

    def preview(self, store: ReadTransaction) -> ChangeEffect:
        return ChangeEffect(store.get_version(Ref(self.name, alias=self.alias)), None)

    def apply(self, store: WriteTransaction, comment: str | None) -> str:
        store.delete_alias(self.name, self.alias, comment=comment)
        return f"/ui/normalizers/{self.name}/versions"


@dataclass(frozen=True)
class Delete(Change):
    action = "delete"
    # None deletes all versions.
    version: int | None

    def preview(self, store: ReadTransaction) -> ChangeEffect:
        store.resolve_ref(Ref(self.name, self.version))
        numbers = store.list_version_numbers(self.name)[::-1]
        aliases = store.get_aliases(self.name)
        deleted = numbers if self.version is None else [self.version]
        blocking_aliases = tuple(
            alias for alias in aliases if self.version in (None, aliases[alias])
        )
        aliases_losing_rollback = tuple(
            alias
            for alias in aliases
            if self.version and find_rollback_target(store, self.name, alias) == self.version
        )
        before = after = None
        if numbers[0] in deleted:
            remaining = numbers[len(deleted) :]
            before = store.get_version(Ref(self.name))
            after = store.get_version(Ref(self.name, remaining[0])) if remaining else None
        return ChangeEffect(
            before, after, tuple(deleted), blocking_aliases, aliases_losing_rollback
        )

    def apply(self, store: WriteTransaction, comment: str | None) -> str:
        store.delete(self.name, self.version)
        if store.get_latest_version(self.name) is None:
            return add_query("/ui", deleted=self.name)
        return add_query(f"/ui/normalizers/{self.name}/versions", deleted=self.version)


def find_rollback_target(store: ReadTransaction, name: str, alias: str) -> int | None:
    """Return the version that a rollback of `alias` would restore, or None."""
    with suppress(Conflict):
        return store.find_rollback_target(name, alias)
    return None
