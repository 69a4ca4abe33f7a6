"""Imported Pipelines and ColumnTransformers must match scikit-learn, or be rejected."""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special
from sklearn import preprocessing as sk
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_selector
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline, make_pipeline

import normserve
from normserve.errors import InvalidData, InvalidSpec
from normserve.sklearn import NormalizerTransformer
from tests.interop.test_onnx import assert_agrees
from tests.kinds.test_recipes import run_onnx
from tests.support import assert_close, import_onnxruntime, run_example, skip_unless_available

NAMES = list("abcdef")


def create_frame(seed, rows=60):
    """Return skewed columns of different magnitudes, with missing values."""
    rng = np.random.default_rng(seed)
    values = rng.lognormal(np.arange(6) / 2, 0.6, (rows, 6))
    return pd.DataFrame(np.where(rng.random(values.shape) < 0.1, np.nan, values), columns=NAMES)


FRAME, FRESH = create_frame(0), create_frame(1)
FULL = FRAME.fillna(1.0)
MIXED = FRAME.assign(city=["Oslo", "Rome", "Lima"] * 20)[["a", "city", *NAMES[1:]]]


def create_column_transformer(*branches, **options):
    return ColumnTransformer(list(branches), **options)


class RandomPipelines:
    """Draws nested transformers. It fits each step, to get the input of the next one."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_transformer(self, x, depth):
        if not depth:
            return self.draw_step(x, 0)
        draw_functions = [self.draw_pipeline, self.draw_branches]
        if depth < 3:
            draw_functions.append(self.draw_step)
        return self.choose(*draw_functions)(x, depth - 1)

    def draw_step(self, x, _):
        x = np.asarray(x, float)
        has_empty, has_missing = np.isnan(x).all(0).any(), np.isnan(x).any()
        imputer = SimpleImputer(
            strategy=self.choose("mean", "median", "most_frequent", "constant"),
            fill_value=2.5,
            keep_empty_features=bool(np.isnan(x).all() or self.choose(False, True)),
        )
        if has_empty:
            return imputer
        functions = [np.arcsinh, None]
        if np.nanmin(x) > 0.01:
            functions += [np.log, np.log1p, np.sqrt]
        # A power or a rank is ill-conditioned for values that differ only by rounding.
        is_spread = all(len(np.unique(column.round(6))) > 20 for column in x.T)
        steps = [
            imputer,
            sk.FunctionTransformer(self.choose(*functions), feature_names_out="one-to-one"),
            sk.StandardScaler(with_mean=self.choose(True, False)),
            sk.MinMaxScaler(self.choose((0, 1), (1, 3)), clip=self.choose(True, False)),
            self.choose(sk.MaxAbsScaler(), sk.RobustScaler()),
        ]
        # Both are always drawn, so that the random sequence does not depend on the data.
        nonlinear_step = self.choose(sk.QuantileTransformer(n_quantiles=17), sk.PowerTransformer())
        sample_step = sk.Normalizer(self.choose("l1", "l2", "max"))
        if is_spread:
            steps.append(nonlinear_step)
        if not has_missing:
            steps.append(sample_step)
        return self.choose(*steps)

    def draw_pipeline(self, x, depth):
        steps = []
        for number in range(self.rng.integers(1, 4)):
            step = self.draw_transformer(x, depth)
            steps.append((f"step{number}", step))
            x = clone(step).fit_transform(x)
        if self.choose(True, False, False):
            steps.insert(self.rng.integers(len(steps) + 1), ("nothing", "passthrough"))
        return Pipeline(steps)

    def draw_branches(self, x, depth):
        width = x.shape[1]
        cuts = np.sort(self.rng.integers(1, width + 1, 3))
        *sets, rest = np.split(self.rng.permutation(width), cuts)
        frame, branches = pd.DataFrame(x), []
        for number, indices in enumerate(sets):
            selection, indices = self.draw_selection(x, indices)
            part = frame.iloc[:, indices] if hasattr(x, "columns") else x[:, indices]
            transformer = (
                self.draw_transformer(part, depth) if len(indices) else sk.StandardScaler()
            )
            choices = [transformer, transformer, transformer, "passthrough"]
            if number:
                choices.append("drop")
            transformer = self.choose(*choices)
            branches.append((f"branch{number}", transformer, selection))
        others = self.draw_step(frame.iloc[:, np.sort(rest)], 0) if len(rest) else sk.MinMaxScaler()
        return ColumnTransformer(
            branches,
            remainder=self.choose("drop", "passthrough", others),
            transformer_weights=self.choose(None, {"branch0": -0.5, "remainder": 3}),
        )

    def draw_selection(self, x, indices):
        """Return a random column selector for `indices`, and the column order that it produces."""
        width, listed = x.shape[1], indices.tolist()
        ways = [
            (listed, indices),
            ((indices - width).tolist(), indices),
            (np.isin(range(width), indices), np.sort(indices)),
            (lambda _: listed, indices),
        ]
        if hasattr(x, "columns"):
            ways += [(list(x.columns[indices]), indices)] * 2
        if listed and np.ptp(indices) == len(indices) - 1:
            ways.append((slice(min(listed), max(listed) + 1), np.sort(indices)))
        return self.choose(*ways)


# In the last, a column is dropped after a Normalizer has read it.
@pytest.mark.system
@pytest.mark.parametrize("seed", [*range(60), 117])
def test_random_nested_pipelines(seed):
    frame = create_frame(seed).assign(**({"c": np.nan} if seed % 5 == 0 else {}))
    fresh = frame.sample(frac=1, random_state=0).clip(frame.min() * 1.1, frame.max(), axis=1) * 0.99
    x, rows = (frame, fresh) if seed % 2 else (frame.to_numpy(), fresh.to_numpy())
    # The warning about the empty column.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        original = RandomPipelines(seed).draw_transformer(x, 3)
        if seed % 4 == 1:
            original.set_output(transform="pandas")
        expected = np.asarray(original.fit(x).transform(rows))
        normalizer = normserve.from_sklearn(original, sample=x)

    assert_close(normalizer.apply(fresh.to_numpy()), expected, 1e-9)
    assert normserve.loads(normserve.dumps(normalizer)) == normalizer
    if seed % 2:
        shuffled = fresh[NAMES[::-1]].assign(note="text")
        result = normalizer.apply(shuffled)
        assert sorted(result) == sorted(shuffled)
        assert_close(result[list(normalizer.output_columns)], expected, 1e-9)
        if "'order': 'branches'" in str(normalizer.spec):
            assert_close(result.iloc[:, : expected.shape[1]], expected, 1e-9)
    if seed % 8 == 0:
        assert_agrees(normalizer, fresh.to_numpy())


def test_the_order_and_width_of_the_model_and_the_way_back():
    original = create_column_transformer(
        ("logs", make_pipeline(sk.FunctionTransformer(np.log), sk.StandardScaler()), ["e", "b"]),
        ("nothing", PCA(), []),
        ("gone", "drop", ["a"]),
        ("range", sk.MinMaxScaler(), slice("c", "d")),
        remainder="passthrough",
        transformer_weights={"range": 2},
        verbose_feature_names_out=False,
    ).fit(FRAME)
    normalizer = normserve.from_sklearn(original)
    assert normalizer.output_columns == tuple("ebcdf")
    assert_close(y := normalizer.apply(FRESH.to_numpy()), original.transform(FRESH), 1e-12)
    assert_close(normalizer.revert(y), FRESH.assign(a=np.nan), 1e-12)
    assert_close(normalizer.revert(normalizer.apply(FRESH))[NAMES], FRESH, 1e-12)
    assert normalizer.origin.describe() == {"format": "sklearn", "class": "ColumnTransformer"}


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_a_frame_keeps_the_columns_that_are_read_and_then_dropped(container):
    original = make_pipeline(
        sk.Normalizer(), create_column_transformer(("z", sk.StandardScaler(), [4, 1]))
    ).fit(FULL)
    expected = np.c_[original.transform(FULL), FULL[list("acdf")]]
    result = normserve.from_sklearn(original).apply(container(FULL))
    assert_close(result.to_numpy(), expected, 1e-12)


def test_a_labelled_row_comes_in_the_order_of_a_model_without_names():
    original = create_column_transformer(
        ("z", sk.StandardScaler(), [4, 1]), remainder="passthrough"
    )
    expected = original.fit_transform(FULL.to_numpy())[0]
    normalizer = normserve.from_sklearn(original)
    for row in (FULL.iloc[0], next(FULL.itertuples(index=False))):
        assert_close(normalizer.apply(row), expected, 1e-12)
    assert_close(normalizer.revert(pd.Series(expected, list("ebacdf"))), FULL.iloc[0], 1e-12)


@pytest.mark.parametrize("remainder", ["drop", "passthrough"])
@pytest.mark.parametrize("fitted_on", [pd.DataFrame, np.asarray])
@pytest.mark.parametrize("used_on", [pd.DataFrame, np.asarray])
def test_as_a_transformer_it_stands_for_the_original(remainder, fitted_on, used_on):
    original = create_column_transformer(("z", sk.StandardScaler(), [4, 1]), remainder=remainder)
    expected = original.fit_transform(fitted_on(FULL))
    x = used_on(FULL[NAMES[::-1]] if fitted_on is used_on is pd.DataFrame else FULL)
    transformer = NormalizerTransformer(normalizer=normserve.from_sklearn(original)).fit(x)
    assert_close(transformer.transform(x), expected, 1e-12)
    labels = list(x) if used_on is pd.DataFrame else [f"x{index}" for index in range(6)]
    first = ["e", "b"] if used_on is pd.DataFrame else ["x4", "x1"]
    names = first if remainder == "drop" else first + sorted(set(labels) - set(first))
    assert list(transformer.get_feature_names_out()) == names
    expected_reverted = np.where(np.isin(labels, names), x, np.nan)
    assert_close(transformer.inverse_transform(expected), expected_reverted, 1e-12)


def create_categorical_transformer(**options):
    numbers = make_pipeline(SimpleImputer(), sk.StandardScaler(with_mean=False))
    return create_column_transformer(
        ("categories", sk.OneHotEncoder(), ["city"]),
        ("numbers", numbers, make_column_selector(dtype_include="number")),
        **options,
    )


@pytest.mark.parametrize("sparse_threshold", [0, 1])
def test_a_skipped_branch_is_left_to_the_caller(sparse_threshold):
    original = create_categorical_transformer(sparse_threshold=sparse_threshold).fit(MIXED)
    with pytest.raises(InvalidSpec, match=r"'categories'.*OneHotEncoder.*skip="):
        normserve.from_sklearn(original)
    normalizer = normserve.from_sklearn(original, skip=["categories"], sample=MIXED)
    result = normalizer.apply(MIXED)
    assert result["city"].equals(MIXED["city"])
    assert_close(result[NAMES], original.named_transformers_["numbers"].transform(FRAME), 1e-12)
    assert normalizer.origin.describe()["skip"] == "categories"


def test_steps_after_a_skipped_branch_keep_the_imported_columns():
    later = create_column_transformer(
        ("some", sk.MinMaxScaler(), [8, 1, 4]), ("more", sk.RobustScaler(), [3, 0])
    )
    original = Pipeline([("first", create_categorical_transformer()), ("later", later)]).fit(MIXED)
    for skip in ("categories", ["first__categories"]):
        normalizer = normserve.from_sklearn(original, skip=skip, sample=MIXED)
        assert normalizer.output_columns == ("f", "b", "a")
        actual = normalizer.apply(MIXED)[["f", "b", "a"]]
        assert_close(actual, original.transform(MIXED)[:, [0, 2, 3]], 1e-12)
    assert "'later__some' also works on what the skipped 'first__cat" in normalizer.warnings[0]


def test_a_column_may_also_be_in_a_branch_that_is_skipped_or_dropped():
    original = create_column_transformer(
        ("bins", sk.Binarizer(), ["a"]), ("no", "drop", ["a"]), ("z", sk.StandardScaler(), ["a"])
    ).fit(FULL)
    actual = normserve.from_sklearn(original, skip=["bins"]).apply(FULL.to_numpy())
    assert_close(actual, original.transform(FULL)[:, 1:], 1e-12)


@pytest.mark.parametrize(
    ("imputer", "x"),
    [
        (SimpleImputer(strategy=np.max), FRAME),
        (SimpleImputer(missing_values=pd.NA), FRAME.astype("Float64")),
        (SimpleImputer(add_indicator=True), FULL),
        (SimpleImputer(strategy="median"), (FULL * 9).astype(int)),
        (SimpleImputer(strategy="constant", fill_value=0.1), FRAME.astype("f4")),
        (SimpleImputer(strategy="most_frequent"), FRAME.astype(object)),
        (SimpleImputer(keep_empty_features=True), FRAME.assign(b=np.nan)),
        (SimpleImputer(), FRAME.assign(b=np.nan)),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipping features")
def test_imputers(imputer, x):
    normalizer = normserve.from_sklearn(imputer.fit(x))
    assert_close(normalizer.apply(FRESH.to_numpy()), imputer.transform(FRESH), 0)


@pytest.mark.parametrize(
    ("function", "inverse"),
    [
        (np.log, np.exp),
        (np.log1p, np.expm1),
        (np.sqrt, np.square),
        (np.arcsinh, np.sinh),
        (special.logit, special.expit),
        (None, None),
    ],
)
def test_functions_need_no_fit(function, inverse):
    original, x = sk.FunctionTransformer(function, inverse), np.array([[0.1, 0.5, 0.99]])
    normalizer = normserve.from_sklearn(original, sample=x)
    assert_close(normalizer.apply(x), original.transform(x), 1e-14)
    assert_close(normalizer.revert(x), original.inverse_transform(x), 1e-14)


LOG_SCALE = make_pipeline(sk.FunctionTransformer(np.log1p, np.expm1), sk.StandardScaler())


@pytest.mark.parametrize("target", ["f", ["f"], ["e", "f"]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"transformer": LOG_SCALE},
        {"transformer": sk.QuantileTransformer(n_quantiles=20)},
        {"func": np.log, "inverse_func": np.exp},
        {},
    ],
    ids=["pipeline", "scaler", "functions", "nothing"],
)
def test_the_target_of_a_regressor(options, target):
    x, y = FULL[["a", "b"]], FULL[target]
    model = TransformedTargetRegressor(Ridge(), **options).fit(x, y)
    raw = model.regressor_.predict(x)
    normalizer = normserve.from_sklearn(model, sample=y.to_numpy())
    shaped = raw if isinstance(target, str) else raw.reshape(len(x), -1)
    assert_close(normalizer.revert(shaped).ravel(), model.predict(x).ravel(), 1e-12)
    inner = normserve.from_sklearn(model.transformer_)
    assert_close(inner.revert(raw.reshape(len(x), -1)).ravel(), model.predict(x).ravel(), 1e-12)


class Doubling(Pipeline):
    def transform(self, x):
        return 2 * super().transform(x)


class Reversing(ColumnTransformer):
    def _hstack(self, parts, **options):
        return super()._hstack(parts[::-1], **options)


def nest_step(step):
    inner = create_column_transformer(("inner", Pipeline([("last", step)]), ["b", "a"]))
    return Pipeline([("outer", inner)])


@pytest.mark.parametrize(
    ("step", "mentions"),
    [
        (sk.PolynomialFeatures(), "PolynomialFeatures"),
        (sk.FunctionTransformer(np.tanh), r"func.*'tanh'"),
        (sk.FunctionTransformer(lambda x: np.log(x)), r"func.*'<lambda>'"),
        (sk.FunctionTransformer(partial(np.log)), r"func.*functools\.partial"),
        (sk.FunctionTransformer(np.log, kw_args={"dtype": "f4"}), "kw_args"),
        (sk.FunctionTransformer(np.log1p, np.exp, check_inverse=False), "'exp'.*'expm1'"),
        (sk.FunctionTransformer(None, np.exp), r"inverse_func.*'exp'"),
        (SimpleImputer(missing_values=1.0), r"missing_values.*1\.0"),
        (Doubling([("z", sk.StandardScaler())]), r"Doubling.*\btransform\b"),
        (Reversing([("z", sk.StandardScaler(), [0])]), r"Reversing.*_hstack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_that_cannot_be_had_exactly_is_rejected_with_its_path(step, mentions):
    with pytest.raises(InvalidSpec, match=f"'outer__inner__last'.*{mentions}"):
        normserve.from_sklearn(nest_step(step).fit(FULL))


Z = ("z", sk.StandardScaler(), ["a"])
TWICE = create_column_transformer(
    ("x", create_column_transformer(Z), ["a"]),
    ("y", create_column_transformer(("z", "passthrough", ["b"])), ["b"]),
)


@pytest.mark.parametrize(
    ("original", "skip", "mentions"),
    [
        (
            create_column_transformer(Z, ("m", "passthrough", ["b", "a"])),
            [],
            r"'a'.*'z'.*'m'",
        ),
        (nest_step(SimpleImputer(add_indicator=True)), [], r"add_indicator.*0 \('b'\), 1 \('a'\)"),
        (
            create_column_transformer(("c", SimpleImputer(strategy="most_frequent"), ["city"])),
            [],
            "'c'.*'city'",
        ),
        (create_column_transformer(Z), ["z"], r"ColumnTransformer.*skipped"),
        (create_column_transformer(Z), ["zz"], r"'zz'.* 0.*'z', 'remainder'"),
        (TWICE, ["z"], r"'z'.* 2.*'x__z', 'y__z'"),
        (
            make_pipeline(create_categorical_transformer(), sk.Normalizer()),
            ["categories"],
            r"Normalizer.*categories'",
        ),
        (
            make_pipeline(
                create_categorical_transformer(sparse_threshold=1),
                sk.QuantileTransformer(n_quantiles=9),
            ),
            ["categories"],
            "sparse",
        ),
        (
            make_pipeline(create_categorical_transformer(), Ridge()),
            ["categories"],
            r"'ridge'.*pipeline\[:-1\]",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_transformers_are_rejected(original, skip, mentions):
    with pytest.raises(InvalidSpec, match=mentions):
        normserve.from_sklearn(clone(original).fit(MIXED, FULL["a"]), skip=skip)


@pytest.mark.parametrize(
    "original",
    [
        create_column_transformer(Z),
        nest_step(SimpleImputer()),
        LOG_SCALE,
        SimpleImputer(),
        TransformedTargetRegressor(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_fitted_is_rejected(original):
    with pytest.raises(InvalidSpec, match="not fitted"):
        normserve.from_sklearn(
            original, skip=["z"] if isinstance(original, ColumnTransformer) else []
        )


def test_a_target_whose_predictions_are_never_reverted_is_rejected():
    model = TransformedTargetRegressor(
        transformer=sk.FunctionTransformer(np.log), check_inverse=False
    )
    with pytest.raises(InvalidSpec, match=r"inverse_func.*None"):
        normserve.from_sklearn(model.fit(FULL, FULL["a"]))


def test_a_column_twice_in_one_branch_is_rejected():
    with pytest.raises(InvalidSpec, match=r"column 0.*'z'.*'z'"):
        normserve.from_sklearn(
            create_column_transformer(("z", "passthrough", [0, -6])).fit(FULL.to_numpy())
        )


class Shifting(sk.StandardScaler):
    """Inherits `transform`, but changes its result."""

    shift = 0

    def __getattribute__(self, name):
        attribute = super().__getattribute__(name)
        if name == "transform":
            return lambda x: attribute(x) + self.shift
        return attribute


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, np.asarray])
def test_a_sample_shows_a_difference(container):
    x = container(FRAME)
    original = create_column_transformer(("m", sk.MinMaxScaler(), [4]), ("z", Shifting(), [2])).fit(
        x
    )
    assert normserve.from_sklearn(original, sample=x).kind == "per_column"
    original.named_transformers_["z"].shift = 1e-4
    with pytest.raises(InvalidSpec, match=r"row \d.*column (2|'c')"):
        normserve.from_sklearn(original, sample=x)


def test_a_sample_is_left_as_it_is_and_must_be_one():
    x = FULL.to_numpy(copy=True)
    original = make_pipeline(sk.StandardScaler(copy=False)).fit(x.copy())
    normserve.from_sklearn(original, sample=x)
    assert_close(x, FULL, 0)
    for sample in (x[:, :2], x[:0], "rows"):
        with pytest.raises(InvalidData, match="sample"):
            normserve.from_sklearn(original, sample=sample)


@pytest.mark.system
def test_the_tabular_example(server):
    import_onnxruntime()
    output = run_example("tabular.py", server.url)
    ways = ["One JSON record at a time", "A fit in seven batches", "ONNX Runtime", "torch"]
    matched = [line.partition(" matches scikit-learn")[0] for line in output.splitlines()]
    assert matched[:3] == ways[:3]
    skip_unless_available(find_spec("torch"), "torch")
    assert matched == ways


@pytest.mark.parametrize("scalers", [[], [sk.StandardScaler()]])
def test_a_negative_prediction_is_squared_as_by_the_original(scalers):
    root = sk.FunctionTransformer(np.sqrt, np.square)
    model = TransformedTargetRegressor(Ridge(0), transformer=make_pipeline(root, *scalers))
    model.fit([[1], [2], [3]], [1, 4, 9])
    normalizer = normserve.loads(normserve.dumps(normserve.from_sklearn(model)))
    predictions = model.regressor_.predict([[-2], [5]])
    assert_close(normalizer.revert(predictions), model.predict([[-2], [5]]), 1e-12)
    assert_close(run_onnx(normalizer, predictions[None], "revert"), [[4, 25]], 1e-12)
