"""Applies or reverts the rows entered in the trial form."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from normserve.data.adapters.column_matching import make_unused_column_finder
from normserve.data.tables.number_format import CSV_OPTIONS
from normserve.data.tensor import Tensor
from normserve.data.transform_options import TRANSFORM_OPTIONS, Direction, TransformOptions
from normserve.errors import InvalidInput, NormserveError
from normserve.fitting.batches import configure_codec, get_read_markers
from normserve.io.codecs import CODECS, JSON
from normserve.io.codecs.table_codecs import TableCodec, concatenate_tensors
from normserve.normalizer import Normalizer
from normserve.spec.options import parse_options
from normserve.utils.messages import format_values
from normserve_service.api.http.queries import parse_query_options
from normserve_service.runtime.admission import RequestLimits
from normserve_service.serving.cache import ResolvedRef
from normserve_service.serving.transform import (
    DecodedBatch,
    IdentityEncoding,
    add_stored_markers,
    serve_batch,
)
from normserve_service.ui.forms import parse_option_text
from normserve_service.ui.views.examples import build_example_csv
from normserve_service.ui.views.group_lookup import get_first_group

if TYPE_CHECKING:
    from normserve.data.tables.table import Table

MAX_TRIAL_BYTES = 2**18
TOO_LONG_MESSAGE = (
    f"This is for a few rows, of up to {MAX_TRIAL_BYTES // 1024} kB. To transform a whole file, "
    "use the snippet below that sends one."
)
_MAX_DISPLAYED_ROWS, _MAX_DISPLAYED_COLUMNS = 20, 64
# `member` has a separate form control, which also updates the rest of the page.
_OPTIONS = {
    key: option for key, option in TRANSFORM_OPTIONS.items() if key != "member"
} | CSV_OPTIONS


class TrialResult(NamedTuple):
    columns: list[str]
    rows: list[list[float]]
    # The shape and table size of the full result, before truncation for display.
    shape: tuple[int, ...]
    row_count: int
    column_count: int
    # The input columns that were not transformed.
    left_out: list[str]
    direction: Direction


class Trial(NamedTuple):
    """The trial form's fields, and its result or error."""

    text: str
    group: str | None
    options: str = ""
    result: TrialResult | None = None
    error: str | None = None


def create_example_trial(normalizer: Normalizer) -> Trial:
    return Trial(build_example_csv(normalizer), get_first_group(normalizer))


def run_trial(
    resolved: ResolvedRef, member: str | None, form: Mapping[str, str], limits: RequestLimits
) -> Trial:
    trial = Trial(form.get("rows", ""), form.get("group", ""), form.get("options", ""))
    direction: Direction = "revert" if form.get("direction") == "revert" else "apply"
    try:
        query_values = parse_query_options(parse_option_text(trial.options), limits)
        parsed = parse_options(direction, _OPTIONS, query_values)
        read_options = {key: parsed.pop(key) for key in CSV_OPTIONS if key in parsed}
        options = TransformOptions(
            direction, member=member, na=get_read_markers(read_options), **parsed
        )
        return trial._replace(
            result=_transform_text(resolved, trial, options, read_options, limits)
        )
    except NormserveError as error:
        from normserve.data.tables.cell_hints import SELECT_HINT

        return trial._replace(error=str(error).replace(SELECT_HINT, "."))


def _transform_text(
    resolved: ResolvedRef,
    trial: Trial,
    options: TransformOptions,
    read_options: Mapping[str, object],
    limits: RequestLimits,
) -> TrialResult:
    """Transform `trial.text`: CSV, or JSON for records and other shapes."""
    normalizer = resolved.normalizer.member(options.member)
    body = trial.text.encode()
    if not body.strip():
        raise InvalidInput("Type or paste some rows first.")
    batch: DecodedBatch
    if JSON.matches_signature(body):
        find_unused = make_unused_column_finder(resolved.normalizer, options)
        batch, _ = configure_codec(JSON, read_options).read_body(body, limits, find_unused)
        names = []
        if isinstance(batch, dict):
            raise InvalidInput("Try one tensor at a time, and choose its member above.")
        if not isinstance(batch, Tensor):
            names = list(batch.rows[0])
    else:
        read_options = add_stored_markers(read_options, normalizer, options)
        codec = cast(TableCodec, CODECS["csv"]).with_options(read_options)
        tables, _ = codec.read_tables(body, limits)
        names = list(map(tables[0].get_column_label, range(len(tables[0].arrays))))
        if not any(len(table.row_numbers) for table in tables):
            raise InvalidInput(f"There are no rows under the header {format_values(names)}.")
        batch = _tables_to_batch(tables, normalizer, options)
    by = normalizer.by or ()
    has_groups = batch.groups is not None if isinstance(batch, Tensor) else set(by) & set(names)
    if trial.group and options.group is None and not has_groups:
        options = options._replace(group=trial.group)
    # Trial rows are not live inputs, so they are not sampled for drift.
    _, computed = serve_batch(resolved, batch, options, IdentityEncoding(), limits, sampler=None)
    input_tensor = computed[0].tensor
    if input_tensor.columns and not set(input_tensor.columns).isdisjoint(names):
        left_out = [name for name in names if name not in (*input_tensor.columns, *by)]
    else:
        left_out = list(input_tensor.left_out)
    parts = [item.result for item in computed]
    if not any(part.data.size for part in parts):
        raise InvalidInput("There are no rows in that.")
    return _build_trial_result(
        concatenate_tensors(parts) if parts[1:] else parts[0], left_out, options.direction
    )


def _tables_to_batch(
    tables: list[Table], normalizer: Normalizer, options: TransformOptions
) -> DecodedBatch:
    """Return `tables` as apply takes them, or as a tensor if `normalizer` cannot take a table."""
    from normserve.data.tables.table import Table

    layout = normalizer.get_image_layout(options.direction)
    input_shape, output_shape = normalizer.get_shapes(options.direction)
    is_by_name = normalizer.columns is not None and tables[0].names is not None
    if is_by_name and input_shape == output_shape and not layout and options.columns is None:
        return iter(tables)
    table = Table.concatenate(tables) if tables[1:] else tables[0]
    groups, by = table.extract_groups(normalizer.by), normalizer.by or ()
    data_indices = [
        index for index in range(len(table.arrays)) if table.get_column_label(index) not in by
    ]
    numeric_indices = [index for index in data_indices if table.is_numeric(index) is not False]
    expected_columns = (
        normalizer.input_columns if options.direction == "apply" else normalizer.output_columns
    )
    can_select = options.extra != "error" and options.columns is None
    if (
        can_select
        and expected_columns
        and table.names
        and set(expected_columns) <= set(table.names)
    ):
        selected_indices = table.find_column_indices(expected_columns)
    else:
        # Drop text columns only if the feature count then matches, so that a typo is reported.
        selected_indices = (
            numeric_indices
            if normalizer.feature_shape[-1:] == (len(numeric_indices),)
            else data_indices
        )
    left_out = tuple(
        table.get_column_label(index) for index in sorted(set(data_indices) - set(selected_indices))
    )
    tensor = replace(table.extract_numbers(selected_indices), groups=groups, left_out=left_out)
    if not layout:
        return tensor
    pixels = tensor.data[:, None, None, :] if layout == "HWC" else tensor.data[:, :, None, None]
    return replace(tensor, data=pixels, columns=None)


def _build_trial_result(result: Tensor, left_out: list[str], direction: Direction) -> TrialResult:
    data = result.data
    rows = np.atleast_2d(data)
    rows = rows.reshape(len(rows), -1)
    displayed = rows[:_MAX_DISPLAYED_ROWS, :_MAX_DISPLAYED_COLUMNS]
    is_named = result.columns and data.ndim <= 2
    names = (result.columns or ()) if is_named else tuple(map(str, range(displayed.shape[1])))
    # Convert through strings, so that float32 values show no spurious digits.
    values = displayed.astype(str) if displayed.dtype == np.float32 else displayed
    return TrialResult(
        list(names[: displayed.shape[1]]),
        values.astype(np.float64).tolist(),
        data.shape,
        len(rows),
        rows.shape[1],
        left_out,
        direction,
    )
