"""A torch module must match the library, also when it is cast, compiled, exported or saved."""

import copy
import io
import pickle
import re
from importlib.util import find_spec

import numpy as np
import pytest

import normserve
from normserve.data.dtypes import DTYPES
from normserve.errors import (
    FeatureMismatch,
    InvalidInput,
    InvalidSpec,
    InvalidTensor,
    NotExportable,
    NotRevertible,
    UnknownMember,
)
from normserve.torch import to_module
from tests.interop.test_onnx import EDGE_VALUES, FITS, PIXELS, ROWS, create_custom_kind
from tests.support import IMAGENET, ROOT, assert_close, run_example, skip_unless_available

# torch's compiler warns about torch's internal use of deprecated APIs.
pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]

STANDARD = normserve.fit(ROWS, kind="standardize")
ROBOT = normserve.from_spec(
    {
        "kind": "multi",
        "members": [
            IMAGENET | {"name": "observation.camera", "out_layout": "CHW"},
            STANDARD.spec | {"name": "observation.state"},
            {"name": "ids", "kind": "identity"},
        ],
    }
)
FUNCTIONS = ["log", "log1p", "sqrt", "asinh", "logit", "symlog"]
RECIPE = normserve.from_spec(
    {
        "kind": "per_column",
        "order": "branches",
        "inputs": 4,
        "branches": [
            {"columns": [1], "kind": "asinh"},
            {"columns": [2], "kind": "standardize", "mean": [1e5], "std": [0.1]},
            {
                "columns": [0],
                "kind": "chain",
                "steps": [
                    {"kind": "fill", "value": 1},
                    {"kind": "clip", "low": 0.2, "high": None},
                    {"kind": "log"},
                ],
            },
        ],
    }
)


@pytest.fixture(autouse=True, scope="module")
def _import_torch():
    """Import torch lazily, so that only the process that runs these tests pays for it."""
    global torch
    skip_unless_available(find_spec("torch"), "torch")
    import torch

    torch.set_num_threads(1)


def compile_function(function, backend="eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def to_tensor(array):
    return torch.tensor(array.astype("f8")).to(getattr(torch, array.dtype.name))


def assert_same(actual, expected):
    assert actual.dtype == getattr(torch, expected.dtype.name)
    assert actual.is_contiguous()
    tolerance = {2: 1e-2, 4: 2e-5, 8: 1e-7}[actual.itemsize]
    assert_close(actual.detach().double().numpy(), expected, tolerance)


def assert_agrees(normalizer, x, direction="apply", module=None):
    module = module or to_module(normalizer)
    expected, inputs = getattr(normalizer, direction)(x), to_tensor(x)
    assert_same((module if direction == "apply" else module.revert)(inputs), expected)
    assert_close(inputs.double(), x, 0)
    return expected


def can_revert(spec):
    return spec["kind"] not in ("unit", "per_sample")


@pytest.mark.parametrize("spec", FITS, ids=str)
def test_every_kind_in_both_directions_and_any_rank(spec):
    normalizer = normserve.fit(ROWS, **spec)
    module = to_module(normalizer)
    edge_rows = [[np.nan, 1, 1e5, 2], [0] * 4, [5] * 4, [1e-9] * 4, [np.nan] * 4]
    rows = np.vstack([ROWS, ROWS[:55] * 1.01, edge_rows])
    for x in (rows, rows.astype("f4"), rows[0], rows.reshape(2, 3, 5, -1, 4), rows[:1]):
        assert_agrees(normalizer, x, module=module)
    if can_revert(spec):
        y = normalizer.apply(np.vstack([ROWS, edge_rows[0]]))
        for x in (y, y.astype("f4"), y[0], np.stack([y, y * 0.9])):
            assert_agrees(normalizer, x, "revert", module)


@pytest.mark.parametrize("dtype", [item for item in DTYPES.values() if item.kind != "c"], ids=str)
def test_every_dtype(dtype):
    x = np.random.default_rng(0).integers(0, 100, (40, 3)).astype(dtype)
    for spec in ({"kind": "standardize"}, {"kind": "quantile"}, {"kind": "unit"}):
        assert_agrees(normserve.fit(x, **spec), x)
    assert_agrees(normserve.fit(x, kind="minmax"), x, "revert")


@pytest.mark.parametrize("feature_axis", [1, -2, [-1, -3], [2, -2]])
def test_feature_axes(feature_axis):
    x = np.random.default_rng(0).normal(size=(6, 2, 3, 4, 5)).astype("f4")
    for kind in ("standardize", "quantile"):
        assert_agrees(normserve.fit(x, kind=kind, feature_axis=feature_axis), x[:3])


@pytest.mark.parametrize("overrides", [{}, {"reverse_channels": True, "pad": True}], ids=str)
@pytest.mark.parametrize("out_layout", ["HWC", "CHW"])
@pytest.mark.parametrize("layout", ["HWC", "CHW"])
def test_images(layout, out_layout, overrides):
    normalizer = normserve.from_spec(
        IMAGENET | {"layout": layout, "out_layout": out_layout} | overrides
    )
    x = PIXELS if layout == "HWC" else PIXELS.transpose(0, 3, 1, 2).copy()
    for images in (x, x[0], x[np.newaxis]):
        assert_agrees(normalizer, assert_agrees(normalizer, images), "revert")


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_the_functions_and_their_slopes(kind):
    normalizer, x = normserve.from_spec({"kind": kind}), np.array([1e-3, 0.1, 0.25, 0.5, 0.9])
    x = np.r_[x, 0, -x] if kind in ("log1p", "asinh", "symlog") else x
    y = assert_agrees(normalizer, x)
    assert_agrees(normalizer, y.astype("f4"), "revert")
    module = to_module(normalizer)
    assert torch.autograd.gradcheck(module, to_tensor(x).requires_grad_())
    assert torch.autograd.gradcheck(module.revert, to_tensor(y).requires_grad_())


def test_a_recipe_that_reorders_and_drops_columns():
    module, x = to_module(RECIPE), np.vstack([ROWS[:9], [np.nan, -5, 1e5, np.nan]])
    for rows in (x, x.astype("f4"), x[0], x.reshape(2, 5, 4)):
        assert_agrees(RECIPE, assert_agrees(RECIPE, rows, module=module), "revert", module)
    # Each column also runs through the functions of the others, outside of their domains.
    module(inputs := to_tensor(x).requires_grad_()).sum().backward()
    assert_close(inputs.grad[-1], [0, 26**-0.5, 10, 0], 1e-12)
    assert_close(inputs.grad[:9, 0], np.where(x[:9, 0] < 0.2, 0, 1 / x[:9, 0]), 1e-12)


WINDOWS = [
    {"over": 1},
    {"over": 1, "center": "last", "scale": "mean_abs"},
    {"over": 1, "center": "median", "scale": "mad"},
    {"over": [0, 1], "quantiles": [0.1, 0.9]},
]


@pytest.mark.parametrize("options", WINDOWS, ids=str)
def test_a_forecast_is_reverted_by_its_window(options):
    normalizer = normserve.from_spec({"kind": "per_sample"} | options)
    rng = np.random.default_rng(0)
    window, forecast = rng.normal(1e6, 9, (3, 8, 2)), rng.normal(size=(3, 5, 2))
    window[0, -1], window[1] = np.nan, 4
    module = to_module(normalizer)
    assert_agrees(normalizer, window, module=module)
    for inputs in (forecast, forecast.astype(DTYPES["bfloat16"])):
        expected = normalizer.revert(inputs, context=window)
        assert_same(module.revert(to_tensor(inputs), context=to_tensor(window)), expected)
    past, future = to_tensor(window).requires_grad_(), to_tensor(forecast).requires_grad_()
    (module.revert(future, past).sum() + module(past).nansum()).backward()
    assert past.grad.isfinite().all()
    assert future.grad.isfinite().all()


def test_a_forecaster_compiles_and_exports_with_a_free_batch_and_length():
    steps = [{"kind": "asinh"}, {"kind": "per_sample", "center": "median", "scale": "range"}]
    normalizer = normserve.from_spec({"kind": "chain", "steps": steps})

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = to_module(normalizer)

        def forward(self, window):
            return self.scale.revert(self.scale(window)[:, -2:] / 2, context=window)

    x, free = ROWS[:, 1].reshape(10, 30), torch.export.Dim.DYNAMIC
    example = (to_tensor(x[:3, :7]),)
    exported = torch.export.export(Forecaster(), example, dynamic_shapes=({0: free, 1: free},))
    for run in (compile_function(Forecaster()), exported.module()):
        assert_same(
            run(to_tensor(x)), normalizer.revert(normalizer.apply(x)[:, -2:] / 2, context=x)
        )


def test_a_context_must_suit_the_data():
    module, y = to_module(normserve.from_spec({"kind": "per_sample"})), torch.ones(3, 2)
    for shape in ((1, 9), (9,), (3, 0), (3, 9, 1)):
        with pytest.raises(FeatureMismatch, match=r"context.*\(3, 2\)"):
            module.revert(y, torch.ones(shape))
    with pytest.raises(NotRevertible, match="context"):
        module.revert(y)
    with pytest.raises(InvalidTensor, match=r"context.*per_sample"):
        to_module(STANDARD).revert(torch.ones(4), y)


def test_a_plugin_kind():
    def apply_formula(x, unit):
        return np.sign(x) * np.log1p(abs(x)) + np.maximum(np.floor(x), unit) + x**unit

    assert_agrees(create_custom_kind(apply_formula), EDGE_VALUES)
    with pytest.raises(NotExportable, match=r"numpy\.arctan"):
        to_module(create_custom_kind(lambda x, unit: np.arctan(x)))


def test_a_multi():
    data = {"observation.state": ROWS, "observation.camera": PIXELS}
    module, tensors = to_module(ROBOT), {name: to_tensor(x) for name, x in data.items()}
    exported = torch.export.export(module, (tensors,)).module()
    for run in (module, compile_function(module), exported):
        results = run(tensors)
        assert list(results) == list(data)
        for name, expected in ROBOT.apply(data).items():
            assert_same(results[name], expected)
    assert_same(module.revert(results)["observation.state"], ROWS)
    assert module.half()(torch.tensor([2**62 + 1]), member="ids").tolist() == [2**62 + 1]
    with pytest.raises(UnknownMember, match=r"observation\.state.*'action'"):
        module({"action": torch.zeros(1)})
    with pytest.raises(FeatureMismatch, match=r"member 'observation\.state'"):
        module({"observation.state": torch.zeros(1)})


@pytest.mark.parametrize("spec", FITS, ids=str)
def test_gradients_are_the_slopes_of_the_library(spec):
    normalizer = normserve.fit(ROWS[:, :2], **spec)
    module, rows = to_module(normalizer), ROWS[:20, :2] * 1.001
    weights = np.random.default_rng(0).normal(size=rows.shape)
    directions = [(normalizer.apply, module, rows)]
    if can_revert(spec):
        directions.append((normalizer.revert, module.revert, normalizer.apply(rows) * 0.99 + 1e-4))
    for library_function, module_function, x in directions:
        inputs = to_tensor(x).requires_grad_()
        assert_same(result := module_function(inputs), library_function(x))
        result.backward(to_tensor(weights))
        for index in np.ndindex(3, 2):
            step = np.zeros_like(x)
            step[index] = 1e-7
            slope = (
                np.sum((library_function(x + step) - library_function(x - step)) * weights) / 2e-7
            )
            assert_close(inputs.grad[index], slope, 1e-4)


@pytest.mark.parametrize("spec", FITS, ids=str)
def test_gradients_are_finite_at_nan_ties_and_constant_samples(spec):
    module = to_module(normserve.fit(ROWS, **spec))
    edge_rows = [[np.nan, 1, 1e5, 2], [0] * 4, [5] * 4, [-1e9, 1e9, 0, 3], [np.nan] * 4]
    for function in (module, module.revert)[: 1 + can_revert(spec)]:
        x = to_tensor(np.vstack([ROWS[:9], edge_rows])).requires_grad_()
        y = function(x)
        y[y.isfinite()].sum().backward()
        assert x.grad.isfinite().all()


def test_the_slope_at_zero_of_a_mirrored_function_with_a_hidden_branch():
    # With a lambda of 0, the unselected branch divides 0 by 0.
    spec = {"kind": "power", "lambdas": [0, 2, 0.5], "mean": [0] * 3, "std": [1, 2, 4]}
    module = to_module(normserve.from_spec(spec))
    exported = torch.export.export(module, (torch.ones(1, 3, requires_grad=True),)).module()
    for run in (module, compile_function(module, "aot_eager"), exported):
        x = torch.zeros(1, 3, requires_grad=True)
        run(x).sum().backward()
        assert x.grad.tolist() == [[1, 0.5, 0.25]]


@pytest.mark.parametrize(
    "normalizer",
    [
        STANDARD,
        RECIPE,
        normserve.fit(ROWS, kind="quantile", n_quantiles=4),
        normserve.from_spec({"kind": "unit"}),
    ],
    ids=lambda item: item.kind,
)
def test_both_directions_compile_and_export_with_a_free_batch(normalizer):
    spec, x = normalizer.spec, ROWS[:16].astype("f4")

    class BothWays(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.front = to_module(normalizer)

        def forward(self, x, y):
            return self.front(x), (self.front.revert(y) if can_revert(spec) else y)

    y, batch = normalizer.apply(x), {0: torch.export.Dim("batch")}
    exported = torch.export.export(
        BothWays(), (to_tensor(x[:5]), to_tensor(y[:5])), dynamic_shapes=(batch, batch)
    )
    for run in (compile_function(BothWays()), exported.module()):
        applied, reverted = run(to_tensor(x), to_tensor(y))
        assert_same(applied, y)
        assert_same(reverted, normalizer.revert(y) if can_revert(spec) else y)


def test_one_compiled_function_tells_normalizers_ranks_and_dtypes_apart():
    run = compile_function(lambda module, x: module(x), "aot_eager", dynamic=True)
    for high in (0.5, 0.7, None):
        normalizer = normserve.fit(ROWS, kind="minmax", clip=[0.2, high])
        module = to_module(normalizer)
        for x in (ROWS, ROWS[:7], ROWS[0].astype("f4")):
            assert_same(run(module, to_tensor(x)), normalizer.apply(x))


def test_the_normalizers_of_many_folds_share_compiled_code():
    run = compile_function(lambda module, x: module(x))
    for fold in np.array_split(ROWS, 12):  # More than torch's recompilation limit.
        normalizer = normserve.fit(fold, kind="standardize")
        assert_same(run(to_module(normalizer), to_tensor(ROWS)), normalizer.apply(ROWS))


def test_the_default_compiler():
    normalizer = normserve.preset("imagenet", out_layout="CHW")
    actual = compile_function(to_module(normalizer), "inductor")(to_tensor(PIXELS))
    assert_same(actual, normalizer.apply(PIXELS))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(strict):
    exported = torch.export.export(to_module(STANDARD), (to_tensor(ROWS),), strict=strict)
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    assert_same(torch.export.load(file).module()(to_tensor(ROWS)), STANDARD.apply(ROWS))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_casting_the_model_preserves_the_parameters(name):
    dtype, x = getattr(torch, name), ROWS.astype("f4")
    model = torch.nn.Sequential(to_module(STANDARD), torch.nn.Linear(4, 1))
    for cast in (model.half, lambda: model.type(dtype), model.float, lambda: model.to(dtype)):
        cast()
        assert_agrees(STANDARD, assert_agrees(STANDARD, x, module=model[0]), "revert", model[0])
    for narrow in (torch.uint8, dtype):
        assert model(torch.ones(2, 4, dtype=narrow)).dtype == dtype
    assert model[0].revert(torch.zeros(4, dtype=dtype)).tolist() == [*STANDARD.mean.astype("f4")]
    assert model.float()(torch.ones(2, 4, dtype=torch.uint8)).dtype == torch.float32
    assert_same(to_module(STANDARD, dtype=dtype)(to_tensor(x)), STANDARD.apply(x, dtype=name))


def test_buffers_that_are_cast_directly_are_rejected():
    module = to_module(STANDARD)
    for buffer in module.buffers():
        buffer.data = buffer.half()
    with pytest.raises(InvalidSpec, match=r"table0.*float16"):
        module(to_tensor(ROWS))


@pytest.mark.parametrize("kind", ["standardize", "quantile"])
def test_it_follows_the_device(kind):
    normalizer = normserve.fit(ROWS, kind=kind)
    module = to_module(normalizer).to("meta")
    assert not list(module.parameters())
    assert {buffer.device.type for buffer in module.buffers()} == {"meta"}
    result = module(torch.empty(7, 4, device="meta"))
    assert (result.device.type, result.shape) == ("meta", (7, 4))
    assert_agrees(normalizer, ROWS, module=module.to_empty(device="cpu"))
    assert all(buffer.is_shared() for buffer in module.share_memory().buffers())


def test_a_state_dict_of_the_same_normalizer_loads_exactly():
    def create_model():
        return torch.nn.Sequential(to_module(STANDARD), torch.nn.Linear(4, 1))

    torch.save(create_model().state_dict(), file := io.BytesIO())
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    halved = {key: x.half() if x.is_floating_point() else x for key, x in saved.items()}
    with torch.device("meta"):
        empty = create_model()
    for target, state, assign in (
        (create_model(), saved, False),
        (create_model(), halved, False),
        (empty, saved, True),
    ):
        target.load_state_dict(state, assign=assign)
        assert_agrees(STANDARD, ROWS, module=target[0])


@pytest.mark.parametrize("strict", [False, True])
def test_a_state_dict_of_another_normalizer_is_rejected(strict):
    module, other = to_module(STANDARD), normserve.fit(ROWS[:99], kind="standardize")
    with pytest.raises(RuntimeError, match=f"{other.digest}.*{STANDARD.digest}"):
        module.load_state_dict(to_module(other).state_dict(), strict=strict)
    tables = {key: x for key, x in to_module(other).state_dict().items() if key != "sha256"}
    assert module.load_state_dict(tables, strict=False).missing_keys == ["sha256"]
    assert_agrees(STANDARD, ROWS, module=module)


def test_a_state_dict_with_the_members_swapped_is_rejected():
    def create_multi(*names):
        members = [
            {"name": name, "kind": "maxabs", "max_abs": [2 + i]} for i, name in enumerate(names)
        ]
        return to_module(normserve.from_spec({"kind": "multi", "members": members}))

    with pytest.raises(RuntimeError, match="digest"):
        create_multi("a", "b").load_state_dict(create_multi("b", "a").state_dict())


def test_copies_and_pickles_work_and_hold_no_training_values():
    values = np.random.default_rng(0).normal(size=(5000, 4))
    normalizer = normserve.fit(values, kind="robust")
    module = to_module(normalizer)
    assert_agrees(normalizer, ROWS, module=module)
    pickled = pickle.dumps(module)
    assert len(pickled) < values.nbytes / 10
    for clone in (copy.deepcopy(module), pickle.loads(pickled)):
        assert_agrees(normalizer, ROWS[0], module=clone)
        assert_agrees(normalizer, ROWS, "revert", module=clone)


def test_bad_input():
    module = to_module(STANDARD)
    for call, error, mentions in (
        (lambda: module(torch.ones(5, 1)), FeatureMismatch, r"4.*axis 1.*\(5, 1\)"),
        (lambda: module(ROWS), InvalidTensor, "ndarray"),
        (lambda: module(torch.ones(4, dtype=torch.complex64)), InvalidTensor, "complex64"),
        (lambda: module(torch.ones(4), member="a"), UnknownMember, "'a'"),
        (lambda: to_module(STANDARD.spec), InvalidInput, "Normalizer"),
        (lambda: to_module(STANDARD, dtype=torch.int8), InvalidInput, "int8"),
        (lambda: to_module(normserve.preset("imagenet", dtype="uint8")), NotExportable, "uint8"),
    ):
        with pytest.raises(error, match=mentions):
            call()
    with pytest.raises(NotRevertible):
        to_module(normserve.from_spec({"kind": "unit"})).revert(torch.ones(2))


def test_the_example_in_the_docs():
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/exports.md").read_text(), re.DOTALL)
    exec(source, names := {})
    assert names["model"](names["pixels"]).dtype == torch.bfloat16


def test_the_resnet_example():
    output = run_example("resnet.py")
    assert output.count("logits match") == 2
