"""MindSpore's Normalize and NormalizePad: bare parameters, operations and serialized pipelines.

An import folds a column's steps into one `image` normalizer. An export writes the operation as
MindSpore 2.10 loads it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from normserve.data.dtypes import FLOAT32, Floats
from normserve.data.features import describe_features
from normserve.data.parameters import parse_numbers
from normserve.errors import InvalidSpec, LimitExceeded, NotExportable
from normserve.interop.base import FileContent, Format, get_exportable_affine
from normserve.io.codecs.json_text import write_json
from normserve.kinds import Image
from normserve.normalizer import Normalizer
from normserve.origin import Origin
from normserve.spec import options
from normserve.spec.columns import parse_columns
from normserve.spec.options import OneOf, parse_value
from normserve.utils.messages import format_value, format_values, prefix_errors

_MAX_STEPS = 1000


class Step(NamedTuple):
    name: str
    parameters: dict[str, Any]
    # Whether its name does not determine its behaviour: it is Python code, or spans several
    # columns.
    is_opaque: bool = False
    # Whether its map has no input_columns. It then reads the first column, which the file never
    # names.
    has_implicit_column: bool = False

    @staticmethod
    def from_operation(operation: object) -> Step:
        if isinstance(operation, dict):
            name = operation.get("tensor_op_name")
            parameters = operation.get("tensor_op_params") or {}
            if isinstance(name, str) and isinstance(parameters, dict):
                return Step(name, parameters, "python_module" in operation)
        raise InvalidSpec(
            f"Expected an operation with a tensor_op_name, but got {format_value(operation)}."
        )


def iter_column_steps(node: object, first_column: str) -> Iterator[tuple[str, list[Step]]]:
    """Yield each column's final name and its steps, for each source of the pipeline `node`.

    `first_column` is the assumed name of the dataset's first column.
    """
    for columns in _collect_branches(node, first_column):
        yield from columns.items()


def _collect_branches(node: object, first_column: str) -> list[dict[str, list[Step]]]:
    # The root is the last stage, and the sources are the leaves.
    if not isinstance(node, dict) or not isinstance(node.get("op_type"), str):
        raise InvalidSpec(
            f"Expected a pipeline stage with an op_type, but got {format_value(node)}."
        )
    children = _get_list(node, "children")
    branches = [
        branch for child in children for branch in _collect_branches(child, first_column)
    ] or [{}]
    inputs = _get_column_names(node, "input_columns")
    outputs = _get_column_names(node, "output_columns")
    steps = [Step.from_operation(operation) for operation in _get_list(node, "operations")]
    if node["op_type"] in ("Map", "Rename"):
        is_single_column = len(inputs) < 2 and len(outputs) < 2
        steps = [
            step._replace(
                is_opaque=step.is_opaque or not is_single_column, has_implicit_column=not inputs
            )
            for step in steps
        ]
        for columns in branches:
            _append_steps(
                columns, inputs or [first_column], outputs or inputs or [first_column], steps
            )
    return branches


def _append_steps(
    columns: dict[str, list[Step]], inputs: list[str], outputs: list[str], steps: list[Step]
) -> None:
    earlier = [columns.pop(name, []) for name in inputs]
    if len(outputs) != len(inputs):  # Any output may then depend on any input.
        earlier = [[step for before in earlier for step in before]] * len(outputs)
    if sum(map(len, earlier)) + len(outputs) * len(steps) > _MAX_STEPS:
        raise LimitExceeded(f"The pipeline has more than {_MAX_STEPS} steps.")
    columns.update((name, before + steps) for name, before in zip(outputs, earlier, strict=True))


def _get_list(node: dict[str, object], key: str) -> list[Any]:
    value = node.get(key) or []
    if not isinstance(value, list):
        raise InvalidSpec(f"A stage's {key} must be a list, but got {format_value(value)}.")
    return value


def _get_column_names(node: dict[str, object], key: str) -> list[str]:
    return list(parse_columns(_get_list(node, key)))


NORMALIZING_STEPS = ("Normalize", "NormalizePad")
_ARITHMETIC_STEPS = (*NORMALIZING_STEPS, "Rescale", "ToTensor")
_FOLDABLE_STEPS = (*_ARITHMETIC_STEPS, "HwcToChw")
_FLOAT_DTYPE = OneOf("float32", "float16")

PAD_WARNING = (
    "NormalizePad on HWC: the zero goes after each pixel here, as MindSpore documents. MindSpore "
    "2.x puts all zeros at the end and so scrambles the pixels; a model trained on that saw "
    "other input."
)


def has_arithmetic(steps: list[Step], names: tuple[str, ...] = _ARITHMETIC_STEPS) -> bool:
    return any(name in names for step in steps for name in _list_step_names(step))


def fold_steps(steps: list[Step]) -> Image:
    """Fold `steps` into a normalizer.

    Unfoldable steps may precede or follow, but not interleave.
    """
    indices = [index for index, step in enumerate(steps) if has_arithmetic([step], _FOLDABLE_STEPS)]
    first, last = indices[0], indices[-1] + 1
    for step in steps[last:]:
        if step.name != "TypeCast" or step.parameters.get("data_type") not in _FLOAT_DTYPE.choices:
            break
        last += 1
    accumulator = _StepAccumulator()
    for step in steps[first:last]:
        with prefix_errors(f"In the step {format_value(step.name)}"), np.errstate(all="ignore"):
            accumulator.add_step(step)
    warnings = [
        f"These steps come {position} and are the caller's job: "
        f"{format_values((step.name for step in unfolded_steps), 64)}."
        for position, unfolded_steps in (("first", steps[:first]), ("afterwards", steps[last:]))
        if unfolded_steps
    ]
    layout = accumulator.layout or "HWC"
    return Image(
        mean=accumulator.mean,
        std=accumulator.std,
        rescale=accumulator.rescale,
        layout=layout,
        out_layout=accumulator.out_layout or layout,
        pad=accumulator.pad,
        dtype=accumulator.dtype,
        warnings=(*warnings, *accumulator.warnings),
    )


def _list_step_names(step: Step) -> list[str]:
    """Return the names of `step` and of the steps nested in it, as in RandomApply."""
    inner = step.parameters.get("transforms")
    nested = map(Step.from_operation, inner) if isinstance(inner, list) else ()
    return [step.name, *(name for nested_step in nested for name in _list_step_names(nested_step))]


class _StepAccumulator:
    """Accumulates steps as `(x * rescale - mean) / std`, with the input and output layouts."""

    def __init__(self) -> None:
        self.rescale = 1.0
        self.mean: Floats = np.zeros(1)
        self.std: Floats = np.ones(1)
        self.layout: str | None = None
        self.out_layout: str | None = None
        self.pad = False
        self.dtype: str | None = None
        self.warnings: list[str] = []

    def add_step(self, step: Step) -> None:
        name, parameters = step.name, step.parameters
        if step.is_opaque or name not in (*_FOLDABLE_STEPS, "TypeCast"):
            raise InvalidSpec(
                "The step cannot be folded into a normalizer. Move it before or after the "
                "normalizing steps."
            )
        if name in _ARITHMETIC_STEPS and (self.pad or self.dtype):
            raise InvalidSpec(
                "The step cannot be folded, because padding or a cast to float16 precedes it."
            )
        if name == "Rescale":
            factor = _parse_float32("rescale", options.parse_positive_number, parameters)
            self._add_rescale(
                float(factor), float(_parse_float32("shift", options.number, parameters))
            )
        elif name == "TypeCast":
            self._add_cast(parse_value("data_type", _FLOAT_DTYPE, parameters.get("data_type")))
        elif name in NORMALIZING_STEPS:
            self._add_normalize(name, parameters)
        else:
            self._require_layout("HWC")
            self.out_layout = "CHW"
        if name == "ToTensor":
            parse_value("output_type", OneOf("float32"), parameters.get("output_type", "float32"))
            self._add_rescale(float(np.float32(1 / 255)), 0.0)

    def _add_rescale(self, factor: float, shift: float) -> None:
        self.rescale *= factor
        self.mean = self.mean * factor - shift * self.std

    def _add_cast(self, dtype: str) -> None:
        if self.dtype and dtype != self.dtype:
            raise InvalidSpec("The step cannot be folded, because a cast to float16 precedes it.")
        self.dtype = dtype if dtype == "float16" else None

    def _add_normalize(self, name: str, parameters: dict[str, object]) -> None:
        # Before is_hwc existed, the kernels accepted only HWC.
        is_hwc = parse_value("is_hwc", options.flag, parameters.get("is_hwc", True))
        layout = "HWC" if is_hwc else "CHW"
        self._require_layout(layout)
        mean, std = (_parse_float32(key, parse_numbers, parameters) for key in ("mean", "std"))
        step_image = Image(mean=mean, std=std)
        if len({self.mean.size, step_image.mean.size} - {1}) > 1:
            raise InvalidSpec(
                f"The step has {step_image.mean.size} channels, but an earlier step has "
                f"{self.mean.size}."
            )
        self.mean, self.std = self.mean + step_image.mean * self.std, self.std * step_image.std
        if name == "NormalizePad":
            self.pad = True
            self._add_cast(parse_value("dtype", _FLOAT_DTYPE, parameters.get("dtype", "float32")))
            if layout == "HWC":
                self.warnings.append(PAD_WARNING)

    def _require_layout(self, layout: str) -> None:
        if self.out_layout not in (None, layout):
            raise InvalidSpec(
                f"The step expects {layout}, but the preceding steps produce {self.out_layout}."
            )
        self.layout, self.out_layout = self.layout or layout, layout


def _parse_float32(name: str, parse: options.Parser, parameters: dict[str, object]) -> Floats:
    """Parse `parameters[name]`, and round it to float32, in which MindSpore stores it."""
    value = parse_value(name, parse, parameters.get(name))
    return np.asarray(value).astype(np.float32).astype(np.float64)


NAME = "mindspore"
_BARE_KEYS = {"mean", "std", "is_hwc", "device_target", "dtype"}
_BARE_WARNING = (
    "A map of mean and std without a kind was read as MindSpore's, for HWC images. "
    'For a table, add "kind": "standardize".'
)


def _matches_signature(content: FileContent) -> bool:
    entries = content.entries
    if content.is_document and isinstance(content.document, list) and content.document:
        return isinstance(content.document[0], dict) and "tensor_op_name" in content.document[0]
    is_bare = {"mean", "std"} <= entries.keys() <= _BARE_KEYS
    return is_bare or not entries.keys().isdisjoint(("tensor_op_name", "op_type", "tree"))


def _read_mindspore(content: FileContent, column: str | None = None) -> Normalizer:
    document, entries = content.document, content.entries
    warnings: tuple[str, ...] = ()
    if "op_type" in entries or "tree" in entries:
        form = "pipeline"
        candidates = list(iter_column_steps(entries.get("tree", entries), column or "image"))
    elif "kind" in entries:
        raise InvalidSpec("The file is a normserve spec, not a MindSpore file. Omit format.")
    elif "mean" in entries:
        step = Step("NormalizePad" if "dtype" in entries else "Normalize", entries)
        form, candidates = "parameters", [("", [step])]
        warnings = () if "is_hwc" in entries else (_BARE_WARNING,)
    else:
        operations = document if isinstance(document, list) else [document]
        form, candidates = "operations", [("", list(map(Step.from_operation, operations)))]
    image = _select_and_fold(candidates, column)
    origin = Origin(NAME, {"form": form})
    return replace(image, warnings=(*image.warnings, *warnings), origin=origin)


def _select_and_fold(candidates: list[tuple[str, list[Step]]], column: str | None) -> Image:
    matching = [(name, steps) for name, steps in candidates if column in (None, name)]
    # Without a Normalize, a Rescale or ToTensor alone is the normalizer.
    normalizing = {name for name, steps in matching if has_arithmetic(steps, NORMALIZING_STEPS)}
    # Include every branch that feeds the column.
    selected = [(name, steps) for name, steps in matching if has_arithmetic(steps)]
    selected = [(name, steps) for name, steps in selected if name in normalizing or not normalizing]
    all_steps = [step for _, steps in candidates for step in steps]
    if not selected:
        column_suffix = "" if column is None else f" on the column {format_value(column)}"
        step_names = format_values(step.name for step in all_steps) or "none"
        raise InvalidSpec(
            f"There is no Normalize, NormalizePad, Rescale or ToTensor{column_suffix}. The steps "
            f"are: {step_names}."
        )
    arithmetic_columns = [name for name, steps in candidates if has_arithmetic(steps)]
    has_implicit_column = any(
        step.has_implicit_column and has_arithmetic([step]) for step in all_steps
    )
    if column is None and has_implicit_column and len(set(arithmetic_columns)) > 1:
        raise InvalidSpec(
            "A map has no input_columns, so the order of the steps on "
            f"{format_values(arithmetic_columns)} is ambiguous. Name the image column with column= "
            "if it is the first, or give each map its input_columns."
        )
    images = [fold_steps(steps) for _, steps in selected]
    if len(set(images)) > 1:
        raise InvalidSpec(
            f"The pipeline normalizes in {len(set(images))} ways, on the columns "
            f"{format_values(name for name, _ in selected)}. "
            + ("Pick one with column=." if len(dict(selected)) > 1 else "Import a single branch.")
        )
    return images[0]


def _write_mindspore(normalizer: Normalizer) -> bytes:
    if not isinstance(normalizer, Image):
        raise NotExportable(
            f"MindSpore's Normalize is for images, but this is a {normalizer.kind}. Fit with "
            "kind=image."
        )
    dtypes = ("float32", "float16") if normalizer.pad else ("float32",)
    form = get_exportable_affine(normalizer, "MindSpore", dtypes)
    if normalizer.reverse_channels or normalizer.layout != normalizer.out_layout:
        raise NotExportable(
            "MindSpore's Normalize neither flips channels nor changes the layout. Export it "
            "without reverse_channels and out_layout, and add those as steps of their own."
        )
    # A normalizer that was imported from MindSpore may be exported, since it had the same bug
    # there.
    if normalizer.pad and normalizer.layout == "HWC" and PAD_WARNING not in normalizer.warnings:
        raise NotExportable(
            "MindSpore 2.x scrambles the pixels when it pads HWC. Export it as CHW, or without pad."
        )
    with np.errstate(over="ignore"):
        mean, std = form.table[:2].astype(FLOAT32)
    for constraint, valid_mask in (
        ("a mean from 0 to 255", (mean >= 0) & (mean <= 255)),
        ("a std above 0 and up to 255", (std > 0) & (std <= 255)),
    ):
        if not valid_mask.all():
            raise NotExportable(
                f"MindSpore requires {constraint}, in the input's units, which "
                f"{describe_features(~valid_mask, normalizer.columns)} violates."
            )
    if form.work_dtype(FLOAT32, FLOAT32) != FLOAT32:
        raise NotExportable(
            "MindSpore computes in float32, which is not precise enough for this ratio of mean to "
            "std."
        )
    parameters = {"mean": mean.tolist(), "std": std.tolist(), "is_hwc": normalizer.layout == "HWC"}
    if normalizer.pad:
        name, extra_parameters = "NormalizePad", {"dtype": normalizer.dtype or "float32"}
    else:
        name, extra_parameters = "Normalize", {"device_target": "CPU"}
    return write_json({"tensor_op_name": name, "tensor_op_params": parameters | extra_parameters})


MINDSPORE = Format(
    NAME,
    matches_signature=_matches_signature,
    read=_read_mindspore,
    read_options={"column": options.parse_text},
    write=_write_mindspore,
    media_type="application/json",
    suffix=".json",
)
