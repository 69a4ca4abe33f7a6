"""Exported ONNX models must match the library in ONNX Runtime."""

import numpy as np
import onnx
import pytest

import normserve
from normserve.errors import InvalidData, InvalidSpec, NotExportable, NotRevertible
from normserve.plugin import AffineForm, FunctionForm, PerFeatureKind, parameter, refuse
from tests.support import IMAGENET, assert_close, assert_problem, import_onnxruntime, run_cli

RNG = np.random.default_rng(0)
# The third column's mean is too large relative to its spread for float32. The last has ties.
ROWS = np.c_[
    RNG.lognormal(size=300), RNG.normal([-2, 1e5], [3, 0.1], (300, 2)), RNG.integers(0, 4, 300)
]
PIXELS = RNG.integers(0, 256, (2, 5, 7, 3), np.uint8)
FITS = [
    {"kind": "standardize"},
    {"kind": "standardize", "clip": [-1, None], "feature_axis": None},
    {"kind": "minmax", "range": [-1, 1], "clip": [-0.5, 0.5]},
    {"kind": "maxabs"},
    {"kind": "robust"},
    {"kind": "quantile", "n_quantiles": 37},
    {"kind": "quantile", "distribution": "normal", "clip": [-4, 6]},
    {"kind": "quantile", "feature_axis": None},
    {"kind": "power"},
    {"kind": "identity", "clip": [0, 2]},
    {"kind": "per_sample"},
    {"kind": "per_sample", "epsilon": 0.5, "over": None},
    {"kind": "unit"},
    {"kind": "unit", "norm": "l1", "epsilon": 1e6},
    {"kind": "unit", "norm": "max", "keep_tiny": True},
]


def run_model(content, *feeds):
    onnx.checker.check_model(content, full_check=True)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, feeds, strict=True)))


def assert_agrees(normalizer, x, direction="apply", **options):
    content = normserve.dumps(
        normalizer, format="onnx", direction=direction, input_dtype=x.dtype.name, **options
    )
    [actual], expected = run_model(content, x), getattr(normalizer, direction)(x)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, {2: 1e-3, 4: 2e-5, 8: 1e-7}[actual.itemsize])
    return expected


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("spec", FITS, ids=str)
def test_every_kind_in_both_directions(spec, dtype, opset):
    normalizer = normserve.fit(ROWS, **spec)
    edge_rows = [[np.nan, 1, 1e5, 2], [0] * 4, [5] * 4, [1e-9] * 4, [np.nan] * 4]
    x = np.vstack([ROWS, ROWS[:50] * 1.01, edge_rows]).astype(dtype)
    y = assert_agrees(normalizer, x, opset=opset)
    if spec["kind"] == "power" and dtype == "f4":
        y = y[:-4]  # In float32 the extreme rows reach the power's bound, which revert rejects.
    if spec["kind"] not in ("unit", "per_sample"):
        assert_agrees(normalizer, np.vstack([y, y[:300] * 0.9]), "revert", opset=opset)


def test_box_cox_and_a_lambda_of_zero():
    spec = {
        "kind": "power",
        "method": "box-cox",
        "lambdas": [0, -1.5],
        "mean": [1, 0],
        "std": [2, 1],
    }
    normalizer = normserve.from_spec(spec)
    assert_agrees(normalizer, assert_agrees(normalizer, np.abs(ROWS[:, :2])), "revert")


def create_custom_kind(function, *later_steps):
    """Return a normalizer whose formula is `function(x, unit)`, followed by `later_steps`."""

    class Custom(PerFeatureKind):
        kind = "custom"
        unit: np.ndarray = parameter()

        def forward_form(self):
            return FunctionForm.of(function, self.unit)

        def build_forms(self, direction):
            return (*super().build_forms(direction), *later_steps)

    return Custom(unit=[2.0, -0.5])


EDGE_VALUES = np.array(
    [[0, 1], [-3, 2], [np.nan, 0.25], [np.inf, -np.inf], [2, -0.5], [1e-12, 7.5]]
)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, unit: np.sign(x) * np.log1p(abs(x)) + np.expm1(-x / unit),
        lambda x, unit: np.where(np.isnan(x) | np.isinf(x), unit, np.floor(x)),
        lambda x, unit: np.maximum(x, unit) - np.minimum(1, x),
        lambda x, unit: np.clip(x, unit, None) * x.clip(-1, 1),
        lambda x, unit: (x >= unit) * 2.0 + ((x <= 0) & ~(x != 0)),
        lambda x, unit: np.hypot(x, unit) + np.square(x) + np.sqrt(x) + x**unit,
    ],
)
def test_every_documented_call_of_a_function(function):
    assert_agrees(create_custom_kind(function), EDGE_VALUES, opset=11)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, unit: np.arctan(x), "numpy.arctan"),
        (lambda x, unit: np.round(x), "numpy.round"),
        (lambda x, unit: np.add.accumulate(x), "numpy.add.accumulate"),
        (lambda x, unit: np.add(x, 1, out=x, where=x > 0), "numpy.add with where="),
        (lambda x, unit: np.asarray(x), "numpy.asarray"),
        (lambda x, unit: x - x.mean(), "ndarray.mean"),
        (lambda x, unit: x[::-1], "indexing"),
        (lambda x, unit: x if x > 0 else -x, "a branch"),
    ],
)
def test_a_call_that_cannot_be_exported_is_named(function, named):
    with pytest.raises(NotExportable, match=named):
        normserve.dumps(create_custom_kind(function), format="onnx")


def test_several_steps_run_in_order():
    normalizer = create_custom_kind(lambda x, unit: np.exp(x * unit), AffineForm.of([1, 2], [4, 8]))
    x = RNG.normal(size=(20_000, 2))
    assert_close(assert_agrees(normalizer, x), (np.exp(x * [2, -0.5]) - [1, 2]) / [4, 8], 1e-15)


@pytest.mark.parametrize(
    ("normalizer", "bad"),
    [
        (create_custom_kind(lambda x, unit: refuse(x, x > 9, lambda: "Too large.")), 10),
        (normserve.fit(np.abs(ROWS[:, :2]), kind="power", method="box-cox"), 0),
        (normserve.from_spec({"kind": "unit"}), np.inf),
        (normserve.from_spec({"kind": "per_sample"}), -np.inf),
    ],
)
def test_what_the_library_rejects_is_nan_in_a_graph(normalizer, bad):
    x = np.float32([[bad, 1], [1, 2]])
    with pytest.raises(InvalidData):
        normalizer.apply(x)
    [actual] = run_model(normserve.dumps(normalizer, format="onnx"), x)
    assert np.isnan(actual[0, 0])
    assert_close(actual[1], normalizer.apply(x[1]))


@pytest.mark.parametrize("kind", ["unit", "per_sample"])
def test_samples_of_any_magnitude(kind):
    sizes = np.array([[1e-320], [1e-200], [1], [1e200], [5e307]])
    x = np.vstack([sizes * [1, -2, 3], 1e9 + np.array([0, 1e-3, 3e-3])])
    assert_agrees(normserve.from_spec({"kind": kind}), x)


@pytest.mark.parametrize(("feature_axis", "rank"), [(1, 4), ([-1, -3], 4), (-2, 4), ([1, 2], None)])
def test_feature_axes(feature_axis, rank):
    x = RNG.normal(size=(6, 2, 3, 4)[: rank or 3]).astype("f4")
    for kind in ("standardize", "quantile"):
        assert_agrees(normserve.fit(x, kind=kind, feature_axis=feature_axis), x[:3], rank=rank)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("out_layout", ["HWC", "CHW"])
@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_images_of_any_size(layout, out_layout, flips, pad):
    normalizer = normserve.from_spec(
        IMAGENET
        | {"layout": layout, "out_layout": out_layout, "reverse_channels": flips, "pad": pad}
    )
    x = PIXELS if layout == "HWC" else PIXELS.transpose(0, 3, 1, 2).copy()
    assert_agrees(normalizer, assert_agrees(normalizer, x), "revert")
    assert_agrees(normalizer, x[0], rank=3)


def test_one_value_for_any_channels_and_half_precision():
    assert_agrees(normserve.preset("zero_to_one", dtype="float16", pad=True), PIXELS)


def test_separate_revert_parameters():
    revert = {"clip": [-1, 1], "gain": [0, 5], "shift": [3, 1]}
    normalizer = normserve.from_spec({"kind": "affine", "gain": [0, 2], "revert": revert})
    assert_agrees(normalizer, ROWS[:, :2].astype("f4"), "revert")


@pytest.mark.service
def test_members_have_independent_batches_and_dtypes(http, name, client):
    members = [IMAGENET | {"name": "camera"}, {"name": "ids", "kind": "identity"}]
    client.register(name, {"kind": "multi", "members": members})
    reply = http.get(f"/{name}/blob?format=onnx&input_dtype=camera:uint8,ids:int64&rank=ids:1")
    pixels, ids = run_model(reply.content, PIXELS, np.array([2**62 + 1] * 3))
    assert_close(pixels, client.apply(name, PIXELS, member="camera"))
    assert ids.tolist() == [2**62 + 1] * 3
    assert_problem(http.get(f"/{name}/blob?format=onnx&opset=9"), 422, "invalid_spec", "opset")


@pytest.mark.service
def test_from_the_command_line(tmp_path):
    normserve.save(normserve.from_spec({"kind": "affine", "gain": [2]}), tmp_path / "a.norm")
    run_cli(tmp_path, "convert", "a.norm", "a.onnx", "--write", "direction=revert")
    assert run_model((tmp_path / "a.onnx").read_bytes(), np.float32([[6]]))[0].tolist() == [[3]]


@pytest.mark.parametrize(
    ("spec", "options", "error"),
    [
        ({"kind": "unit"}, {"direction": "revert"}, NotRevertible),
        ({"kind": "affine", "gain": [1], "dtype": "int8"}, {}, NotExportable),
        (IMAGENET, {"rank": 2}, InvalidSpec),
        (IMAGENET, {"rank": 10**6}, InvalidSpec),
    ],
)
def test_invalid_exports_are_rejected(spec, options, error):
    with pytest.raises(error):
        normserve.dumps(normserve.from_spec(spec), format="onnx", **options)
