"""The implementation of the `apply` and `revert` commands."""

import gzip
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, cast

from normserve.data.adapters import resolve_context
from normserve.data.adapters.column_matching import make_unused_column_finder
from normserve.data.tensor import Batch, Tensor
from normserve.data.transform_options import APPLY, TRANSFORM_OPTIONS, Direction, TransformOptions
from normserve.errors import InvalidInput
from normserve.fitting.batches import get_read_markers, pop_read_options
from normserve.io.codecs import CODECS, JSON_LINES, get_codec_by_name, get_codec_by_suffix
from normserve.io.codecs.base import Codec
from normserve.io.codecs.images import is_image
from normserve.io.codecs.json_lines import get_reply_codec
from normserve.io.codecs.records import RecordBody
from normserve.io.codecs.table_codecs import TableCodec, write_record_table, write_results
from normserve.io.files import partitions
from normserve.io.files.discovery import find_files
from normserve.io.files.sources import DataFile
from normserve.limits import LOCAL_LIMITS
from normserve.normalizer import Normalizer
from normserve.spec.options import Spec
from normserve.utils.files import open_atomic
from normserve.utils.messages import format_value, format_values, prefix_errors
from normserve_service.api.http.queries import parse_names
from normserve_service.cli.conversion import choose_output_codec
from normserve_service.cli.display import show_progress_bar
from normserve_service.serving.transform import add_stored_markers, transform_batch


def pop_transform_options(direction: Direction, flags: Spec) -> TransformOptions:
    """Remove the transform options from `flags`, and parse them."""
    values = {name: flags.pop(name) for name in TRANSFORM_OPTIONS if name in flags}
    if "columns" in values:
        values["columns"] = parse_names([values["columns"]], LOCAL_LIMITS)
    return TransformOptions.parse(direction, values)


def transform_files(
    normalizer: Normalizer,
    options: TransformOptions,
    patterns: list[str],
    output: Path | None,
    to: str | None,
    flags: Spec,
    context: Path | None = None,
) -> None:
    """Transform the files that match `patterns`, and write to `output` or standard output."""
    if options.member is not None:
        normalizer, options = normalizer.member(options.member), options._replace(member=None)
    read_options = pop_read_options(flags)
    options = options._replace(na=get_read_markers(read_options))
    expects_images = normalizer.get_image_layout() is not None or "image_mode" in read_options
    paths = find_files(patterns, expects_images=expects_images)
    if context is not None:
        if len(paths) > 1:
            raise InvalidInput(f"--context is the window of one file, but there are {len(paths)}.")
        context_file = DataFile(context, add_stored_markers(read_options, normalizer, APPLY))
        options = _add_context_file(normalizer, options, context_file)
    destinations = _plan_output_paths(paths, patterns, output, to)
    # A progress bar would interleave with a result on standard output.
    bar = (
        show_progress_bar(options.direction.title(), paths)
        if output
        else nullcontext(lambda _: None)
    )
    with bar as advance:
        for path, destination in zip(paths, destinations, strict=True):
            file = DataFile(path, add_stored_markers(read_options, normalizer, options), advance)
            file.request_columns(normalizer.columns, normalizer.by)
            file.find_unused = make_unused_column_finder(normalizer, options)
            target = _choose_target_codec(file, destination, to)
            is_text = (target or file.codec or CODECS["npy"]).name in ("csv", "json", "jsonl")
            if destination is None and sys.stdout.isatty() and not is_text:
                raise InvalidInput("The result is not text. Give --output or --json.")
            with _open_output(destination) as sink, file.prefix_errors():
                _transform_file(normalizer, options, file, target, sink, destination)


def _choose_target_codec(file: DataFile, destination: Path | None, to: str | None) -> Codec | None:
    """Return the codec named by `to` or `destination`, or None to keep the codec of `file`."""
    if destination is None:
        return get_codec_by_name(to) if to else None
    target = choose_output_codec(destination, to)
    # Spark and pandas name JSON Lines files *.json, so keeping that suffix means no conversion.
    has_same_suffix = target is get_codec_by_suffix(file.path.name.removesuffix(".gz"))
    return None if file.codec is JSON_LINES and has_same_suffix and to is None else target


def _add_context_file(
    normalizer: Normalizer, options: TransformOptions, file: DataFile
) -> TransformOptions:
    """Return `options` with the data of `file` as the context, per member for a multi."""
    with file.prefix_errors():
        batch, _ = file.read_all()
        if isinstance(batch, RecordBody):
            return resolve_context(normalizer, batch.rows, options._replace(context=batch.rows))
        windows = file.adapt_batch(
            batch, normalizer.get_image_layout(), takes_members=normalizer.named_members is not None
        )
    if not isinstance(windows, dict):
        return options._replace(context=windows)
    by_member = {
        name: options._replace(context=window)
        for name, window in windows.items()
        if normalizer.member(name).takes_context
    }
    return options._replace(by_member=by_member)


def _transform_file(
    normalizer: Normalizer,
    options: TransformOptions,
    file: DataFile,
    target: Codec | None,
    sink: IO[bytes],
    destination: Path | None,
) -> None:
    """Transform `file` into `sink`. If `target` is None, keep the input's format."""
    source = file.codec
    is_same_format = target is None or (source is not None and target is CODECS.get(source.name))
    if isinstance(source, TableCodec):
        results = transform_batch(normalizer, file.iter_tables(), options)
        first = next(results)  # The file's dialect is detected by the first read.
        redundant = _find_redundant_columns(normalizer, file, destination)
        tables = (
            partitions.drop_table_columns(table, redundant) for table in chain([first], results)
        )
        write_results(tables, (file.codec if is_same_format else target) or source, sink)
        return
    is_streamed = source is JSON_LINES and is_same_format and options.context is None
    row_count = 0
    blocks = _read_json_lines(normalizer, file) if is_streamed else [file.read_all()]
    for content, dialect in blocks:
        if not isinstance(content, RecordBody):
            content = file.adapt_batch(
                content,
                normalizer.get_image_layout(),
                takes_members=normalizer.named_members is not None,
            )
        context = prefix_errors(f"Counting after the first {row_count} rows")
        with context if row_count else nullcontext():
            result = transform_batch(normalizer, content, options)
        if isinstance(result, RecordBody):
            redundant = _find_redundant_columns(normalizer, file, destination)
            result = partitions.drop_record_fields(result, redundant)
        if isinstance(result, RecordBody) and isinstance(target, TableCodec):
            write_record_table(result, target, sink, LOCAL_LIMITS)
        else:
            sink.writelines((dialect if is_streamed else target or dialect).write_body(result))
        if is_streamed:
            row_count += _get_shape(content)[0]


def _read_json_lines(
    normalizer: Normalizer, file: DataFile
) -> Iterator[tuple[Batch | RecordBody, Codec]]:
    """Yield JSON Lines in blocks, or all at once if a row's result depends on the other rows."""
    for block in file.read_blocks():
        if 0 in normalizer.member().get_unsplittable_axes(_get_shape(block)):
            yield file.read_all()
            return
        yield block, get_reply_codec(block)


def _get_shape(block: Batch | RecordBody) -> tuple[int, ...]:
    if isinstance(block, RecordBody):
        return len(block.rows), len(block.rows[0])
    return cast(Tensor, block).data.shape


def _find_redundant_columns(
    normalizer: Normalizer, file: DataFile, destination: Path | None
) -> list[str]:
    """Return the added partition columns whose values already appear in `destination`."""
    if destination is None or not file.added_columns:
        return []
    columns, by = normalizer.columns or (), normalizer.by or ()
    partition = partitions.parse_partition(destination, columns, by)
    redundant = [
        name for name, value in file.added_columns.items() if (name, value) in partition.items()
    ]
    if transformed := [name for name in redundant if name not in by]:
        raise InvalidInput(
            f"The partition column {format_values(transformed)} is a feature, so the path "
            f"{format_value(str(destination))} would contradict its result. Transform each "
            "file separately, with an --output outside partition directories."
        )
    return redundant


@contextmanager
def _open_output(destination: Path | None) -> Iterator[IO[bytes]]:
    with open_atomic(destination) if destination else nullcontext(sys.stdout.buffer) as sink:
        if destination is None or destination.suffix != ".gz":
            yield sink
        else:
            with gzip.GzipFile(fileobj=sink, mode="wb") as compressed:
                yield cast(IO[bytes], compressed)


def _find_common_root(paths: list[Path], patterns: list[str]) -> Path:
    """Return the common directory of `paths`, or the root of their partitioned data set."""
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    pattern_directories = {
        parent for pattern in patterns for parent in (Path(pattern).absolute() / "_").parents
    }
    while partitions.is_partition_name(root.name) and root not in pattern_directories:
        root = root.parent
    return root


def _plan_output_paths(
    paths: list[Path], patterns: list[str], output: Path | None, to: str | None
) -> list[Path | None]:
    """Return the output path for each of `paths`, or None for standard output."""
    if len(paths) == 1 and not (output and output.is_dir()):
        return [output]
    if output is None:
        raise InvalidInput(f"There are {len(paths)} files, so give a directory with --output.")
    # The outputs keep the inputs' paths relative to their common directory.
    root = _find_common_root(paths, patterns)
    destinations = []
    for path in paths:
        relative = path.absolute().relative_to(root)
        relative = relative.with_suffix("") if relative.suffix == ".gz" else relative
        # Image and workbook formats are read-only.
        input_suffix = ".csv" if relative.suffix.lower() == ".xlsx" else relative.suffix
        default_suffix = ".npy" if is_image(path) else input_suffix
        suffix = f".{to}" if to else default_suffix
        destinations.append(output / relative.with_suffix(suffix))
    if len({path.resolve() for path in (*destinations, *paths)}) < 2 * len(paths):
        raise InvalidInput(
            "A result would overwrite a data file or another result. Choose another --output."
        )
    for destination in destinations:
        destination.parent.mkdir(parents=True, exist_ok=True)
    return list(destinations)
