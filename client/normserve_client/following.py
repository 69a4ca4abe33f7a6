"""A local normalizer that polls the server for changes of its ref."""

import asyncio
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import Any, Self

import normserve
from normserve.limits import TRUSTED_LIMITS
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.spec import options
from normserve_client.calls import build_ref_path
from normserve_client.exchange import Request, RequestFlow

DEFAULT_INTERVAL_SECONDS = 5.0
# A client's function that runs a call. That of the asyncio client is a coroutine function.
_Run = Callable[[RequestFlow[Any]], Any]
# Prepares a newly fetched version for use.
_Prepare = Callable[["Loaded"], "Loaded"]
# A weak reference to a follower's `refresh` method.
_WeakRefresh = Callable[[], Callable[[], Any] | None]

# Serializes starting a follower. There is one lock per pid, since an inherited one may be held.
_start_locks: dict[int, threading.Lock] = {}

logger = logging.getLogger("normserve_client")


@dataclass(frozen=True)
class Loaded:
    """A downloaded version. Use one for an entire prediction, so that apply and revert match."""

    normalizer: Normalizer
    version: int
    etag: str


def fetch_version(ref: str, current: Loaded | None = None) -> RequestFlow[Loaded | None]:
    """Fetch the version of `ref`. Return None for a stale response, which may predate `current`."""
    request = Request("GET", f"{build_ref_path(ref)}/blob")
    if current:
        request.headers["If-None-Match"] = current.etag
        request.is_retryable = False
    response = yield request
    if current and "Normalizer-Stale" in response.headers:
        return None
    if current and response.status == HTTPStatus.NOT_MODIFIED:
        return current
    version = response.get_version()
    normalizer = normserve.loads(response.read_content(), limits=TRUSTED_LIMITS)
    return Loaded(normalizer, version, response.headers.get("ETag", ""))


class _BaseFollower:
    """The state that both followers share: the current version, and when it was last confirmed."""

    def __init__(
        self,
        ref: str,
        loaded: Loaded,
        follow: bool | float,
        run: _Run,
        adopt: Callable[[Any], None],
        prepare: _Prepare | None = None,
    ) -> None:
        """`adopt` registers the follower with its client, which closes it on close."""
        self._ref = ref
        self._run = run
        self._adopt = adopt
        self._prepare = prepare
        seconds = DEFAULT_INTERVAL_SECONDS if follow is True else follow
        self._interval = min(
            options.parse_value("follow", options.parse_positive_number, seconds), 1e6
        )
        self._confirmed_at = monotonic()
        self._failing = False
        self._is_closed = False
        self._current = loaded
        self._pid: int | None = None
        adopt(self)
        self._ensure_started()

    def __getstate__(self) -> dict[str, Any]:
        unpicklable_names = ("_refresh_lock", "_closed", "_task")
        state = {
            key: value for key, value in vars(self).copy().items() if key not in unpicklable_names
        }
        # A copy starts polling on first use. Monotonic times do not transfer between machines.
        return state | {"_pid": None, "_confirmed_at": -math.inf}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_prepare": None} | state)
        self._adopt(self)

    @property
    def current(self) -> Loaded:
        """The version in use."""
        self._ensure_started()
        return self._current

    def _start_polling(self) -> bool:
        """Start polling in this process, and return whether that was possible."""
        raise NotImplementedError

    def _ensure_started(self) -> None:
        # A forked child inherits neither the thread nor the task, and a lock may have been held.
        if self._pid != (pid := os.getpid()):
            with _start_locks.setdefault(pid, threading.Lock()):
                if self._pid != pid and self._start_polling():
                    self._pid = pid

    def _get_initial_delay(self) -> float:
        return max(0, self._confirmed_at + self._interval - monotonic())

    @property
    def version(self) -> int:
        return self.current.version

    @property
    def ref(self) -> str:
        """The ref of exactly the version in use, such as `name@3`."""
        return f"{Ref.parse(self._ref).name}@{self.version}"

    @property
    def stale(self) -> bool:
        """Whether the server has recently failed to confirm the current version."""
        self._ensure_started()
        return self._failing or monotonic() - self._confirmed_at > 2 * self._interval + 1

    def apply(self, data: Any, **options: Any) -> Any:
        """Call `Normalizer.apply` on the current version, without waiting for the server."""
        return self.current.normalizer.apply(data, **options)

    def revert(self, data: Any, **options: Any) -> Any:
        """Call `Normalizer.revert` on the current version."""
        return self.current.normalizer.revert(data, **options)

    def _record_refresh(self, result: Loaded | Exception | None) -> None:
        if isinstance(result, Loaded):
            if self._prepare and result is not self._current:
                result = self._prepare(result)
            self._current = result
            self._confirmed_at = monotonic()
        elif not self._failing:
            reason = result or "The server cannot reach its store."
            logger.warning("Keeping %s for %s: %s", self.ref, self._ref, reason)
        self._failing = not isinstance(result, Loaded)


class Follower(_BaseFollower):
    """Polls a ref from a thread until it is garbage collected, or it or its client is closed.

    `Client.load` creates it.
    """

    def _start_polling(self) -> bool:
        self._refresh_lock = threading.Lock()
        self._closed = threading.Event()
        if not self._is_closed:
            # A weak reference, or each copy sent to a pool's worker would poll forever.
            refresh = weakref.WeakMethod(self.refresh)
            arguments = refresh, self._closed, self._get_initial_delay(), self._interval
            name = f"normserve {self._ref}"
            threading.Thread(target=_poll_ref, args=arguments, name=name, daemon=True).start()
        return True

    def refresh(self) -> None:
        """Check the ref now. If that fails, keep the version and set `stale`."""
        self._ensure_started()
        with self._refresh_lock:
            try:
                self._record_refresh(self._run(fetch_version(self._ref, self.current)))
            except Exception as error:  # Any error may be transient.
                if not self._closed.is_set():
                    self._record_refresh(error)

    def close(self) -> None:
        """Stop following and watching. The last version can still be used."""
        self._is_closed = True
        self._ensure_started()
        self._closed.set()
        self._current.normalizer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _poll_ref(
    weak_refresh: _WeakRefresh, closed: threading.Event, delay: float, interval: float
) -> None:
    while not closed.wait(delay) and (refresh := weak_refresh()):
        refresh()
        del refresh
        delay = interval


class AsyncFollower(_BaseFollower):
    """Follows a ref from an asyncio task. `apply` and `revert` are not awaited."""

    def _start_polling(self) -> bool:
        self._refresh_lock = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # A forked process may have no loop yet, and cannot poll.
            return False
        if not self._is_closed:
            refresh = weakref.WeakMethod(self.refresh)
            self._task = loop.create_task(
                _poll_ref_async(refresh, self._get_initial_delay(), self._interval)
            )
        return True

    async def refresh(self) -> None:
        """Check the ref now. If that fails, keep the version and set `stale`."""
        self._ensure_started()
        async with self._refresh_lock:
            try:
                self._record_refresh(await self._run(fetch_version(self._ref, self.current)))
            except Exception as error:  # Any error may be transient.
                self._record_refresh(error)

    def close(self) -> None:
        """Stop following and watching. The last version can still be used."""
        self._is_closed = True
        self._ensure_started()
        if self._task is not None:
            self._task.cancel()
        self._current.normalizer.close()


async def _poll_ref_async(weak_refresh: _WeakRefresh, delay: float, interval: float) -> None:
    await asyncio.sleep(delay)
    while refresh := weak_refresh():
        await refresh()
        del refresh
        await asyncio.sleep(interval)
