"""Members, foreign files and array encodings, over HTTP and from the command line."""

import json
import zipfile

import numpy as np
import pytest

import normserve
from normserve import dumps_tensor, load_tensor
from normserve.io.codecs import CODECS
from tests.interop.jvm_files import (
    create_model_zip,
    encode_array_pair,
    encode_nd4j_array,
    encode_normalizer_file,
)
from tests.interop.test_nd4j import FILES
from tests.kinds.test_multi import FEATURES, IDS, LABELS, MEMBERS, MULTI
from tests.support import assert_problem, assert_same_bits, run_cli

pytestmark = pytest.mark.service


def test_a_multi_through_the_client(client, name):
    description = client.fit(
        name, {"features": FEATURES, "labels": LABELS, "ids": IDS}, kind="multi", members=MEMBERS
    )
    assert (description["digest"], description["stats"]) == (MULTI.digest, MULTI.stats)
    data, masks = (
        {"ids": IDS, "features": FEATURES.astype("f4"), "labels": LABELS},
        {"labels": [1, 0]},
    )
    results = client.apply(name, data, mask=masks)
    for member, expected in MULTI.apply(data, mask=masks).items():
        assert_same_bits(results[member], expected)
        assert results[member].flags.aligned
    assert client.revert(name, [[1.0, 1.0]], member="labels").tolist() == [[300, 5]]
    assert client.revert(name, [[1.0, 1.0]], member="features").tolist() == [[2, 30]]


def test_a_multi_as_json(http, name):
    query = {"spec": json.dumps({"kind": "multi", "members": MEMBERS[:2]})}
    assert_problem(
        http.post(f"/{name}/fit", params=query | {"member": "labels"}, json=[[1]]),
        422,
        "invalid_data",
        "'features'",
    )
    http.post(
        f"/{name}/fit",
        params=query,
        json={"tensors": {"features": FEATURES.tolist(), "labels": LABELS.tolist()}},
    ).raise_for_status()
    reply = http.post(
        f"/{name}/apply", json={"tensors": {"labels": {"data": [[300, 5], [1, 1]], "mask": [1, 0]}}}
    )
    assert reply.json() == {
        "tensors": {"labels": {"dtype": "float64", "shape": [2, 2], "data": [[1, 1], [0, 0]]}}
    }
    for body in ([[1, 1]], {"tensors": {"label": [[1, 1]]}}):
        assert_problem(
            http.post(f"/{name}/apply", json=body), 422, "unknown_member", "'features', 'labels'"
        )
    assert_problem(
        http.post(f"/{name}/apply", json={"tensors": {"labels": [1]}}),
        422,
        "feature_mismatch",
        "member 'labels'",
    )
    assert_problem(
        http.post(f"/{name}/apply?member=labels", json={"tensors": {}}),
        422,
        "invalid_input",
        "member",
    )


@pytest.mark.parametrize(
    "options",
    [
        {"format": "npy"},
        {"format": "jblas"},
        *({"format": "nd4j", "generation": g} for g in ("G1", "G2", "G4")),
    ],
    ids=str,
)
def test_an_array_file_body_gets_a_reply_in_the_same_format(http, name, options):
    x = np.float32([[0, 10, 1], [2, 30, 5]])
    assert http.post(
        f"/{name}/fit?kind=minmax&columns=a,b,c", content=dumps_tensor(x, **options)
    ).json()["spec"]["max"] == [2, 30, 5]
    for y in (x, x[::-1]):
        reply = http.post(f"/{name}/apply", content=dumps_tensor(y, **options))
        assert reply.content == dumps_tensor((y == [2, 30, 5]).astype("f4"), **options)
    assert reply.headers["Content-Type"] == f"application/x-{options['format']}"
    reply = http.post(
        f"/{name}/revert?columns=b", content=dumps_tensor(np.float32([[0.5]]), **options)
    )
    assert load_tensor(reply.content).data.tolist() == [[20]]


def test_convert(http, server):
    def convert(query, content):
        return http.post(f"{server.url}/v1/tensors/convert?{query}", content=content)

    content = encode_nd4j_array([1, 4, 2, 5, 3, 6], (2, 3), (1, 2))
    for to in ("jblas", "npy", "msgpack", "nd4j&generation=G1", "json"):
        content = convert(f"to={to}", content).raise_for_status().content
    assert json.loads(content) == {
        "dtype": "float32",
        "shape": [2, 3],
        "data": [[1, 2, 3], [4, 5, 6]],
    }
    assert convert("to=json", convert("to=nd4j&complex=true", b"[[1, 2]]").content).json()[
        "data"
    ] == [[[1, 0], [2, 0]]]
    assert_problem(convert("", content), 422, "invalid_input", "to is required")
    assert_problem(convert("to=xml", content), 415, "unsupported_format", "jblas")
    assert_problem(convert("to=npy&generation=G2", content), 422, "invalid_spec", "'generation'")
    assert_problem(convert("to=npy", b'{"data": [1], "mask": [1]}'), 422, "invalid_tensor", "mask")


def test_import_and_export_take_options(http, name):
    content = encode_normalizer_file("STANDARDIZE", b"\0" + encode_array_pair([5], [0]))
    description = http.put(
        f"/{name}?floored_std=one", content=create_model_zip({"normalizer.bin": content})
    ).json()
    assert (
        description["spec"]["std"],
        description["stats"],
        description["origin"]["format"],
        len(description["warnings"]),
    ) == ([1], None, "nd4j", 1)
    assert http.get(f"/{name}/blob?format=nd4j").content == content
    assert b"JAVACPP" in http.get(f"/{name}/blob?format=nd4j&generation=G2").content
    assert_problem(http.get(f"/{name}/blob?format=mindspore"), 422, "not_exportable", "image")
    assert_problem(
        http.put(f"/{name}?floored_std=two", content=content), 422, "invalid_spec", "'two'"
    )
    assert_problem(http.put(f"/{name}?limits=1", content=content), 422, "invalid_spec", "'limits'")
    assert http.put(f"/{name}", json={"preset": "vgg16"}).json()["spec"]["kind"] == "image"


def test_inspect(tmp_path):
    (tmp_path / "file").write_bytes(FILES["MIN_MAX with labels"])
    described = json.loads(run_cli(tmp_path, "inspect", "file", "--json").stdout)
    assert (described["spec"], described["origin"]["type"]) == (
        normserve.load(tmp_path / "file").spec,
        "MIN_MAX",
    )
    assert ["1", "20", "100"] in [
        line.split() for line in run_cli(tmp_path, "inspect", "file").stdout.splitlines()
    ]
    normserve.save(
        normserve.fit([[1.0]], kind="minmax", columns=["[red]\x1b[2J"]), tmp_path / "file"
    )
    result = run_cli(tmp_path, "inspect", "file")
    assert "[red]\\x1b[2J" in result.stdout
    assert result.stderr.startswith("warning: Constant")
    (tmp_path / "file").write_bytes(encode_nd4j_array([1, 2]))
    assert json.loads(run_cli(tmp_path, "inspect", "file", "--json").stdout)["first"] == [1, 2]


def test_convert_on_the_command_line(tmp_path):
    (tmp_path / "a.bin").write_bytes(FILES["STANDARDIZE"])
    (tmp_path / "model.zip").write_bytes(create_model_zip({}))
    (tmp_path / "x.bin").write_bytes(encode_nd4j_array([1, 2]))
    for arguments in (
        "a.bin a.norm",
        "a.norm b.bin --to nd4j",
        "a.norm model.zip --generation G2",
        "x.bin x.npy --complex",
    ):
        run_cli(tmp_path, "convert", *arguments.split())
    assert (tmp_path / "b.bin").read_bytes() == FILES["STANDARDIZE"]
    assert np.load(tmp_path / "x.npy").tolist() == [[1 + 0j, 2 + 0j]]
    for arguments, expected_text in (
        ("a.bin c.bin", "--to"),
        ("a.bin model.zip --to native", "nd4j"),
        ("absent c.norm", "No such file"),
        ("a.bin new.zip", "new.zip"),
        ("x.bin model.zip --to nd4j", "model.zip"),
    ):
        assert expected_text in run_cli(tmp_path, "convert", *arguments.split(), fails=True).stderr
    with zipfile.ZipFile(tmp_path / "model.zip") as model:
        assert b"JAVACPP" in model.read("normalizer.bin")


@pytest.mark.parametrize("encoding", CODECS)
def test_a_body_of_megabytes_in_every_encoding(http, client, name, encoding):
    x = np.random.default_rng(0).integers(1, 10**6, (150_000, 2)) / 4
    client.register(name, normserve.dumps(normserve.fit(x.T, kind="maxabs")))
    client.register(name, {"kind": "affine", "gain": [2, 2], "columns": ["a", "b"]})
    body = normserve.dumps_tensor(normserve.Tensor(x, ("a", "b")), format=encoding)
    for content in (body, iter([body])):
        reply = http.post(f"/{name}/apply", content=content).raise_for_status()
        assert np.array_equal(normserve.load_tensor(reply.content).data, 2 * x)
