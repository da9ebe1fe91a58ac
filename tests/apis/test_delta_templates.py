"""Tests that the delta fast path produces the same bytes as the general path."""

import json
import re
from types import SimpleNamespace

import pytest

import tailrace
from tailrace.apis.delta_encoder import create_stream_encoder
from tailrace.apis.handlers import ChatHandler, MessagesHandler
from tailrace.apis.protocol import HandlerContext
from tailrace.apis.responses.handler import ResponsesHandler
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.usage import Usage

REPLY = (
    '<think>Is 100% of it "wet"?\u2028</think>Fjörd \\ tide.'
    '<tool_call>{"name": "save", "arguments": {"input": "ebb and flow"}}</tool_call>'
    '<tool_call>{"name": "save", "arguments": {"input": "slack water"}}</tool_call>Done, %s.'
)
HELLO = [{"role": "user", "content": "Hello."}]
SAVE = {"name": "save", "parameters": {"properties": {"input": {"type": "string"}}}}
REQUESTS = {
    "chat": (ChatHandler, {"messages": HELLO}),
    "responses": (ResponsesHandler, {"input": HELLO, "tools": [{"type": "function", **SAVE}]}),
    "custom tool": (ResponsesHandler, {"input": HELLO, "tools": [{"type": "custom", "name": "save"}]}),
    "messages": (MessagesHandler, {"messages": HELLO, "max_tokens": 99}),
    "omitted thinking": (
        MessagesHandler,
        {"messages": HELLO, "max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}},
    ),
}
NONDETERMINISTIC_FIELDS = re.compile(
    rb'"(chatcmpl-|(call|msg|rs|fc|ctc|resp|toolu)_)\w+"|"(created|created_at|completed_at)":\d+'
)


def create_encoder(handler_class, body):
    backend = SimpleNamespace(
        context_length=0,
        name="50% model",
        accepts_model_name=lambda name: False,
        dialect=tailrace.get_dialect("hermes"),
    )
    return handler_class(json.dumps(body).encode(), HandlerContext("both")).create_encoder(backend)


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize("size", [1, 3])
def test_fast_path_matches_general_path(request_name, size):
    parser, state = tailrace.Parser("hermes", [SAVE]), GenerationState(Usage(5))
    steps = [
        *filter(None, (parser.feed(REPLY[offset : offset + size]) for offset in range(0, len(REPLY), size))),
        parser.finish(),
    ]
    reference_encoder, fast_encoder = create_encoder(*REQUESTS[request_name]), create_encoder(*REQUESTS[request_name])
    general_path, general_path_calls = fast_encoder.encode_events, []
    fast_encoder.encode_events = lambda events, state: general_path_calls.append(events) or general_path(events, state)
    stream = create_stream_encoder(fast_encoder, state)

    for number, events in enumerate(steps):
        assert NONDETERMINISTIC_FIELDS.sub(b"", stream(events)) == NONDETERMINISTIC_FIELDS.sub(
            b"", reference_encoder.encode_events(events, state)
        )
        if number % 5 == 0:
            assert NONDETERMINISTIC_FIELDS.sub(b"", fast_encoder.encode_keep_alive()) == NONDETERMINISTIC_FIELDS.sub(
                b"", reference_encoder.encode_keep_alive()
            )
    assert len(general_path_calls) < len(steps)
