"""The logged prompt and output ids equal the last job's input and output, even with forced tokens."""

from contextlib import asynccontextmanager

import pytest

import tailrace
from tailrace.backends.raw.backend import generate
from tailrace.backends.request import Request
from tailrace.engines.protocol import Capabilities, Logprob, Step
from tailrace.models.model import Model
from tailrace.parsing.tools import ToolChoice
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate
from tests.backends.test_reasoning_controller import HELLO, TEMPLATE, TOKENIZER
from tests.http_client import TIDE_TOOL

pytestmark = pytest.mark.anyio

END_TOKEN = "<|im_end|>"
DEFERRED_GRAMMAR = {"grammar_waits_for_reasoning": True}
JSON_REQUEST_FIELDS = {"answer_schema": {"type": "object"}}
TOOL_CONVERSATION = Conversation((Message("user", "Hello"),), (TIDE_TOOL,))


class FakeEngine:
    """Emits each word of a script as one token, with an id outside the tokenizer's vocabulary."""

    def __init__(self, scripts, capabilities):
        self.capabilities = Capabilities(gives_token_ids=True, gives_logprobs=True, **capabilities)
        self.scripts, self.token_ids_by_word = list(scripts), {}

    @asynccontextmanager
    async def generate(self, job):
        self.context_ids = list(job.input.token_ids)
        yield self.play_script(self.scripts.pop(0))

    async def play_script(self, script):
        for word in [*script, END_TOKEN]:
            id = self.token_ids_by_word.setdefault(word, 1000 + len(self.token_ids_by_word))
            self.context_ids.append(id)
            text, end = ("", "stop") if word == END_TOKEN else (word, None)
            yield Step(text, 1, end, token_ids=[id], logprobs=[Logprob(id, word.encode(), -1.0)])


@pytest.mark.parametrize(
    ("scripts", "capabilities", "fields", "sampled"),
    [
        ([["<think>", "Ebb", " or", " flow"], ["Flow"]], {}, {"thinking_budget": 3}, "<think>Ebb orFlow"),
        ([["Ebb", "</think>", "No"], ["{}"]], DEFERRED_GRAMMAR, JSON_REQUEST_FIELDS, "Ebb</think>{}"),
        ([["Ebb", "</think", ">No"], ["{}"]], DEFERRED_GRAMMAR, JSON_REQUEST_FIELDS, "Ebb</think{}"),
        ([["Ebb"], ["{}"]], DEFERRED_GRAMMAR, JSON_REQUEST_FIELDS, "Ebb{}"),
        (
            [["{}}"]],
            {"notation": None},
            {"conversation": TOOL_CONVERSATION, "tool_choice": ToolChoice("required")},
            "{}}",
        ),
    ],
    ids=["thinking budget", "deferred grammar", "token past end tag", "turn ends in reasoning", "prefilled call"],
)
async def test_token_log_equals_model_context(scripts, capabilities, fields, sampled):
    engine, dialect = FakeEngine(scripts, capabilities), tailrace.get_dialect("hermes")
    renderer = PromptRenderer(ChatTemplate(TEMPLATE), dialect, TOKENIZER)
    model = Model("toy", engine, renderer, dialect, 5000, capabilities=engine.capabilities)
    async with generate(model, Request(**{"conversation": HELLO, **fields}, wants_ids=True, logprobs=0)) as generation:
        async for _ in generation:
            pass
    log = generation.state.token_log
    assert ([*log.prompt_ids, *log.ids], log.has_missing_ids) == (engine.context_ids, False)
    assert [token.token_id for token in log.logprobs] == log.ids
    assert log.forced_indexes == [index for index, id in enumerate(log.ids) if id < 1000] != []
    assert b"".join(token.token_bytes for token in log.logprobs if token.value).decode() == sampled + END_TOKEN
