"""The commands on local files: `inspect`, `convert`, `fit`, `apply` and `revert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from normserve_service.cli.flags import (
    AsJson,
    FlooredStd,
    Mode,
    ReadSettings,
    RefUrl,
    SourceFormat,
    TargetFormat,
    WithStd,
    WithSummary,
    WriteSettings,
    create_output_option,
    get_file_options,
    get_read_options,
    get_set_flags,
    parse_format_options,
)

if TYPE_CHECKING:
    from normserve_client import Client


def inspect(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A normalizer or a tensor in any format, or a ref.")],
    url: RefUrl = None,
    as_json: AsJson = False,
    source_format: SourceFormat = None,
    floored_std: FlooredStd = None,
    mode: Mode = None,
    with_std: WithStd = None,
    read: ReadSettings = None,
) -> None:
    """Show what a file holds, or a version on a server."""
    import normserve
    from normserve.io.codecs.images import is_image, read_image
    from normserve_service.cli.conversion import (
        decompress_content,
        explain_csv_fallback_errors,
        is_tensor_file,
    )
    from normserve_service.cli.display import build_description, print_description, print_tensors
    from normserve_service.cli.sources import read_file_or_ref, reject_file_options

    path = Path(file)
    options = get_read_options(context) | context.obj

    def print_file(content: bytes) -> None:
        content = decompress_content(path, content)
        if is_image(path):
            image = read_image(path, context.obj.get("image_mode"))
            print_tensors(normserve.Tensor(image), as_json=as_json)
        elif is_tensor_file(path, content, source_format, options):
            with explain_csv_fallback_errors(path, content, source_format):
                batch = normserve.load_tensor(content, format=source_format, **options)
            print_tensors(batch, as_json=as_json)
        else:
            normalizer = normserve.loads(content, format=source_format, **options)
            print_description(build_description(normalizer), as_json=as_json)

    def print_ref(client: Client) -> None:
        reject_file_options(get_file_options(context) | context.obj)
        print_description(client.describe(file), as_json=as_json)

    read_file_or_ref(file, url, print_file, print_ref)


def convert(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(help="A normalizer or a tensor, in any format.")],
    destination: Annotated[
        Path, typer.Argument(help="The new file, or a model zip to put a normalizer into.")
    ],
    to: TargetFormat = None,
    write: WriteSettings = None,
    generation: Annotated[
        str | None, typer.Option(help="ND4J: G2 or G4, and for arrays G1.")
    ] = None,
    complex: Annotated[
        bool | None, typer.Option("--complex", help="Read a real tensor as complex.")
    ] = None,
    swapped_widths: Annotated[
        bool | None, typer.Option("--swapped-widths", help="The array is from ND4J 0.0.3.5.")
    ] = None,
    source_format: SourceFormat = None,
    floored_std: FlooredStd = None,
    mode: Mode = None,
    with_std: WithStd = None,
    read: ReadSettings = None,
) -> None:
    """Write a normalizer or a tensor in another format. Its numbers never change."""
    import normserve
    from normserve.formats import read_file
    from normserve_service.cli.conversion import (
        decompress_content,
        is_tensor_file,
        write_normalizer,
        write_tensor,
    )
    from normserve_service.cli.display import print_warnings

    content = decompress_content(source, read_file(source))
    options = get_read_options(context) | get_set_flags(context, "complex", "swapped_widths")
    options |= context.obj
    write_options = parse_format_options(write) | get_set_flags(context, "generation")
    if is_tensor_file(source, content, source_format, options):
        write_tensor(source, content, source_format, destination, to, options | write_options)
    else:
        normalizer = normserve.loads(content, format=source_format, **options)
        write_normalizer(normalizer, destination, to, write_options)
        print_warnings(normalizer.warnings)


Files = Annotated[
    list[str], typer.Argument(help="Data files, globs or directories.", show_default=False)
]
_KIND_PANEL = "The kind's options"
_KIND_HELP = (
    "standardize, minmax, maxabs, robust, quantile, power, image and others. With commas, a chain."
)


def _create_kind_option(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=_KIND_PANEL)


def fit(
    context: typer.Context,
    files: Files,
    output: Annotated[Path | None, create_output_option("Where to save the normalizer.")] = None,
    kind: Annotated[str | None, typer.Option("--kind", "-k", help=_KIND_HELP)] = None,
    spec: Annotated[str | None, typer.Option(help="The kind and its options as JSON.")] = None,
    select: Annotated[
        str | None, typer.Option(help="Fit only these columns, with commas between.")
    ] = None,
    columns: Annotated[str | None, typer.Option(help="Names for columns that have none.")] = None,
    by: Annotated[
        str | None,
        typer.Option(help="Give each group of rows its own statistics, by these columns."),
    ] = None,
    to: TargetFormat = None,
    summary: WithSummary = False,
    scheduler: Annotated[
        str | None, typer.Option(help="A Dask scheduler's address. Its workers read the files.")
    ] = None,
    as_json: AsJson = False,
    feature_axis: Annotated[
        str | None, _create_kind_option("An axis, axes with commas, or none.")
    ] = None,
    clip: Annotated[str | None, _create_kind_option("low,high")] = None,
    dtype: Annotated[str | None, _create_kind_option("Of the result of apply.")] = None,
    unseen: Annotated[
        str | None, _create_kind_option("--by: error or pooled, for a new group.")
    ] = None,
    min_count: Annotated[
        str | None, _create_kind_option("--by: a smaller group is pooled.")
    ] = None,
    range: Annotated[str | None, _create_kind_option("minmax: low,high")] = None,
    quantiles: Annotated[
        str | None, _create_kind_option("minmax, robust, per_sample: low,high")
    ] = None,
    ddof: Annotated[str | None, _create_kind_option("standardize: 1 for the sample std.")] = None,
    strategy: Annotated[str | None, _create_kind_option("fill: mean or median.")] = None,
    rescale: Annotated[str | None, _create_kind_option("image: a factor, such as 1/255.")] = None,
    layout: Annotated[str | None, _create_kind_option("image: HWC or CHW.")] = None,
    out_layout: Annotated[str | None, _create_kind_option("image: HWC or CHW.")] = None,
    distribution: Annotated[str | None, _create_kind_option("quantile: uniform or normal.")] = None,
    method: Annotated[str | None, _create_kind_option("power: yeo-johnson or box-cox.")] = None,
    norm: Annotated[str | None, _create_kind_option("unit: l1, l2 or max.")] = None,
    over: Annotated[
        str | None, _create_kind_option("unit and per_sample: a sample's axes.")
    ] = None,
    center: Annotated[
        str | None, _create_kind_option("per_sample: mean, median, min, last or none.")
    ] = None,
    scale: Annotated[
        str | None, _create_kind_option("per_sample: std, mean_abs, mad or range.")
    ] = None,
    settings: Annotated[
        list[str] | None, _create_kind_option("Any other, as key=value.", "--set")
    ] = None,
) -> None:
    """Fit a normalizer on files of any size, and show it."""
    from normserve_service.cli.conversion import write_normalizer
    from normserve_service.cli.display import build_description, print_description
    from normserve_service.cli.fitting import build_spec, fit_files

    declared_flags: list[Any] = context.command.params
    kind_flags = [flag.name for flag in declared_flags if flag.rich_help_panel == _KIND_PANEL]
    flag_values = get_set_flags(context, "kind", "select", "columns", "by", *kind_flags)
    flag_values.pop("settings", None)
    fit_spec = build_spec(spec, flag_values, settings or [])
    normalizer = fit_files(files, fit_spec, context.obj, scheduler, output)
    if output is not None:
        options = {"summary": True} if summary else {}
        write_normalizer(normalizer, output, to, options, default="native")
    print_description(build_description(normalizer), as_json=as_json)


def transform(
    context: typer.Context,
    normalizer: Annotated[str, typer.Argument(help="A file in any format, or a ref such as a@3.")],
    files: Files,
    output: Annotated[
        str | None,
        create_output_option("A file, or a directory for several. Default: standard output."),
    ] = None,
    to: TargetFormat = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write the result as JSON.")] = False,
    context_file: Annotated[
        Path | None,
        typer.Option("--context", help="To revert a per_sample: the file that was applied."),
    ] = None,
    url: RefUrl = None,
    source_format: SourceFormat = None,
    floored_std: FlooredStd = None,
    mode: Mode = None,
    with_std: WithStd = None,
    read: ReadSettings = None,
) -> None:
    from normserve_service.cli.sources import load_normalizer
    from normserve_service.cli.transforming import pop_transform_options, transform_files

    loaded = load_normalizer(normalizer, url, get_file_options(context))
    destination = None if output is None else Path(output)
    if output is not None and output.endswith("/"):
        Path(output).mkdir(parents=True, exist_ok=True)
    is_apply = context.info_name == "apply"
    options = pop_transform_options("apply" if is_apply else "revert", context.obj)
    to = "json" if as_json else to
    transform_files(loaded, options, files, destination, to, context.obj, context_file)
