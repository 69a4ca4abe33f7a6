"""The npz and safetensors codecs. A file holds one array, or the members of a multi."""

import io
import re
import zipfile
from types import MappingProxyType

import numpy as np

from normserve.data.dtypes import Array, DType, parse_dtype
from normserve.data.layout import Ints, Layout
from normserve.data.tensor import Batch, Tensor
from normserve.errors import DecodeError, InvalidTensor
from normserve.io.codecs import zips
from normserve.io.codecs.base import Codec
from normserve.io.codecs.npy import NpyCodec
from normserve.io.codecs.tensor_maps import view_bytes_as_array
from normserve.limits import Limits, MemoryCategory
from normserve.spec import options
from normserve.utils.files import Buffer
from normserve.utils.imports import guard_optional_import
from normserve.utils.messages import format_value, format_values, prefix_member_errors

NPZ_OPTIONS = {"array": options.Option(options.parse_text, "npz, safetensors: the array to use.")}
# The name of an unnamed array, as in `np.savez`.
_DEFAULT_ARRAY_NAME = "arr_0"
_NPY = NpyCodec()


class NpzCodec(Codec):
    name = "npz"
    media_types = ("application/x-npz",)
    relative_cost = 1000
    options = MappingProxyType(NPZ_OPTIONS)

    def __init__(self, *, array: str | None = None) -> None:
        self._array = array

    def matches_signature(self, prefix: bytes) -> bool:
        # The name of the first entry distinguishes an npz from a model zip.
        name_length = int.from_bytes(prefix[26:28], "little")
        return prefix.startswith(zips.MAGIC[0]) and prefix[30 : 30 + name_length].endswith(b".npy")

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        with zips.open_zip(body) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            if self._array is not None:
                if self._array not in entries:
                    raise InvalidTensor(
                        f"The npz has no array {format_value(self._array)}, only "
                        f"{format_values(entries)}."
                    )
                entries = {_DEFAULT_ARRAY_NAME: entries[self._array]}
            limits.reserve(
                MemoryCategory.FRAME,
                sum(entry.file_size for entry in entries.values()),
                "The decompressed npz",
            )
            batch = {}
            for name, entry in entries.items():
                with prefix_member_errors(name):
                    batch[name] = Tensor(
                        _NPY.read(zips.read_entry(archive, entry.filename, limits), limits)[0]
                    )
        return batch[_DEFAULT_ARRAY_NAME] if list(batch) == [_DEFAULT_ARRAY_NAME] else batch, self

    def encode(self, batch: Batch) -> list[Buffer]:
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for name, tensor in (
                {_DEFAULT_ARRAY_NAME: batch} if isinstance(batch, Tensor) else batch
            ).items():
                archive.writestr(f"{name}.npy", b"".join(_NPY.encode(tensor)))
        return [stream.getvalue()]


# The header's length in eight bytes, and then the header, which is a JSON object.
SAFETENSORS_SIGNATURE = re.compile(rb".{4}\0{4}\{", re.DOTALL)
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
}
# The memory that the library and Python may use per header byte.
_MEMORY_PER_HEADER_BYTE = 40


class SafetensorsCodec(Codec):
    name = "safetensors"
    media_types = ("application/x-safetensors",)
    relative_cost = 10
    options = MappingProxyType(NPZ_OPTIONS)

    def __init__(self, *, array: str | None = None) -> None:
        self._array = array

    def matches_signature(self, prefix: bytes) -> bool:
        return bool(SAFETENSORS_SIGNATURE.match(prefix))

    def decode(self, body: Buffer, limits: Limits) -> tuple[Batch, Codec]:
        arrays = self.read_arrays(body, limits)
        if self._array is not None or list(arrays) == [_DEFAULT_ARRAY_NAME]:
            return Tensor(next(iter(arrays.values()))), self
        return {name: Tensor(array) for name, array in arrays.items()}, self

    def estimate_decoding_cost(self, body: Buffer) -> int:
        return len(body) * self.relative_cost + 100 * _get_header_size(body)

    def read_arrays(self, body: Buffer, limits: Limits) -> dict[str, Array]:
        """Return the arrays in the order of their names, or only the one that `array` names."""
        with guard_optional_import("safetensors", "Reading a safetensors file"):
            import safetensors

        limits.reserve(
            MemoryCategory.PARSED,
            _MEMORY_PER_HEADER_BYTE * _get_header_size(body),
            "The file's header",
        )
        # The library takes only bytes, and copies each tensor out of them.
        limits.reserve(MemoryCategory.DECODED, 2 * len(body), "Reading the safetensors file")
        try:
            stored = dict(safetensors.deserialize(bytes(body)))  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise DecodeError(
                f"The safetensors file is truncated or damaged: {format_value(str(error))}."
            ) from error
        if self._array is not None and self._array not in stored:
            raise InvalidTensor(
                f"The file has no array {format_value(self._array)}, only "
                f"{format_values(sorted(stored))}."
            )
        arrays = {}
        for name in sorted(stored) if self._array is None else [self._array]:
            with prefix_member_errors(name):
                arrays[name] = _build_array(**stored[name], limits=limits)
        return arrays

    def encode(self, batch: Batch) -> list[Buffer]:
        with guard_optional_import("safetensors", "Writing a safetensors file"):
            import safetensors.numpy

        arrays = {}
        for name, tensor in (
            {self._array or _DEFAULT_ARRAY_NAME: batch} if isinstance(batch, Tensor) else batch
        ).items():
            data = tensor.data
            extras = (tensor.groups, tensor.mask, tensor.context)
            if any(extra is not None for extra in extras) or name == "__metadata__":
                raise InvalidTensor(
                    "safetensors holds no groups, mask or context, and no member named "
                    "__metadata__. Use msgpack or JSON."
                )
            if data.dtype.name not in _SAFETENSORS_DTYPES.values():
                raise InvalidTensor(f"safetensors has no {data.dtype.name}. Use msgpack or npy.")
            # The library reads an array's buffer directly, and ignores its strides.
            arrays[name] = np.asarray(data, parse_dtype(data.dtype.name), order="C")
        return [safetensors.numpy.save(arrays)]

    def estimate_encoding_memory(self, shape: Ints, dtype: DType) -> int:
        # The tensor, a row-major copy of it, and the file.
        return 3 * super().estimate_encoding_memory(shape, dtype)


def _get_header_size(body: Buffer) -> int:
    return min(int.from_bytes(body[:8], "little"), len(body))


def _build_array(dtype: str, shape: list[int], data: Buffer, limits: Limits) -> Array:
    if dtype not in _SAFETENSORS_DTYPES:
        raise InvalidTensor(
            f"Unsupported dtype {dtype}. Use one of {', '.join(_SAFETENSORS_DTYPES)}."
        )
    limits.check_rank(shape)
    return view_bytes_as_array(data, parse_dtype(_SAFETENSORS_DTYPES[dtype])).reshape(
        Layout.create(tuple(shape)).shape
    )
