"""Converts the input of a fit (containers, paths, iterables, loaders) to a stream of batches."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from normserve.data.adapters import get_adapter
from normserve.data.adapters.arrays import TorchAdapter
from normserve.data.adapters.base import FitReader
from normserve.data.conversion import is_array_like, is_list_type
from normserve.data.markers import Markers
from normserve.data.row_groups import Groups, check_group_count
from normserve.data.tables.number_format import TABLE_OPTIONS, NumberFormat
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidGroup, InvalidSpec, InvalidTensor
from normserve.fitting.splitting import split_batch
from normserve.io.codecs.base import Codec
from normserve.io.files.discovery import find_files
from normserve.io.files.sources import READ_OPTIONS, DataFile, Progress
from normserve.kinds.registry import find_kind, split_spec
from normserve.spec.columns import Columns
from normserve.spec.options import Spec, parse_options
from normserve.utils.files import StrPath
from normserve.utils.messages import format_value, format_values, prefix_errors

# A data loader's batch has few parts, so a long list of rows need not be scanned to its end.
_MAX_INSPECTED_PARTS = 16


def parse_item(value: object) -> int | str | None:
    """Parse the option `item`: an index, a key, or None."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer | str | None):
        raise InvalidSpec(f"item must be an index or a key, but got {format_value(value)}.")
    return value if isinstance(value, str | None) else int(value)


def has_inputs_and_targets(batch: object, *, include_lists: bool = True) -> bool:
    """Return whether `batch` is (inputs, targets): a tuple of arrays or a list of torch tensors.

    With `include_lists`, lists count as arrays too.
    """
    if isinstance(batch, list):
        return any(
            TorchAdapter().supports_data(part) and part.ndim
            for part in batch[:_MAX_INSPECTED_PARTS]
        )
    return isinstance(batch, tuple) and any(
        isinstance(part, Mapping)
        or (include_lists and isinstance(part, list | tuple))
        or (is_array_like(part) and getattr(part, "ndim", 1))
        for part in batch[:_MAX_INSPECTED_PARTS]
    )


def is_loader_batch(data: object) -> bool:
    """Return whether `data` is a single tuple of inputs and targets, such as `(x, y)`.

    Its first element must be an array, a frame, or a list of rows. A `Tensor` counts as a batch.
    """
    if not isinstance(data, tuple) or len(data) < 2:
        return False
    first = data[0]
    if isinstance(first, list):
        is_row = bool(first) and isinstance(first[0], list) and bool(first[0])
        return is_row and isinstance(first[0][0], Real | None)
    return is_array_like(first) and hasattr(first, "shape") and len(first.shape) > 0


def select_item(batch: Any, item: int | str | None) -> Any:
    """Return the part of `batch` to fit, which `item` selects by index or key."""
    if item is None:
        if not has_inputs_and_targets(batch):
            return batch
        if len(batch) > 1:
            raise InvalidTensor(
                f"This {type(batch).__name__} of {len(batch)} parts is read as inputs and "
                "targets. Select one with item=0. If the parts are rows, stack them, and if they "
                "are batches, pass an iterator of them."
            )
        return batch[0]
    if isinstance(item, str) and hasattr(batch, "_asdict"):
        batch = batch._asdict()
    if isinstance(batch, Mapping):
        if item not in batch:
            raise InvalidTensor(
                f"item={format_value(item)} is not among the keys {format_values(batch)}."
            )
        return batch[item]
    if not isinstance(batch, list | tuple):
        raise InvalidTensor(
            "item selects from a tuple, a list or a map, but the batch is a "
            f"{type(batch).__name__}."
        )
    if isinstance(item, str) or not -len(batch) <= item < len(batch):
        raise InvalidTensor(
            f"item={format_value(item)} is out of range for a batch of {len(batch)} parts. The "
            "first is 0."
        )
    return batch[item]


# Single records are collected into batches of about this many values.
_RECORD_BATCH_CELLS = 2**17


def pop_read_options(spec: Spec) -> Spec:
    """Remove the `READ_OPTIONS` from `spec`, and return them parsed."""
    return parse_options(
        "Reading", READ_OPTIONS, {name: spec.pop(name) for name in READ_OPTIONS if name in spec}
    )


def get_read_markers(read_options: Mapping[str, object]) -> Markers:
    """Return the `na` of `read_options`, parsed in the number format that they specify."""
    if "na" not in read_options:
        return ()
    options = {name: read_options[name] for name in TABLE_OPTIONS if name in read_options}
    return NumberFormat.from_options(parse_options("Reading", TABLE_OPTIONS, options)).markers


def add_text_markers(read_options: Mapping[str, Any], texts: Iterable[str]) -> Spec:
    """Return `read_options` with `texts` added to their `na`."""
    markers = tuple(dict.fromkeys([*read_options.get("na", ()), *texts]))
    return {**read_options, "na": markers} if markers else dict(read_options)


def configure_codec(codec: Codec, read_options: Mapping[str, object]) -> Codec:
    """Configure `codec`. Only table codecs take `na`; other data is matched after decoding."""
    if "na" not in codec.options:
        read_options = {name: value for name, value in read_options.items() if name != "na"}
    return codec.with_options(read_options)


def create_fit_reader(spec: Mapping[str, Any], read_options: Spec) -> FitReader:
    """Return a new `FitReader` for one fit."""
    return FitReader(spec, NumberFormat.from_options(read_options), split_spec)


def find_fit_files(
    patterns: Iterable[StrPath], spec: Mapping[str, Any], read_options: Spec
) -> list[Path]:
    """List the files of `patterns`. A kind with `layout`, or `image_mode`, expects images."""
    kind = find_kind(spec.get("kind"))
    has_layout = kind is not None and "layout" in kind.get_spec_fields()
    return find_files(patterns, expects_images=has_layout or "image_mode" in read_options)


def is_repeatable(data: object) -> bool:
    """Return whether `data` can be read again, unlike an iterator."""
    return isinstance(data, list | tuple) or _is_single_source(data)


class BatchStream:
    """The batches of one container or path, or of an iterable of those.

    Nested lists of numbers are one batch, and so is a list of records or of rows. `item` selects a
    part of each batch. With `infer_options`, `inferred_options` holds the options that the first
    batch determines, such as the axes of named dimensions.
    """

    def __init__(
        self,
        data: Any,
        mask: object,
        spec: Mapping[str, Any],
        read_options: Spec,
        progress: Progress = lambda _: None,
        *,
        item: int | str | None = None,
        infer_options: bool = True,
        groups: object = None,
        group: object = None,
    ) -> None:
        if isinstance(data, AsyncIterable):
            raise InvalidTensor(
                "Batches must come from a synchronous iterable, not from an async one."
            )
        self._mask = mask
        self._progress = progress
        self._reader = create_fit_reader(spec, read_options)
        self._item = parse_item(item)
        self._read_options = add_text_markers(read_options, self._reader.number_format.na)
        self._file: DataFile | None = None
        self._count = 0
        self._is_batch_stream = is_stream = self._is_stream(data)
        if mask is not None and (is_stream or _is_path(data)):
            raise InvalidTensor(
                "One mask cannot apply to many batches. Yield Tensor(data, mask=...) instead."
            )
        if groups is not None and (is_stream or _is_path(data) or group is not None):
            raise InvalidGroup(
                "groups= is for one batch, and cannot be combined with group=. For many batches "
                "or a file, name a column with by=, or yield Tensor.of(data, groups=...)."
            )
        self._groups = groups
        self._group = group
        items = iter(data if is_stream else [data])
        if is_stream or item is not None or is_loader_batch(data):
            items = map(partial(select_item, item=self._item), items)
        head = list(islice(items, 1))
        self._items = chain(head, items)
        self.inferred_options: Spec = {}
        for first in head if infer_options else ():
            self.inferred_options = get_adapter(first, self._reader.members).infer_fit_options(
                first, self._reader
            )
        if self.inferred_options:
            self._reader = self._reader.with_spec({**spec, **self.inferred_options})

    @property
    def is_in_file(self) -> bool:
        return self._file is not None

    def prefix_errors(self) -> AbstractContextManager[None]:
        """Return a context manager that prefixes errors with the current file or batch."""
        if self._file is not None:
            return self._file.prefix_errors()
        return prefix_errors(f"In batch {self._count}") if self._count > 1 else nullcontext()

    def __iter__(self) -> Iterator[Batch]:
        for data in self._batch_records() if self._is_batch_stream else self._items:
            self._count = self._count + 1
            self._file = None
            if _is_path(data):
                for path in find_fit_files([data], self._reader.spec, self._read_options):
                    yield from self._read_file(DataFile(path, self._read_options, self._progress))
            else:
                with self.prefix_errors():
                    adapter = get_adapter(data, self._reader.members)
                    batch = adapter.read_fit_batch(data, self._mask, self._reader)
                yield self._attach_groups(batch, data)

    def _attach_groups(self, batch: Batch, data: Any) -> Batch:
        """Return `batch` with the caller's `groups` or `group` attached."""
        batch = _align_batch_groups(batch, self._reader)
        if self._groups is None:
            return assign_group(batch, self._group, self._reader)

        def attach(tensor: Tensor, name: str | None, values: object, reader: FitReader) -> Tensor:
            member_data = data if name is None else data[name]
            groups = Groups.from_values(values)
            get_adapter(member_data).check_fit_groups(member_data, groups, reader)
            check_group_count(len(groups), tensor.data.shape)
            return replace(tensor, groups=_align_group_columns(groups, reader.by))

        return _assign_member_groups(batch, self._groups, self._reader, attach)

    def _batch_records(self) -> Iterator[Any]:
        """Yield the items, with consecutive single records collected into lists."""
        records: list[dict[Any, Any]] = []
        for data in self._items:
            record = get_adapter(data, self._reader.members).to_record(data, self._reader)
            if record is not None:
                records.append(record)
            if records and (record is None or len(records) * len(record) >= _RECORD_BATCH_CELLS):
                yield records
                records = []
            if record is None:
                yield data
        if records:
            yield records

    def _is_stream(self, data: object) -> bool:
        if not isinstance(data, list | tuple):
            return (
                isinstance(data, Iterable)
                and not isinstance(data, bytes)
                and not _is_single_source(data)
            )
        if not data or is_loader_batch(data):
            return False
        if self._item is not None:
            return all(isinstance(element, list | tuple | Mapping) for element in data)
        first = data[0]
        if get_adapter(first, self._reader.members).to_record(first, self._reader) is not None:
            return False
        if isinstance(first, list | tuple):
            return has_inputs_and_targets(first, include_lists=False) or (
                bool(first) and isinstance(first[0], Mapping)
            )
        return _is_single_source(first) and not isinstance(first, np.generic)

    def _read_file(self, file: DataFile) -> Iterator[Batch]:
        self._file, reader, spec = file, self._reader, self._reader.spec
        with file.prefix_errors():
            for batch in file.iter_batches(
                reader.selected_columns, reader.by, partial(split_batch, spec=spec)
            ):
                kind = find_kind(spec.get("kind"))
                takes_members = kind is not None and kind.takes_members
                arranged = file.adapt_batch(batch, spec.get("layout"), takes_members=takes_members)
                yield self._attach_groups(arranged, None)


def _align_batch_groups(batch: Batch, reader: FitReader) -> Batch:
    """Order the key columns of `batch` like `reader.by`, since codecs do not store their labels."""

    def align(tensor: Tensor, member: FitReader) -> Tensor:
        groups = tensor.groups
        if groups is None or not groups.labels:
            return tensor
        return replace(tensor, groups=_align_group_columns(groups, member.by))

    if isinstance(batch, Tensor):
        return align(batch, reader)
    return {name: align(member, reader.members.get(name, reader)) for name, member in batch.items()}


def _align_group_columns(groups: Groups, by: Columns | None) -> Groups:
    """Return `groups` with its columns in the order of `by`, which several labelled ones need."""
    if not by and len(labels := groups.labels or ()) > 1:
        raise InvalidGroup(
            f"The groups have the columns {format_values(labels)}. Name them in by= too, so that "
            "later calls match them by name, or to match by position, pass them as an array."
        )
    return groups.align_columns(by, len(groups.columns))


def assign_group(batch: Batch, group: object, reader: FitReader) -> Batch:
    """Return `batch` with all of its rows in `group`, or unchanged if `group` is None."""

    def attach(tensor: Tensor, _: str | None, name: object, reader: FitReader) -> Tensor:
        groups = Groups.from_name(name, len(reader.by) if reader.by else None)
        return replace(tensor, groups=groups.repeat_first(len(np.atleast_1d(tensor.data))))

    return batch if group is None else _assign_member_groups(batch, group, reader, attach)


def _assign_member_groups(
    batch: Batch,
    groups: object,
    reader: FitReader,
    attach: Callable[[Tensor, str | None, Any, FitReader], Tensor],
) -> Batch:
    """Call `attach` on each tensor. `groups` is one value for all, or a mapping by member."""

    def attach_checked(tensor: Tensor, name: str | None, member_groups: object) -> Tensor:
        if member_groups is not None and tensor.groups is not None:
            raise InvalidGroup(
                "The data already has groups. Omit groups= and group= from the call."
            )
        return (
            tensor
            if member_groups is None
            else attach(tensor, name, member_groups, reader.members.get(name, reader))
        )

    if isinstance(batch, Tensor):
        return attach_checked(batch, None, groups)
    groups_by_member = groups if isinstance(groups, Mapping) else dict.fromkeys(batch, groups)
    if unknown := groups_by_member.keys() - reader.members.keys() - batch.keys():
        raise InvalidGroup(f"There are groups for {format_values(unknown)}, which is not a member.")
    return {
        name: attach_checked(tensor, name, groups_by_member.get(name))
        for name, tensor in batch.items()
    }


def _is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_single_source(data: Any) -> bool:
    """Return whether `data`, if it is not a list, is one batch or path instead of a stream."""
    return (
        _is_path(data)
        or isinstance(data, Tensor)
        or is_array_like(data)
        or (get_adapter(data).supports_data(data) and not is_list_type(data.__class__))
    )
