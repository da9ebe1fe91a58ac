"""Runs the examples in docs/library.md, and the one that opens docs/server.md."""

import re
from pathlib import Path

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import tailrace
from tailrace.testing import ScriptedEngine, serve
from tests.http_client import TIDE_CALL, TIDE_TOOL, summarize_completion

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "library.md").read_text(encoding="utf-8")


def load_example(function):
    (source,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if f"def {function}(" in block)
    names = {}
    exec(source, names)
    return names[function]


def test_library_example_streaming_matches_non_streaming():
    reply, dialect = load_example("create_reply"), tailrace.get_dialect("hermes")
    request, prompt = {"model": "m", "tools": [TIDE_TOOL]}, "assistant\n<think>\n"
    steps = [*((character, None) for character in f"Look it up.</think>{TIDE_CALL}"), ("", "stop")]

    non_streaming = ChatCompletion.model_validate(reply(request, prompt, steps, dialect))
    streamed = ChatCompletionStreamState()
    for chunk in reply({**request, "stream": True}, prompt, steps, dialect):
        streamed.handle_chunk(ChatCompletionChunk.model_validate(chunk))

    expected = (None, "Look it up.", [("tide_table", '{"port": "Oban"}')], "tool_calls")
    assert summarize_completion(non_streaming) == summarize_completion(streamed.get_final_completion()) == expected
    assert reply({**request, "tool_choice": "none"}, prompt, steps, dialect)["choices"][0]["finish_reason"] == "stop"


def test_agent_testing_example_passes():
    load_example("test_truncated_call")()


def test_server_page_client_examples_run():
    source = re.findall(r"```python\n(.*?)```", (DOCS / "server.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    engine = ScriptedEngine("One.", "Two.", "Three.")
    with serve(engine) as base_url:
        exec(source.replace("http://127.0.0.1:8000", base_url.anthropic), {})
    assert engine.prompts == ["user: Hello\nassistant: "] * 3
