"""A system prompt stays cached on a model with a sliding window, in real llama.cpp."""

import pytest

from tailrace.backends.raw.backend import generate
from tailrace.backends.request import Request
from tailrace.models.config import InProcessRuntime, ModelSource, UpstreamRuntime
from tailrace.prompts.conversation import Conversation, Message
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf
from tests.upstream.programs import UpstreamProcess

pytestmark = pytest.mark.anyio

SYSTEM_TOKENS = 600  # tokens; each letter is one token
USER_TOKENS = 700  # llama.cpp automatically saves a checkpoint 516 tokens before the end


@pytest.fixture
def model_path(tmp_path):
    return write_tiny_gguf(tmp_path / "gemma.gguf", sliding_window=64)


async def measure_cached_tokens(model, system_tokens=SYSTEM_TOKENS, user_tokens=USER_TOKENS):
    cached = []
    for letter in "bcd":
        conversation = Conversation((Message("system", "a" * system_tokens), Message("user", letter * user_tokens)))
        async with generate(
            model, Request(conversation, max_tokens=1, sampling={"logit_bias": {VOCABULARY.index("a"): 100}})
        ) as generation:
            async for _ in generation:
                pass
        cached.append(generation.state.usage.cached_tokens)
    await model.engine.aclose()
    return cached


def assert_system_prompt_cached(first, *later):
    assert first < 10
    assert all(SYSTEM_TOKENS - 10 < cached < SYSTEM_TOKENS + 10 for cached in later), later


async def test_in_process_engine_caches_system_prompt(model_path):
    source = ModelSource(
        str(model_path), InProcessRuntime(device="cpu", cache_bytes=2**24), dialect="hermes", context_length=2048
    )
    assert_system_prompt_cached(*await measure_cached_tokens(source.load()))


@pytest.mark.heavy
async def test_upstream_engine_caches_system_prompt(model_path):
    with UpstreamProcess("llamacpp", "--model", model_path, "--ctx-size", 2048) as upstream:
        assert_system_prompt_cached(
            *await measure_cached_tokens(ModelSource(None, UpstreamRuntime(upstream.url), dialect="hermes").load())
        )
