"""A test client that calls a server over a real socket, with the official SDK or with raw HTTP."""

import http.client
import json
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tailrace import testing
from tailrace.dialects.registry import get_dialect
from tailrace.models.model import Model
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate

HELLO = [{"role": "user", "content": "Hello"}]
TIDE_TOOL = {
    "type": "function",
    "function": {
        "name": "tide_table",
        "description": "Get the time of high tide at a port",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    },
}
TIDE_CALL = '<tool_call>\n{"name": "tide_table", "arguments": {"port": "Oban"}}\n</tool_call>'

parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class CompletionSummary(NamedTuple):
    """The fields of a completion that must be equal in streaming and non-streaming mode."""

    content: str | None
    reasoning: str | None
    calls: list[tuple[str, str]]
    finish_reason: str


def summarize_completion(completion):
    (choice,) = completion.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    reasoning = getattr(choice.message, "reasoning_content", None)
    return CompletionSummary(choice.message.content, reasoning, calls, choice.finish_reason)


class Client:
    def __init__(self, base_url, engine=None):
        self.base_url = base_url
        self.engine = engine
        self.sdk = openai.OpenAI(base_url=base_url, api_key="none", max_retries=0)

    def stream_chunks(self, messages=HELLO, **fields):
        chunks = list(self.sdk.chat.completions.create(model="any", messages=messages, stream=True, **fields))
        for chunk in chunks:
            ChatCompletionChunk.model_validate(chunk.to_dict())
        return chunks

    def create_completion(self, messages=HELLO, *, stream, **fields):
        """Return the completion, which the SDK aggregates from chunks if `stream` is true."""
        if not stream:
            completion = self.sdk.chat.completions.create(model="any", messages=messages, **fields)
            return ChatCompletion.model_validate(completion.to_dict())
        state = ChatCompletionStreamState()
        for chunk in self.stream_chunks(messages, stream_options={"include_usage": True}, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def run_script(self, script, messages=HELLO, *, stream, **fields):
        self.engine.add(script)
        return self.create_completion(messages, stream=stream, **fields)

    @contextmanager
    def open_connection(self, body, *, path="/v1/chat/completions", method="POST", headers=None):
        """Send a request and yield the connection with the response unread. Exiting the block disconnects."""
        payload = body if isinstance(body, bytes | None) else json.dumps(body)
        with closing(http.client.HTTPConnection(urlsplit(self.base_url).netloc, timeout=120)) as connection:
            connection.request(method, path, payload, headers or {})
            yield connection

    def send_request(self, body, **options):
        with self.open_connection(body, **options) as connection:
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def serve_scripted(dialect="hermes", **options):
    engine = testing.ScriptedEngine()
    with testing.serve(engine, dialect, **options) as url:
        yield Client(url, engine)


def make_model(engine, template="{% for m in messages %}{{ m.content }}\n{% endfor %}", dialect=None, **fields):
    fields.setdefault("context_length", 1000)
    dialect = dialect or get_dialect("hermes")
    renderer = PromptRenderer(
        ChatTemplate(template), dialect, None, silent_changes=("tools_described", "calls_as_text")
    )
    return Model("test", engine, renderer, dialect, **fields)
