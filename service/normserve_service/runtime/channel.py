"""Messages between a worker and its child process.

They are pickles that our own code writes at both ends. A request's bytes only appear as a value
inside one. A pickle is streamed in 64 kB frames and large buffers are not copied, so other threads
can acquire the GIL while a message of any size is transferred.
"""

import copyreg
import pickle
import socket
from collections.abc import Callable
from typing import Any, BinaryIO

from normserve.utils.pickling import StoredValue

# Returns a reduction as `__reduce__` does, or NotImplemented for default pickling.
Reducer = Callable[[Any], Any]

_NAMES_PER_CHUNK = 2**14


def _reduce_view(view: memoryview) -> tuple[object, ...]:
    return memoryview, (pickle.PickleBuffer(view),)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: BinaryIO, reduce: Reducer) -> None:
        reducers: Any = {memoryview: _reduce_view}
        self.dispatch_table = copyreg.dispatch_table | reducers
        self._reduce = reduce
        super().__init__(stream, protocol=5)

    def reducer_override(self, value: object) -> Any:
        reduction = self._reduce(value)
        if reduction is NotImplemented and isinstance(value, StoredValue):
            return value.reduce_to_attributes()
        return reduction

    def persistent_id(self, value: object) -> list[bytes] | None:
        """Pickle a long tuple of names in chunks, since growing one large memo holds the GIL."""
        if type(value) is not tuple or len(value) <= _NAMES_PER_CHUNK or type(value[0]) is not str:
            return None
        starts = range(0, len(value), _NAMES_PER_CHUNK)
        return [pickle.dumps(value[start : start + _NAMES_PER_CHUNK]) for start in starts]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, chunks: list[bytes]) -> tuple[str, ...]:
        return tuple(name for chunk in chunks for name in pickle.loads(chunk))


def send_message(
    connection: socket.socket, message: object, reduce: Reducer = lambda _: NotImplemented
) -> None:
    with connection.makefile("wb") as stream:
        _Pickler(stream, reduce).dump(message)


def receive_message(connection: socket.socket) -> Any:
    """Return the next message. The two ends alternate, so buffering cannot consume a later one."""
    with connection.makefile("rb") as stream:
        try:
            return _Unpickler(stream).load()
        except pickle.UnpicklingError as error:
            raise EOFError("The connection closed in the middle of a message.") from error
