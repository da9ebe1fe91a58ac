import json
from contextlib import ExitStack
from functools import cache

import pytest

from tailrace.server.http_server import serve_in_background
from tests.http_client import serve_scripted
from tests.server.mock_upstream import FixedRateUpstream
from tests.tiny_models import END, make_byte_tokenizer


@pytest.fixture(scope="module")
def get_client():
    """Return a function from a dialect name to the client of a scripted server, which starts on first use."""
    with ExitStack() as servers:
        yield cache(lambda dialect: servers.enter_context(serve_scripted(dialect)))


@pytest.fixture(scope="module")
def client(get_client):
    return get_client("hermes")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A model directory for use with an upstream: a tokenizer and a chat template, with no weights."""
    directory = tmp_path_factory.mktemp("paced")
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    make_byte_tokenizer().save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": template}))
    (directory / "config.json").write_text("{}")
    return directory


@pytest.fixture(scope="module")
def upstream():
    paced = FixedRateUpstream(tokens_per_second=50)
    with serve_in_background(paced.app) as paced.url:
        yield paced
