"""The service's settings. Each is a `NORMSERVE_*` variable and, except for secrets, a flag."""

import re
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr, field_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, SettingsConfigDict

from normserve.limits import DEFAULT_LIMITS as LIMITS
from normserve.limits import Limits

ENV_PREFIX = "NORMSERVE_"
LogLevel = Literal["debug", "info", "warning", "error"]


def _declare_flag(
    default: Any, help: str, default_text: str = "", panel: str = "Options", **constraints: Any
) -> Any:
    """Declare a setting that is also a flag of `serve`.

    The help shows `default_text` as default.
    """
    return Field(
        default, description=help, json_schema_extra={"flag": [default_text, panel]}, **constraints
    )


_declare_access_flag = partial(
    _declare_flag, panel="Access (keys also from NORMSERVE_READ_KEYS and _WRITE_KEYS)"
)
_declare_limit_flag = partial(_declare_flag, panel="Limits")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    host: str = _declare_flag("127.0.0.1", "The address to listen on.")
    port: int = _declare_flag(8000, "The port to listen on.", ge=0, le=65535)
    root_path: str = _declare_flag("", "The prefix that a proxy strips, as in /normserve.")
    workers: PositiveInt = _declare_flag(1, "How many processes serve.")
    # A URL may hold a password.
    store: SecretStr = _declare_flag(
        "normserve.db", "A SQLite file, or a postgresql:// URL.", min_length=1
    )
    preload: str = _declare_flag("", "Refs to load first and keep, with commas.")
    cache_bytes: PositiveInt = _declare_flag(
        256 * 2**20, "Loaded normalizers, a worker.", "256 MiB"
    )
    lease_ms: int | None = _declare_flag(
        None,
        "Set how long every replica trusts its cache.",
        "as stored, at first 40",
        ge=40,
        le=10**4,
    )
    fit_idle_seconds: int = _declare_flag(
        86400, "When an open fit expires.", "a day", ge=1, le=10**9
    )
    shortcuts: bool = _declare_flag(True, "Skip the HTTP parser and ASGI for known headers.")
    drift: bool = _declare_flag(True, "Sample the inputs of apply.")
    drift_retention_seconds: int = _declare_flag(
        604800, "How long that is kept.", "a week", ge=1, le=10**9
    )
    log_level: LogLevel = _declare_flag("info", "debug, info, warning or error.")
    access_log: bool = _declare_flag(False, "Log reads as well as writes.")
    metrics_folder: Path | None = _declare_flag(
        None, "Where workers share their metrics.", "a temporary one"
    )
    drain_seconds: NonNegativeInt = _declare_flag(
        0, "After SIGTERM, serve on for so long, but not as ready."
    )
    shutdown_seconds: PositiveInt = _declare_flag(30, "Then, for requests in flight.")

    read_keys: SecretStr | None = None
    write_keys: SecretStr | None = None
    read_keys_file: Path | None = _declare_access_flag(None, "Keys that describe, fetch and apply.")
    write_keys_file: Path | None = _declare_access_flag(None, "Keys that may do everything.")
    access_file: Path | None = _declare_access_flag(
        None, "Named keys, each for some names, as TOML."
    )
    allow_unauthenticated: bool = _declare_access_flag(
        False, "Listen beyond loopback without keys."
    )
    allowed_hosts: str = _declare_access_flag(
        "", "Host names besides localhost, with commas, or *."
    )
    ssl_certfile: Path | None = _declare_access_flag(None, "Serve TLS with this certificate.")
    ssl_keyfile: Path | None = _declare_access_flag(None, "Its private key.")
    ssl_keyfile_password: SecretStr | None = None
    ssl_ca_certs: Path | None = _declare_access_flag(None, "Authorities for callers' certificates.")
    ssl_cert_reqs: int = _declare_access_flag(0, "2 requires such a certificate.", ge=0, le=2)
    ssl_ciphers: str | None = _declare_access_flag(None, "In OpenSSL's notation.")

    max_body_bytes: PositiveInt = _declare_limit_flag(
        LIMITS.max_body_bytes, "A body, or a fit's frame.", "256 MiB"
    )
    max_result_bytes: PositiveInt = _declare_limit_flag(
        LIMITS.max_result_bytes, "A result in memory.", "1 GiB"
    )
    # The upper bounds come from NumPy's maximum rank and, for nesting, from Python's stack.
    max_rank: int = _declare_limit_flag(LIMITS.max_rank, "Axes of a tensor.", ge=1, le=30)
    max_features: PositiveInt = _declare_limit_flag(
        LIMITS.max_features, "Features of a normalizer."
    )
    max_groups: PositiveInt = _declare_limit_flag(LIMITS.max_groups, "Groups of a normalizer.")
    max_nesting: int = _declare_limit_flag(
        LIMITS.max_nesting, "Depth of JSON or msgpack.", ge=8, le=128
    )
    max_in_flight_bytes: PositiveInt = _declare_limit_flag(
        2**30, "All of a worker's bodies and results.", "1 GiB"
    )
    max_concurrent_fits: PositiveInt = _declare_limit_flag(32, "In a worker.")
    body_timeout_seconds: float = _declare_limit_flag(
        60.0, "How long a body may stall.", "60", gt=0, le=10**6
    )

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        # For a Service named normserve, Kubernetes sets NORMSERVE_PORT to that Service's address.
        is_link = isinstance(port, str) and port.startswith(("tcp://", "udp://", "sctp://"))
        return cls.model_fields["port"].default if is_link else port

    @field_validator("root_path")
    @classmethod
    def _normalize_root_path(cls, path: str) -> str:
        """Return `path` with a leading slash and no trailing slash, or "" for the root."""
        parts = [part for part in path.split("/") if part]
        if "//" in path or not all(re.fullmatch(r"(?!\.+$)[A-Za-z0-9._~@:+-]+", p) for p in parts):
            raise PydanticCustomError("path", "Input should be a plain path such as /normserve")
        return "".join(f"/{part}" for part in parts)

    def get_list(self, name: Literal["preload", "allowed_hosts"]) -> list[str]:
        return [item for part in getattr(self, name).split(",") if (item := part.strip())]

    def to_limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})
