"""On a real cluster of two worker processes, on loopback."""

import json
import os
import signal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import normserve
from normserve.errors import InvalidData
from tests.support import IMAGENET, assert_same_bits, run_cli

pytestmark = pytest.mark.system


X = np.random.default_rng(0).lognormal(0, 1, (60_000, 4))


@pytest.fixture(scope="module")
def cluster():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as running,
        Client(running),
    ):
        yield running


def assert_same_stats(actual, expected):
    for statistic in expected:
        np.testing.assert_allclose(actual[statistic], expected[statistic], rtol=1e-12)


def test_an_array_is_fitted_and_applied_on_the_cluster(cluster):
    blocks = da.from_array(X, chunks=(5000, 3))
    mask = X[:, 0] < 3
    normalizer = normserve.fit(blocks, mask=mask, kind="robust")
    assert_same_stats(normalizer.stats, normserve.fit(X, mask=mask, kind="robust").stats)
    assert np.abs((X[mask] < normalizer.median).mean(axis=0) - 0.5).max() < 0.002
    assert_same_bits(
        normalizer.apply(blocks, mask=mask, dtype="float32").compute(),
        normalizer.apply(X, mask=mask, dtype="float32"),
    )
    images = np.ones((4, 5, 6, 3), np.uint8)
    image = normserve.from_spec(IMAGENET | {"out_layout": "CHW", "pad": True})
    lazy = image.apply(da.from_array(images, chunks=2))
    assert lazy.shape == (4, 4, 5, 6)
    assert_same_bits(lazy.compute(), image.apply(images))
    with pytest.raises(InvalidData, match=r"In block 2.*infinity"):
        normserve.fit(da.from_array(np.array([[1], [np.inf]]), chunks=1), kind="minmax")


def test_a_data_frame(cluster):
    frame = pd.DataFrame({"a": X[:, 0], "name": "x", "b": X[:, 1]})
    parts = dd.from_pandas(frame, npartitions=3)
    normalizer = normserve.fit(parts, kind="minmax")
    assert normalizer == normserve.fit(frame, kind="minmax")
    assert normalizer.apply(parts).compute()[["a", "b"]].equals(normalizer.apply(frame)[["a", "b"]])


def test_a_worker_is_killed_during_a_fit(cluster, tmp_path):
    def kill_worker_once(block, block_id=None):
        if block_id == (7, 0) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    blocks = da.from_array(X, chunks=(3000, 4)).map_blocks(kill_worker_once, meta=X[:0])
    assert_same_stats(
        normserve.fit(blocks, kind="standardize").stats, normserve.fit(X, kind="standardize").stats
    )
    assert (tmp_path / "died").exists()


def test_files_from_the_command_line(cluster, tmp_path):
    for number, part in enumerate(np.split(X, 10)):
        np.save(tmp_path / f"{number}.npy", part)
    arguments = (
        "fit",
        "*.npy",
        "--kind",
        "standardize",
        "--json",
        "--scheduler",
        cluster.scheduler_address,
    )
    assert_same_stats(
        json.loads(run_cli(tmp_path, *arguments).stdout)["stats"],
        normserve.fit(X, kind="standardize").stats,
    )
    (tmp_path / "5.npy").write_bytes(b"\x93NUMPY")
    assert "5.npy" in run_cli(tmp_path, *arguments, fails=True).stderr


def test_a_member_can_be_chosen():
    members = [{"name": "x", "kind": "maxabs", "max_abs": [2]}, {"name": "y", "kind": "identity"}]
    multi = normserve.from_spec({"kind": "multi", "members": members})
    assert multi.apply(da.ones((2, 1)), member="x").compute().tolist() == [[0.5], [0.5]]
