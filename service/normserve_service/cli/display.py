"""Terminal output: descriptions, tables, warnings and the progress bar.

User-supplied text is never interpreted as markup or control codes.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from normserve.data.dtypes import get_dtype_name
from normserve.data.python_values import to_nested
from normserve.data.tensor import Batch, Tensor
from normserve.io.files.sources import Progress
from normserve.kinds.description import describe_normalizer
from normserve.kinds.multi import get_member_specs
from normserve.kinds.registry import from_spec, load_kinds
from normserve.normalizer import Normalizer
from normserve.spec.grouping import GROUPING_OPTIONS, get_pooled_spec
from normserve.spec.options import Spec
from normserve_service.cli.messages import rewrite_options_as_flags

_MAX_ROWS = 50
_PIPE_WIDTH = 10_000


def build_description(normalizer: Normalizer) -> dict[str, Any]:
    """Describe `normalizer`, with the same keys as a server's description."""
    return {
        "kind": normalizer.kind,
        "digest": normalizer.digest,
        **describe_normalizer(normalizer),
        "warnings": list(normalizer.warnings),
    }


def print_description(description: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        return print_json(description)
    spec, stats = description["spec"], description["stats"]
    properties = _omit_keys(description, "spec", "stats", "warnings")
    if "labels" in properties:
        properties["labels"] = format_labels(properties["labels"])
    _print_properties(properties)
    members = get_member_specs(spec)
    for name, member in members.items():
        print()
        _print_spec({"member": name, "kind": member["kind"]}, member, (stats or {}).get(name))
    if not members:
        _print_spec({}, spec, stats)
    print_warnings(description["warnings"])


def print_tensors(batch: Batch, *, as_json: bool) -> None:
    def describe_tensor(tensor: Tensor) -> dict[str, Any]:
        data = tensor.data
        return {
            "dtype": get_dtype_name(data.dtype),
            "shape": list(data.shape),
            "columns": tensor.columns,
            "left_out": list(tensor.left_out),
            "masked": tensor.mask is not None,
            "first": to_nested(data.ravel()[:8]),
        }

    if isinstance(batch, Tensor):
        properties = describe_tensor(batch)
    else:
        properties = {"tensors": {name: describe_tensor(tensor) for name, tensor in batch.items()}}
    if as_json:
        print_json(properties)
    else:
        _print_properties(properties)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: bool = False
) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if numeric and index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_format_cell(value)) for value in row))
    # Do not wrap lines when stdout is a pipe.
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(table)


def format_labels(labels: dict[str, str]) -> list[str]:
    """Return `labels` in the key:value syntax of `--label`."""
    return [f"{key}:{value}" for key, value in labels.items()]


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(
            f"warning: {escape_control_characters(rewrite_options_as_flags(warning))}",
            file=sys.stderr,
        )


def _print_spec(properties: dict[str, object], spec: Spec, stats: dict[str, object] | None) -> None:
    if "unseen" in spec and (count := spec.get("group_count") or len(spec.get("groups", ()))):
        properties = (
            properties | {"groups": count} | {key: spec.get(key) for key in GROUPING_OPTIONS}
        )
        if (pooled := get_pooled_spec(spec)) is None:
            return _print_properties(properties)
        return _print_spec(properties | {"shown below": "all groups together"}, pooled, stats)
    kind = load_kinds().get(spec["kind"])
    fields = kind.get_spec_fields() if kind else {}
    parameters = {
        key: np.array(spec[key])
        for key in fields
        if key in spec and fields[key].metadata["parameter"]
    }
    options = _omit_keys(spec, *parameters)
    if kind and kind.has_steps:
        recipe = from_spec(_omit_keys(spec, "name"))
        options = recipe.get_option_values()
        steps = recipe.get_feature_steps()
        shape = recipe.feature_shape
        parameters = {
            key: value.reshape(shape) for key, value in recipe.get_parameter_table().items()
        }
        step_labels = [" > ".join(feature_steps) for feature_steps in steps or ()]
        parameters = {"steps": np.reshape(step_labels, shape)} | parameters
    _print_properties(properties | _omit_keys(options, "kind", "name", "columns"))
    statistics = {
        f"data {key}" if key in parameters else key: np.array(value)
        for key, value in (stats or {}).items()
    }
    columns = {key: np.atleast_1d(array) for key, array in (parameters | statistics).items()}
    if not columns:
        return
    shape = min((array.shape for array in columns.values()), key=len)
    columns = {key: array for key, array in columns.items() if array.shape == shape}
    names = spec.get("columns")

    def build_row(index: tuple[int, ...]) -> list[Any]:
        label_parts = [*map(str, index[:-1]), names[index[-1]] if names else str(index[-1])]
        # In a recipe, a feature has NaN for the parameters of other branches.
        cells = (array.item(index) for array in columns.values())
        return [", ".join(label_parts), *(cell if cell == cell else "" for cell in cells)]

    print()
    rows = map(build_row, islice(np.ndindex(*shape), _MAX_ROWS))
    print_table(["feature", *columns], rows, numeric=True)
    if (hidden_count := int(np.prod(shape)) - _MAX_ROWS) > 0:
        print(f"and {hidden_count} more; --json has them all")


def _omit_keys(entries: dict[str, object], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in keys}


def _print_properties(properties: dict[str, object]) -> None:
    for key, value in properties.items():
        if value not in (None, [], {}) or key == "feature_axis":
            print(f"{key + ':':<17} {_format_cell(value)}")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, dict):
        return ", ".join(
            f"{escape_control_characters(key)}={_format_cell(item)}" for key, item in value.items()
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_cell, value))}]"
    return escape_control_characters(value) if isinstance(value, str) else json.dumps(value)


def escape_control_characters(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@contextmanager
def show_progress_bar(title: str, paths: list[Path]) -> Iterator[Progress]:
    """Show a progress bar if stderr is a terminal, and yield a callback that takes bytes read."""
    from rich import progress

    with progress.Progress(
        *progress.Progress.get_default_columns(),
        progress.DownloadColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(title, total=sum(path.stat().st_size for path in paths))
        yield lambda nbytes: bar.advance(task, nbytes)
