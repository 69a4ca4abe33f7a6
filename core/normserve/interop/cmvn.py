"""Reads the cepstral mean and variance statistics of Kaldi, WeNet, ESPnet and FunASR.

The first three store a count, sums and sums of squares, and use the same formula. FunASR's `am.mvn`
stores a shift and a rescale, as a network in Kaldi's text format.

Kaldi's matrices are parsed here because kaldiio, the standard library for them, unpickles any entry
that is marked as a pickle.
"""

import re
import struct
from contextlib import suppress
from typing import Any

import numpy as np

from normserve.data.dtypes import Floats
from normserve.data.features import describe_features
from normserve.data.parameters import parse_numbers
from normserve.data.tensor import Tensor
from normserve.errors import DecodeError, InvalidData, InvalidSpec, Truncated
from normserve.interop.base import FileContent, Format
from normserve.io.codecs import CODECS, zips
from normserve.io.codecs.json_text import decode_text
from normserve.kinds import Standardize
from normserve.limits import MemoryCategory
from normserve.origin import Origin
from normserve.spec import options
from normserve.spec.options import parse_value
from normserve.utils.messages import format_value, format_values

_VARIANCE_FLOOR = 1e-20
_READ_OPTIONS = {"with_mean": options.flag, "with_std": options.flag}
_WENET_KEYS = ("frame_num", "mean_stat", "var_stat")
_ESPNET_KEYS = ("count", "sum", "sum_square")
_NPY, _NPZ = CODECS["npy"], CODECS["npz"]

# An archive puts a key before its matrix. Unlike JSON, a matrix has no commas.
_TEXT_START = re.compile(rb"\s*([^\s\[{]+\s+)?\[\s*[-+.\deE]+\s+[-+.\d]")
_BINARY_START = re.compile(rb"(?:[!-~]+ )?\0B([DF])M \x04(.{4})\x04(.{4})", re.DOTALL)
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def _build_from_sums(
    source: str, statistics: dict[str, Any], with_mean: bool = True, with_std: bool = True
) -> Standardize:
    """Build a normalizer from `statistics`: the count, sums and sums of squares, in order."""
    count, sums, squares = (parse_value(key, parse_numbers, statistics[key]) for key in statistics)
    if count.size != 1 or not 1 <= count.item() < np.inf:
        raise InvalidData(f"The count must be 1 or more, but is {format_value(count.tolist())}.")
    if sums.shape != squares.shape or sums.ndim > 1:
        raise InvalidData(
            "The sums and the sums of squares must be lists of one length, but have the shapes "
            f"{sums.shape} and {squares.shape}."
        )
    with np.errstate(all="ignore"):
        mean = sums / count.item()
        variance = squares / count.item() - mean * mean
        invalid_mask = variance < -1e-3 * mean * mean
    floored_mask = (variance < _VARIANCE_FLOOR) & ~invalid_mask
    invalid_message = (
        "The sums cannot be true, as they give a negative variance, so the divisor is 1e-10"
    )
    masks_by_message = {
        invalid_message: invalid_mask,
        "Constant, so divided by 1e-10": floored_mask,
    }
    return Standardize(
        mean=mean,
        std=np.sqrt(np.maximum(variance, _VARIANCE_FLOOR)),
        with_mean=with_mean,
        with_std=with_std,
        feature_axis=-1 if mean.ndim else None,
        warnings=tuple(
            f"{message}: {describe_features(mask, None)}."
            for message, mask in masks_by_message.items()
            if with_std and mask.any()
        ),
        origin=Origin(source, {"count": f"{count.item():.17g}"}),
    )


def _read_wenet(content: FileContent, **flags: bool) -> Standardize:
    entries = content.require_entries("WeNet's global_cmvn")
    return _build_from_sums("wenet", _require_keys(entries, _WENET_KEYS), **flags)


def _is_espnet(content: FileContent) -> bool:
    if not _NPZ.matches_signature(content.head):
        return False
    with zips.open_zip(content.data) as archive:
        return "sum_square.npy" in archive.namelist()


def _read_espnet(content: FileContent, **flags: bool) -> Standardize:
    if not content.head.startswith(zips.MAGIC):
        return _build_from_sums("espnet", _read_matrix_sums(content), **flags)
    batch, _ = _NPZ.decode(content.data, content.limits)
    arrays = {} if isinstance(batch, Tensor) else {key: batch[key].data for key in batch}
    return _build_from_sums("espnet", _require_keys(arrays, _ESPNET_KEYS), **flags)


def is_kaldi_matrix(content: FileContent) -> bool:
    """Return whether `content` is a matrix in Kaldi's binary or text format."""
    return bool(_BINARY_START.match(content.head) or _TEXT_START.match(content.text_head))


def _read_kaldi(content: FileContent, **flags: bool) -> Standardize:
    sums = _read_matrix_sums(content)
    if "with_std" not in flags:
        raise InvalidSpec(
            "A Kaldi matrix does not specify whether the variance was scaled. Give with_std=false "
            "as in Kaldi's apply-cmvn, or with_std=true as with its --norm-vars, WeNet and ESPnet."
        )
    return _build_from_sums("kaldi", sums, **flags)


def _read_matrix_sums(content: FileContent) -> dict[str, Floats]:
    if _NPY.matches_signature(content.head):
        batch, _ = _NPY.decode(content.data, content.limits)
        matrix = parse_value("The matrix", parse_numbers, getattr(batch, "data", None))
    elif header := _BINARY_START.match(content.head):
        matrix = _parse_binary_matrix(content, header)
    else:
        matrix = _parse_text_matrix(content)
    if matrix.ndim != 2 or len(matrix) != 2 or matrix.shape[1] < 2 or matrix[1, -1] != 0:
        raise InvalidData(
            "CMVN statistics must have two rows: the sums and the count, then the sums of squares "
            f"and 0. This array of shape {matrix.shape} does not match. To fit on data, use fit."
        )
    return {"the count": matrix[0, -1], "the sums": matrix[0, :-1], "the squares": matrix[1, :-1]}


def _parse_binary_matrix(content: FileContent, header: re.Match[bytes]) -> Floats:
    dtype = np.dtype("<f8" if header[1] == b"D" else "<f4")
    rows, columns = struct.unpack("<II", header[2] + header[3])
    data, expected_bytes = memoryview(content.data)[header.end() :], rows * columns * dtype.itemsize
    if len(data) != expected_bytes or not expected_bytes:
        raise (Truncated if len(data) < expected_bytes else DecodeError)(
            f"A Kaldi matrix of {rows} x {columns} requires {expected_bytes} bytes, but "
            f"{len(data)} follow its header."
        )
    return np.frombuffer(data, dtype).astype(np.float64).reshape(rows, columns)


def _parse_text_matrix(content: FileContent) -> Floats:
    content.limits.reserve(MemoryCategory.PARSED, 40 * len(content.data), "Parsing this much text")
    _, opened, rest = decode_text(content.data).partition("[")
    body, closed, rest = rest.partition("]")
    if not (opened and closed):
        raise Truncated("A Kaldi matrix must be enclosed in [ and ], but one of them is missing.")
    if rest.strip():
        raise InvalidData(
            f"Expected one matrix, but {format_value(rest.strip())} follows it. Per-speaker "
            "statistics are not supported."
        )
    lines = map(str.split, body.splitlines())
    rows = [parse_kaldi_numbers(tokens, "A Kaldi matrix") for tokens in lines if tokens]
    with suppress(ValueError):
        return np.array(rows, np.float64)
    raise InvalidData(f"The matrix's rows have different lengths: {format_values(map(len, rows))}.")


def parse_kaldi_numbers(tokens: list[str], description: str) -> list[float]:
    """Parse `tokens` as Kaldi's numbers. `description` is the subject of the error message."""
    for token in tokens:
        if not _NUMBER.fullmatch(token):
            raise DecodeError(
                f"{description} must contain finite numbers, but has {format_value(token)}."
            )
    return list(map(float, tokens))


def _require_keys(entries: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    if missing := [key for key in keys if key not in entries]:
        raise InvalidSpec(f"The statistics lack the keys {format_values(missing)}.")
    return {key: entries[key] for key in keys}


WENET = Format(
    "wenet",
    matches_signature=lambda content: not content.foreign_entries.keys().isdisjoint(_WENET_KEYS),
    read=_read_wenet,
    read_options=_READ_OPTIONS,
)
ESPNET = Format(
    "espnet", matches_signature=_is_espnet, read=_read_espnet, read_options=_READ_OPTIONS
)
KALDI = Format(
    "kaldi",
    matches_signature=lambda content: (
        is_kaldi_matrix(content) or _NPY.matches_signature(content.head)
    ),
    read=_read_kaldi,
    read_options=_READ_OPTIONS,
)


_FUNASR_NAME = "funasr"
_FUNASR_START = re.compile(rb"\s*<(Nnet|Splice|AddShift)>")
# A component has a name, its two widths, perhaps a learning rate, and a vector.
_COMPONENT = re.compile(
    r"<(\w++)>\s++\d++\s++\d++\s*+(?:<LearnRateCoef>\s++[^\s\[]++\s*+)?\[([^\[\]<]*+)\]"
)
_FRAMING = re.compile(r"</?Nnet>|<!EndOfComponent>")
_FUNASR_WARNING = (
    "FunASR normalizes after it has stacked frames (lfr_m and lfr_n). Filter banks and stacking "
    "are the caller's job."
)


def _read_funasr(content: FileContent) -> Standardize:
    shift, rescale = _parse_funasr_vectors(content)
    if shift.shape != rescale.shape or not shift.size:
        raise InvalidData(
            f"<AddShift> and <Rescale> need a number for each feature, but have {shift.size} and "
            f"{rescale.size}."
        )
    invalid_mask = rescale <= 0
    if np.any(invalid_mask):
        raise InvalidData(
            f"<Rescale> must be positive, but is not for {describe_features(invalid_mask, None)}."
        )
    with np.errstate(all="ignore"):
        std = 1 / rescale
    return Standardize(
        mean=0 - shift, std=std, warnings=(_FUNASR_WARNING,), origin=Origin(_FUNASR_NAME)
    )


def _parse_funasr_vectors(content: FileContent) -> tuple[Floats, Floats]:
    content.limits.reserve(MemoryCategory.PARSED, 40 * len(content.data), "Parsing this much text")
    text = decode_text(content.data)
    if rest := _FRAMING.sub("", _COMPONENT.sub("", text)).strip():
        error_class = Truncated if "<Nnet>" in text and "</Nnet>" not in text else DecodeError
        raise error_class(
            f"Expected <AddShift> and <Rescale>, each with a vector, but got {format_value(rest)}."
        )
    components = [(name, vector.split()) for name, vector in _COMPONENT.findall(text)]
    # A splice of only the current frame is a no-op.
    components = [component for component in components if component != ("Splice", ["0"])]
    if (names := [name for name, _ in components]) != ["AddShift", "Rescale"]:
        raise InvalidData(
            "Only <AddShift> followed by <Rescale> is supported, but the network has "
            f"{format_values(names) or 'nothing'}."
        )
    shift, rescale = (
        np.array(parse_kaldi_numbers(tokens, f"<{name}>")) for name, tokens in components
    )
    return shift, rescale


FUNASR = Format(
    _FUNASR_NAME,
    matches_signature=lambda content: bool(_FUNASR_START.match(content.text_head)),
    read=_read_funasr,
)
