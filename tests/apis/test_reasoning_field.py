"""Tests which Chat Completions field contains reasoning."""

import pytest

from tailrace import ChatWriter, asgi
from tailrace.backends.raw.backend import RawBackend
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.testing import ScriptedEngine
from tests.http_client import Client, make_model, parametrize_stream


@parametrize_stream
@pytest.mark.parametrize(
    ("field", "expected_fields"),
    [
        ("reasoning_content", {"reasoning_content": "Moon"}),
        ("reasoning", {"reasoning": "Moon"}),
        ("both", {"reasoning_content": "Moon", "reasoning": "Moon"}),
    ],
)
def test_reasoning_appears_only_in_selected_fields(stream, field, expected_fields):
    app = create_app(RawBackend(make_model(ScriptedEngine("<think>Moon</think>Ebb"))), reasoning_field=field)
    with serve_in_background(app) as url:
        message = Client(f"{url}/v1").create_completion(stream=stream).choices[0].message
    assert (message.content, message.model_extra) == ("Ebb", expected_fields)


def test_unknown_reasoning_field_error_lists_choices():
    with pytest.raises(ValueError, match="reasoning_content, reasoning, both"):
        ChatWriter("hermes", model="demo", reasoning_field="thoughts")
    with pytest.raises(asgi.SetupError, match="'reasoning_content', 'reasoning', 'both'"):
        asgi.create_app(reasoning_field="thoughts")
