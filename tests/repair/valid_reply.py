"""One valid response with vendor fields at every level, in streaming and non-streaming form."""

from tests.repair.streams import CHUNK_METADATA, WICK_ARGUMENTS

_CHUNK_FIELDS = CHUNK_METADATA | {"provider": "Acme"}
_SIGNED_CONTENT = {"google": {"thought_signature": "c2ln"}}
_ANNOTATIONS = [{"type": "url_citation", "url_citation": {"url": "https://example.com"}}]
_DETAIL = {"type": "reasoning.text", "index": 0, "format": "v1"}
USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 12,
    "total_tokens": 42,
    "cost": 0.002,
    "prompt_tokens_details": {"cached_tokens": 8},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
DETAILS = [_DETAIL | {"text": "\nLook it up.\n", "signature": "sig"}]
CALL = {
    "id": "theirs-1",
    "type": "function",
    "function": {"name": "tide", "arguments": WICK_ARGUMENTS},
    "extra_content": _SIGNED_CONTENT,
}


def _make_chunk(delta, **fields):
    return _CHUNK_FIELDS | {
        "choices": [{"index": 0, "delta": delta, "finish_reason": None, "logprobs": None, **fields}]
    }


def _make_logprobs(*tokens):
    return {"content": [{"token": token, "logprob": -0.5} for token in tokens]}


VALID_STREAM = [
    _CHUNK_FIELDS | {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
    _make_chunk({"role": "assistant", "content": "", "refusal": None}),
    _make_chunk({"reasoning": "\nLook it", "reasoning_details": [_DETAIL | {"text": "\nLook it"}]}),
    _make_chunk({"reasoning": " up.\n", "reasoning_details": [_DETAIL | {"text": " up.\n"}]}),
    _make_chunk({"reasoning_details": [_DETAIL | {"signature": "sig"}]}),
    _make_chunk({"content": " One"}, logprobs=_make_logprobs(" One")),
    _make_chunk({"content": " moment.\n", "annotations": _ANNOTATIONS}, logprobs=_make_logprobs(" moment.\n")),
    _make_chunk({"tool_calls": [CALL | {"index": 0, "function": {"name": "tide", "arguments": ""}}]}),
    _make_chunk({"tool_calls": [{"index": 0, "function": {"arguments": WICK_ARGUMENTS}}]}),
    _make_chunk({}, finish_reason="tool_calls", native_finish_reason="tool_use"),
    _CHUNK_FIELDS | {"choices": [], "usage": USAGE},
]
VALID_BODY = _CHUNK_FIELDS | {
    "object": "chat.completion",
    "prompt_filter_results": [{"prompt_index": 0}],
    "usage": USAGE,
    "choices": [
        {
            "index": 0,
            "finish_reason": "tool_calls",
            "native_finish_reason": "tool_use",
            "logprobs": _make_logprobs(" One", " moment.\n"),
            "message": {
                "role": "assistant",
                "content": " One moment.\n",
                "refusal": None,
                "reasoning": "\nLook it up.\n",
                "reasoning_details": DETAILS,
                "annotations": _ANNOTATIONS,
                "tool_calls": [CALL],
            },
        }
    ],
}
