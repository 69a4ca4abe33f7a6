"""A caller's identity and permissions."""

import re
from enum import IntEnum
from fnmatch import fnmatchcase
from typing import NamedTuple

from normserve.errors import Forbidden
from normserve.refs import check_name
from normserve.utils.messages import format_value, format_values

# In these routes, the next path segment is the name of the only normalizer accessed.
_NAME_IN_PATH = re.compile(r"/(?:v1/normalizers|ui/normalizers|v2/models)/([^/@]+)")


class Permission(IntEnum):
    """A permission level. Each includes the lower ones."""

    NONE = 0
    READ = 1
    WRITE = 2


class Session(NamedTuple):
    """One sign-in to the web UI."""

    id: str
    # A Unix time.
    expires: int


class Identity(NamedTuple):
    """The permissions of a caller's key. It holds no secret."""

    permission: Permission
    # The key's name in the access file, which is recorded with its writes. None for other keys.
    actor: str | None = None
    # Glob patterns for the normalizers that the key is limited to, or None for all of them.
    names: tuple[str, ...] | None = None
    # Set only if the caller authenticated by cookie.
    session: Session | None = None
    # Distinguishes keys, including unnamed ones, for the limits that they share.
    key_index: int = 0

    @property
    def can_write(self) -> bool:
        return self.permission >= Permission.WRITE

    def can_access(self, name: str) -> bool:
        """Return whether the key may access the normalizer `name`, whether or not it exists."""
        return self.names is None or any(fnmatchcase(name, pattern) for pattern in self.names)

    def check_access(self, name: str) -> None:
        """Raise `Forbidden` unless the key may access `name`. Do not reveal whether it exists."""
        if not self.can_access(name):
            raise Forbidden(
                f"The key {format_value(self.actor)} has no access to "
                f"{format_value(check_name(name))}. "
                f"Its names are {format_values(self.names or ())}."
            )

    def check_route(self, required_permission: Permission, path: str) -> None:
        """Raise `Forbidden` without `required_permission` or access to the name in `path`."""
        if self.permission < required_permission:
            raise Forbidden("This route requires a write key, but the key may only read.")
        if self.names is not None and (match := _NAME_IN_PATH.match(path)):
            self.check_access(match[1])


# The identity on routes that need no key.
ANONYMOUS = Identity(Permission.NONE, names=())
