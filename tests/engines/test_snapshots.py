"""Prefix reuse through an agent's session, on tiny models of each kind, when the template rewrites earlier turns."""

from dataclasses import replace

import pytest

from tailrace.backends.raw.plan import build_plan
from tailrace.backends.request import Request
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tests.corpus import parametrize_corpus_files
from tests.http_client import TIDE_TOOL
from tests.tiny_models import make_byte_tokenizer, make_tiny_model, save_tiny_mlx_model, save_tokenizer

pytestmark = pytest.mark.anyio

# Reasoning is rendered only after the last user message, and no token marks the end of a user message.
TEMPLATE = """
{%- set newest = namespace(user=0) %}
{%- for message in messages if message.role == "user" %}{% set newest.user = message %}{% endfor %}
{%- set turn = namespace(current=false) %}
{%- for tool in tools or [] %}{{ tool.function.name }}{% endfor %}
{%- for message in messages %}
  {%- set turn.current = turn.current or message is sameas newest.user %}
  {{- "\n" + message.role + ": " }}
  {%- if message.reasoning_content and turn.current %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
  {{- eos_token if message.role == "assistant" }}
{%- endfor %}
{{- "\nassistant: <think>" if add_generation_prompt }}"""
SYSTEM = Message("system", "Mind the weir. " * 6)
QUESTION = Message("user", "When is high tide at each port on the coast?")
ANSWER = Message("assistant", "At six.", reasoning="That is all of them.")
ONLY_LETTERS = dict.fromkeys(make_byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz").ids, 100)
TOLERANCE_TOKENS = 20  # tokens; a snapshot this close to another is not stored


def make_tool_step(number):
    call = HistoryToolCall(f"call{number}", "tide_table", f'{{"port": "{number}"}}')
    result = Message("tool", "06:10", call_id=call.id)
    return Message("assistant", reasoning=f"Port {number} next.", calls=(call,)), result


class CacheSession:
    """Compares each reply with an uncached run, and counts the common-prefix tokens that were recomputed."""

    def __init__(self, model_directory, engine, cache_bytes=2**30, **options):
        self._cached_model, self._uncached_model = (
            ModelSource(str(model_directory), InProcessRuntime(engine, cache_bytes=size), **options).load()
            for size in (cache_bytes, 0)
        )
        self._prompts = [[]]

    async def count_recomputed_tokens(self, *messages):
        conversation = Conversation(messages, tools=(TIDE_TOOL,))
        job = build_plan(self._cached_model, Request(conversation, {"logit_bias": ONLY_LETTERS}, max_tokens=8)).job
        reply, cached = await run_job(self._cached_model, job)
        assert (reply, 0) == await run_job(self._uncached_model, replace(job, find_boundaries=tuple))
        common_length = max(get_common_prefix_length(earlier, job.input.token_ids) for earlier in self._prompts)
        self._prompts.append(job.input.token_ids)
        return common_length - cached


async def run_job(model, job):
    async with model.engine.generate(job) as stream:
        steps = [step async for step in stream]
    return "".join(step.text for step in steps), sum(step.cached_tokens for step in steps)


def get_common_prefix_length(left, right):
    return next(
        (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right))
    )


@pytest.fixture(params=["transformers", "mlx"])
def engine(request):
    return request.param


@pytest.fixture
def model_directory(tmp_path, engine, kind):
    if engine == "mlx":
        save_tiny_mlx_model(tmp_path, kind)
    else:
        make_tiny_model(kind).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, TEMPLATE)
    return tmp_path


async def assert_agent_session_reuses_prefix(session):
    history = [SYSTEM, QUESTION]
    assert await session.count_recomputed_tokens(*history) == 0
    for number in range(2):
        history += make_tool_step(number)
        assert await session.count_recomputed_tokens(*history) < TOLERANCE_TOKENS
    assert await session.count_recomputed_tokens(*history) < TOLERANCE_TOKENS, "a retry"
    assert await session.count_recomputed_tokens(SYSTEM, Message("user", "Give this a title.")) < TOLERANCE_TOKENS, (
        "another conversation"
    )
    assert (
        await session.count_recomputed_tokens(*history, ANSWER, Message("user", "And tomorrow?")) < TOLERANCE_TOKENS
    ), "reasoning dropped"


@pytest.mark.parametrize("kind", ["attention", "sliding-window", "recurrent"])
@pytest.mark.sweep
async def test_session_reuses_common_prefixes_and_matches_uncached_run(model_directory, engine):
    await assert_agent_session_reuses_prefix(CacheSession(model_directory, engine, dialect="hermes"))


@pytest.mark.parametrize("kind", ["sliding-window"])
@pytest.mark.parametrize(
    "template", parametrize_corpus_files("templates/Qwen-Qwen3.6*") + parametrize_corpus_files("templates/*gemma-4-E*")
)
@pytest.mark.sweep
async def test_session_reuses_prefixes_with_real_template(model_directory, engine, template):
    await assert_agent_session_reuses_prefix(CacheSession(model_directory, engine, chat_template=template))


@pytest.mark.parametrize("kind", ["sliding-window"])
async def test_turn_start_snapshot_survives_eviction_in_tool_loop(model_directory, engine):
    session = CacheSession(model_directory, engine, cache_bytes=900_000, dialect="hermes")
    history = [SYSTEM, QUESTION]
    await session.count_recomputed_tokens(*history)
    for number in range(5):
        history += make_tool_step(number)
        assert await session.count_recomputed_tokens(*history) < TOLERANCE_TOKENS
    assert await session.count_recomputed_tokens(*history, ANSWER, Message("user", "And tomorrow?")) < TOLERANCE_TOKENS
    assert await session.count_recomputed_tokens(*history[:4]) > TOLERANCE_TOKENS, (
        "the first step's snapshot should have been evicted"
    )
