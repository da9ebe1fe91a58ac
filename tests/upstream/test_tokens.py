"""Logprobs and ids from each type of upstream, in the event formats that its source code writes."""

import openai
import pytest

from tests.http_client import TIDE_TOOL, parametrize_stream
from tests.tiny_models import END, END_ID
from tests.upstream import mocks
from tests.upstream.fake_model import decode_ids, encode_text
from tests.upstream.mock import make_chunk, open_stream

TOKEN_ID_FIELDS = {"return_token_ids": True}


def queue_events(mock, *events):
    async def send_events(request):
        response = await open_stream(request)
        await response.write(b"".join(map(mock.encode_event, events)))
        return response

    mock.add(send_events)


def make_logprobs_event(text, reason=None, name="token_id:{}".format):
    """Return one event with all the tokens. vLLM lists the sampled token first, even if it is not the most probable."""
    ids, (best,) = encode_text(text), encode_text("z")
    logprobs = {
        "tokens": [name(id) for id in ids],
        "token_logprobs": [-2.0] * len(ids),
        "top_logprobs": [{name(id): -2.0, name(best): -1.0} for id in ids],
    }
    return {"choices": [{"text": text, "token_ids": ids, "logprobs": logprobs, "finish_reason": reason}]}


def get_logprob_entries(reply):
    return [(bytes(entry.bytes), entry.logprob) for entry in reply.choices[0].logprobs.content]


@parametrize_stream
@pytest.mark.parametrize(
    ("kind", "name"), [(mocks.Vllm, "token_id:{}".format), (mocks.SGLang, lambda id: decode_ids([id]))]
)
def test_logprob_bytes_are_derived_from_token_ids(serve_mock, kind, name, stream):
    client = serve_mock(kind())
    queue_events(client.engine, make_logprobs_event(f"é{END}", "stop", name))
    reply = client.create_completion(stream=stream, logprobs=True, top_logprobs=1, extra_body=TOKEN_ID_FIELDS)
    assert get_logprob_entries(reply) == [(b"\xc3", -2), (b"\xa9", -2), (END.encode(), -2)]
    assert [other.token for other in reply.choices[0].logprobs.content[0].top_logprobs] == ["z"]
    assert reply.usage.completion_tokens == 3
    if not stream:  # the SDK does not aggregate them
        assert reply.choices[0].token_ids == [*encode_text("é"), END_ID]
    assert reply.prompt_token_ids == client.engine.received[-1].ids


def test_stop_string_truncates_token_ids_within_event(serve_mock):
    client = serve_mock(mocks.Vllm())
    queue_events(client.engine, make_logprobs_event("ab, cd"))
    reply = client.create_completion(stream=False, stop=[","], extra_body=TOKEN_ID_FIELDS)
    assert decode_ids(reply.choices[0].token_ids) == "ab,"


@pytest.mark.parametrize("request_fields", [{"extra_body": TOKEN_ID_FIELDS}, {"logprobs": True}])
def test_missing_ids_or_logprobs_raise_error(serve_mock, request_fields):
    client = serve_mock(mocks.Vllm())
    queue_events(client.engine, make_chunk("Hi"), make_chunk("", "stop"))
    with pytest.raises(openai.InternalServerError, match="every token"):
        client.create_completion(stream=False, **request_fields)


def test_ollama_returns_logprobs_without_ids(serve_mock):
    client = serve_mock(mocks.Ollama())
    line = {"response": "Hi", "logprobs": [{"token": "Hi", "logprob": -0.5, "bytes": [72, 105]}]}
    queue_events(client.engine, line, {"done": True, "done_reason": "stop", "eval_count": 2})
    reply = client.create_completion(stream=False, logprobs=True)
    assert (get_logprob_entries(reply), reply.usage.completion_tokens) == ([(b"Hi", -0.5)], 2)
    with pytest.raises(openai.BadRequestError, match="return_token_ids"):
        client.create_completion(stream=False, extra_body=TOKEN_ID_FIELDS)


@pytest.mark.parametrize("kind", [mocks.VllmMlx, mocks.TensorFold])
def test_upstream_without_logprobs_rejects_request(serve_mock, kind):
    with pytest.raises(openai.BadRequestError, match="logprobs: the engine behind this server does not support it"):
        serve_mock(kind()).create_completion(stream=False, logprobs=True, tools=[TIDE_TOOL])
