"""Streams the data of a fit to the server, as msgpack frames."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

import normserve
from normserve.data.adapters import get_adapter
from normserve.data.markers import add_markers
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidTensor
from normserve.fitting.batches import (
    BatchStream,
    create_fit_reader,
    get_read_markers,
    is_repeatable,
    pop_read_options,
)
from normserve.fitting.fitter import Fitter
from normserve.fitting.splitting import split_batch
from normserve.io.codecs import MSGPACK
from normserve.kinds.registry import find_kind, split_spec
from normserve.spec.options import Spec
from normserve.stats.summary import Summary
from normserve.utils.files import Buffer
from normserve_client.exchange import Request


def build_upload_request(
    data: object, mask: object, item: int | str | None, spec: Spec, server_spec: Spec
) -> Request:
    """Return a request that streams `data` for a fit. The caller sets its method and path.

    `spec` is updated in place to what must be sent. `server_spec` is what the server already has.
    """
    if get_adapter(data).is_lazy(data):
        raise InvalidTensor(
            "Cannot upload a Dask collection. Send normserve.summarize(data, ...) instead."
        )
    if isinstance(data, Summary):
        spec.update(data.fit_spec | spec if not server_spec else {})
        return Request("", "", body=normserve.dumps_summary(data))
    read_options = pop_read_options(spec)
    spec |= add_markers({}, get_read_markers(read_options))
    group_options = {"groups": spec.pop("groups", None), "group": spec.pop("group", None)}
    batch_source = BatchStream(
        data,
        mask,
        server_spec | spec,
        read_options,
        item=item,
        infer_options=not server_spec,
        **group_options,
    )
    spec |= batch_source.inferred_options
    full_spec = server_spec | spec
    batches = iter(batch_source)
    reopen_source = partial(
        BatchStream,
        data,
        mask,
        full_spec,
        read_options,
        item=item,
        infer_options=False,
        **group_options,
    )
    first_batch = next(batches, Tensor(np.empty(0)))
    # Send names in the body where possible, because a URL fits only a few thousand.
    needs_column_names = (
        isinstance(first_batch, Tensor)
        and not first_batch.columns
        and full_spec.get("feature_axis", -1) is not None
    )
    columns = spec.pop("columns", None) if needs_column_names else None

    def iter_body() -> Iterator[Buffer]:
        request.is_retryable = is_repeatable(data)
        source = reopen_source() if request.is_retryable else None
        validator = _ShapeValidator(full_spec)
        for batch in source or chain([first_batch], batches):
            if source and source.is_in_file:
                with source.prefix_errors():
                    validator.validate_batch(batch)
            named_batch = (
                Tensor.of(batch, columns=columns)
                if isinstance(batch, Tensor) and not batch.columns
                else batch
            )
            for frame in split_batch(named_batch, full_spec):
                yield from MSGPACK.encode(frame)

    request = Request("", "", body=iter_body, headers={"Content-Type": MSGPACK.media_types[0]})
    return request


class _ShapeValidator:
    """Validates each batch's shape locally, where an error can still name the file."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._by = create_fit_reader(spec, {}).by or ()
        self._fitter: Fitter | None = None

    def validate_batch(self, batch: Batch) -> None:
        kind_class = find_kind(self._spec.get("kind"))
        if not isinstance(batch, Tensor) or kind_class is None or kind_class.takes_members:
            return
        kind, kind_options = split_spec(self._spec)
        axes = kind.get_fit_axes(batch.data.shape, kind.parse_fit_options(kind_options))
        single_sample_index = tuple(
            slice(None if axis in axes else 1) for axis in range(batch.data.ndim)
        )
        self._fitter = self._fitter or Fitter(self._spec)
        placeholder = np.full(batch.data[single_sample_index].shape, np.nan)
        groups = batch.groups and batch.groups[:1]
        names = batch.columns or self._spec.get("columns") or ()
        if list(placeholder.shape[-1:]) == [len(names)]:  # A column of groups may not be null.
            placeholder[..., [name in self._by for name in names]] = 0
        self._fitter.add(replace(batch, data=placeholder, mask=None, groups=groups))
