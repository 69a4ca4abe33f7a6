"""The JSON codec for tensors and records."""

import json
import math
import re
from contextlib import suppress
from typing import cast

import numpy as np

from normserve.data.dtypes import Array, DType, get_dtype_name
from normserve.data.layout import Ints
from normserve.data.python_values import UnusedColumnFinder
from normserve.data.tensor import Batch, Tensor
from normserve.errors import InvalidTensor
from normserve.io.codecs import json_text
from normserve.io.codecs.base import Codec
from normserve.io.codecs.documents import DocumentCodec
from normserve.io.codecs.json_text import (
    encode_array_json,
    estimate_nested_size,
    read_json,
    try_read_rows,
    write_json,
)
from normserve.io.codecs.records import RecordBody
from normserve.io.codecs.tensor_maps import serialize_groups
from normserve.limits import Limits
from normserve.spec.options import to_json_value
from normserve.utils.files import Buffer
from normserve.utils.messages import format_value

# Values of these types round-trip exactly. A float may have had more digits.
_EXACT_TYPES = frozenset((str, int, bool, type(None)))
_NO_FIELDS = Tensor(np.empty((0, 0)))


def encode_records_json(records: RecordBody, *, as_lines: bool = False) -> bytes:
    """Encode transformed `records`. A transformed NaN is null, and infinities are strings.

    Passthrough fields are unchanged. With `as_lines`, the result is JSON Lines without an envelope.
    """
    result = records.transformed or _NO_FIELDS
    names = result.columns or ()
    if json_text.msgspec_json is not None and records.json is not None:
        # msgspec fails if the body was not strict JSON, such as with an unquoted NaN.
        with suppress(*json_text.MSGSPEC_ERRORS):
            _restore_original_text(records, names, records.json)
            text = _encode_with_msgspec(records, as_lines)
            # msgspec writes null for an infinity too.
            if b"null" in text and np.isinf(result.data).any():
                _replace_non_finite(records, result)
                text = _encode_with_msgspec(records, as_lines)
            return text
    _replace_non_finite(records, result)
    # An unquoted NaN in a passthrough field is preserved.
    encode = json.JSONEncoder(allow_nan=records.json is not None).encode
    try:
        if as_lines:
            return "".join(f"{encode(row)}\n" for row in records.rows).encode()
        return encode(records.to_document()).encode()
    except (TypeError, ValueError) as error:
        raise InvalidTensor(
            f"JSON cannot hold one of the fields: {format_value(str(error))}."
        ) from error


def _encode_with_msgspec(records: RecordBody, as_lines: bool) -> bytes:
    if as_lines:
        return cast(bytes, json_text.msgspec_json.Encoder().encode_lines(records.rows))
    return cast(bytes, json_text.msgspec_json.encode(records.to_document()))


def _restore_original_text(records: RecordBody, names: tuple[str, ...], body: Buffer) -> None:
    """Restore the text from `body` for fields outside `names` that might not round-trip."""
    rows = records.rows
    if len(rows) == 1 and len(rows[0]) == len(names):
        return
    fitted_names = frozenset(names)
    inexact_fields = [
        (row_index, key)
        for row_index, row in enumerate(rows)
        if not fitted_names.issuperset(row)
        for key in row.keys() - fitted_names
        if type(row[key]) not in _EXACT_TYPES
    ]
    if inexact_fields:
        original_rows = cast(RecordBody, RecordBody.try_create(json_text.read_verbatim(body))).rows
        for row_index, key in inexact_fields:
            rows[row_index][key] = original_rows[row_index].get(key, rows[row_index][key])


def _replace_non_finite(records: RecordBody, result: Tensor) -> None:
    """Replace NaN with null and infinities with strings in the transformed fields of `records`."""
    data, names = result.data, result.columns or ()
    for row_index, column_index in np.argwhere(~np.isfinite(data)).tolist():
        row = records.rows[row_index]
        value = float(data[row_index, column_index])
        if names[column_index] in row:
            row[names[column_index]] = None if math.isnan(value) else json.dumps(value)


# Not valid JSON, but a CSV header from a database can start with this: [Time],[Value]
_BRACKETED_NAME = re.compile(rb'\[[A-Za-z][^][{}",\n]*+\][ \t]*+\S')


class JsonCodec(DocumentCodec):
    """Records, or nested lists, bare or in a tensor map. NaN is null, and an infinity is text."""

    name = "json"
    media_types = ("application/json",)
    relative_cost = 100

    def matches_signature(self, prefix: bytes) -> bool:
        text = prefix.lstrip(b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")
        return (
            text.startswith((b"[", b"{"))
            and not prefix.startswith(b"\xff\xff")
            and not _BRACKETED_NAME.match(text[:256].replace(b"\0", b""))
        )

    def read_body(
        self, body: Buffer, limits: Limits, find_unused: UnusedColumnFinder | None = None
    ) -> tuple[Batch | RecordBody, Codec]:
        if (rows := try_read_rows(body, limits)) is not None:
            return Tensor(rows), self
        return self.parse_content(read_json(body, limits), limits, body, find_unused)

    def encode(self, batch: Batch) -> list[Buffer]:
        if isinstance(batch, Tensor):
            return [_encode_tensor_json(batch)]
        members = (
            write_json(name) + b":" + _encode_tensor_json(tensor) for name, tensor in batch.items()
        )
        return [b'{"tensors":{%b}}' % b",".join(members)]

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        return estimate_nested_size(shape)

    def write_records(self, records: RecordBody) -> list[Buffer]:
        return [encode_records_json(records)]

    def write_instances(self, rows: Array, other_fields: dict[str, object]) -> bytes:
        prefix = "".join(f'"{key}":{json.dumps(field)},' for key, field in other_fields.items())
        return b'{%b"instances":%b}' % (prefix.encode(), encode_array_json(rows))


def _encode_tensor_json(tensor: Tensor) -> bytes:
    data = tensor.data
    dtype = get_dtype_name(data.dtype).encode()
    shape = ",".join(map(str, data.shape)).encode()
    text = b'{"dtype":"%b","shape":[%b],"data":%b' % (dtype, shape, encode_array_json(data))
    if tensor.columns is not None:
        text += b',"columns":' + write_json(tensor.columns)
    if tensor.mask is not None:
        text += b',"mask":' + _encode_tensor_json(Tensor(tensor.mask))
    if tensor.context is not None:
        text += b',"context":' + _encode_tensor_json(tensor.context)
    if tensor.groups is not None:
        text += b',"groups":' + write_json(to_json_value(serialize_groups(tensor.groups)))
    return text + b"}"
