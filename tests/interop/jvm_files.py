"""Encodes the files of the JVM tools, independently of normserve's writers."""

import io
import struct
import zipfile

import numpy as np

HEADER = b"\x00\x0aNORMALIZER\x00\x00\x00\x01"
NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
EXTRAS = {"FLOAT": 8192, "DOUBLE": 16384}


def encode_utf(text):
    return struct.pack(">H", len(text)) + text.encode()


def encode_ints(*numbers):
    return struct.pack(f">{len(numbers)}i", *numbers)


def encode_doubles(*numbers):
    return struct.pack(f">{len(numbers)}d", *numbers)


def encode_big_endian(array):
    return array.astype(array.dtype.newbyteorder(">")).tobytes()


def encode_nd4j_array(
    values, shape=None, strides=(1, 1), generation="G4", dtype=np.float32, name=None, extras=None
):
    data = np.asarray(values, dtype)
    shape, name = (1, data.size) if shape is None else shape, name or NAMES[data.dtype.name]
    mode, code, shape_type = {
        "G2": ("JAVACPP", "i", "INT"),
        "G3": ("LONG_SHAPE", "q", "LONG"),
        "G4": ("MIXED_DATA_TYPES", "q", "LONG"),
    }[generation]
    extras = (EXTRAS.get(name, 0) if generation == "G4" else 0) if extras is None else extras
    info = [len(shape), *shape, *strides, extras, 1, 99]
    first = (
        encode_utf(mode)
        + struct.pack(f">{code}", len(info))
        + encode_utf(shape_type)
        + struct.pack(f">{len(info)}{code}", *info)
    )
    return (
        first
        + encode_utf(mode)
        + struct.pack(f">{code}", data.size)
        + encode_utf(name)
        + encode_big_endian(data)
    )


def encode_array_pair(first, second, **options):
    return encode_nd4j_array(first, **options) + encode_nd4j_array(second, **options)


def encode_normalizer_file(type_name, body):
    return HEADER + encode_utf(type_name) + body


def create_model_zip(entries, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as model:
        for name, content in (
            {"configuration.json": b"{}", "coefficients.bin": encode_nd4j_array([1, 2])} | entries
        ).items():
            model.writestr(name, content)
    return stream.getvalue()
