import json

import numpy as np
import pytest

import normserve
from normserve.errors import InvalidSpec, NotExportable
from tests.support import assert_close, assert_same_bits

MEAN, STD = [120.0, 110.5, 100.25], [50.0, 60.5, 70.25]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
NORMALIZED = (PIXELS - np.array(MEAN)) / STD


def create_operation(name, **parameters):
    return {"tensor_op_name": name, "tensor_op_params": parameters or None}


def create_normalize(name="Normalize", **overrides):
    return create_operation(name, **{"mean": MEAN, "std": STD, "is_hwc": True} | overrides)


def create_pipeline(*maps):
    """Each of `maps` is a column, or a pair of input and output columns, then its operations."""
    node = {"op_type": "ImageFolderDataset", "children": []}
    for columns, *operations in maps:
        if isinstance(columns, str):
            inputs, outputs = [columns] if columns else [], []
        else:
            inputs, outputs = columns
        node = {
            "op_type": "Map",
            "children": [node],
            "operations": operations,
            "input_columns": inputs,
            "output_columns": outputs,
        }
    return {"op_type": "Batch", "children": [node]}


def load_document(document, **options):
    return normserve.loads(json.dumps(document), **options)


@pytest.mark.parametrize(
    "overrides", [{}, {"is_hwc": True}, {"is_hwc": True, "device_target": "CPU"}]
)
def test_every_generation_of_bare_parameters(overrides):
    image = load_document({"mean": MEAN, "std": STD} | overrides)
    assert (
        image
        == load_document(create_normalize())
        == load_document([create_normalize()])
        == load_document({"tree": create_pipeline(("", create_normalize()))})
    )
    assert_same_bits(image.apply(PIXELS), (PIXELS - np.float32(MEAN)) / np.float32(STD))
    assert bool(image.warnings) == (not overrides)


def test_padding_is_as_documented_and_warned_of():
    image = load_document({"mean": MEAN, "std": STD, "dtype": "float16"})
    assert "scrambles" in image.warnings[0]
    assert_same_bits(
        image.apply(PIXELS), np.pad(NORMALIZED, [(0, 0), (0, 0), (0, 1)]).astype(np.float16)
    )
    assert not load_document(
        create_normalize("NormalizePad", is_hwc=False, dtype="float32")
    ).warnings


@pytest.mark.parametrize(
    ("maps", "expected"),
    [
        (
            [("image", create_operation("Rescale", rescale=0.5, shift=-3), create_normalize())],
            (PIXELS * 0.5 - 3 - MEAN) / STD,
        ),
        (
            [
                (
                    "image",
                    create_normalize(),
                    create_operation("Rescale", rescale=2, shift=1),
                    create_operation("HwcToChw"),
                )
            ],
            (NORMALIZED * 2 + 1).transpose(2, 0, 1),
        ),
        (
            [("image", create_normalize(), create_normalize(mean=[1], std=[2]))],
            (NORMALIZED - 1) / 2,
        ),
        (
            [
                ("", create_operation("ToTensor", output_type="float32")),
                ("label", create_operation("OneHot")),
                ("image", create_normalize(is_hwc=False)),
            ],
            ((PIXELS / 255 - MEAN) / STD).transpose(2, 0, 1),
        ),
        (
            [
                ((["image"], ["x"]), create_operation("Rescale", rescale=0.5, shift=0)),
                ("x", create_operation("TypeCast", data_type="float32"), create_normalize()),
            ],
            (PIXELS * 0.5 - MEAN) / STD,
        ),
        ([("image", create_operation("ToTensor"))], PIXELS.transpose(2, 0, 1) / 255),
    ],
)
def test_steps_are_folded(maps, expected):
    assert_close(load_document(create_pipeline(*maps)).apply(PIXELS), expected, 1e-6)


def test_a_map_without_a_column_is_not_assigned_to_another():
    rescale = create_operation("Rescale", rescale=0.5, shift=0)
    assert (
        load_document(
            create_pipeline(
                ("", rescale),
                ("fine_label", create_operation("TypeCast", data_type="int32")),
                ("image", create_normalize()),
            )
        ).rescale
        == 0.5
    )
    with pytest.raises(InvalidSpec, match="input_columns"):
        load_document(create_pipeline(("", create_normalize()), ("mask", rescale)))
    assert (
        load_document(
            create_pipeline(("", rescale), ("pixels", create_normalize())), column="pixels"
        ).rescale
        == 0.5
    )
    with pytest.raises(InvalidSpec, match="'Duplicate'"):
        load_document(
            create_pipeline(
                ("image", rescale),
                ((["image"], ["a", "b"]), create_operation("Duplicate")),
                ("a", create_normalize()),
            )
        )
    with pytest.raises(InvalidSpec, match="branch"):
        load_document(
            {
                "op_type": "Concat",
                "children": [
                    create_pipeline(("image", item)) for item in (rescale, create_normalize())
                ],
            }
        )


def test_steps_around_are_the_callers_job():
    image = load_document(
        create_pipeline(
            (
                "image",
                create_operation("Decode"),
                create_operation("Resize", size=[4]),
                create_normalize(),
                create_operation("CutOut"),
            )
        )
    )
    assert image.warnings == (
        "These steps come first and are the caller's job: 'Decode', 'Resize'.",
        "These steps come afterwards and are the caller's job: 'CutOut'.",
    )


def test_a_column_is_picked_when_there_are_several():
    document = create_pipeline(
        ("left", create_normalize()), ("right", create_normalize(mean=[0], std=[1]))
    )
    with pytest.raises(InvalidSpec, match=r"'left', 'right'.*column="):
        load_document(document)
    assert load_document(document, column="right").spec["std"] == [1]


@pytest.mark.parametrize(
    ("operations", "mentions"),
    [
        (
            [
                create_operation("Rescale", rescale=0.5, shift=0),
                create_operation("Resize"),
                create_normalize(),
            ],
            r"'Resize'.*fold",
        ),
        (
            [create_operation("RandomApply", transforms=[create_normalize()])],
            r"'RandomApply'.*fold",
        ),
        ([create_normalize() | {"python_module": "os"}], r"'Normalize'.*fold"),
        (
            [create_operation("HwcToChw"), create_normalize()],
            r"HWC.*CHW",
        ),
        ([create_normalize("NormalizePad", dtype="float32"), create_normalize()], "padding"),
        (
            [
                create_operation("ToTensor"),
                create_operation("TypeCast", data_type="uint8"),
                create_normalize(is_hwc=False),
            ],
            "'TypeCast'",
        ),
        ([create_operation("Rescale", rescale=-1, shift=0)], r"rescale.*-1"),
        ([create_normalize(std=[0, 1, 1])], r"std.*0"),
        ([create_normalize(mean=[None, 1, 1])], "finite"),
        ([create_normalize(is_hwc=1)], "is_hwc"),
        ([create_operation("Decode")], r"Normalize.*'Decode'"),
        ([7], r"tensor_op_name.*7"),
    ],
)
def test_what_cannot_be_folded_is_rejected_by_name(operations, mentions):
    with pytest.raises(InvalidSpec, match=mentions):
        load_document(create_pipeline(("image", *operations)))


@pytest.mark.parametrize(
    "operation",
    [
        create_normalize(device_target="CPU"),
        create_normalize("NormalizePad", dtype="float16"),
        create_normalize("NormalizePad", dtype="float32", is_hwc=False),
    ],
)
def test_an_operation_round_trips(operation):
    stored = normserve.loads(normserve.dumps(load_document(operation)))
    assert json.loads(normserve.dumps(stored, format="mindspore")) == operation


def test_rescale_is_folded_into_an_export():
    imagenet = normserve.preset("imagenet")
    assert_close(
        normserve.loads(normserve.dumps(imagenet, format="mindspore")).apply(PIXELS),
        imagenet.apply(PIXELS),
        1e-6,
    )


@pytest.mark.parametrize(
    ("change", "mentions"),
    [
        ({"mean": [1, -0.1]}, r"mean.*255.*feature 1"),
        ({"rescale": 1e-3}, r"mean.*255"),
        ({"std": 256}, r"std.*255"),
        ({"out_layout": "CHW"}, "layout"),
        ({"reverse_channels": True}, "flips"),
        ({"pad": True}, "scrambles"),
        ({"clip": [0, 1]}, "clip"),
        ({"dtype": "float16"}, "float16"),
        ({"rescale": 0.5, "std": 1e-6}, "float32"),
        ({"kind": "standardize", "mean": [1], "std": [1]}, "kind=image"),
    ],
)
def test_an_export_that_would_change_the_results_is_rejected(change, mentions):
    with pytest.raises(NotExportable, match=mentions):
        normserve.dumps(
            normserve.from_spec({"kind": "image", "mean": 1, "std": 1} | change), format="mindspore"
        )


@pytest.mark.service
def test_real_pipelines_reproduce_their_outputs(corpus, client, name, subtests):
    directory = corpus / "mindspore"
    with np.load(directory / "arrays.npz") as file:
        arrays = dict(file)
    for case in json.loads((directory / "cases.json").read_text())["pipelines"]:
        with subtests.test(case["file"]):
            client.register(name, (directory / case["file"]).read_bytes())
            actual = client.apply(name, arrays[case.get("after_resize", case["decoded_input"])])
            expected = arrays[case["output"]].reshape(actual.shape)
            if "quirk" in case:
                unpadded = expected.ravel()[: actual[..., :3].size].reshape(actual[..., :3].shape)
                expected = np.pad(unpadded, [(0, 0), (0, 0), (0, 1)])
            if client.describe(name)["spec"]["rescale"] == 1:
                assert_same_bits(actual, expected)
            assert_close(actual, expected, 1e-6)
    old, new = (
        normserve.load(directory / f"pipeline_{item}.json")
        for item in ("v2_0_0_normalize", "resize_normalize_hwc2chw")
    )
    assert old == new
