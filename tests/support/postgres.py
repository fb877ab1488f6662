"""Fixtures for a real PostgreSQL server, which the tests start themselves."""

import itertools

import pytest

from tests.support.machine import require
from tests.support.postgres_server import PostgresServer, missing

_numbers = itertools.count()


@pytest.fixture(scope="session")
def postgres_server():
    """One server for the whole run. A test that stops it must start it again."""
    require(missing() is None, missing())
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL, password included, of an empty schema. Add options to it with `&name=value`."""
    schema = f"test_{next(_numbers)}"
    postgres_server.execute(f"CREATE SCHEMA {schema}")
    yield postgres_server.url(schema=schema)
    postgres_server.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
