"""A request's memory is freed after its response, without a garbage collection."""

import sys

import httpx
import numpy as np
import psutil
import pytest

from tests.support import MSGPACK, NUMPY_BACKEND_ENV, Server, build_divisor_spec, pack_tensor

pytestmark = pytest.mark.system


# The allocator returns a block of this size directly to the system.
SIZE = 40 * 2**20
WITHOUT_COLLECTOR = "import gc; gc.disable(); from normserve_service.cli import main; main()"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = [sys.executable, "-c", WITHOUT_COLLECTOR]
    with Server(
        tmp_path_factory.mktemp("leftovers"), env=NUMPY_BACKEND_ENV, command=command
    ) as server:
        httpx.put(f"{server.url}/v1/normalizers/a", json=build_divisor_spec(2)).raise_for_status()
        yield server


def make_nan_body():
    return pack_tensor(np.full((SIZE // 4, 1), np.nan, np.float32)), MSGPACK


def make_padded_json():
    return b"[[1]]" + b" " * SIZE, JSON


def make_invalid_json():
    return b"[[1]" + b" " * SIZE, JSON


@pytest.mark.parametrize(
    ("path", "make_body", "status"),
    [
        ("normalizers/a/apply?dtype=int8", make_nan_body, 422),
        ("normalizers/a/apply", make_padded_json, 200),
        ("normalizers/a/apply", make_invalid_json, 400),
        ("normalizers/absent/apply", make_nan_body, 404),
        ("normalizers/b/fit?kind=minmax", make_nan_body, 422),
        ("normalizers/b/fit?kind=minmax", make_invalid_json, 400),
        ("normalizers/b/fit?kind=minmax", make_padded_json, 201),
        ("tensors/convert?to=csv&columns=a,b", make_nan_body, 422),
        ("tensors/convert?to=npy", make_padded_json, 200),
        ("tensors/convert?to=npy", make_invalid_json, 400),
    ],
)
def test_a_body_is_not_kept_after_its_reply(server, path, make_body, status):
    body, headers = make_body()
    sizes = []
    for _ in range(5):
        reply = httpx.post(f"{server.url}/v1/{path}", content=body, headers=headers, timeout=60)
        assert reply.status_code == status
        sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    # The last request may still be ending.
    assert sizes[-1] - sizes[0] < 3 * SIZE
