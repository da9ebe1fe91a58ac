"""Logprobs and ids from the in-process engines, compared with each library's own forward pass on a tiny model."""

from contextlib import contextmanager

import numpy as np
import openai
import pytest
import torch

from tailrace.backends.raw.backend import RawBackend
from tailrace.engines.decode_loop import DecodeLoopEngine
from tailrace.engines.protocol import Job, Sampling
from tailrace.engines.transformers.model_runner import TransformersModelRunner
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.prompt import Prompt
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client, parametrize_stream
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf
from tests.tiny_models import (
    ARCHITECTURES,
    END_ID,
    make_byte_tokenizer,
    make_tiny_model,
    save_tiny_mlx_model,
    save_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK deprecates completions

TOKENIZER = make_byte_tokenizer()
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
PROMPT = "High tide at Òban is at ten past six, and low tide is some six hours after it."  # over one chunk
PROMPT_IDS = TOKENIZER.encode(PROMPT).ids
TOKEN_ID_FIELDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
EURO_SIGN_FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "sign", "schema": {"const": "€"}}}
}


def compute_log_softmax(logits):
    return torch.log_softmax(torch.tensor(logits.tolist(), dtype=torch.float64), -1).numpy()


@torch.inference_mode()
def compute_reference_logprobs(model, ids):
    return compute_log_softmax(model(torch.tensor([ids]), use_cache=False).logits[0])


async def assert_logprobs_match(engine, reference):
    """Assert that logprobs match `reference`: sampling parameters affect the selected token, but not its logprob."""
    sampling = Sampling(temperature=1.5, seed=3, repetition_penalty=1.3, logit_bias={END_ID: -100, 70: 3})
    job = Job(Prompt(PROMPT, PROMPT_IDS), 4, sampling, logprobs=3, scores_prompt=True)
    async with engine.generate(job) as steps:
        first, *tokens = [token async for step in steps for token in (*step.prompt_logprobs, *step.logprobs)]
    ids = [token.token_id for token in (first, *tokens)]
    assert (first.value, ids[:-4]) == (None, PROMPT_IDS)
    assert b"".join(token.token_bytes for token in (first, *tokens[:-4])).decode() == PROMPT
    for token, expected in zip(tokens, reference(ids)[:-1], strict=True):
        assert token.value == pytest.approx(expected[token.token_id], abs=1e-3)
        assert [other.value for other in token.alternatives] == pytest.approx(np.sort(expected)[:-4:-1], abs=1e-3)
        assert all(other.value == pytest.approx(expected[other.token_id], abs=1e-3) for other in token.alternatives)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ARCHITECTURES)
async def test_transformers_logprobs_match_forward_pass(kind):
    model = make_tiny_model(kind)
    engine = DecodeLoopEngine(TransformersModelRunner(model), TOKENIZER, frozenset([END_ID]), cache_bytes=2**20)
    await assert_logprobs_match(engine, lambda ids: compute_reference_logprobs(model, ids))
    await engine.aclose()


@pytest.mark.anyio
async def test_mlx_logprobs_match_forward_pass(tmp_path):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.utils import load_model

    save_tiny_mlx_model(tmp_path)
    save_tokenizer(tmp_path, TEMPLATE)
    engine = ModelSource(str(tmp_path), InProcessRuntime(engine="mlx", cache_bytes=0), dialect="hermes").load().engine
    await assert_logprobs_match(engine, lambda ids: compute_log_softmax(load_model(tmp_path)[0](mx.array([ids]))[0]))
    await engine.aclose()


@contextmanager
def serve_model(path):
    model = ModelSource(str(path), InProcessRuntime(cache_bytes=2**20), dialect="hermes", context_length=256).load()
    with serve_in_background(create_app(RawBackend(model))) as url:
        yield Client(f"{url}/v1")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("tiny")
    make_tiny_model().save_pretrained(model_directory)
    save_tokenizer(model_directory, TEMPLATE)
    with serve_model(model_directory) as client:
        yield client


@pytest.fixture(scope="module")
def gguf_client(tmp_path_factory):
    with serve_model(write_tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")) as client:
        yield client


@parametrize_stream
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_completion_with_echo_returns_prompt_logprobs(client, stream, max_tokens):
    request_fields = {"prompt": PROMPT_IDS, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "stream": stream}
    reply = client.sdk.completions.create(model="any", **request_fields)
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    first, *values = [value for choice in choices for value in choice.logprobs.token_logprobs]
    expected = compute_reference_logprobs(make_tiny_model(), PROMPT_IDS)
    scores = [expected[index, id] for index, id in enumerate(PROMPT_IDS[1:])] + [expected[-1].max()] * max_tokens
    assert (first, values) == (None, pytest.approx(scores, abs=1e-3))
    assert (choices[0].text[: len(PROMPT)], choices[-1].finish_reason) == (PROMPT, "length")
    assert choices[0].logprobs.text_offset[len(PROMPT_IDS) - 1] == len(PROMPT) - 1


def test_out_of_range_prompt_token_is_rejected(client):
    with pytest.raises(openai.BadRequestError, match="token id 258"):
        client.sdk.completions.create(model="any", prompt=[[1], [258]])


def test_seeded_choices_are_distinct_and_reproducible(client):
    request_fields = {
        "model": "any",
        "prompt": "a",
        "n": 3,
        "seed": 1,
        "temperature": 2,
        "max_tokens": 4,
        "extra_body": TOKEN_ID_FIELDS,
    }
    first, repeated = (
        [item.token_ids for item in client.sdk.completions.create(**request_fields).choices] for _ in range(2)
    )
    assert first == repeated
    assert len(set(map(tuple, first))) == 3


@parametrize_stream
def test_each_byte_of_split_character_has_logprob_entry(client, gguf_client, stream):
    for item in (client, gguf_client):
        reply = item.create_completion(stream=stream, temperature=0, logprobs=True, top_logprobs=2, **EURO_SIGN_FORMAT)
        *entries, _end = reply.choices[0].logprobs.content
        assert len(entries) + 1 == reply.usage.completion_tokens
        assert [entry.bytes for entry in entries] == [[byte] for byte in reply.choices[0].message.content.encode()]


def test_thinking_budget_continues_from_sampled_ids(client, gguf_client):
    reasoning_messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>"}]
    extra = {"continue_final_message": True, "thinking_budget": 2, "return_token_ids": True}
    for item, letter in ((client, TOKENIZER.token_to_id("b")), (gguf_client, VOCABULARY.index("b"))):
        request_fields = {"logit_bias": {letter: 100}, "temperature": 0, "max_tokens": 3}
        reply = item.create_completion(
            reasoning_messages, stream=False, logprobs=True, extra_body=extra, **request_fields
        )
        (choice,) = reply.choices
        *_, last = entries = choice.logprobs.content
        assert "".join(entry.token for entry in entries).replace("\n", "").replace(" ", "") == "bb</think>b"
        assert choice.forced_positions == list(range(2, len(entries) - 1))
        prefix_ids = reply.prompt_token_ids + choice.token_ids[:-1]
        repeated = item.sdk.completions.create(model="any", prompt=prefix_ids, logprobs=0, **request_fields).choices[0]
        assert repeated.logprobs.token_logprobs[0] == pytest.approx(last.logprob, abs=1e-2)


def test_gguf_recovers_token_ids_omitted_by_llama_cpp(gguf_client):
    reply = gguf_client.create_completion(
        stream=False, temperature=0, logprobs=True, extra_body=TOKEN_ID_FIELDS, **EURO_SIGN_FORMAT
    )
    (choice,) = reply.choices
    assert [VOCABULARY[choice.token_ids[index]] for index in choice.unscored_positions] == ["<0xE2>", "<0x82>"]
    assert [entry.token for entry in choice.logprobs.content] == [f"token_id:{id}" for id in choice.token_ids]
    ids_only_reply = gguf_client.create_completion(
        stream=False, temperature=0, extra_body=TOKEN_ID_FIELDS, **EURO_SIGN_FORMAT
    )
    assert ids_only_reply.choices[0].token_ids == choice.token_ids


def test_gguf_text_and_id_prompts_give_same_unbiased_logprobs(gguf_client):
    def request_completion(prompt, bias):
        biases = {VOCABULARY.index("<tool_call>"): bias}
        request_fields = {"prompt": prompt, "logit_bias": biases, "temperature": 0, "logprobs": 0, "max_tokens": 2}
        return gguf_client.sdk.completions.create(model="any", **request_fields, extra_body=TOKEN_ID_FIELDS).choices[0]

    by_text = request_completion("ab", 50)
    by_ids = request_completion(by_text.prompt_token_ids, 100)
    assert [VOCABULARY[id] for id in by_text.prompt_token_ids] == ["<s>", "▁", "a", "b"]
    assert by_text.text == by_ids.text == "<tool_call>" * 2
    assert by_text.logprobs.token_logprobs == pytest.approx(by_ids.logprobs.token_logprobs, abs=1e-3)
    assert max(by_text.logprobs.token_logprobs) < -1
