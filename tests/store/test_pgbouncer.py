"""A store behind a real PgBouncer that drops the startup parameter `options`."""

import psycopg
import pytest

from normserve_client import Client
from tests.support import NUMPY_BACKEND_ENV, Server, build_divisor_spec, find_free_port, run_cli

pytestmark = pytest.mark.system


@pytest.fixture(scope="module", params=["session", "transaction"])
def pooler_port(request, postgres):
    with postgres.start_pgbouncer(request.param) as port:
        yield port


@pytest.fixture
def direct_url(postgres):
    url = postgres.create_database()
    with psycopg.connect(url) as connection:
        connection.execute('CREATE SCHEMA team; CREATE SCHEMA "Team 2"')
    return url


@pytest.fixture
def pooled_url(postgres, direct_url, pooler_port):
    return direct_url.replace(f":{postgres.port}/", f":{pooler_port}/")


def list_store_schemas(url):
    with psycopg.connect(url) as connection:
        sql = "SELECT schemaname FROM pg_tables WHERE tablename = 'versions'"
        return {schema for (schema,) in connection.execute(sql)}


def register_and_apply(directory, url, divisor):
    with (
        Server(directory, "--store", url, env=NUMPY_BACKEND_ENV) as server,
        Client(server.url) as client,
    ):
        assert client.register("a", build_divisor_spec(divisor))["version"] == 1
        assert client.apply("a", [8.0]).tolist() == [8 / divisor]


def test_a_store_is_in_the_schema_of_its_url(tmp_path, direct_url, pooled_url):
    register_and_apply(tmp_path, f"{pooled_url}?options=-csearch_path%3Dteam", 2)
    register_and_apply(tmp_path, f"{pooled_url}?options=-c%20search_path%3D%22Team%5C%202%22", 4)
    assert list_store_schemas(direct_url) == {"team", "Team 2"}


def test_a_missing_schema_stops_the_start(tmp_path, direct_url, pooled_url):
    url = f"{pooled_url}?options=--search-path%3Dabsent"
    result = run_cli(tmp_path, "serve", "--port", find_free_port(), "--store", url, fails=True)
    assert "schema" in result.stderr
    assert list_store_schemas(direct_url) == set()


def test_a_store_in_the_default_schema_is_not_abandoned(tmp_path, direct_url, pooled_url):
    register_and_apply(tmp_path, pooled_url, 2)
    query = "?options=-csearch_path%3Dteam"
    result = run_cli(
        tmp_path, "serve", "--port", find_free_port(), "--store", pooled_url + query, fails=True
    )
    assert "'team'" in result.stderr
    assert "public" in result.stderr
    register_and_apply(tmp_path, direct_url + query, 4)
    register_and_apply(tmp_path, pooled_url + query, 4)
