"""Assembles the ASGI application."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib import import_module
from logging.config import dictConfig
from threading import current_thread, main_thread
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.routing import Route
from starlette.types import ASGIApp

import normserve
from normserve.engine.compiler import warm_up_kernels
from normserve_service.api.inference import metadata
from normserve_service.api.openapi import document as openapi
from normserve_service.api.rest import (
    aliases,
    drift,
    fits,
    group_listing,
    health,
    reading,
    tensors,
    writing,
)
from normserve_service.runtime import logs, tracing
from normserve_service.runtime.processes import ProcessPool
from normserve_service.runtime.resources import configure_allocator
from normserve_service.server.error_responses import install_error_handlers
from normserve_service.server.middleware import RequestMiddleware, authorize_transform_request
from normserve_service.server.startup import start_worker, wait_until_ready
from normserve_service.service import Service
from normserve_service.settings import Settings
from normserve_service.ui import pages
from normserve_service.ui.rendering import Assets

# After each system call, the event loop waits this long for a busy thread to release the GIL.
_GIL_SWITCH_INTERVAL_SECONDS = 0.0005


def create_app(settings: Settings | None = None) -> ASGIApp:
    """Create the ASGI application. `settings` defaults to those of the environment."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        await _warm_up()
        worker_settings = settings or Settings()
        processes = ProcessPool(partial(_initialize_fork_server, worker_settings.log_level))
        try:
            service = Service.open(worker_settings, processes)
        except BaseException:
            processes.close()
            raise
        background_tasks = [asyncio.create_task(service.recorder.run())]
        try:
            await start_worker(service)
            background_tasks.append(asyncio.create_task(wait_until_ready(service)))
            background_tasks.append(asyncio.create_task(service.registry.poll_for_changes()))
            background_tasks.append(asyncio.create_task(processes.supervise_fork_server()))
            _install_stop_signal_handlers(service)
            tracer = tracing.get_configured_tracer()
            yield {
                "service": service,
                "admit": partial(authorize_transform_request, service),
                "tracer": tracer,
            }
        finally:
            for task in background_tasks:
                task.cancel()
            await service.close()
            await tracing.flush_spans()

    return RequestMiddleware(create_api(lifespan=lifespan))


async def _warm_up() -> None:
    """Load everything that requests need. Child processes are forked later, and inherit it."""
    # A broken plugin fails at startup, instead of in each request.
    normserve.dumps(normserve.preset("imagenet"))
    await asyncio.to_thread(warm_up_kernels)
    # A small CSV body is parsed on the event loop, which must not block on these imports.
    for module in ("normserve.io.csv.reader", "normserve.data.adapters.table_transform", "chardet"):
        import_module(module)
    # numba creates many long-lived objects, which every full collection would traverse.
    gc.freeze()
    logging.captureWarnings(True)
    configure_allocator()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)


def _initialize_fork_server(log_level: str) -> None:
    """Bring a new interpreter into the state in which a worker forks its first fork server."""
    dictConfig(logs.build_log_config(log_level))
    asyncio.run(_warm_up())


def _install_stop_signal_handlers(service: Service) -> None:
    """Set `service.stopping` on SIGINT or SIGTERM, and then call the server's own handler."""

    def handle_signal(previous_handler: Callable[..., object], *arguments: object) -> None:
        service.stopping.set()
        previous_handler(*arguments)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if (
            callable(previous_handler := signal.getsignal(signal_number))
            and current_thread() is main_thread()
        ):
            signal.signal(signal_number, partial(handle_signal, previous_handler))


def create_api(**options: Any) -> FastAPI:
    """Create the FastAPI application, which serves all routes except apply, revert and infer."""
    api = FastAPIOffline(
        title="normserve",
        version=normserve.__version__,
        static_url="/static/docs",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        # The middleware creates each request's span, so FastAPI must not create a second one.
        telemetry={"exclude": lambda _: True},
        **options,
    )
    version_route_modules = writing, reading, group_listing, drift, aliases
    for module in (*version_route_modules, fits, tensors, metadata, health, pages):
        api.include_router(module.router)
    api.mount("/static/ui", Assets())
    install_error_handlers(api)
    api.openapi = cache(partial(openapi.build_document, api))  # type: ignore[method-assign]
    # Takes precedence over FastAPI's route, which would build the document on the event loop.
    api.routes.insert(0, Route("/openapi.json", openapi.serve_document))
    return api
