"""Structure-aware mutators, because a byte mutation would usually break the syntax."""

import json
import math
import zipfile
from contextlib import suppress
from copy import deepcopy
from io import BytesIO

import msgpack
import numpy as np

from tests.fuzz.base import CHECKSUMMED_HEADERS, build_zip, update_checksum

NUMBERS = [0, 1, -1, 2, 0.5, -0.0, 5e-324, 1e-300, 1e39, 1e150, 1e308, -1e308, 2**31, 2**63]
NUMBERS += [math.inf, -math.inf, math.nan]
EDGE_VALUES = [*NUMBERS, 10**400, None, True, False, "", "a", "7", "\0", "é/ ,", [], {}, [[]]]


def mutate_value(data, random):
    """Return `data` with one value changed, or None if no mutator applies."""
    for mutate in (
        _mutate_blob,
        _mutate_zip,
        _mutate_safetensors,
        _mutate_json,
        _mutate_msgpack,
        _mutate_after_first_line,
        _mutate_json_line,
        _mutate_binary,
    ):
        # Each mutator raises a different exception on data in another format.
        with suppress(Exception):
            return mutate(data, random)
    return None


def _mutate_json(data, random):
    return json.dumps(_mutate_document(json.loads(data), random)).encode()


def _mutate_json_line(data, random):
    lines = data.split(b"\n")
    line_index = random.choice(
        [index for index, line in enumerate(lines) if line.startswith((b"{", b"["))]
    )
    lines[line_index] = _mutate_json(lines[line_index], random)
    return b"\n".join(lines)


def _mutate_after_first_line(data, random):
    line, rest = data.split(b"\n", 1)
    assert line.isascii()
    assert random.random() < 0.8, "The rest of the time is for the line itself."
    return line + b"\n" + mutate_value(rest, random)


def _mutate_msgpack(data, random):
    return msgpack.packb(_mutate_document(msgpack.unpackb(data), random))


def _mutate_blob(data, random):
    [start] = [len(header) + 4 for header in CHECKSUMMED_HEADERS if data.startswith(header)]
    document = _mutate_document(msgpack.unpackb(data[start:-32]), random)
    return update_checksum(data[:start] + msgpack.packb(document) + data[-32:])


def _mutate_zip(data, random):
    with zipfile.ZipFile(BytesIO(data)) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    name = random.choice(list(entries))
    return build_zip(entries | {name: mutate_value(entries[name], random)})


def _mutate_safetensors(data, random):
    end = 8 + int.from_bytes(data[:8], "little")
    assert end <= len(data)
    if random.random() < 0.3:
        return data[:end] + _overwrite_number(data[end:], random)
    head = _mutate_json(data[8:end], random)
    return len(head).to_bytes(8, "little") + head + data[end:]


def _mutate_binary(data, random):
    return _overwrite_number(data, random) if b"\0" in data else None


def _overwrite_number(data, random):
    """Overwrite one aligned number."""
    with np.errstate(all="ignore"):
        number = np.array(float(random.choice(NUMBERS))).astype(random.choice("ddfqIH")).tobytes()
    offset = random.randrange(len(data) // len(number)) * len(number)
    return data[:offset] + number + data[offset + len(number) :]


def _mutate_document(document, random):
    entries = list(_walk_entries(root := [document]))
    (parent, key), (other, other_key) = random.choice(entries), random.choice(entries)
    value, borrowed = parent[key], deepcopy(other[other_key])
    choice = random.random()
    if choice < 0.15:
        del parent[key]
    elif choice < 0.3 and isinstance(parent, list):
        parent.append(deepcopy(value))
    elif choice < 0.3:
        parent[str(other_key)] = borrowed
    elif choice < 0.5:
        parent[key] = borrowed
    elif choice < 0.55:
        parent[key] = [value]
    elif isinstance(value, bytes):
        parent[key] = _overwrite_number(value, random)
    else:
        parent[key] = random.choice(EDGE_VALUES)
    return root[0]


def _walk_entries(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _walk_entries(parent[key])
