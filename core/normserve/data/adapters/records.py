"""The adapter for a record or a list of records. It returns dicts, with other fields unchanged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from numbers import Integral
from typing import Any

from normserve.data.adapters.base import (
    DataAdapter,
    FitReader,
    InputSchema,
    TensorRunner,
    Transformer,
    UnpackedBatch,
    run_tensor,
)
from normserve.data.adapters.column_matching import (
    allows_subset,
    check_empty_columns,
    check_features_on_last_axis,
    find_overwritten_columns,
    get_call_markers,
    get_result_nulls,
    prepare_nulls,
)
from normserve.data.adapters.long_integers import check_long_integers
from normserve.data.conversion import is_array_like, is_list_type
from normserve.data.dtypes import Array
from normserve.data.markers import replace_text_markers
from normserve.data.python_values import is_number_type
from normserve.data.tables.group_columns import extract_record_groups
from normserve.data.tables.records import (
    Record,
    as_dicts,
    check_fields,
    gather_cells,
    get_field_keys,
    read_fields,
)
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TransformOptions
from normserve.errors import FeatureMismatch, InvalidTensor
from normserve.spec.columns import Columns
from normserve.utils.messages import format_values

_MISSING_FIELD_HINT = (
    "Use null for a missing value, or use subset=true to transform only the present fields."
)


class RecordAdapter(DataAdapter):
    def supports_data(self, data: Any) -> bool:
        return _is_record(data[0] if is_list_type(data.__class__) and data else data)

    def unpack(self, schema: InputSchema, data: Any, options: TransformOptions) -> UnpackedBatch:
        if is_list_type(data.__class__):
            return UnpackedBatch(*_unpack_records(schema.member(), data, options))
        tensor, repack = _unpack_records(schema.member(), [data], options)
        return UnpackedBatch(tensor, lambda result: repack(result)[0])

    def transform(self, normalizer: Transformer, data: Any, options: TransformOptions) -> Any:
        if is_list_type(data.__class__):
            return transform_records(normalizer, data, options)
        return transform_records(normalizer, [data], options)[0]

    def read_fit_batch(self, data: Any, mask: Any, reader: FitReader) -> Tensor:
        if mask is not None:
            raise InvalidTensor("A mask is for arrays. In a record, null marks a missing value.")
        rows = data if is_list_type(data.__class__) else [data]
        return reader.numeric_fields.extract_tensor(rows, reader.number_format.na)

    def to_record(self, data: Any, reader: FitReader) -> Record | None:
        # Copy it, because a generator may reuse one dict.
        return None if is_list_type(data.__class__) else dict(data)


def transform_records(
    normalizer: Transformer,
    rows: Sequence[object],
    options: TransformOptions,
    run: TensorRunner = run_tensor,
) -> list[Record]:
    """Return copies of `rows` with their fitted fields transformed by one call of `run`."""
    if not rows:
        return []
    normalizer = normalizer.member()
    tensor, repack = _unpack_records(normalizer, rows, options)
    return repack(run(normalizer, tensor, options))


def _unpack_records(
    normalizer: InputSchema, rows: Sequence[object], options: TransformOptions
) -> tuple[Tensor, Callable[[Tensor], list[Record]]]:
    rows = as_dicts(rows)
    names = _get_field_names(normalizer, options)
    keys: Sequence[Any] = names
    is_ragged = False
    by = normalizer.by
    try:
        cells = gather_cells(rows, keys)
    except KeyError:
        names, keys = _find_present_fields(normalizer, rows, names, options)
        try:
            cells = gather_cells(rows, keys)
        except KeyError:
            _check_record_fields(rows, names, keys, options)
            cells = [row.get(key) for row in rows for key in keys]
            is_ragged = True
    if options.extra == "error":
        _check_no_extra_fields(rows, [*keys, *(by or ())])
    cells = replace_text_markers(cells, get_call_markers(normalizer, options))
    if empty_columns := normalizer.columns_without_statistics:
        read_numbers = partial(_read_field, rows, empty_columns)
        check_empty_columns(normalizer, empty_columns, options, read_numbers)
    numbers, nulls = read_fields(cells, names)
    tensor = Tensor(numbers, names, None, (), None, extract_record_groups(rows, by) if by else None)
    if len(rows) == len(names):
        check_features_on_last_axis(normalizer, numbers.shape)
    if nulls is not None:
        tensor, nulls = prepare_nulls(normalizer, tensor, nulls, options)

    def repack(result: Tensor) -> list[Record]:
        if result.data.shape != numbers.shape:
            raise FeatureMismatch("A normalizer that changes the shape cannot be used on records.")
        check_long_integers(
            normalizer, names, result.data, options, partial(_has_long_integers, rows, keys)
        )
        modified_keys = keys
        data = result.data
        result_nulls = nulls
        if (
            changed := find_overwritten_columns(normalizer, names, len(names), options)
        ) is not None:
            modified_keys = [keys[index] for index in changed]
            data = data[:, changed]
            result_nulls = None if nulls is None else nulls[:, changed]
        values = data.tolist() if result_nulls is None else _to_lists_with_nulls(data, result_nulls)
        outputs = normalizer.get_output_indices(names, len(names))
        if outputs is None or options.direction == "revert":
            records = list(map(dict.copy, rows))
        else:
            model_keys = [keys[index] for index in outputs]
            records = [{key: None for key in model_keys if key in row} | row for row in rows]
        fields: Iterable[Any] = map(zip, repeat(modified_keys), values)
        if is_ragged:
            fields = map(_filter_present_fields, rows, fields, strict=True)
        # `any(map(...))` runs the loop in C, for speed. `dict.update` returns None.
        any(map(dict.update, records, fields, strict=True))
        return records

    return tensor, repack


def _has_long_integers(rows: Sequence[Record], keys: Sequence[object], index: int) -> bool:
    cells = (row.get(keys[index]) for row in rows)
    return any(isinstance(cell, Integral) and abs(int(cell)) > 2**53 for cell in cells)


def _read_field(rows: Sequence[Record], names: Columns, index: int) -> Array | None:
    """Return the numbers that the records have in the field `names[index]`, if there are any."""
    name = names[index]
    cells: Iterable[Any] = map(dict.get, rows, repeat(get_field_keys(rows).get(name, name)))
    numbers = [cell for cell in cells if is_number_type(cell.__class__)]
    return read_fields(numbers, (name,))[0] if numbers else None


def _get_field_names(normalizer: InputSchema, options: TransformOptions) -> Columns:
    if options.mask is not None or options.out is not None or options.by_member:
        raise InvalidTensor("mask and out are for arrays. In a record, null marks a missing value.")
    fitted = normalizer.columns
    if fitted and options.columns is not None:
        raise InvalidTensor("A record's fields are named by its keys, and not by columns=.")
    if not (names := fitted or options.columns):
        raise FeatureMismatch(
            f"This {normalizer.kind} has no column names, so a record's fields cannot be matched "
            "to its features. List the fields in the features' order with columns=, here or in "
            "the fit."
        )
    return names


def _find_present_fields(
    normalizer: InputSchema, rows: Sequence[Record], names: Columns, options: TransformOptions
) -> tuple[Columns, list[Any]]:
    """Return the names and keys of the fitted fields present in `rows`, in fitted order."""
    keys = get_field_keys(rows)
    indices = normalizer.column_indices or {name: index for index, name in enumerate(names)}
    present = tuple(sorted(filter(indices.__contains__, keys), key=indices.__getitem__))
    if len(present) < len(names) and not (present and _allows_missing_fields(options)):
        check_fields(rows, indices, _MISSING_FIELD_HINT if present else "")
    return present, [keys[name] for name in present]


def _allows_missing_fields(options: TransformOptions) -> bool:
    # The fields in `options.columns` are matched by position, so all must be present.
    return allows_subset(options) and options.columns is None


def _check_record_fields(
    rows: Sequence[Record], names: Columns, keys: Sequence[object], options: TransformOptions
) -> None:
    """Raise `FeatureMismatch` if any of `rows` would be rejected as a single record."""
    if not _allows_missing_fields(options):
        check_fields(rows, dict.fromkeys(names), _MISSING_FIELD_HINT)
    expected_keys = set(keys)
    for number, row in enumerate(rows, 1):
        if expected_keys.isdisjoint(row):
            check_fields([row], dict.fromkeys(names), "", number)


def _check_no_extra_fields(rows: Sequence[Record], keys: Sequence[object]) -> None:
    fitted = set(keys)
    for number, row in enumerate(rows, 1):
        if not fitted.issuperset(row):
            extra = format_values(key for key in row if key not in fitted)
            raise FeatureMismatch(
                f"Record {number} has the fields {extra}, which were not fitted. "
                "Use extra=keep to pass them through."
            )


def _filter_present_fields(
    row: Record, fields: Iterable[tuple[object, object]]
) -> list[tuple[Any, Any]]:
    return [field for field in fields if field[0] in row]


def _to_lists_with_nulls(result: Array, nulls: Array) -> list[list[float | None]]:
    """Return `result` as one list per record, with None for the `nulls` that remain missing."""
    values: list[list[float | None]] = result.tolist()
    rows, indices = get_result_nulls(result, nulls).nonzero()
    for row, index in zip(rows.tolist(), indices.tolist(), strict=True):
        values[row][index] = None
    return values


def _is_record(data: object) -> bool:
    """Return whether `data` is a mapping with a scalar value, as opposed to only arrays."""
    if type(data) is not dict and (not isinstance(data, Mapping) or is_array_like(data)):
        return False
    for value in data.values():
        if isinstance(value, (float, str, bytes)) or not (
            hasattr(value, "__len__") or isinstance(value, Tensor)
        ):
            return True
    return False
