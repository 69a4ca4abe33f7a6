"""A fuzz target and seeds for each parser. A parser may raise only `NormserveError`."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import normserve
from normserve.data.tensor import Tensor
from normserve.errors import NormserveError
from normserve.fitting.fitter import Fitter
from normserve.io.codecs import CODECS, JSON, MSGPACK, detect_codec
from normserve.io.codecs.tensor_files import convert_tensor
from normserve.limits import MemoryCategory
from normserve.serializer.native import SUMMARY_HEADER
from normserve_service.access.keys import read_keys
from normserve_service.api.http import media
from normserve_service.api.http.queries import parse_labels, parse_query, parse_spec
from normserve_service.api.inference import codec as inference_codec
from normserve_service.server.shortcuts.infer_templates import usual_infer
from normserve_service.server.transform_routes import find_route
from normserve_service.settings import Settings
from tests.fuzz import drift, imports, recipes, tables
from tests.fuzz.base import (
    LIMITS,
    ROWS,
    Target,
    build_zip,
    check_storable,
    create_json_seeds,
    update_checksum,
)
from tests.fuzz.imports import STATS

IMAGE = normserve.preset("imagenet")


def create_tensor_target(*names):
    """Return a target that decodes at once and in chunks, and re-encodes the result."""

    def parse(data):
        for codec in (CODECS[name] for name in names):
            with suppress(NormserveError):
                batch, reply_codec = codec.decode(data, LIMITS)
                if isinstance(batch, Tensor):
                    LIMITS.reserve(
                        MemoryCategory.RESULT,
                        JSON.estimate_encoding_memory(batch.data.shape, batch.data.dtype),
                        "It",
                    )
                    reply_codec.encode(batch)
            if codec.supports_streaming:
                stream = codec.create_stream(LIMITS)
                list(stream.feed(data[:9])), list(stream.feed(data[9:])), list(stream.finish())
        detect_codec(data)

    def build_seeds():
        samples = [Tensor(ROWS, ("a", "b")), Tensor(ROWS.astype("i2"), ("a", "b"))]
        encoded = [b"".join(CODECS[name].encode(sample)) for name in names for sample in samples]
        return encoded + [seed for name in names for seed in MORE_SEEDS.get(name, ())]

    return Target(parse, build_seeds)


def convert_json_lines(data):
    """Convert `data` with all fields, and then decode it as a tensor."""
    for target in ("jsonl", "json", "msgpack", "csv", "parquet"):
        with suppress(NormserveError):
            convert_tensor(data, CODECS["jsonl"], CODECS[target], LIMITS, {})
    create_tensor_target("jsonl").parse(data)


_MASKED = {"a": Tensor(ROWS, None, ROWS > 2)}
MORE_SEEDS = {
    "json": [b"".join(JSON.encode(_MASKED)), b'[[1e3, null, "NaN"]]'],
    "jsonl": [
        b'{"a": 1.10, "b": "x", "c": {"d": [1]}}\r\n\n{"a": null, "b": "y"}',
        "[1, null]\n[2e3, 4]\n".encode("utf-16"),
    ],
    "msgpack": [
        b"".join(MSGPACK.encode(_MASKED)),
        b"\x84\xa5dtype\xa2u1\xa5shape\x91\x02\xa4view\x81\xa7strides\x91\x02\xa4data\xc4\x03abc",
        bytes.fromhex(
            "85c4026e64c3c40474797065a33c6634c4046b696e64c400c40573686170659101c40464617461c4040000803f"
        ),
    ],
    "csv": [
        b'Title\r\n\r\n"a;x";b;c\r\n1,5;"1.000,25";yes\r\nNA;-2e3;no\r\n',
        "a\tb\n1\t2\n".encode("utf-16"),
    ],
}


def create_normalizer_target(seeds, *options):
    """Return a target that loads a normalizer and checks its storage round trip."""

    def parse(data):
        for load_options in ({}, *options):
            with suppress(NormserveError):
                normalizer = normserve.loads(data, limits=LIMITS, **load_options)
                break
        else:
            return
        check_storable(normalizer)

    return Target(parse, seeds)


def fit_normalizers():
    kinds = ("standardize", "minmax", "robust", "quantile", "power", "unit")
    members = [{"name": "a", "kind": "maxabs"}, {"name": "b", "kind": "identity"}]
    multi = normserve.fit({"a": ROWS}, kind="multi", members=members)
    return [*(normserve.fit(ROWS, kind=kind) for kind in kinds), multi, IMAGE]


def fuzz_native_blob(data):
    if (data := update_checksum(data)).startswith(SUMMARY_HEADER):
        normserve.from_summary(normserve.loads_summary(data, limits=LIMITS))
    else:
        normserve.loads(data, limits=LIMITS).apply(ROWS)


def build_nd4j_seeds():
    seeds = [
        normserve.dumps(normalizer, format="nd4j", generation=generation)
        for normalizer in fit_normalizers()[:2]
        for generation in ("G2", "G4")
    ]
    return [*seeds, build_zip({"normalizer.bin": seeds[0]})]


def build_cmvn_seeds():
    np.savez(stream := io.BytesIO(), count=2, sum=ROWS[0], sum_square=ROWS[1])
    binary = b"\0BDM \x04\x02\0\0\0\x04\x02\0\0\0" + np.array([2.0, 1, 5, 0]).tobytes()
    wenet = create_json_seeds({"mean_stat": [1, 2], "var_stat": [3, 9], "frame_num": 2})
    return [b"key [\n 1 2.5e1 3\n 4 900 0 ]\n", binary, stream.getvalue(), *wenet()]


def fuzz_infer(data):
    length, _, body = data.partition(b"\n")
    if usual := usual_infer(body, LIMITS):
        hash(usual.form)
    request, inputs = inference_codec.read_request(
        body, inference_codec.parse_json_length(length or None, body), LIMITS
    )
    inference_codec.parse_parameters(request.parameters, inference_codec.REQUEST_PARAMETERS)
    for output in inference_codec.choose_outputs(request, list(inputs), False):
        inference_codec.is_binary_output(output, False)


def build_infer_seeds():
    input_fields = {"name": "x", "shape": [1, 2], "datatype": "FP32"}
    more = {"id": "1", "parameters": {"dtype": "FP16"}, "outputs": [{"name": "x"}]}
    text, framed = create_json_seeds(
        {"inputs": [input_fields | {"data": [1.5, 2], "parameters": {"columns": "a,b"}}]} | more,
        {"inputs": [input_fields | {"parameters": {"binary_data_size": 8}}]},
    )()
    return [b"\n" + text, b"%d\n%b12345678" % (len(framed), framed)]


def fuzz_urls_and_headers(data):
    path, _, query = data.partition(b"?")
    with suppress(NormserveError):
        find_route(path, query)
    with suppress(NormserveError):
        media.negotiate_media(
            media.parse_content_type(path) or media.get_default_media(JSON), query
        )
    parsed = parse_query(query)
    parse_labels(parsed.pop("label", ()))
    Fitter(parse_spec(parsed, LIMITS), LIMITS)


def fuzz_access_file(data):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        keys = read_keys(Settings.model_construct(access_file=Path(file.name)))
    assert keys, "A file without keys would leave the service open."
    for identity in keys.values():
        identity.can_access("vision-1")


ACCESS_FILES = [
    b'[keys.ci]\nkey = "0123"\nscope = "write"\nnames = ["vision-*", "[a-c]?[!x]"]\n',
    b"\xef\xbb\xbf# Two.\r\n[keys]\r\n'a.b' = {key = 'x', scope = 'read'}\r\n"
    b'c.key = """y"""\r\nc.scope = "read"',
]

_STEP = {
    "tensor_op_name": "Normalize",
    "tensor_op_params": {"mean": [1], "std": [2], "is_hwc": True},
}
_RESCALE = {"tensor_op_name": "Rescale", "tensor_op_params": {"rescale": 0.5, "shift": 0}}

TARGETS = {
    "msgpack": create_tensor_target("msgpack"),
    "json": create_tensor_target("json"),
    "jsonl": Target(convert_json_lines, create_tensor_target("jsonl").seeds),
    "npy": create_tensor_target("npy", "npz", "safetensors"),
    "jvm_arrays": create_tensor_target("nd4j", "jblas"),
    "csv": create_tensor_target("csv"),
    "native": Target(
        fuzz_native_blob,
        lambda: [
            *(normserve.dumps(normalizer, summary=True) for normalizer in fit_normalizers()),
            normserve.dumps_summary(fit_normalizers()[2].summary),
        ],
    ),
    "nd4j": create_normalizer_target(build_nd4j_seeds),
    "documents": create_normalizer_target(
        lambda: (
            [normserve.dumps(normalizer, format="spec") for normalizer in fit_normalizers()]
            + create_json_seeds(
                [_RESCALE, _STEP, {"tensor_op_name": "HwcToChw"}],
                {
                    "op_type": "Map",
                    "input_columns": ["image"],
                    "operations": [_STEP],
                    "children": [],
                },
                {"image_processor_type": "EfficientNetImageProcessor", "image_std": [1], "size": 2},
                {"do_normalize": True, "sampling_rate": 1, "return_attention_mask": True},
                {"architecture": "a", "pretrained_cfg": {"mean": [1], "std": [2]}},
                {"a": STATS | {"count": [1]}, "index": STATS},
                {"a": STATS, "__fingerprints__": {}},
                {"norm_stats": {"a": STATS}},
            )()
        ),
        {"mode": "quantiles"},
    ),
    "cmvn": create_normalizer_target(build_cmvn_seeds, {"with_std": True}),
    "infer": Target(fuzz_infer, build_infer_seeds),
    "urls": Target(
        fuzz_urls_and_headers,
        lambda: [
            b"/v1/normalizers/a@3/apply?dtype=float16&columns=a,b&sep=%3B&subset=true",
            b"/v2/models/a/versions/2/infer",
            b'/?kind=minmax&range=-1,1/2&label=a:b&spec={"clip":[0,null]}&select=["a"]',
            b"application/json; charset=utf-8?text/csv;q=0.5, */*",
        ],
    ),
    "access": Target(fuzz_access_file, lambda: ACCESS_FILES),
    **tables.TARGETS,
    **recipes.TARGETS,
    **drift.TARGETS,
    **imports.TARGETS,
}
