"""Real data and known answers, through HTTP."""

import json

import numpy as np
import pytest
from sklearn import datasets, preprocessing

import normserve
from tests.support import (
    IMAGENET,
    assert_close,
    assert_same_bits,
    pack_tensor,
    to_tensor_map,
    unpack_tensor,
)

pytestmark = pytest.mark.service


SCALERS = {
    "standardize": preprocessing.StandardScaler,
    "minmax": preprocessing.MinMaxScaler,
    "maxabs": preprocessing.MaxAbsScaler,
}


@pytest.mark.parametrize("kind", SCALERS)
@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 2e-5)])
def test_tables_agree_with_scikit_learn(http, name, kind, load, dtype, tolerance):
    x = load().data.astype(dtype)
    http.post(f"/{name}/fit?kind={kind}", content=pack_tensor(x[::2])).raise_for_status()
    exact = x.astype(np.float64)
    y = unpack_tensor(http.post(f"/{name}/apply", content=pack_tensor(x)))
    assert y.dtype == dtype
    assert_close(y, SCALERS[kind]().fit(exact[::2]).transform(exact), tolerance)
    assert_close(unpack_tensor(http.post(f"/{name}/revert", content=pack_tensor(y))), x, tolerance)


@pytest.mark.parametrize("out_layout", ["HWC", "CHW"])
def test_photographs_agree_with_the_formula(http, name, out_layout):
    photographs = np.array(datasets.load_sample_images().images)
    http.put(f"/{name}", json=IMAGENET | {"out_layout": out_layout}).raise_for_status()
    y = unpack_tensor(http.post(f"/{name}/apply", content=pack_tensor(photographs)))
    expected = (photographs / 255 - IMAGENET["mean"]) / IMAGENET["std"]
    assert_close(y, expected if out_layout == "HWC" else expected.transpose(0, 3, 1, 2), 1e-6)
    assert np.array_equal(
        unpack_tensor(http.post(f"/{name}/revert?dtype=uint8", content=pack_tensor(y))), photographs
    )


def build_case_array(tensor):
    data = np.array(tensor["data"], object).astype(float).astype(tensor["dtype"])
    return np.repeat(
        np.concatenate([data] * tensor.get("tile", 1)), tensor.get("repeat", 1), axis=0
    )


def build_case_body(tensor):
    mask = to_tensor_map(tensor["mask"]) if "mask" in tensor else None
    return pack_tensor(build_case_array(tensor), mask=mask, columns=tensor.get("columns"))


def check_case(http, name, case):
    expected = case["expected"]
    if "fit" in case:
        reply = http.post(
            f"/{name}/fit",
            params={"spec": json.dumps(case["spec"])},
            content=b"".join(map(build_case_body, case["fit"])),
        )
    else:
        reply = http.put(f"/{name}", json=case["spec"])
    if expected.get("error"):
        assert reply.status_code == 422
        assert "feature " in reply.json()["detail"]
        return
    for statistic, expected_values in expected.get("stats", {}).items():
        np.testing.assert_allclose(reply.json()["stats"][statistic], expected_values, rtol=1e-12)
    if "fit" in case and "mask" not in case["fit"][0]:
        unbatched = normserve.fit(
            np.concatenate([build_case_array(batch) for batch in case["fit"]]), **case["spec"]
        )
        np.testing.assert_allclose(unbatched.stats["std"], reply.json()["stats"]["std"], rtol=1e-12)
    for direction in {"apply", "revert"} & case.keys():
        query = (
            {"dtype": case["revert_dtype"]}
            if direction == "revert" and "revert_dtype" in case
            else {}
        )
        actual = unpack_tensor(
            http.post(
                f"/{name}/{direction}", params=query, content=build_case_body(case[direction])
            )
        )
        assert_close(actual, np.array(expected[direction], object).astype(float), case["rtol"])
        assert actual.dtype == expected.get(f"{direction}_dtype", actual.dtype)


def test_the_numeric_cases(http, name, corpus, subtests):
    cases = json.loads((corpus / "numeric_cases.json").read_text())
    assert len(cases) == 22
    for case in cases:
        with subtests.test(case["id"]):
            check_case(http, name, case)


def build_mindspore_spec(case):
    parameters = case["params"]
    layout = "HWC" if parameters["is_hwc"] else "CHW"
    parameter_fields = {
        "mean": parameters["mean"],
        "std": parameters["std"],
        "dtype": parameters.get("dtype"),
    }
    return {
        "kind": "image",
        "layout": layout,
        "pad": case["op"] == "NormalizePad",
        **parameter_fields,
    }


# MindSpore rejects these cases, although they are well defined.
ACCEPTED_HERE = {
    "r_empty_input",
    "r_lengths_differ",
    "r_mean_negative",
    "r_mean_too_large",
    "r_std_too_large",
    "r_pad_batch",
    "r_pad_rank2_chw",
    "r_pad_dtype",
}


def test_image_is_mindspore_bit_for_bit(http, name, corpus, subtests):
    cases = json.loads((corpus / "mindspore/cases.json").read_text())["cases"]
    with np.load(corpus / "mindspore/arrays.npz") as file:
        arrays = dict(file)
    assert len(cases) == 46
    for case in cases:
        with subtests.test(case["id"]):
            x, reply = arrays[case["input"]], http.put(f"/{name}", json=build_mindspore_spec(case))
            if reply.is_success:
                reply = http.post(f"/{name}/apply", content=pack_tensor(x))
            if "refused" in case or case.get("quirk") == "rank2_chw_rows_are_channels":
                assert reply.status_code == (200 if case["id"] in ACCEPTED_HERE else 422)
            else:
                expected = arrays[case.get("documented_output", case["output"])]
                assert_same_bits(
                    unpack_tensor(reply),
                    expected.reshape(x.shape) if case.get("quirk") == "squeeze" else expected,
                )
