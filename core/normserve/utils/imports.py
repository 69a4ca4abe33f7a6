"""Imports plugins by entry point, and optional packages with an error that names their extra."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from normserve.errors import NormserveError, UnsupportedFormat

KINDS_GROUP = "normserve.kinds"
STRATEGIES_GROUP = "normserve.strategies"

# One lock for all groups. It is reentrant because a plugin may use normserve while it loads.
_lock = threading.RLock()


def _reset_lock() -> None:
    """Replace the lock after a fork, since another thread may have held it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class EntryPoints:
    """Loads the entry points of `group` on first use, since plugins import normserve.

    Only installed packages supply code. A stored file can never name code to load.
    """

    def __init__(self, group: str, register: Callable[[Any], object]) -> None:
        self._group = group
        self._register = register
        self._is_started = False

    def load(self) -> None:
        with _lock:
            if self._is_started:
                return
            from importlib.metadata import entry_points

            self._is_started = True
            for entry in entry_points(group=self._group):
                try:
                    self._register(entry.load())
                except Exception as error:
                    self._is_started = False
                    raise NormserveError(
                        f"The entry point {entry.name} ({entry.value}) of {self._group} failed: "
                        f"{error!r}"
                    ) from error


# For each optional package, the extra that installs it.
EXTRAS = {
    "chardet": "tables",
    "distributed": "dask",
    "imagecodecs": "images",
    "onnx": "onnx",
    "pillow": "images",
    "psycopg": "postgres",
    "pyarrow": "tables",
    "python-calamine": "tables",
    "safetensors": "safetensors",
    "scikit-learn": "sklearn",
    "tifffile": "images",
    "torch": "torch",
}


@contextmanager
def guard_optional_import(
    package: str, feature: str, error_class: type[Exception] = UnsupportedFormat
) -> Iterator[None]:
    """Wrap the imports of `package`, and raise `error_class` with an install hint if they fail.

    `feature` is the subject of the message, as in "Writing ONNX".
    """
    try:
        yield
    except ImportError as error:
        extra = EXTRAS[package]
        failure = "" if isinstance(error, ModuleNotFoundError) else f", which fails ({error})"
        raise error_class(
            f"{feature} needs the package {package}{' '.join(failure.splitlines())}. Install "
            f"normserve with its extra {extra}: pip install '{_get_distribution_name()}[{extra}]'"
        ) from error


def _get_distribution_name() -> str:
    """Return the name of the installed distribution, to which pip can add an extra."""
    from importlib.metadata import distributions

    return "normserve-client" if any(distributions(name="normserve-client")) else "normserve"
