from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normserve
from normserve.drift.baseline import build_baseline
from normserve.errors import Conflict, InvalidInput, NotFound
from normserve_client import Client
from tests.client.proxy import run_faulty_proxy
from tests.support import build_divisor_spec

pytestmark = pytest.mark.service


@pytest.fixture
def client(connect, server):
    with connect(server.url) as connected:
        yield connected


@pytest.fixture
def versioned_name(client, name):
    """A name whose versions 1 to 5 each divide by their number."""
    for number in range(1, 6):
        client.register(name, build_divisor_spec(number))
    return name


def move_alias(client, name, *versions, alias="prod"):
    for version in versions:
        client.set_alias(name, alias, version)


def test_repeated_rollbacks_undo_earlier_moves(client, versioned_name):
    move_alias(client, versioned_name, 1, 4, 4, 2)
    assert client.rollback(versioned_name, "prod") == {
        "name": versioned_name,
        "alias": "prod",
        "version": 4,
        "previous_version": 2,
    }
    assert client.apply(f"{versioned_name}@prod", [8.0]).tolist() == [2]
    move_alias(client, versioned_name, 5)
    client.delete_alias(versioned_name, "prod")
    assert [client.rollback(versioned_name, "prod")["version"] for _ in range(3)] == [5, 4, 1]
    with pytest.raises(Conflict, match=f"{versioned_name}@prod"):
        client.rollback(versioned_name, "prod")
    with pytest.raises(NotFound):
        client.rollback(versioned_name, "absent")


def test_a_rollback_never_skips_a_deleted_version(client, versioned_name):
    move_alias(client, versioned_name, 1, 2, 3)
    client.delete(f"{versioned_name}@2")
    with pytest.raises(Conflict, match=r"version 2\b"):
        client.rollback(versioned_name, "prod")
    assert client.describe(f"{versioned_name}@prod")["version"] == 3


def test_of_several_who_roll_back_one_version_only_one_succeeds(server, client, versioned_name):
    move_alias(client, versioned_name, 1, 2, 3)
    with Client(server.url) as shared, ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(shared.rollback, versioned_name, "prod", expected_version=3)
            for _ in range(4)
        ]
        assert sum(isinstance(future.exception(), Conflict) for future in futures) == 3
    assert client.describe(f"{versioned_name}@prod")["version"] == 2


def test_a_rollback_whose_reply_is_lost_happens_once(connect, server, client, versioned_name):
    move_alias(client, versioned_name, 1, 2, 3)
    with run_faulty_proxy(server.url, ["lose the reply"]) as url, connect(url) as proxied_client:
        assert proxied_client.rollback(versioned_name, "prod")["version"] == 2
    assert client.describe(f"{versioned_name}@prod")["version"] == 2


def test_every_move_takes_a_comment(client, versioned_name):
    comments = ["<b>é</b> 'a'\n&b=1", None, "x" * 1024, "retired"]
    client.set_alias(versioned_name, "prod", 1, comment=comments[0])
    client.set_alias(versioned_name, "prod", 2)
    for invalid in ("x" * 1025, "a\0", "\ud800"):
        with pytest.raises(InvalidInput):
            client.rollback(versioned_name, "prod", comment=invalid)
    client.rollback(versioned_name, "prod", comment=comments[2])
    client.delete_alias(versioned_name, "prod", comment=comments[3])
    moves = client.alias_history(versioned_name, "prod")["history"]
    assert [record["comment"] for record in moves] == comments
    assert [record["rollback"] for record in moves] == [False, False, True, False]


def test_prune_keeps_the_newest_and_those_with_an_alias(client, versioned_name):
    move_alias(client, versioned_name, 3, 1)
    planned = client.prune(versioned_name, keep=1, keep_rollback=False, dry_run=True)
    assert (planned["deleted"], planned["kept"]) == ([2, 3, 4], [1, 5])
    assert "version 3" in planned["warnings"][0]
    for invalid in (0, -1, True):
        with pytest.raises(InvalidInput):
            client.prune(versioned_name, keep=invalid)
    assert client.prune(versioned_name, keep=9)["deleted"] == []
    client.apply(f"{versioned_name}@2", [1.0])
    pruned = client.prune(versioned_name, keep=2)
    assert pruned == {"name": versioned_name, "deleted": [2], "kept": [1, 3, 4, 5], "warnings": []}
    with pytest.raises(NotFound):
        client.apply(f"{versioned_name}@2", [1.0])
    assert client.prune(versioned_name, keep=1, keep_rollback=False)["deleted"] == [3, 4]
    assert [record["version"] for record in client.versions(versioned_name)] == [1, 5]


def test_prune_keeps_rollback_targets_by_default(client, http, versioned_name):
    move_alias(client, versioned_name, 1, 2)
    client.set_alias(versioned_name, "canary", 3)
    client.delete_alias(versioned_name, "canary")
    assert http.post(f"/{versioned_name}/prune", json={"keep": 1}).json()["deleted"] == [4]
    assert client.rollback(versioned_name, "prod")["version"] == 1
    assert client.rollback(versioned_name, "canary")["version"] == 3


def test_a_copy_keeps_its_digest_labels_and_drift_reference(client, name):
    rows = np.random.default_rng(0).lognormal(size=(500, 2))
    original = client.fit(name, rows, kind="robust", labels={"run": "é:1"})
    client.set_alias(name, "prod", 1)
    client.register(name, build_divisor_spec(2))
    for _ in range(2):
        copied = client.copy(f"{name}@prod", client, name=f"{name}-copy")
    for key in ("version", "digest", "labels", "stats"):
        assert copied[key] == original[key]
    copied_baseline = build_baseline(client.load(f"{name}-copy"), "")
    full_blob = client.blob(f"{name}@1", summary=True)
    assert copied_baseline.shares is not None
    np.testing.assert_equal(
        vars(copied_baseline), vars(build_baseline(normserve.loads(full_blob), ""))
    )
    client.copy(f"{name}@prod", client, name=f"{name}-copy", summary=True)
    assert client.fit(f"{name}-copy", rows, extend=True)["stats"]["count"] == [1000, 1000]
