from contextlib import ExitStack
from dataclasses import replace

import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.models.model import Defaults
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client
from tests.upstream.fake_model import write_model_files


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return write_model_files(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def load_model(exit_stack, model_directory):
    """Return a function that starts a mock upstream and loads its model."""

    def load_mock_model(mock, *, name=model_directory, defaults=None, suffix="", kind=None, key=None, **options):
        url = exit_stack.enter_context(mock).url + suffix
        return ModelSource(name, UpstreamRuntime(url, kind, key), defaults or Defaults(), **options).load()

    return load_mock_model


@pytest.fixture
def serve_mock(exit_stack, load_model):
    """Return a function that starts a mock upstream and a server in front of it. The client scripts the mock."""

    def start_server(mock, *, stall_seconds=300, **options):
        model = replace(load_model(mock, **options), stall_seconds=stall_seconds)
        url = exit_stack.enter_context(serve_in_background(create_app(RawBackend(model))))
        return Client(f"{url}/v1", mock)

    return start_server
