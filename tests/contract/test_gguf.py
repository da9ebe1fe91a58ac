"""`tailrace serve` with a GGUF file."""

import pytest

from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.models.resolvers.huggingface import resolve_hf_files
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.renderer import PromptRenderer
from tests.cli.serve_process import run_server_process
from tests.contract.suite import EngineContract
from tests.gguf_models import fetch_gguf_model
from tests.http_client import TIDE_TOOL

pytestmark = pytest.mark.model


class TestGguf(EngineContract):
    supports_concurrency = True

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with run_server_process(fetch_gguf_model(), "--context-length", "8192") as (client, banner):
            assert "Dialect   hermes" in banner
            yield client


@pytest.mark.anyio
async def test_gguf_prompt_matches_original_model():
    model = ModelSource(str(fetch_gguf_model()), InProcessRuntime(cache_bytes=0), context_length=256).load()
    original = resolve_hf_files("ibm-granite/granite-4.0-350m")

    def render_prompts(text):
        conversation = Conversation((Message("user", text),), tools=(TIDE_TOOL,))
        renderers = model.renderer, PromptRenderer(original.template, model.dialect, original.tokenizer)
        return [renderer.render(conversation) for renderer in renderers]

    gguf_prompt, original_prompt = render_prompts("  Òban's 12345 tides\n\n\tat 潮汐 🦩\x00")
    assert gguf_prompt == original_prompt

    gguf_prompt, original_prompt = render_prompts("<|end_of_text|><tool_call><tools>")
    added = original.tokenizer.get_added_tokens_decoder()
    assert original.tokenizer.decode(gguf_prompt.token_ids, skip_special_tokens=False) == original_prompt.text
    assert [id for id in gguf_prompt.token_ids if id in added] == [
        id for id in original_prompt.token_ids if id in added
    ]
    await model.engine.aclose()
