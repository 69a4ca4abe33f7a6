"""Carries the Arrow schema and metadata of an input file over to its result."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

_METADATA_ERRORS = (LookupError, TypeError, ValueError, RecursionError)
# Spark prefers these types to the file's schema, and falls back to the schema without them.
_SPARK_TYPES = b"org.apache.spark.sql.parquet.row.metadata"


def get_index_columns(schema: pa.Schema) -> tuple[str, ...]:
    """Return the names of the columns in which pandas has stored a frame's index."""
    with suppress(*_METADATA_ERRORS):
        stored = json.loads(schema.metadata[b"pandas"])["index_columns"]
        return tuple(name for name in stored if isinstance(name, str))
    return ()


def update_schema_types(
    schema: pa.Schema, new_types: Sequence[pa.DataType], indices: Sequence[int]
) -> pa.Schema:
    """Return `schema` with the fields at `indices` changed to their types in `new_types`."""
    original_types = schema.types
    changed = [index for index in indices if not original_types[index].equals(new_types[index])]
    if not changed:
        return schema
    fields, metadata = list(schema), dict(schema.metadata or {})
    for index in changed:
        fields[index] = fields[index].with_type(new_types[index])
    metadata.pop(_SPARK_TYPES, None)
    with suppress(*_METADATA_ERRORS, AttributeError):
        retyped = {fields[index].name: fields[index].type for index in changed}
        metadata[b"pandas"] = _update_pandas_metadata(metadata[b"pandas"], retyped)
    return pa.schema(fields, metadata or None)


def _update_pandas_metadata(stored: bytes, retyped: Mapping[str, pa.DataType]) -> bytes:
    """Update pandas' dtype metadata, which would otherwise cast the results back to integers."""
    pandas_metadata = json.loads(stored)
    for column in pandas_metadata["columns"]:
        if (arrow_type := retyped.get(column["field_name"])) is not None:
            name = arrow_type.to_pandas_dtype().__name__
            # Nullable dtypes such as Int64 distinguish null from NaN, and so does Float64.
            is_nullable = column["numpy_type"].startswith(("Int", "UInt", "Float", "boolean"))
            nullable = name.title().replace("Ui", "UI") if name != "float16" else name
            dtype = nullable if is_nullable else name
            column.update(pandas_type=name, numpy_type=dtype, metadata=None)
    return json.dumps(pandas_metadata).encode()
