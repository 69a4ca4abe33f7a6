"""A title, a line of means and a line of deviations."""

import numpy as np

from normserve.errors import DecodeError
from normserve.interop.base import Format, get_exportable_affine
from normserve.kinds import Standardize
from normserve.spec import options


def read(content):
    try:
        mean, std = np.loadtxt(bytes(content.data).splitlines(), ndmin=2)
    except ValueError as error:
        raise DecodeError(f"Expected two lines of numbers: {error}") from error
    return Standardize(mean=mean, std=std)


def write(normalizer, title=""):
    center, scale, gain, shift = get_exportable_affine(normalizer, "two_lines").table
    rows = (center - shift * scale / gain, scale / gain)
    return "\n".join([f"#two {title}", *(" ".join(map(str, row)) for row in rows)]).encode()


TWO_LINES = Format(
    "two_lines",
    matches_signature=lambda content: content.head.startswith(b"#two"),
    read=read,
    write=write,
    write_options={"title": options.parse_text},
    suffix=".two",
)
