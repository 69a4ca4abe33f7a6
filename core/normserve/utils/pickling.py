"""The base class of immutable values whose pickles go through the stored format.

The serializer is a higher layer than those values, so it registers the two functions here.
"""

from functools import singledispatch
from typing import Any, Self

type Reduction = tuple[Any, ...]


@singledispatch
def reduce_to_stored(value: object) -> Reduction:
    """Return the result of `__reduce__` for `value`, which names no internal class."""
    raise NotImplementedError(type(value))


@singledispatch
def restore_fields(value: object, state: dict[str, Any]) -> None:
    """Initialize the empty instance `value` from the fields in a pickle's `state`."""
    raise NotImplementedError(type(value))


class StoredValue:
    """An immutable value. A pickle holds its stored form, and a copy keeps all of its fields."""

    def __reduce__(self) -> Reduction:
        return reduce_to_stored(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_fields(self, state)

    def __copy__(self) -> Self:
        duplicate = create_empty(type(self))
        set_attributes(duplicate, self.__getstate__())
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def reduce_to_attributes(self) -> Reduction:
        """Return a reduction for another process of the same program, and never for a file.

        It keeps the training values, and neither copies nor validates the arrays.
        """
        return *self._reduce_to_empty(), self.__getstate__(), None, None, set_attributes

    def _reduce_to_empty(self) -> Reduction:
        """Return the function and the arguments that create an instance without attributes."""
        return create_empty, (type(self),)


def create_empty[Value](cls: type[Value]) -> Value:
    return object.__new__(cls)


def set_attributes(value: object, attributes: Any) -> None:
    vars(value).update(attributes)
