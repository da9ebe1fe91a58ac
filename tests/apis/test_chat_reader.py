import json

import pytest

from tailrace.apis.chat.reader import ChatRequest, read_request
from tailrace.apis.serialization import decode_json
from tailrace.prompts.conversation import HistoryToolCall, Message, ReasoningSettings


def read_chat_request(**fields):
    body = {"messages": [{"role": "user", "content": "Hello"}], **fields}
    return read_request(decode_json(json.dumps(body).encode(), ChatRequest))


def test_message_variants_are_normalized():
    calls = [
        {"id": "a", "function": {"name": "f", "arguments": '{"x":1}'}, "index": 0},
        {"id": "b", "type": "custom", "custom": {"name": "patch", "input": "é"}},
    ]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]},
        {"role": "assistant", "content": None, "reasoning": "Hm.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "7"},
        {"role": "assistant", "reasoning": "So.", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    assert read_chat_request(messages=messages).conversation.messages == (
        Message("system", "One.\nTwo."),
        Message(
            "assistant",
            "",
            "Hm.",
            (HistoryToolCall("a", "f", '{"x":1}'), HistoryToolCall("b", "patch", '{"input": "é"}')),
        ),
        Message("tool", "7", call_id="a"),
        Message("assistant", "No.", "So."),
    )


def test_sampling_and_scheduling_fields_are_preserved():
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 4, "min_p": 0.1, "seed": 0, "repetition_penalty": 1.1}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "logit_bias": {7: -100}}
    request = read_chat_request(**sampling, cache_salt="team", priority=-2)
    assert (request.sampling, request.cache_salt, request.priority) == (sampling, "team", -2)
    assert read_chat_request(temperature=None).sampling == {}


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({}, ReasoningSettings()),
        ({"reasoning_effort": "high"}, ReasoningSettings(True, "high")),
        ({"reasoning_effort": "none"}, ReasoningSettings(False)),
        ({"reasoning": {"effort": "low"}}, ReasoningSettings(True, "low")),
        ({"reasoning": False}, ReasoningSettings(False)),
        ({"thinking": {"type": "disabled"}}, ReasoningSettings(False)),
        ({"enable_thinking": False, "reasoning_effort": "low"}, ReasoningSettings(False, "low")),
        (
            {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"},
            ReasoningSettings(False, "low"),
        ),
    ],
    ids=str,
)
def test_thinking_controls(fields, thinking):
    assert read_chat_request(**fields).conversation.thinking == thinking
