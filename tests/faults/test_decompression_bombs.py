"""A small body that expands to a huge table is rejected before the memory is allocated."""

import httpx
import pyarrow as pa
import pytest

from tests.faults.support import scale_for_soak
from tests.support import (
    NUMPY_BACKEND_ENV,
    Server,
    assert_problem,
    build_divisor_spec,
    measure_memory_growth,
)
from tests.tables import bombs

pytestmark = pytest.mark.system


MIB = 2**20
BOMBS = bombs.get_table_bomb_factories(
    scale_for_soak(200, 2000) * 10**6
) | bombs.get_workbook_bomb_factories(scale_for_soak(8, 120) * 10**6)
LIMIT, MAX_GROWTH_BYTES = scale_for_soak(32, 1024) * MIB, scale_for_soak(128, 512) * MIB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, flags = tmp_path_factory.mktemp("bombs"), ("--max-result-bytes", str(LIMIT))
    with Server(directory, *flags, env=NUMPY_BACKEND_ENV) as server:
        spec = build_divisor_spec(2) | {"columns": ["x"]}
        httpx.put(f"{server.url}/v1/normalizers/a", json=spec).raise_for_status()
        # Warm up: the first table triggers imports.
        post(
            server,
            "normalizers/a/apply",
            bombs.write_column_as_parquet(bombs.build_repeated_text(1)),
        ).raise_for_status()
        yield server
    assert "Traceback" not in server.log.read_text()


def post(server, path, body):
    return httpx.post(f"{server.url}/v1/{path}", content=body, timeout=120)


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused(server, name, report):
    body = BOMBS[name]()
    for path in ("normalizers/a/apply", "tensors/convert?to=csv"):
        with measure_memory_growth(server) as growth:
            assert_problem(post(server, path, body), 413, "limit_exceeded")
        assert growth.nbytes < MAX_GROWTH_BYTES
        report(f"{path}: {growth.nbytes // MIB} MiB more")


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("Parquet, one text in every row", 413),
        ("Arrow, one long text", 413),
        ("Arrow, many batches", 201),
        ("Arrow, a shared dictionary", 201),
    ],
)
def test_a_fit_needs_room_only_for_one_batch(server, name, status):
    body = BOMBS[name]()
    with measure_memory_growth(server) as growth:
        assert post(server, "normalizers/b/fit?kind=minmax", body).status_code == status
    assert growth.nbytes < MAX_GROWTH_BYTES


def test_a_result_is_refused_as_it_grows(server):
    # CSV writes each of these twice.
    body = bombs.write_arrow_stream(
        [bombs.build_batch_with_x(bombs.build_repeated_text(100, '"' * 10_000))]
        * (LIMIT * 3 // 4 // MIB)
    )
    reply = post(server, "tensors/convert?to=csv", body)
    assert_problem(reply, 413, "limit_exceeded", "The result")


def test_a_damaged_column_in_a_parquet_footer_does_not_abort_the_worker(server):
    body = bombs.write_parquet(pa.table({"x": [1.0]}), store_schema=False)
    # The column becomes a required one, which its histogram of levels then contradicts.
    damaged = body.replace(b"\x25\x02\x18\x01x", b"\x25\x00\x18\x01x")
    assert_problem(post(server, "normalizers/a/apply", damaged), 400, "undecodable", "damaged")
    assert post(server, "normalizers/a/apply", body).status_code == 200
