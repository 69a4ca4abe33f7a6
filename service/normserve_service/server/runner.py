"""Runs the application on uvicorn."""

import errno
import os
import socket
from contextlib import ExitStack, closing, suppress
from logging.config import dictConfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE

from normserve.errors import InvalidInput
from normserve.refs import Ref
from normserve.utils.messages import prefix_errors
from normserve_service.access import AccessControl
from normserve_service.runtime import logs
from normserve_service.runtime.resources import raise_descriptor_limit
from normserve_service.runtime.supervisor import has_startup_failure, watch_supervisor
from normserve_service.server.shortcuts import get_http_protocol
from normserve_service.server.shortcuts.supervision import install_worker_process_class
from normserve_service.settings import ENV_PREFIX, Settings
from normserve_service.store import open_store
from normserve_service.store.database import StoreUnavailableError

# Longer than the idle timeouts of httpx (5 s) and of common load balancers (60 s), so that the
# server never closes a connection just as a request is sent.
_KEEP_ALIVE_SECONDS = 75
# A worker can take this long to respond to its supervisor while it compiles or parses a huge body.
_WORKER_HEALTH_TIMEOUT_SECONDS = 60


def run_server(settings: Settings) -> None:
    """Serve until stopped. `settings` must match the environment, which the workers read."""
    # Validate here, to report one error line instead of a traceback from each worker.
    AccessControl(settings)
    tls_options = _build_tls_options(settings)
    # If the store is unavailable, the workers wait for it.
    with (
        suppress(StoreUnavailableError),
        closing(open_store(settings.store.get_secret_value())) as store,
    ):
        refs = settings.get_list("preload")
        with prefix_errors("A ref cannot be preloaded"):
            store.read(lambda reads: [reads.resolve_ref(Ref.parse(ref)) for ref in refs])
    _check_port(settings.host, settings.port)
    log_config = logs.build_log_config(settings.log_level)
    dictConfig(log_config)
    with ExitStack() as stack:
        if settings.workers > 1:
            install_worker_process_class()
            metrics_directory = TemporaryDirectory(
                prefix="normserve-metrics-", dir=settings.metrics_folder
            )
            os.environ[f"{ENV_PREFIX}METRICS_FOLDER"] = stack.enter_context(metrics_directory)
        uvicorn.run(
            f"{__name__}:{create_worker.__name__}",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            lifespan="on",
            http=get_http_protocol(use_shortcuts=settings.shortcuts),
            ws="none",
            log_config=log_config,
            log_level=settings.log_level,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_lame_duck=settings.drain_seconds,
            timeout_graceful_shutdown=settings.shutdown_seconds,
            timeout_worker_healthcheck=_WORKER_HEALTH_TIMEOUT_SECONDS,
            **tls_options,
        )
        if settings.workers > 1 and has_startup_failure(Path(metrics_directory.name)):
            raise SystemExit(STARTUP_FAILURE)


def create_worker() -> ASGIApp:
    """Prepare a process to serve, and return its application. uvicorn calls this in each worker."""
    settings = Settings()
    raise_descriptor_limit()
    watch_supervisor(settings.drain_seconds + settings.shutdown_seconds)
    # Imported lazily, since the supervisor does not need the application.
    from normserve_service.server.app import create_app

    return create_app(settings)


def _check_port(host: str, port: int) -> None:
    """Raise `InvalidInput` if `port` is in use. uvicorn checks only after compiling the kernels."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        # uvicorn accepts more host formats, so leave any other failure to it.
        if error.errno == errno.EADDRINUSE:
            raise InvalidInput(
                f"Port {port} is already in use on {host}. Stop the server that is running "
                "there, or choose another port with --port."
            ) from error


def _build_tls_options(settings: Settings) -> dict[str, Any]:
    """Return uvicorn's TLS options, after checking that the certificate and key load."""
    tls_options = {name: value for name, value in settings if name.startswith("ssl_") and value}
    if not tls_options:
        return {}
    if not settings.ssl_certfile:
        raise InvalidInput(f"--{next(iter(tls_options)).replace('_', '-')} needs --ssl-certfile.")
    if password := settings.ssl_keyfile_password:
        tls_options["ssl_keyfile_password"] = password.get_secret_value()
    try:
        uvicorn.Config(lambda *_: None, log_config=None, ws="none", **tls_options).load()
    except OSError as error:
        raise InvalidInput(f"The TLS certificate or key cannot be used: {error}.") from error
    return tls_options
