"""Authentication and authorization: API keys, identities and request checks."""

from normserve_service.access.checks import COOKIE_NAME, AccessControl, get_required_permission
from normserve_service.access.identity import ANONYMOUS, Identity, Permission, Session

__all__ = [
    "ANONYMOUS",
    "COOKIE_NAME",
    "AccessControl",
    "Identity",
    "Permission",
    "Session",
    "get_required_permission",
]
