"""ND4J's normalizer files and model zips."""

import dataclasses
import json
import struct
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve import Limits, NormserveError
from normserve.errors import (
    DamagedBlob,
    DecodeError,
    InvalidInput,
    InvalidSpec,
    LimitExceeded,
    NotExportable,
    UnsupportedFormat,
)
from normserve.interop.nd4j import add_to_model, from_statistics
from tests.interop.jvm_files import (
    HEADER,
    create_model_zip,
    encode_array_pair,
    encode_doubles,
    encode_ints,
    encode_normalizer_file,
)
from tests.strategies import generators
from tests.support import assert_close

A, B = encode_array_pair([1, 2], [2, 4]), encode_array_pair([10, 20], [50, 100])
X = np.float32([[3, 10]])
# Each body, and the expected result of each of its members for X.
BODIES = {
    "STANDARDIZE": (b"\0" + A, {None: [1, 2]}),
    "STANDARDIZE with labels": (b"\1" + A + B, {"features": [1, 2], "labels": [-0.14, -0.1]}),
    "MIN_MAX": (b"\0" + encode_doubles(-1, 1) + A, {None: [3, 7]}),
    "MIN_MAX with labels": (
        b"\1" + encode_doubles(0, 1) + A + B,
        {"features": [2, 4], "labels": [-0.175, -0.125]},
    ),
    "MULTI_STANDARDIZE": (
        b"\0" + encode_ints(2, -1) + A + B,
        {"input0": [1, 2], "input1": [-0.14, -0.1]},
    ),
    "MULTI_MIN_MAX": (
        b"\1" + encode_ints(1, 1) + encode_doubles(0, 1) + A + B,
        {"input0": [2, 4], "output0": [-0.175, -0.125]},
    ),
    "IMAGE_MIN_MAX": (encode_doubles(-1, 1, 20), {None: [-0.7, 0]}),
    "MULTI_HYBRID": (
        encode_ints(1, 1, 1)
        + A
        + encode_ints(1, 0, 2)
        + B
        + encode_ints(0, 0)
        + encode_ints(2, 0, 0, 1, 1)
        + encode_ints(1, 0, 2)
        + encode_doubles(0, 1),
        {"input0": [3, 10], "input1": [1, 2], "output0": [-0.175, -0.125]},
    ),
}
FILES = {case: encode_normalizer_file(case.split()[0], body) for case, (body, _) in BODIES.items()}


def round_trip(normalizer):
    return normserve.loads(normserve.dumps(normalizer))


def export_nd4j(normalizer, **options):
    return normserve.dumps(normalizer, format="nd4j", **options)


@pytest.mark.parametrize("case", BODIES)
def test_every_type_in_both_directions(case):
    normalizer, results = normserve.loads(FILES[case]), BODIES[case][1]
    assert list(getattr(normalizer, "members", [None])) == list(results)
    for member, expected in results.items():
        assert_close(normalizer.apply(X, member=member), [expected])
        assert_close(normalizer.revert([expected], member=member), X)
    assert (
        export_nd4j(round_trip(normalizer))
        == export_nd4j(normserve.from_spec(normalizer.spec))
        == FILES[case]
    )


@pytest.mark.parametrize(
    "case", [case for case in BODIES if "IMAGE" not in case and "HYBRID" not in case]
)
def test_bodies_without_a_header(case):
    body = BODIES[case][0]
    normalizer = round_trip(normserve.loads(body))
    assert (normalizer, export_nd4j(normalizer)) == (normserve.loads(FILES[case]), body)
    assert export_nd4j(normalizer, generation="G4") == FILES[case]


@pytest.mark.parametrize("generation", ["G2", "G3"])
def test_an_old_file_is_exported_unchanged_unless_a_generation_is_requested(generation):
    content = (
        encode_normalizer_file(
            "STANDARDIZE", b"\0" + encode_array_pair([1, 2], [2, 4], generation=generation)
        )
        + b"ignored"
    )
    normalizer = round_trip(normserve.loads(content))
    assert (export_nd4j(normalizer), export_nd4j(normalizer, generation="G4")) == (
        content,
        FILES["STANDARDIZE"],
    )
    assert export_nd4j(
        normserve.loads(FILES["STANDARDIZE"]), generation="G2"
    ) == encode_normalizer_file(
        "STANDARDIZE", b"\0" + encode_array_pair([1, 2], [2, 4], generation="G2")
    )
    changed = dataclasses.replace(normalizer, mean=[5, 6])
    assert normserve.loads(export_nd4j(changed)) == changed


def test_features_are_on_axis_1():
    series = np.float32([[[3, 5], [10, 6]]])
    assert normserve.loads(FILES["STANDARDIZE"]).apply(series).tolist() == [[[1, 2], [2, 1]]]


FLOORED = [5, 5, 5], [1e-5, 0, 2]


@pytest.mark.parametrize(("floored_std", "expected"), [("epsilon", 1e5), ("one", 1)])
def test_a_floored_std(floored_std, expected):
    content = encode_normalizer_file("STANDARDIZE", b"\0" + encode_array_pair(*FLOORED))
    normalizer = round_trip(normserve.loads(content, floored_std=floored_std))
    assert_close(normalizer.apply([6.0] * 3), [expected, expected, 0.5])
    assert normalizer.warnings[0].startswith("2 of 3 features")
    assert export_nd4j(normalizer) == content


@pytest.mark.parametrize(
    ("type_name", "prefix", "suffix"),
    [
        ("STANDARDIZE", b"\0", b""),
        ("MULTI_STANDARDIZE", b"\0" + encode_ints(1, -1), b""),
        ("MULTI_HYBRID", encode_ints(1, 0, 1), encode_ints(0, 1, 0, 0, 0)),
    ],
)
def test_a_floored_std_requires_the_option_only_in_generation_4(type_name, prefix, suffix):
    def load_generation(generation):
        body = prefix + encode_array_pair(*FLOORED, generation=generation) + suffix
        return normserve.loads(encode_normalizer_file(type_name, body))

    for generation in ("G2", "G3"):
        assert_close(load_generation(generation).apply([6.0] * 3), [1e5, 1e5, 0.5])
    with pytest.raises(InvalidSpec, match="floored_std="):
        load_generation("G4")


def test_bare_statistics_with_a_floored_std_require_the_option():
    with pytest.raises(InvalidSpec, match="floored_std="):
        from_statistics(*FLOORED)


def test_a_constant_range_is_padded_as_nd4j_pads_it():
    normalizer = normserve.loads(
        encode_normalizer_file(
            "MIN_MAX", b"\0" + encode_doubles(-1, 1) + encode_array_pair([0, 1000], [0, 1000])
        )
    )
    assert_close(normalizer.apply([[0.0, 1000], [1e-5, 1000]]), [[-1, -1], [1, -1]])
    assert "NaN for the constant feature 1" in normalizer.warnings[0]
    assert_close(from_statistics([2.0**35], [2.0**35], (0, 1)).apply([2.0**35 + 2**-17]), [1])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "float64"])
def test_statistics_that_float32_cannot_hold_are_kept_exactly(dtype):
    normalizer = from_statistics(np.array([1700000063], dtype), np.array([2], dtype))
    assert normalizer.apply([1700000065.0]).tolist() == [1]


def test_swapped_bounds_get_a_warning():
    assert from_statistics([0, 0], [10, 10], (0, 1)).warnings == ()
    [warning] = from_statistics([0, 10], [10, 0], (0, 1)).warnings
    assert "below the min for feature 1" in warning
    [warning] = from_statistics([0], [10], (1, 0)).warnings
    assert "falls from 1 to 0" in warning


@pytest.mark.parametrize("target", [1, (0,), (0, 1, 2), "01"])
def test_a_target_range_is_two_numbers(target):
    with pytest.raises(DecodeError, match=r"target range.*two numbers"):
        from_statistics([0], [10], target)


@pytest.mark.parametrize("high", [0.001, 0.1, 1, 255])
def test_a_range_far_from_zero_is_exported_for_any_target(high):
    spec = {"kind": "minmax", "min": [1000.1], "max": [1001.4], "range": [0, high]}
    reloaded = normserve.loads(export_nd4j(normserve.from_spec(spec)))
    assert_close(reloaded.apply([[1000.1], [1001.4]]) / high, [[0], [1]])


SPECS = [
    {"kind": "standardize", "ddof": 1},
    {"kind": "minmax", "range": [-1, 3]},
    {"kind": "maxabs", "feature_axis": 1},
    {"kind": "minmax", "feature_axis": None},
    {"kind": "standardize", "feature_axis": None},
]


@given(
    st.lists(st.sampled_from(SPECS), min_size=1, max_size=3),
    st.sampled_from([0, 1e3, 1e9]),
    st.sampled_from(["G2", "G4"]),
    st.booleans(),
    generators,
)
def test_an_export_gives_the_same_results_or_is_rejected(
    specs, offset, generation, as_data_set, rng
):
    x = rng.normal(offset, 3, (20, 4))
    x[:, 0] = offset
    names = ["features", "labels"] if as_data_set else ["input0", "output0", "input1"]
    members = {
        name: normserve.fit(x * (1 + index), **spec)
        for index, (name, spec) in enumerate(zip(names, specs, strict=False))
    }
    multi = normserve.from_spec(
        {
            "kind": "multi",
            "members": [member.spec | {"name": name} for name, member in members.items()],
        }
    )
    single = len(members) == 1 and as_data_set
    if not single and any(member.feature_axis is None for member in members.values()):
        with pytest.raises(NotExportable, match="axis 1"):
            export_nd4j(multi)
        return
    reloaded = normserve.loads(
        export_nd4j(members["features"] if single else multi, generation=generation)
    )
    for name, member in members.items():
        fresh = member.revert(rng.normal(0, 1, x.shape))
        assert_close(reloaded.apply(fresh, member=None if single else name), member.apply(fresh))


@pytest.mark.parametrize(
    ("shape", "spec", "mentions"),
    [
        (
            (9, 4, 3),
            {"kind": "standardize"},
            r"feature_axis.*-1.*rank 3",
        ),
        ((9, 4), {"kind": "standardize", "feature_axis": 0}, "axis 1"),
        ((9, 4, 3), {"kind": "minmax", "feature_axis": [1, 2]}, "axis 1"),
        ((9, 4), {"kind": "minmax", "clip": [0, 1]}, "clip"),
        ((9, 4), {"kind": "minmax", "dtype": "float16"}, "float16"),
        ((9, 4, 3), {"kind": "image"}, "CHW"),
        (
            (9, 4),
            {"kind": "multi", "members": [{"name": "x", "kind": "minmax"}]},
            "features and labels",
        ),
    ],
)
def test_an_export_that_would_change_the_results_is_rejected(shape, spec, mentions):
    with pytest.raises(NotExportable, match=mentions):
        export_nd4j(round_trip(normserve.fit(np.random.default_rng(0).random(shape), **spec)))


@pytest.mark.parametrize("kind", ["standardize", "minmax", "maxabs"])
def test_a_spread_under_the_floor_is_rejected(kind):
    with pytest.raises(NotExportable, match=r"1e-5.*feature 1 \('tiny'\)"):
        export_nd4j(normserve.fit([[0, 0], [1, 1e-6]], kind=kind, columns=["big", "tiny"]))


def test_images_and_presets_are_exported():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 5), np.uint8)
    for image in (
        normserve.preset("vgg16", layout="CHW"),
        normserve.preset("imagenet", layout="CHW"),
    ):
        assert_close(normserve.loads(export_nd4j(image)).apply(pixels), image.apply(pixels))
    assert export_nd4j(normserve.preset("zero_to_one")) == encode_normalizer_file(
        "IMAGE_MIN_MAX", encode_doubles(0, 1, 255)
    )


@pytest.mark.system
@pytest.mark.parametrize(
    "content",
    [
        *FILES.values(),
        BODIES["MULTI_MIN_MAX"][0],
        create_model_zip({"normalizer.bin": FILES["MIN_MAX"]}),
    ],
    ids=[*FILES, "bare", "zip"],
)
def test_every_truncation_is_an_error_and_no_damage_a_crash(content):
    for length in range(len(content)):
        with pytest.raises(DecodeError):
            normserve.loads(content[:length])
        for byte in (b"\x7f", b"\xff", b"\0"):
            with suppress(NormserveError):
                normserve.loads(content[:length] + byte + content[length + 1 :])


def create_zip_with_wrong_size():
    content = bytearray(create_model_zip({"normalizer.bin": bytes(10**6)}))
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 100)
    return content


@pytest.mark.parametrize(
    ("content", "error", "mentions"),
    [
        (create_model_zip({}), InvalidInput, r"normalizer\.bin"),
        (
            create_model_zip({"normalizer.bin": b"\xac\xed\0\5sr"}),
            UnsupportedFormat,
            "Java-serialized",
        ),
        (
            create_model_zip({"preprocessor.bin": b"\xac\xed\0\5sr"}),
            UnsupportedFormat,
            "Java-serialized",
        ),
        (b"\xac\xed\0\5sr", UnsupportedFormat, "Java-serialized"),
        (create_model_zip({"normalizer.bin": bytes(10**6)}), LimitExceeded, "normalizer.bin"),
        (create_zip_with_wrong_size(), DecodeError, "CRC"),
        (
            create_model_zip({"normalizer.bin": b"x"}, zipfile.ZIP_BZIP2),
            UnsupportedFormat,
            "deflate",
        ),
        (
            FILES["MIN_MAX"].replace(HEADER, HEADER[:-1] + b"\2"),
            DamagedBlob,
            r"version.*1.*2",
        ),
        (encode_normalizer_file("IMAGE_VGG16", b""), UnsupportedFormat, "preset vgg16"),
        (
            encode_normalizer_file("CUSTOM", b"\0\x0borg.my.Norm"),
            UnsupportedFormat,
            r"'org\.my\.Norm'",
        ),
        (
            encode_normalizer_file("MULTI_STANDARDIZE", b"\0" + encode_ints(2**31 - 1, -1)),
            LimitExceeded,
            "number of inputs",
        ),
        (
            encode_normalizer_file("STANDARDIZE", b"\0" + encode_array_pair([1, 2], [1])),
            DecodeError,
            "2 and 1 features",
        ),
        (
            encode_normalizer_file("STANDARDIZE", b"\0" + encode_array_pair([1], [np.nan])),
            InvalidInput,
            "finite",
        ),
        (
            encode_normalizer_file("MULTI_HYBRID", encode_ints(0, 0, 0, 0, 1, 0, 1, 0)),
            DecodeError,
            r"input0.*statistics",
        ),
    ],
)
def test_invalid_files_are_rejected(content, error, mentions):
    with pytest.raises(error, match=mentions):
        normserve.loads(content, limits=Limits(max_body_bytes=10**5))


def test_a_normalizer_round_trips_through_a_model_zip(tmp_path):
    path = tmp_path / "model.zip"
    path.write_bytes(create_model_zip({"Normalizer.BIN": b"old", "objects/a": b"kept"}))
    add_to_model(normserve.loads(BODIES["MIN_MAX"][0]), path)
    with zipfile.ZipFile(path) as model:
        assert model.namelist() == [
            "configuration.json",
            "coefficients.bin",
            "objects/a",
            "normalizer.bin",
        ]
        assert (model.testzip(), model.read("objects/a"), model.read("normalizer.bin")) == (
            None,
            b"kept",
            FILES["MIN_MAX"],
        )
    before = path.read_bytes()
    with pytest.raises(NotExportable):
        add_to_model(normserve.preset("imagenet"), path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
    assert export_nd4j(normserve.load(path)) == FILES["MIN_MAX"]


def get_manifest_members(decoded):
    if decoded["type"] == "MULTI_HYBRID":
        return {
            f"{side}{index}": statistics
            for side in ("input", "output")
            for index, statistics in decoded[f"{side}_stats"].items()
        }
    if decoded["type"].startswith("MULTI"):
        return {
            f"{side}{index}": statistics
            for side, key in (("input", "features"), ("output", "labels"))
            for index, statistics in enumerate(decoded[key])
        }
    if decoded["type"] == "IMAGE_MIN_MAX":
        return {None: {"max": {"values": decoded["max_pixel"]}}}
    return (
        {"features": decoded["features"][0], "labels": decoded["labels"][0]}
        if decoded["labels"]
        else {None: decoded["features"][0]}
    )


@pytest.mark.service
def test_real_files_have_their_manifest_values_and_round_trip(corpus, client, name, subtests):
    files = [
        file
        for file in json.loads((corpus / "nd4j/manifest.json").read_text())
        if file["format"] == "normalizer"
    ]
    assert len(files) == 21
    for file in files:
        with subtests.test(file["file"]):
            content, decoded = (corpus / "nd4j" / file["file"]).read_bytes(), file["decoded"]
            normalizer = normserve.loads(content, floored_std="epsilon")
            for member, statistics in get_manifest_members(decoded).items():
                spec = normalizer.member(member).spec
                for key in statistics.keys() - {"kind"}:
                    assert spec[key] == statistics[key]["values"]
                if "target_min" in decoded:
                    assert spec["range"] == [decoded["target_min"], decoded["target_max"]]
            client.register(name, content, floored_std="epsilon")
            assert client.blob(name, format="nd4j") == content
            generation = normalizer.origin.details.get("generation", "G4")
            if generation != "G3" and decoded["type"] != "MULTI_HYBRID":
                assert (
                    export_nd4j(normserve.from_spec(normalizer.spec), generation=generation)
                    == content
                )


@pytest.mark.system
def test_real_zips_and_the_real_fit(corpus):
    directory = corpus / "nd4j"
    assert (
        export_nd4j(normserve.load(directory / "zips/model_g3_with_normalizer.zip"))
        == (directory / "normalizers/standardize_g3_11.bin").read_bytes()
    )
    with pytest.raises(InvalidInput, match=r"normalizer\.bin"):
        normserve.load(directory / "zips/model_g2_without_normalizer.zip")
    rows = np.loadtxt(directory / "oracle/loan_first64.csv", delimiter=",", skiprows=1)[:, :4]
    actual = normserve.loads(export_nd4j(normserve.fit(rows, kind="standardize")))
    expected = normserve.load(directory / "normalizers/standardize_g4_loan.bin")
    np.testing.assert_allclose(
        [actual.mean, actual.std], [expected.mean, expected.std], rtol=2**-23
    )
