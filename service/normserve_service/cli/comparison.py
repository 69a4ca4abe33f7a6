"""The `drift` and `diff` commands."""

import math
from dataclasses import asdict
from typing import Annotated, Any

import typer

from normserve_service.cli.flags import AsJson, ReadSettings, SourceFormat, get_file_options
from normserve_service.cli.remote import DEFAULT_URL, Url, connect

_EXIT_STATUS = {"ok": 0, "drift": 1, "insufficient_data": 3}
_MAX_ROWS = 30

FileOrRef = Annotated[str, typer.Argument(help="A ref such as name@3, or a file.")]


def drift(
    ref: Annotated[str, typer.Argument(help="name, name@3 or name@alias.")],
    window: Annotated[
        str | None, typer.Option(help="Such as 30s or 7d.", show_default="1h")
    ] = None,
    faults_only: Annotated[
        bool, typer.Option("--faults-only", help="Exit with 0 on drift that has no fault.")
    ] = False,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Compare live inputs with the fit. Exits with 0 if ok, 1 on drift, and 3 on too few data."""
    from normserve.drift.report import METRIC_NAMES, get_severity
    from normserve_service.cli.display import escape_control_characters, print_json

    with connect(url) as client:
        report = client.drift(ref, window=window)
    if as_json:
        print_json(report)
    else:
        print(f"{report['name']}@{report['version']} over {report['window']}: {report['status']}")
        for finding in report["findings"]:
            print(escape_control_characters(finding))
        if report["as_of"]:
            print(f"The last input came at {report['as_of']}.")
        faults = list(map(_format_fault_row, report["faults"]))
        _print_truncated_table(("fault", "features", "since", "until"), faults)
        keys = ("status", "sample_size", *METRIC_NAMES)
        sorted_features = sorted(report["features"], key=get_severity, reverse=True)
        rows = [
            [_format_label(feature), *(_format_number(feature[key]) for key in keys)]
            for feature in sorted_features
        ]
        _print_truncated_table(("feature", *keys), rows)
    has_fault = any(feature["cause"] for feature in report["features"])
    is_drift_ignored = faults_only and report["status"] == "drift" and not has_fault
    raise typer.Exit(0 if is_drift_ignored else _EXIT_STATUS[report["status"]])


def _format_fault_row(fault: dict[str, Any]) -> list[str]:
    from normserve.utils.messages import format_values

    name_index_pairs = zip(fault["names"], fault["features"], strict=True)
    features = _format_label(
        fault, format_values(name or index for name, index in name_index_pairs)
    )
    return [fault["cause"], features, fault["since"], fault["until"] or "it lasts"]


def diff(
    context: typer.Context,
    before: FileOrRef,
    after: FileOrRef,
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help="Exit with 1 if they differ.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="Let results change by up to this much.")
    ] = None,
    source_format: SourceFormat = None,
    read: ReadSettings = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Compare two versions: their options, their parameters, and the effect on the results."""
    from normserve.drift.comparison import compare_normalizers
    from normserve.errors import InvalidInput
    from normserve.utils.messages import format_value
    from normserve_service.cli.display import print_json
    from normserve_service.cli.sources import load_for_comparison

    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InvalidInput(f"--tolerance must be a number of at least 0, but got {tolerance}.")
    options = get_file_options(context)
    first, second = (load_for_comparison(source, url, options) for source in (before, after))
    comparison = compare_normalizers(first, second)
    is_same = first == second
    max_effect = 0.0 if is_same else comparison.get_max_effect()
    is_within_tolerance = is_same or (tolerance is not None and max_effect <= tolerance)
    if as_json:
        tolerance_field = {} if tolerance is None else {"within_tolerance": is_within_tolerance}
        effect_field = {"largest_effect": max_effect if math.isfinite(max_effect) else None}
        print_json({"same": is_same} | tolerance_field | effect_field | asdict(comparison))
    elif is_same:
        print("They are the same.")
    elif is_within_tolerance:
        print(
            f"They are within the tolerance: results change by up to {_format_number(max_effect)}."
        )
    else:
        print("They differ." if tolerance is None else _describe_exceeded_tolerance(max_effect))
        option_rows = [
            [
                _format_label(entry, entry["option"]),
                format_value(entry["before"]),
                format_value(entry["after"]),
            ]
            for entry in comparison.options
        ]
        _print_truncated_table(("option", "before", "after"), option_rows)
        feature_rows = [
            [_format_label(entry), entry["before"], entry["after"], _format_number(entry["effect"])]
            for entry in comparison.features
        ]
        _print_truncated_table(
            ("feature", "before", "after", "results change by up to"), feature_rows
        )
        for entry in comparison.groups:
            _print_group_changes(entry)
    raise typer.Exit(int(exit_code and not is_within_tolerance))


def _describe_exceeded_tolerance(max_effect: float) -> str:
    if math.isfinite(max_effect):
        return f"They differ by more than the tolerance: results change by up to {max_effect:.3g}."
    return "They differ in a way that no tolerance covers."


def _print_group_changes(group_changes: dict[str, Any]) -> None:
    from normserve.utils.messages import format_value
    from normserve_service.cli.display import escape_control_characters

    counts = ", ".join(
        f"{group_changes[change]} {change}" for change in ("added", "removed", "changed")
    )
    print(f"\n{escape_control_characters(_format_label(group_changes, 'groups'))}: {counts}")
    rows = [
        [format_value(entry["group"]), _format_number(entry["effect"])]
        for entry in group_changes["changed_groups"]
    ]
    rows += [
        [format_value(name), change]
        for change in ("added", "removed")
        for name in group_changes[f"{change}_groups"]
    ]
    _print_truncated_table(("group", "results change by up to"), rows)


def _format_label(entry: dict[str, Any], text: str | None = None) -> str:
    label = text or entry["name"] or str(entry["index"])
    return f"{entry['member']}: {label}" if entry["member"] else label


def _format_number(value: object) -> object:
    if value is None:
        return ""
    return f"{value:.3g}" if isinstance(value, float) else value


def _print_truncated_table(header: tuple[str, ...], rows: list[list[Any]]) -> None:
    from normserve_service.cli.display import print_table

    if rows:
        print()
        print_table(header, rows[:_MAX_ROWS])
    if len(rows) > _MAX_ROWS:
        print(f"and {len(rows) - _MAX_ROWS} more; --json has them all")
