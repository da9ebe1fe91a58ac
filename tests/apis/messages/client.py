"""A Messages API client over a real socket. Every response is validated against the SDK's types."""

import json
from contextlib import contextmanager

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tailrace import testing
from tests.http_client import HELLO, TIDE_TOOL, Client

TIDE = {
    "name": "tide_table",
    "description": TIDE_TOOL["function"]["description"],
    "input_schema": TIDE_TOOL["function"]["parameters"],
}
TIDE_USE = {"type": "tool_use", "id": "toolu_1", "name": "tide_table", "input": {"port": "Oban"}}

# Renders every field that the reader produces, and supports `enable_thinking` and `reasoning_effort`.
TEMPLATE = """\
{% for tool in tools or [] %}<tool>{{ tool.function | tojson }}
{% endfor %}{% for m in messages %}<{{ m.role }}>\
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</{{ m.role }}>
{% endfor %}{% if add_generation_prompt %}{% if reasoning_effort %}({{ reasoning_effort }}){% endif %}<assistant>\
{% if enable_thinking %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

_EVENT_ADAPTER = TypeAdapter(RawMessageStreamEvent)


class MessagesClient:
    def __init__(self, base_url, engine=None):
        self.engine = engine
        self.raw = Client(base_url, engine)
        self.sdk = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="none", max_retries=0)

    def create_message(self, messages=HELLO, *, stream=False, max_tokens=4000, **fields):
        """Return the non-streaming message, or with `stream` the message that the SDK's stream helper aggregates."""
        request = {"model": "any", "max_tokens": max_tokens, "messages": messages, "extra_body": fields}
        if not stream:
            return Message.model_validate(self.sdk.messages.create(**request).to_dict())
        with self.sdk.messages.stream(**request) as helper:
            return helper.get_final_message()

    def run_script(self, script, messages=HELLO, **fields):
        self.engine.add(script)
        return self.create_message(messages, **fields)

    def get_prompt(self, messages=HELLO, **fields):
        """Return the rendered prompt and the response's notices."""
        reply = self.run_script("Ebb", messages, **fields)
        return self.engine.prompts[-1], get_notices(reply.to_dict())

    def post(self, path="/v1/messages", headers=None, **fields):
        return self.raw.send_request({"messages": HELLO, **fields}, path=path, headers=headers)

    def stream_events(self, script, **options):
        self.engine.add(script)
        status, body = self.post(stream=True, **options)
        assert status == 200, body
        return read_events(body)


@contextmanager
def serve_scripted_messages(dialect="hermes", **options):
    engine = testing.ScriptedEngine()
    with testing.serve(engine, dialect, **options) as url:
        yield MessagesClient(url, engine)


def read_events(body):
    assert body.endswith(b"\n\n")
    events = []
    for frame in body.decode("ascii").split("\n\n")[:-1]:
        name, data = frame.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
        if event["type"] == "error":
            ErrorResponse.model_validate(event, strict=True)
        elif event != {"type": "ping"}:
            _EVENT_ADAPTER.validate_python(event, strict=True)
    return events


def get_blocks(message):
    """Return each block's type and content, which must be equal for streaming and non-streaming responses."""
    content_fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, content_fields[block.type])) for block in message.content]


def get_notices(body):
    return [(notice["kind"], notice["raw"]) for notice in body.get("tailrace", {}).get("notices", ())]
