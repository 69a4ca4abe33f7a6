"""Each kernel is bit-identical to its NumPy reference, and both match the formula."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normserve
from normserve.data.dtypes import BFLOAT16, FLOAT16, FLOAT32
from normserve.data.transform_options import APPLY
from normserve.engine import scan, threads
from normserve.engine.fused import FusedPass
from normserve.engine.staged import StagedPass
from normserve.stats.moments import Moments
from tests.strategies import (
    array_views,
    dtypes,
    feature_axes,
    generate_values,
    generators,
    shapes,
    use_numpy_backend,
)
from tests.support import IMAGENET, ROOT, assert_close, assert_same_bits

SPECIAL = (np.nan, np.inf, -np.inf, -0.0)
out_dtypes = st.sampled_from([None, None, "float32", "float64", "float16", "bfloat16"])
directions = st.sampled_from(["apply", "apply", "revert"])


def broadcast_to_axes(parameter, axes, rank):
    parameter = np.reshape(parameter, np.shape(parameter) + (1,) * (rank - len(axes)))
    return np.moveaxis(parameter, range(len(axes)), axes)


def draw_mask(data, rng, shape, axes):
    """Return the mask to pass, and its boolean broadcast to `shape`."""
    form = data.draw(st.sampled_from([None, None, "whole", "samples"]))
    if form is None:
        return None, np.ones(shape, bool)
    dropped = () if form == "whole" else tuple(axis % len(shape) for axis in axes)
    valid_mask = rng.random([1 if axis in dropped else n for axis, n in enumerate(shape)]) < 0.8
    mask = valid_mask.squeeze(dropped).astype(
        data.draw(st.sampled_from([bool, np.int64, np.float32]))
    )
    return data.draw(array_views(mask)) if mask.ndim else mask, np.broadcast_to(valid_mask, shape)


def assert_matches_reference(expected, spec, direction, x, data, **options):
    original = x.copy()
    actual = getattr(normserve.from_spec(spec), direction)(x, **options)
    with use_numpy_backend():
        assert_same_bits(actual, getattr(normserve.from_spec(spec), direction)(x, **options))
    assert actual.flags.c_contiguous
    assert_same_bits(x, original)
    out = data.draw(array_views(np.ones_like(actual), writable=True))
    assert getattr(normserve.from_spec(spec), direction)(x, out=out, **options) is out
    assert_same_bits(out, actual)
    if actual.dtype == FLOAT16:
        actual, expected = (
            np.clip(array.astype(np.float64), -6e4, 6e4) for array in (actual, expected)
        )
    assert_close(actual, expected, 2e-5 if out.itemsize > 2 else 1e-2)


@pytest.mark.system
@given(st.data(), shapes(), dtypes, out_dtypes, directions, generators)
def test_affine_kernel(data, shape, dtype, out_dtype, direction, rng):
    axes = data.draw(feature_axes(len(shape)))
    features = [shape[axis] for axis in axes]
    varying = features if data.draw(st.booleans()) else ()
    parameters = {
        "center": rng.normal(0, data.draw(st.sampled_from([1, 1, 1e5])), features),
        "scale": rng.uniform(0.5, 9, features),
        "gain": np.broadcast_to(rng.uniform(1, 3, varying), features),
        "shift": np.broadcast_to(rng.normal(0, 1, varying), features),
    }
    clip = data.draw(st.sampled_from([None, None, [-2.5, 3.3], [0, None]]))
    x = data.draw(array_views(generate_values(rng, shape, dtype, special=SPECIAL)))
    mask, valid_mask = draw_mask(data, rng, shape, axes)

    center, scale, gain, shift = (
        broadcast_to_axes(p, axes, len(shape)) for p in parameters.values()
    )
    exact = x.astype(np.float64)
    if direction == "apply":
        expected = np.clip((exact - center) / scale * gain + shift, *(clip or (-np.inf, np.inf)))
    else:
        expected = (exact - shift) / gain * scale + center
    spec = {"kind": "affine", "feature_axis": axes or None, "clip": clip, **parameters}
    assert_matches_reference(
        np.where(valid_mask, expected, 0), spec, direction, x, data, dtype=out_dtype, mask=mask
    )


@pytest.mark.system
@given(
    st.data(),
    shapes(2, 30_000),
    st.sampled_from([3, 3, 1, 4, 20]),
    dtypes,
    out_dtypes,
    directions,
    generators,
)
def test_image_kernel(data, pixels, channels, dtype, out_dtype, direction, rng):
    layouts, flags = st.sampled_from(["HWC", "CHW"]), st.booleans()
    spec = data.draw(
        st.fixed_dictionaries(
            {
                "layout": layouts,
                "out_layout": layouts,
                "pad": flags,
                "reverse_channels": flags,
                "rescale": st.sampled_from([1, 1 / 255]),
            }
        )
    )
    count = data.draw(st.sampled_from([channels, channels, 1]))
    mean, std = rng.uniform(-1, 1, count), rng.uniform(0.2, 3, count)
    applying, flip = direction == "apply", slice(None, None, -1 if spec["reverse_channels"] else 1)
    hwc = generate_values(
        rng, (*pixels, channels + (spec["pad"] and not applying)), dtype, special=SPECIAL
    )
    valid_mask = (
        rng.random(pixels) < 0.8 if data.draw(st.sampled_from([False, False, True])) else None
    )

    exact = hwc.astype(np.float64)[..., :channels]
    expected = (
        (exact[..., flip] * spec["rescale"] - mean) / std
        if applying
        else ((exact * std + mean) / spec["rescale"])[..., flip]
    )
    expected = expected if valid_mask is None else np.where(valid_mask[..., None], expected, 0)
    if applying and spec["pad"]:
        expected = np.concatenate([expected, np.zeros((*pixels, 1))], axis=-1)
    source_layout, target_layout = [spec["layout"], spec["out_layout"]][:: 1 if applying else -1]
    x = data.draw(array_views(hwc if source_layout == "HWC" else np.moveaxis(hwc, -1, -3)))
    expected = expected if target_layout == "HWC" else np.moveaxis(expected, -1, -3)
    assert_matches_reference(
        expected,
        spec | {"kind": "image", "mean": mean, "std": std},
        direction,
        x,
        data,
        dtype=out_dtype,
        mask=valid_mask,
    )


@pytest.mark.system
@given(st.data(), shapes(max_size=200_000), dtypes, generators)
def test_fit_kernel(data, shape, dtype, rng):
    axes = tuple(axis % len(shape) for axis in data.draw(feature_axes(len(shape))))
    x = data.draw(array_views(generate_values(rng, shape, dtype, special=(np.nan, -0.0))))
    mask, valid_mask = draw_mask(data, rng, shape, axes)
    actual = Moments.from_array(x, axes, None if mask is None else valid_mask)
    with use_numpy_backend():
        reference = Moments.from_array(x, axes, None if mask is None else valid_mask)
    for field, array in actual.to_dict().items():
        assert_same_bits(array, reference.to_dict()[field])

    def group_by_feature(array):
        return np.moveaxis(array, axes, range(len(axes))).reshape(actual.count.size, -1)

    exact, valid_mask = group_by_feature(x.astype(np.float64)), group_by_feature(valid_mask)
    present = np.ma.masked_array(exact, np.isnan(exact) | ~valid_mask)
    assert actual.count.ravel().tolist() == present.count(axis=1).tolist()
    assert actual.missing.ravel().tolist() == (np.isnan(exact) & valid_mask).sum(axis=1).tolist()
    has_values = actual.count.ravel() > 0
    magnitude = np.abs(present[has_values]).max(axis=1).filled(0) if has_values.any() else 0
    for field in ("mean", "std", "min", "max") if has_values.any() else ():
        expected = getattr(present[has_values], field)(axis=1)
        assert np.all(
            np.abs(getattr(actual, field).ravel()[has_values] - expected) <= 1e-13 * magnitude
        ), field


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_half_precision_rounds_as_a_cast_does(dtype):
    with np.errstate(all="ignore"):
        all_values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
        ordered = np.unique(all_values[np.isfinite(all_values)])
        midpoints = ((ordered[1:] + ordered[:-1]) / 2).astype(FLOAT32)
        x = np.concatenate(
            [
                all_values.astype(FLOAT32),
                midpoints,
                np.nextafter(midpoints, np.inf),
                np.nextafter(midpoints, -np.inf),
                np.float32([65520, 3.4e38]),
            ]
        )
        expected = x.astype(dtype)
    identity = normserve.from_spec({"kind": "maxabs", "max_abs": 1, "feature_axis": None})
    assert_same_bits(identity.apply(x, dtype=dtype), expected)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_long_integers_round_and_saturate_at_every_size(dtype):
    sizes = np.add.outer(2.0 ** np.arange(-2, 66), np.arange(-16, 16) / 2)
    x, limits = np.concatenate([sizes, -sizes]), np.iinfo(dtype)
    identity = normserve.from_spec(
        {"kind": "standardize", "mean": 0, "std": 1, "feature_axis": None}
    )
    expected = [min(max(round(value), limits.min), limits.max) for value in x.ravel().tolist()]
    assert identity.revert(x, dtype=dtype).ravel().tolist() == expected


def test_dense_and_strided_views_take_the_fused_kernel():
    normalizer, x = normserve.from_spec(IMAGENET), np.zeros((8, 9, 3), np.uint8)
    for view in (x, np.asfortranarray(x), x[::2, ::-1]):
        assert isinstance(normalizer.get_plan(view, APPLY).executor, FusedPass)
        assert normalizer.get_plan(view, APPLY) is normalizer.get_plan(view, APPLY)
    with use_numpy_backend():
        assert isinstance(normserve.from_spec(IMAGENET).get_plan(x, APPLY).executor, StagedPass)


@pytest.mark.parametrize("out_layout", ["HWC", "CHW"])
def test_threads_change_no_bit(monkeypatch, out_layout):
    x = np.random.default_rng(0).integers(0, 256, (7, 701, 601, 3), np.uint8)
    assert x.size > 5 * threads.ELEMENTS_PER_THREAD
    normalizer = normserve.from_spec(IMAGENET | {"out_layout": out_layout})
    monkeypatch.setenv("NORMSERVE_THREADS", "5")
    shared = normalizer.apply(x)
    assert shared.flags.writeable
    assert np.array_equal(shared, [normalizer.apply(image) for image in x])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), ()])
def test_a_fit_in_parts_has_the_same_bits_on_any_threads(monkeypatch, dtype, axes):
    monkeypatch.setattr(scan, "_PART_SIZE", 1000)
    monkeypatch.setattr(threads, "ELEMENTS_PER_THREAD", 1000)
    x = np.random.default_rng(0).integers(0, 256, (701, 5, 131)).astype(dtype)
    results = []
    for count in "13":
        monkeypatch.setenv("NORMSERVE_THREADS", count)
        results.append(Moments.from_array(x, axes))
    for field, array in results[0].to_dict().items():
        assert_same_bits(array, results[1].to_dict()[field])
    samples = tuple({0, 1, 2} - set(axes))
    assert_close(results[0].std, x.std(samples, np.float64), 1e-13)
    assert_close(results[0].mean, x.mean(samples, np.float64), 1e-13)


def test_the_sums_of_many_bytes_do_not_overflow():
    x = np.full((5_000_001, 1), 255, np.uint8)
    x[-1] = 254
    moments = Moments.from_array(x, (1,))
    assert moments.count.tolist() == [len(x)]
    assert moments.std[0] == pytest.approx((len(x) - 1) ** 0.5 / len(x), 1e-14)


def test_nan_that_comes_late_in_a_fit_is_skipped():
    x = np.random.default_rng(0).standard_normal((1000, 64), np.float32)
    x[777, 5] = np.nan
    moments = Moments.from_array(x, (1,))
    assert np.flatnonzero(moments.missing).tolist() == [5]
    assert_close(moments.std, np.nanstd(x.astype(np.float64), axis=0), 1e-13)


@pytest.mark.system
def test_kernels_on_a_generic_processor():
    """Without F16C, a float16 kernel would end this process with a segfault."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        str(Path(__file__).with_name("test_kernel_configs.py")),
        "-k",
        "not generic_processor",
    ]
    run = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | {"NUMBA_CPU_NAME": "generic"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
