"""Server-specific quirks that would corrupt a reply, each tested on a mock with that quirk."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tailrace.engines.protocol import Job
from tailrace.prompts.prompt import Prompt
from tests.http_client import HELLO, parametrize_stream, summarize_completion
from tests.tiny_models import END, END_ID
from tests.upstream import mocks
from tests.upstream.fake_model import DIALECT_END_TOKEN, TEMPLATE, decode_ids, encode_text
from tests.upstream.mock import encode_sse, make_chunk, make_usage, open_stream
from tests.upstream.test_constraints import PATTERN_SCHEMA, make_response_format
from tests.upstream.test_engine import make_response_script
from tests.upstream.test_startup import make_mock


def make_events_script(*events_to_send):
    return make_response_script(200, b"".join(map(encode_sse, events_to_send)).decode())


def make_chunk_with_ids(text, ids, reason=None):
    event = make_chunk(text, reason)
    event["choices"][0]["token_ids"] = ids
    return event


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [mocks.Vllm, mocks.SGLang])
async def test_text_is_decoded_from_ids_when_upstream_text_is_lossy(load_model, kind):
    mock = kind()  # it decodes each byte alone, as vLLM does with Mistral's tokenizer
    engine = load_model(mock).engine
    mock.add("a 🦩 潮")
    async with engine.generate(Job(Prompt("Hi", [1, 2]), 100)) as stream:
        steps = [step async for step in stream]
    await engine.aclose()
    assert "".join(step.text for step in steps) == "a 🦩 潮"
    assert [id for step in steps for id in step.token_ids] == encode_text(f"a 🦩 潮{END}")
    assert all(step.tokens == len(step.token_ids) for step in steps)


@pytest.mark.parametrize(("last", "reason", "expected"), [([], "length", "length"), ([END_ID], "length", "stop")])
def test_ids_distinguish_end_token_from_literal_text(serve_mock, last, reason, expected):
    literal_ids = [id for letter in DIALECT_END_TOKEN for id in encode_text(letter)]
    reply = serve_mock(mocks.SGLang()).run_script(
        make_events_script(make_chunk_with_ids(decode_ids(literal_ids + last), literal_ids + last, reason)),
        stream=False,
    )
    assert summarize_completion(reply) == (DIALECT_END_TOKEN, None, [], expected)


def test_cached_tokens_are_capped_at_prompt_length(serve_mock):
    counts = {"usage": {"prompt_tokens_details": {"cached_tokens": 10**6}}}
    reported_usage = (
        serve_mock(mocks.Vllm()).run_script(make_events_script(make_chunk("Hi.", "stop") | counts), stream=False).usage
    )
    assert reported_usage.prompt_tokens_details.cached_tokens == reported_usage.prompt_tokens


def test_sglang_context_is_limited_by_kv_pool(serve_mock):
    mock = make_mock(mocks.SGLang, {"/server_info": {"max_req_input_len": 494}})
    mock.exceeds_context = lambda body, ids: len(ids) + body["max_tokens"] > 500
    assert summarize_completion(serve_mock(mock).run_script("Hi.", stream=False)).content == "Hi."


def test_sglang_preferred_sampling_params_fill_omitted_fields(serve_mock):
    preferred = {"temperature": 0.3, "top_p": 0.8, "sampling_seed": 5, "max_new_tokens": 1}
    mock = make_mock(mocks.SGLang, {"/model_info": {"preferred_sampling_params": preferred}})
    serve_mock(mock).run_script("Hi.", stream=False, top_p=0.5)
    body = mock.received[0].body
    assert (body["temperature"], body["top_p"], body["seed"]) == (0.3, 0.5, 5)
    assert "max_new_tokens" not in body


def test_ollama_supports_harmony_dialect(load_model):
    markers = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
    vocabulary = {"tokenizer.ggml.tokens": markers, "tokenizer.ggml.token_type": [3] * len(markers)}
    mock = make_mock(mocks.Ollama, {"/api/show": {"model_info": vocabulary}})
    assert load_model(mock, dialect="harmony").dialect.name == "harmony"


def test_ollama_loads_model_with_request_settings(serve_mock):
    mock, loads = mocks.Ollama(), []
    mock.routes[mock.route] = lambda body: loads.append(body) or mock._handle_load(body)
    serve_mock(mock).run_script("Hi.", stream=False)
    assert [body["shift"] for body in (*loads, mock.received[0].body)] == [False, False]


@parametrize_stream
def test_schema_ignored_by_upstream_raises_error(serve_mock, stream):
    with pytest.raises(openai.APIError, match="is not JSON"):
        serve_mock(mocks.Ollama()).run_script(
            "The port is Oban.", stream=stream, **make_response_format(PATTERN_SCHEMA)
        )


@pytest.mark.parametrize(("engine", "max_concurrency"), [("simple", 1), ("batched", 2)])
def test_vllm_mlx_jobs_are_serialized_unless_batched(serve_mock, engine, max_concurrency):
    running, concurrency_samples = set(), []

    async def respond_slowly(request):
        running.add(id(request))
        concurrency_samples.append(len(running))
        for _ in range(30 if max_concurrency == 1 else 3000):
            await asyncio.sleep(0 if max(concurrency_samples) > 1 else 0.01)
        running.remove(id(request))
        response = await open_stream(request)
        await response.write(encode_sse(make_chunk("Hi.", "stop")))
        return response

    client = serve_mock(make_mock(mocks.VllmMlx, {"/health": {"engine_type": engine}}))
    with ThreadPoolExecutor(2) as pool:
        replies = list(
            pool.map(lambda _: summarize_completion(client.run_script(respond_slowly, stream=False)).content, range(2))
        )
    assert (replies, max(concurrency_samples)) == (["Hi."] * 2, max_concurrency)
    assert client.engine.received[0].body["timeout"] > 300


def test_llama_cpp_warms_up_uncached_system_prompt(serve_mock):
    client = serve_mock(mocks.LlamaCpp())
    system = {"role": "system", "content": "Tides. " * 60}

    def get_sent_max_tokens(*scripts, messages=HELLO):
        before = len(client.engine.received)
        for script in scripts[:-1]:
            client.engine.add(script)
        assert (
            summarize_completion(
                client.run_script(scripts[-1], [system, *messages], stream=False, max_tokens=9)
            ).content
            == "Hi."
        )
        return [request.body["max_tokens"] for request in client.engine.received[before:]]

    hit = make_events_script(make_chunk("Hi.", "stop") | {"usage": {"prompt_tokens_details": {"cached_tokens": 420}}})
    miss = make_events_script(make_chunk("Hi.", "stop") | make_usage(1))
    assert get_sent_max_tokens("Hi.", messages=[*HELLO, {"role": "assistant", "content": "Yes?"}, *HELLO]) == [9]
    assert get_sent_max_tokens(make_response_script(500, "Failed to parse input"), "Hi.") == [1, 9]
    assert get_sent_max_tokens("unseen", "Hi.") == [1, 9]
    warmup_prompt, full_prompt = (decode_ids(request.ids) for request in client.engine.received[-2:])
    assert (full_prompt.startswith(warmup_prompt), system["content"] in warmup_prompt, "Hello" in warmup_prompt) == (
        True,
        True,
        False,
    )
    assert [get_sent_max_tokens(hit), get_sent_max_tokens(miss), get_sent_max_tokens("unseen", "Hi.")] == [
        [9],
        [9],
        [1, 9],
    ]


def test_vllm_grammar_is_sent_only_after_reasoning_ends(serve_mock, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(f"{TEMPLATE}<think>{{# </think> #}}")
    client = serve_mock(mocks.Vllm(), chat_template=template)
    client.engine.add("Hm</think>free text")
    reply = client.run_script('{"port": "Oban"}', stream=False, **make_response_format(PATTERN_SCHEMA))
    assert summarize_completion(reply) == ('{"port": "Oban"}', "Hm", [], "stop")
    unconstrained, constrained = client.engine.received
    assert ("structured_outputs" in unconstrained.body, "structured_outputs" in constrained.body) == (False, True)
    assert decode_ids(constrained.ids).rstrip().endswith("<think>Hm</think>")
