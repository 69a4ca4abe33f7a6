"""The implementation of the `fit` command."""

from collections.abc import Mapping
from pathlib import Path

import normserve
from normserve.data.markers import add_markers
from normserve.errors import InvalidInput, InvalidSpec, Unavailable
from normserve.fitting.batches import (
    BatchStream,
    find_fit_files,
    get_read_markers,
    pop_read_options,
)
from normserve.fitting.fitter import Fitter, summarize_batches
from normserve.io.codecs.json_text import read_json
from normserve.limits import LOCAL_LIMITS
from normserve.normalizer import Normalizer
from normserve.spec.options import Spec
from normserve.utils.imports import guard_optional_import
from normserve.utils.messages import format_value
from normserve_service.api.http.queries import parse_query_options
from normserve_service.cli.display import show_progress_bar


def build_spec(spec_json: str | None, flag_values: Mapping[str, str], settings: list[str]) -> Spec:
    """Merge `spec_json` (--spec) with `flag_values` and `settings` (--set).

    The values of flags and settings are parsed like query parameters.
    """
    spec = read_json((spec_json or "{}").encode(), LOCAL_LIMITS)
    if not isinstance(spec, dict) or not all("=" in setting for setting in settings):
        raise InvalidSpec("--spec takes a JSON object, and --set takes key=value.")
    for key, text in (*flag_values.items(), *(setting.split("=", 1) for setting in settings)):
        spec |= parse_query_options({key: [text]}, LOCAL_LIMITS)
    return spec


def fit_files(
    patterns: list[str], spec: Spec, options: Spec, scheduler: str | None, output: Path | None
) -> Normalizer:
    read_options = pop_read_options(options)
    spec = add_markers(spec, get_read_markers(read_options))
    Fitter(spec)
    paths = find_fit_files(patterns, spec, read_options)
    if output is not None and output.resolve() in map(Path.resolve, paths):
        raise InvalidInput(
            f"{output} is an input of this fit, and is not overwritten. Choose another --output."
        )
    if scheduler is None:
        with show_progress_bar("Fitting", paths) as advance:
            batches = BatchStream(paths, None, spec, read_options, advance)
            return normserve.from_summary(summarize_batches(batches, spec))
    with guard_optional_import("distributed", "--scheduler"):
        from distributed import Client

        from normserve.fitting.cluster import summarize_parts
    try:
        client = Client(scheduler, timeout=10)
    except (OSError, ValueError) as error:
        raise Unavailable(
            f"There is no Dask scheduler at {format_value(scheduler)}: {error}"
        ) from error
    with client:
        parts = ((path.absolute(), None) for path in paths)
        return normserve.from_summary(summarize_parts(parts, spec, read_options))
