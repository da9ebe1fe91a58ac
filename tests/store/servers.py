"""A real PostgreSQL, and a tailrace server with scripted output and a configurable store."""

import os
import secrets
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tailrace.backends.raw.backend import RawBackend
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.store.settings import StoreSettings
from tailrace.testing import ScriptedEngine
from tests.apis.responses.conftest import TEMPLATE
from tests.http_client import Client, make_model
from tests.responses_client import create_response

POSTGRESQL_SCRIPT = Path(__file__).parents[2] / "scripts/postgresql.sh"


class PostgresqlServer:
    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.password = secrets.token_hex(8)
        self._directory = directory
        self._base_url = f"postgresql://tailrace:{self.password}@127.0.0.1:{self._port}"

    def start(self):
        log_path = Path(self._directory, "log")
        with log_path.open("w") as log:
            command = [POSTGRESQL_SCRIPT, self._directory, str(self._port)]
            self._process = subprocess.Popen(command, env=os.environ | {"PGPASSWORD": self.password}, stderr=log)
        while self._process.poll() is None:
            with suppress(psycopg.OperationalError), psycopg.connect(f"{self._base_url}/postgres"):
                return
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.05)
        raise AssertionError(log_path.read_text())

    def stop(self):
        """Stop without a checkpoint, as in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"test_{secrets.token_hex(8)}"
        with psycopg.connect(f"{self._base_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._base_url}/{name}"


@contextmanager
def serve_with_store(location=None, *, access=None, limits=None, engine=None, context_length=100_000, **settings):
    engine = engine or ScriptedEngine()
    backend = RawBackend(make_model(engine, TEMPLATE, context_length=context_length))
    app = create_app(backend, access, limits, store=StoreSettings(location, **settings))
    with serve_in_background(app) as url:
        client = Client(f"{url}/v1", engine)
        client.app = app
        yield client


def run_turn(client, text, reply="Ebb", *, stream=False, **fields):
    return create_response(client, reply, stream=stream, input=text, **fields)


def get_prompt_lines(client):
    """Return the messages of the latest prompt."""
    return [line.removesuffix(";") for line in client.engine.prompts[-1].splitlines()[:-1] if line[:5] != "tool "]


def run_sql(client, statement):
    with client.app.store.open_database().begin_transaction(is_write=True) as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def get_used_bytes(client):
    """Return the size of the store, asserting that the counter equals the sum over the histories."""
    [(used_bytes,)] = run_sql(client, "SELECT size_bytes FROM tailrace_usage")
    assert run_sql(client, "SELECT coalesce(sum(size_bytes), 0) FROM tailrace_histories") == [(used_bytes,)]
    return used_bytes
