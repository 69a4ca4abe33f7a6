import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normserve.data.layout import CACHE_SIZE, NEW_AXIS, Layout, LayoutClass, get_flat_buffer
from normserve.errors import InvalidLayout
from tests.strategies import array_views, shapes


@pytest.mark.parametrize(
    ("arrays", "layout_class", "positions"),
    [
        ({}, LayoutClass.SIMPLE, [0, 1, 2, 3, 4, 5]),
        ({"strides": (1, 2)}, LayoutClass.PERMUTED, [0, 2, 4, 1, 3, 5]),
        ({"strides": (0, 1)}, LayoutClass.PERMUTED, [0, 1, 2, 0, 1, 2]),
        (
            {"strides": (10, 1), "spread": (3, 2), "offset": (1, 4)},
            LayoutClass.SLICED,
            [14, 16, 18, 44, 46, 48],
        ),
        ({"spread": (1, -1), "offset": (0, 2)}, LayoutClass.SLICED, [2, 1, 0, 5, 4, 3]),
    ],
)
def test_layout_classes_and_positions(arrays, layout_class, positions):
    layout = Layout.create((2, 3), **arrays)
    assert (layout.layout_class, layout.compute_positions().tolist()) == (layout_class, positions)
    assert layout.create_view(np.arange(50)).ravel().tolist() == positions


@given(st.data(), shapes(max_size=500))
def test_a_layout_follows_numpy(data, shape):
    array = data.draw(array_views(np.arange(np.prod(shape), dtype=np.float32).reshape(shape)))
    layout = Layout.from_array(array)
    buffer = get_flat_buffer(array)
    assert np.shares_memory(buffer, array)
    for _ in range(2):
        axes = list(data.draw(st.permutations(range(array.ndim))))
        index = data.draw(st.integers(0, array.ndim))
        layout = layout.permute_axes([*axes[:index], NEW_AXIS, *axes[index:]])
        array = np.expand_dims(array.transpose(axes), index)
        part = data.draw(st.slices(array.shape[0]))
        layout = layout.slice_axis(0, part)
        array = array[part]
    assert np.array_equal(layout.create_view(buffer), array)
    assert np.array_equal(buffer[layout.compute_positions()], array.ravel())


@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (lambda: Layout.create((2, -1)), r"\[2, -1\]"),
        (lambda: Layout.create((2**32, 2**32)), str(2**32)),
        (lambda: Layout.create((0, 2**40, 2**40)), str(2**40)),
        (lambda: Layout.create((2, 3), offset=(1,)), r"offset.*\[2, 3\].*\[1\]"),
        (lambda: Layout.create((1, 3), spread=(2, 1)), "spread"),
        (lambda: Layout.create((2, 3)).permute_axes((0, 0)), r"axes=\(0, 0\)"),
        (lambda: Layout.create((2, 3)).permute_axes((0, 1, -2)), r"axes=\(0, 1, -2\)"),
        (lambda: Layout.create((2, 3)).permute_axes((1,)), r"axis 0 .*\(2, 3\)"),
        (lambda: Layout.create((1, 3), offset=(1, 0)).permute_axes((1,)), r"axis 0 .*\(1, 3\)"),
        (lambda: Layout.create((2, 3)).check_bounds(5), "0 to 5"),
        (lambda: Layout.create((2,), strides=(-1,)).check_bounds(5), "-1 to 0"),
        (lambda: Layout.create((2,), strides=(2**63,)).check_bounds(5), f"0 to {2**63}"),
    ],
)
def test_invalid_layouts_raise(build, pattern):
    with pytest.raises(InvalidLayout, match=pattern):
        build()


def test_an_axis_may_be_empty():
    assert Layout.create((2, 0, 3)).create_view(np.empty(0)).shape == (2, 0, 3)


def test_the_cache_shares_layouts_and_is_bounded():
    first = Layout.create([7, 7])
    assert Layout.create((7, 7)) is first
    for length in range(CACHE_SIZE):
        Layout.create((length, 1, 9))
    assert Layout.create((7, 7)) is not first
    assert Layout.create((7, 7)) == first


@pytest.mark.system
def test_positions_are_those_of_neureka(corpus):
    cases = json.loads((corpus / "layouts/layouts.json").read_text())["cases"]
    assert len(cases) == 61
    for case in cases:
        arrays = {key: value for key, value in case["input"].items() if key != "indicesMap"}
        try:
            layout = Layout.create(**arrays)
            for axes in case["reshapes"]:
                layout = layout.permute_axes(axes)
            positions = layout.compute_positions().tolist()
        except InvalidLayout:
            positions = None
        if case["group"] == "quirk":
            assert positions in (None, case["sound_positions"]), case["id"]
        elif case["group"] == "refusal":
            assert positions == ([] if case["id"] == "zero_dimension" else None), case["id"]
        else:
            result = case["result"]
            assert positions == result["positions"], case["id"]
            assert list(layout.row_major_strides) == result["indicesMap"], case["id"]
            if "View" not in result["class"] and not case.get("general_only"):
                assert result["class"].lower().startswith(layout.layout_class), case["id"]
