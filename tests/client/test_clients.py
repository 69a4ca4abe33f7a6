import inspect
import socket

import httpx
import numpy as np
import pandas as pd
import pytest

import normserve
from normserve import Tensor, errors
from normserve.fitting.splitting import MAX_FRAME_BYTES, split_batch
from normserve.io.codecs import MSGPACK
from normserve_client import AsyncClient, Client, calls
from tests.client.proxy import run_faulty_proxy
from tests.support import IMAGENET, assert_same_bits, find_free_port

X = np.random.default_rng(0).normal(5, 2, (50, 3)).astype(np.float32)


@pytest.fixture
def client(connect, server):
    with connect(server.url) as connected:
        yield connected


@pytest.mark.service
def test_fit_apply_and_revert_match_the_library(client, name):
    description = client.fit(
        name, X, kind="minmax", range=(-1, 1), columns=["a", "b", "c"], labels={"run": "7"}
    )
    local = normserve.fit(X, kind="minmax", range=(-1, 1), columns=["a", "b", "c"])
    assert (description["digest"], description["labels"]) == (local.digest, {"run": "7"})
    assert client.load(f"{name}@1") == local

    y = client.apply(name, X[::-2])
    assert (y.flags.writeable, y.flags.aligned, y.flags.c_contiguous) == (True, True, True)
    assert_same_bits(y, local.apply(X[::-2]))
    assert_same_bits(
        client.revert(name, y[:, 1:2], columns=["b"], dtype=np.uint8),
        local.revert(y[:, 1:2], columns=["b"], dtype=np.uint8),
    )
    assert_same_bits(
        client.apply(name, X, mask=X[:, 0] > 5, dtype="bfloat16"),
        local.apply(X, mask=X[:, 0] > 5, dtype="bfloat16"),
    )

    result = client.transform(name, X, columns=["z", "c", "a"], subset=True, extra="keep")
    assert (result.columns, result.ref, result.stale) == (("a", "c", "z"), f"{name}@1", False)


@pytest.mark.service
def test_managing_versions(client, name, monkeypatch):
    monkeypatch.setattr(calls, "_PAGE_SIZE", 2)
    fitted = normserve.fit(X, kind="maxabs")
    for source in (
        fitted,
        IMAGENET | {"mean": np.zeros(3), "dtype": np.float16},
        normserve.dumps(fitted),
    ):
        client.register(name, source, labels={"of": name})
    assert [item["kind"] for item in client.versions(name)] == ["maxabs", "image", "maxabs"]
    assert [item["version"] for item in client.list_normalizers(labels={"of": name})] == [3]
    client.set_alias(name, "prod", 2)
    assert client.describe(f"{name}@prod")["spec"]["dtype"] == "float16"
    with pytest.raises(errors.Conflict):
        client.delete(name, all=True)
    client.delete_alias(name, "prod", expected_version=2)
    assert len(client.alias_history(name, "prod")["history"]) == 2
    client.delete(name, all=True)
    with pytest.raises(errors.NotFound):
        client.blob(name)


@pytest.mark.service
def test_errors_have_the_core_classes(client, name):
    client.register(name, IMAGENET)
    with pytest.raises(errors.FeatureMismatch, match="3 channels"):
        client.apply(name, X)
    with pytest.raises(errors.InvalidData, match="feature 0"):
        client.fit(name, [[np.inf]], kind="minmax")
    with pytest.raises(errors.InvalidData, match="no data"):
        client.fit(name, iter(()), kind="minmax")
    with pytest.raises(errors.InvalidName):
        client.apply("a/../b?", X)


@pytest.mark.service
def test_a_fit_streams_batches_and_many_names(client, name):
    names = [f"a long name, number {index}" for index in range(5000)]
    description = client.fit(
        name,
        (np.full((2, 5000), n) for n in range(4)),
        kind="minmax",
        columns=names,
        select=names[7:9],
    )
    assert (
        description["spec"]["columns"],
        description["stats"]["count"],
        description["spec"]["max"],
    ) == (
        names[7:9],
        [8, 8],
        [3, 3],
    )


@pytest.mark.service
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((3, 1200, 700), {"kind": "image", "layout": "CHW"}),
        ((2, 3, 600_000), {"kind": "standardize", "feature_axis": 1}),
    ],
)
def test_large_data_is_cut_along_its_samples(client, name, shape, spec):
    x = np.random.default_rng(0).random(shape)
    mask = x.take(0, spec.get("feature_axis", 0)) < 0.9
    sizes = [
        sum(map(len, MSGPACK.encode(frame))) for frame in split_batch(Tensor(x, mask=mask), spec)
    ]
    assert MAX_FRAME_BYTES / 2 < max(sizes) <= MAX_FRAME_BYTES
    description, local = client.fit(name, x, mask=mask, **spec), normserve.fit(x, mask=mask, **spec)
    for statistic, expected in local.stats.items():
        np.testing.assert_allclose(description["stats"][statistic], expected, rtol=1e-13)


@pytest.mark.service
def test_a_write_whose_reply_is_lost_happens_once(connect, server, name):
    with run_faulty_proxy(server.url, ["lose the reply", 503]) as url, connect(url) as client:
        assert client.fit(name, [X, X], kind="minmax")["stats"]["count"] == [100] * 3
        assert len(client.versions(name)) == 1


@pytest.mark.service
def test_an_iterator_is_not_sent_again_half_used(connect, server, name):
    with run_faulty_proxy(server.url, [502]) as url, connect(url) as client:
        with pytest.raises(errors.Unavailable, match="502"):
            client.fit(name, iter([X, X]), kind="minmax")
        with pytest.raises(errors.NotFound):
            client.describe(name)


@pytest.mark.service
def test_a_foreign_reply_is_named_and_not_retried(connect, server):
    faults = [404, 200, 200]
    with run_faulty_proxy(server.url, faults) as url, connect(url) as client:
        for call in (client.describe, client.describe, lambda ref: client.apply(ref, X)):
            with pytest.raises(errors.NormserveError, match=r"status (404|200)"):
                call("a")
    assert not faults


@pytest.mark.service
def test_timeouts_and_connection_errors_raise_unavailable(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with (
            connect(url, timeout=0.05, retries=1) as client,
            pytest.raises(errors.Unavailable, match=r"2 attempts.*Timeout"),
        ):
            client.describe("a")
    with (
        connect(f"http://127.0.0.1:{find_free_port()}", retries=0) as client,
        pytest.raises(errors.Unavailable, match="ConnectError"),
    ):
        client.ready()


def test_both_clients_have_the_same_calls():
    def get_public_signatures(cls):
        return {
            name: inspect.signature(value).parameters
            for name, value in vars(cls).items()
            if name[0] != "_" and "close" not in name
        }

    assert get_public_signatures(Client) == get_public_signatures(AsyncClient)
    assert list(get_public_signatures(Client)["apply"])[:3] == ["self", "ref", "data"]


@pytest.mark.service
def test_a_frame_among_members_comes_back_as_an_array(client, name):
    member = {"name": "x", "kind": "maxabs", "max_abs": [2, 4], "columns": ["a", "b"]}
    client.register(name, {"kind": "multi", "members": [member]})
    result = client.apply(name, {"x": pd.DataFrame({"b": [4.0], "a": [1.0]})})["x"]
    assert (type(result), result.tolist()) == (np.ndarray, [[0.5, 1]])


@pytest.mark.service
def test_a_large_body_is_complete_for_a_hook_and_for_a_retry(server, name):
    rows, lengths = np.arange(2.0**19)[:, None], []

    class Twice(httpx.Auth):
        def auth_flow(self, request):
            yield request
            yield request

    hooks = {"request": [lambda request: lengths.append(len(request.content))]}
    with Client(server.url, auth=Twice(), event_hooks=hooks) as custom_client:
        custom_client.register(name, {"kind": "maxabs", "max_abs": [2]})
        assert_same_bits(custom_client.apply(name, rows), rows / 2)
    assert lengths[-2] == lengths[-1] > rows.nbytes
