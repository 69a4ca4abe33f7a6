"""A cache that is bounded in bytes and is read without a lock."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any
from weakref import WeakSet

_caches: WeakSet[BoundedCache[Any, Any]] = WeakSet()


class BoundedCache[Key: Hashable, Value]:
    """A cache that evicts its oldest entries, but never the newest, to stay within `max_bytes`.

    A hit is one dict lookup, without a lock or bookkeeping. In exchange, even a frequently used
    entry is evicted when it becomes the oldest, and must be recomputed.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._values: dict[Key, Value] = {}
        self._sizes: OrderedDict[Key, int] = OrderedDict()
        self._lock = threading.Lock()
        _caches.add(self)
        self.nbytes = 0
        self.get = self._values.get

    def put(self, key: Key, value: Value, nbytes: int) -> None:
        with self._lock:
            self.nbytes += nbytes - self._sizes.pop(key, 0)
            self._values[key] = value
            self._sizes[key] = nbytes
            while self.nbytes > self._max_bytes and len(self._sizes) > 1:
                oldest, size = self._sizes.popitem(last=False)
                self.nbytes -= size
                del self._values[oldest]

    def discard(self, key: Key) -> None:
        with self._lock:
            self.nbytes -= self._sizes.pop(key, 0)
            self._values.pop(key, None)


def memoize[Value](max_bytes: int) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Cache up to `max_bytes` of results, estimating their size from the bytes arguments."""

    def decorate(function: Callable[..., Value]) -> Callable[..., Value]:
        cache: BoundedCache[Hashable, tuple[Value]] = BoundedCache(max_bytes)

        @wraps(function)
        def wrapper(*arguments: Hashable) -> Value:
            if (entry := cache.get(arguments)) is None:
                entry = (function(*arguments),)
                length = sum(len(argument) for argument in arguments if isinstance(argument, bytes))
                # The factor allows for a list of short names, each of which becomes an object.
                cache.put(arguments, entry, 1024 + 32 * length)
            return entry[0]

        return wrapper

    return decorate


def _reset_locks() -> None:
    """Replace each cache's lock after a fork, since another thread may have held it."""
    for cache in _caches:
        cache._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
