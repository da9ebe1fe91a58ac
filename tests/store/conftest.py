import tempfile

import pytest

from tests.server.conftest import model_directory as model_directory
from tests.server.conftest import upstream as upstream
from tests.server.test_processes import start_server as start_server
from tests.store.servers import PostgresqlServer, serve_with_store


@pytest.fixture(scope="session")
def postgresql():
    with tempfile.TemporaryDirectory(prefix="tailrace-postgresql-") as directory:  # pytest's is closed to other users
        server = PostgresqlServer(directory)
        server.start()
        yield server
        server.stop()


def create_location(request, tmp_path_factory):
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql").create_database()
    return str(tmp_path_factory.mktemp("store") / "tide 100% ?#é.sqlite")


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path_factory):
    """The location of an empty database."""
    return create_location(request, tmp_path_factory)


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def client(request, tmp_path_factory):
    with serve_with_store(create_location(request, tmp_path_factory)) as client:
        yield client
