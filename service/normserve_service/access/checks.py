"""Authenticates a caller by key or cookie. Without keys, it blocks cross-site requests."""

import hashlib
import hmac
import ipaddress
import re
import secrets
import time
from collections.abc import Mapping

from normserve.errors import Forbidden, InvalidInput, Unauthorized
from normserve.utils.messages import format_value
from normserve_service.access.identity import Identity, Permission, Session
from normserve_service.access.keys import read_keys
from normserve_service.settings import Settings

_PUBLIC_PATHS = frozenset(
    ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json")
)
# These use POST, but modify no more than an apply does.
_READ_ONLY_POST_PATHS = re.compile(
    "|".join(
        (
            "/v1/tensors/convert",
            "/v1/normalizers/[^/]+/drift/aggregates",
            "/v2/repository/index",
            "/ui/sign-out",
            "/ui/recognize",
            "/ui/normalizers/[^/]+",
        )
    )
)
COOKIE_NAME = "normserve"
# The expiry time, the session id, and the signature of both.
_SESSION_TOKEN = re.compile(
    rb"(?:^|;)\s*%b=(([0-9]{1,12})\.([0-9a-f]{32}))\.([0-9a-f]{64})" % COOKIE_NAME.encode()
)
_KEYLESS_IDENTITY = Identity(Permission.WRITE)
_HOST = re.compile(rb"(\[[0-9a-f:.]+\]|[^:]*?)\.?(:[0-9]*)?")


def get_required_permission(method: str, path: str) -> Permission:
    """Return the permission that `method` needs on `path`. An unlisted one needs `WRITE`."""
    if method in ("GET", "HEAD"):
        is_public = path in _PUBLIC_PATHS or path.startswith(("/static/", "/docs/"))
        return Permission.NONE if is_public else Permission.READ
    if method == "POST" and path == "/ui/sign-in":
        return Permission.NONE
    return Permission.READ if _READ_ONLY_POST_PATHS.fullmatch(path) else Permission.WRITE


class AccessControl:
    """Authenticates callers by their request headers."""

    def __init__(self, settings: Settings) -> None:
        # Keys are looked up by digest, so that the lookup time leaks nothing about a key.
        self._identities = {
            _hash_key(key): identity._replace(key_index=index)
            for index, (key, identity) in enumerate(read_keys(settings).items())
        }
        self.has_keys = bool(self._identities)
        self._allowed_hosts = {name.lower().encode() for name in settings.get_list("allowed_hosts")}
        self._last_allowed_host: bytes | None = None
        if not (self.has_keys or settings.allow_unauthenticated or _is_loopback(settings.host)):
            raise InvalidInput(
                f"Without keys, anyone who reaches {format_value(settings.host)} could change "
                "every normalizer. Set NORMSERVE_WRITE_KEYS and NORMSERVE_READ_KEYS, or give "
                "--access-file or --allow-unauthenticated."
            )

    def authenticate(self, headers: Mapping[bytes, bytes]) -> Identity:
        """Return the caller's identity, or raise `Unauthorized` if `headers` have no valid key.

        Whether the identity's session was signed out must be checked separately, in the store.
        """
        if not self.has_keys:
            self._check_host_and_origin(headers)
            return _KEYLESS_IDENTITY
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        identity = None
        if scheme.lower() == b"bearer":
            identity = self._identities.get(_hash_key(key.strip()))
        elif not scheme and (identity := self._authenticate_cookie(headers.get(b"cookie", b""))):
            # SameSite treats another port or subdomain as the same site.
            self.check_origin(headers)
        if identity is None:
            problem = "The key is not known" if key else "This route requires a key"
            raise Unauthorized(f"{problem}. Send one as the header Authorization: Bearer KEY.")
        return identity

    def get_team(self, name: str) -> frozenset[int]:
        """Return the indices of the keys that may use the normalizer `name`."""
        return frozenset(
            identity.key_index
            for identity in self._identities.values()
            if identity.can_access(name)
        )

    def create_session_token(self, key: bytes, lifetime_seconds: int) -> str | None:
        """Return a signed cookie token for `key`, or None if the key is unknown.

        Any replica that has the key can verify the token.
        """
        if (digest := _hash_key(key)) not in self._identities:
            return None
        session = b"%d.%b" % (time.time() + lifetime_seconds, secrets.token_hex(16).encode())
        return (session + b"." + _sign_session(digest, session)).decode()

    def check_origin(self, headers: Mapping[bytes, bytes]) -> None:
        """Raise `Forbidden` for a foreign Origin header. Browsers omit it only in a plain GET."""
        if (origin := headers.get(b"origin")) is None:
            return
        origin_host = origin.lower().partition(b"://")[2]
        if not origin_host or (
            origin_host != headers.get(b"host", b"").lower()
            and origin_host not in self._allowed_hosts
        ):
            raise Forbidden(
                f"Requests from the origin {format_value(origin.decode('latin-1'))} are not "
                "allowed."
            )

    def _authenticate_cookie(self, cookies: bytes) -> Identity | None:
        if (match := _SESSION_TOKEN.search(cookies)) is None:
            return None
        signed, expires, session_id, signature = match.groups()
        if int(expires) >= time.time():
            for digest, identity in self._identities.items():
                if hmac.compare_digest(signature, _sign_session(digest, signed)):
                    return identity._replace(session=Session(session_id.decode(), int(expires)))
        return None

    def _check_host_and_origin(self, headers: Mapping[bytes, bytes]) -> None:
        # With DNS rebinding, a foreign page has the same origin, so check the host too.
        if (host := headers.get(b"host", b"localhost")) != self._last_allowed_host:
            if not self._is_allowed_host(host.lower()):
                raise Forbidden(
                    f"Without keys, the host name {format_value(host.decode('latin-1'))} must be "
                    "listed in --allowed-hosts."
                )
            self._last_allowed_host = host
        self.check_origin(headers)

    def _is_allowed_host(self, host: bytes) -> bool:
        name = match[1] if (match := _HOST.fullmatch(host)) else b""
        is_listed = not self._allowed_hosts.isdisjoint((b"*", name, host))
        return (
            is_listed
            or name == b"localhost"
            or _parse_ip_address(name.decode("latin-1")) is not None
        )


def _hash_key(key: bytes) -> bytes:
    return hashlib.blake2s(key).digest()


def _sign_session(digest: bytes, session: bytes) -> bytes:
    return hmac.digest(digest, session, "sha256").hex().encode()


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return host == "localhost" or (address is not None and address.is_loopback)
