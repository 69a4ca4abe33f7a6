"""Example inputs and code snippets for a normalizer."""

import csv
import io
import json
import math
import shlex
from functools import partial

import numpy as np

from normserve.data.tables.number_format import escape_formula
from normserve.drift.baseline import build_baseline, is_watchable
from normserve.normalizer import Normalizer
from normserve_service.ui.rendering import add_query, count_significant_digits
from normserve_service.ui.views.group_lookup import get_first_group

_MAX_EXAMPLE_FEATURES = 64


def build_example_row(normalizer: Normalizer) -> list[float] | None:
    """Return a typical input row or pixel, or None if it would be too long for the form."""
    if normalizer.groups:
        normalizer = normalizer.group(normalizer.groups[0])
    shape = normalizer.feature_shape
    if not shape:
        return [1.0, 2.0, 3.0]
    if len(shape) > 1 or shape[0] > _MAX_EXAMPLE_FEATURES or not is_watchable(normalizer):
        return None
    fitted = build_baseline(normalizer, "")
    centers = np.where(
        np.isnan(fitted.mean), fitted.low / 2 + fitted.high / 2, fitted.mean
    ).tolist()
    spans = (fitted.high / 2 - fitted.low / 2).tolist()
    values = np.array(list(map(_round_to_span, centers, spans, strict=True)))
    if (input_indices := normalizer.input_indices) is not None:
        row = np.full(
            math.prod(n for n in normalizer.get_shapes()[0] if isinstance(n, int)), np.nan
        )
        row[input_indices] = values
        values = row
    return list(np.nan_to_num(values, nan=1.0).tolist())


def _round_to_span(value: float, span: float) -> float:
    return float(f"{value:.{count_significant_digits(value, span)}g}")


def build_example_csv(normalizer: Normalizer) -> str:
    """Return the example row as CSV, with a header if `normalizer` has column names."""
    row = build_example_row(normalizer)
    text = io.StringIO()
    if row:
        names = () if normalizer.get_image_layout() else normalizer.input_columns or ()
        header_rows = [list(map(escape_formula, names))] if names else []
        csv.writer(text, lineterminator="\n").writerows(
            [*header_rows, [repr(value).removesuffix(".0") for value in row]]
        )
    return text.getvalue()


def build_snippets(
    normalizer: Normalizer, url: str, ref: str, member: str | None, has_keys: bool
) -> dict[str, str]:
    """Return code snippets that apply `ref` on the server at `url`, keyed by title."""
    row = build_example_row(normalizer)
    shape, _ = normalizer.get_shapes()
    lengths = [axis if isinstance(axis, int) else 1 for axis in shape]
    if (row and len(row) == np.prod(lengths)) or not normalizer.feature_shape:
        sample = np.reshape(row or [], lengths if normalizer.feature_shape else (1, -1))
        rows = json.dumps(sample.tolist())
    else:
        rows = "numpy.load('input.npy')"
    is_table = len(shape) == 2 and normalizer.get_shapes()[1] == shape and normalizer.feature_shape
    suffix = "csv" if is_table else "npy"
    group = get_first_group(normalizer)
    build_url = partial(add_query, f"{url}/v1/normalizers/{ref}/apply", member=member)
    auth_flag = ' \\\n  -H "Authorization: Bearer $NORMSERVE_KEY"' if has_keys else ""
    extra_arguments = f", member={member!r}" if member else ""
    extra_arguments += f", group={group!r}" if group else ""
    imports = "import os\n" if has_keys else ""
    if rows.startswith("numpy"):
        imports += "import numpy\n"
    client = f"Client({url!r}, key=os.environ['NORMSERVE_KEY'])" if has_keys else f"Client({url!r})"
    # A table has the group of each row in its `by` columns.
    file_url = build_url(group=None if is_table and normalizer.by else group)
    curl = f"curl {shlex.quote(build_url(group=group))}{auth_flag} \\\n  -d {shlex.quote(rows)}"
    return ({} if rows.startswith("numpy") else {"curl": curl}) | {
        "curl, with a file": (
            f"curl --fail-with-body {shlex.quote(file_url)}{auth_flag} \\\n"
            f"  --data-binary @input.{suffix} -o output.{suffix}"
        ),
        "Python": (
            f"{imports}from normserve_client import Client\n\n"
            f"client = {client}\n"
            f"x = {rows}\n"
            f"y = client.apply({ref!r}, x{extra_arguments})\n"
            f"local = client.load({ref!r})  # the same numbers, in this process"
        ),
    }
