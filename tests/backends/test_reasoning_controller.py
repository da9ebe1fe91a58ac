"""Generations with several jobs: thinking budgets, and grammars that are deferred until after reasoning."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tailrace
from tailrace.backends.raw.backend import generate
from tailrace.backends.request import Request
from tailrace.engines.protocol import Capabilities, Step
from tailrace.models.model import Model
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate

HELLO = Conversation((Message("user", "Hello"),))
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>{# </think> #}"


def build_byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    return tokenizer


TOKENIZER = build_byte_tokenizer()


class FakeEngine:
    """Plays one list of tokens per job. A float in the list is a delay in seconds."""

    def __init__(self, *scripts, **capabilities):
        self.scripts, self.jobs, self.capabilities = list(scripts), [], Capabilities(**capabilities)

    @asynccontextmanager
    async def generate(self, job):
        self.jobs.append(job)
        yield self.play_script(self.scripts.pop(0))

    async def play_script(self, script):
        for token in script:
            if isinstance(token, float):
                await asyncio.sleep(token)
            else:
                yield Step(token, 1, token_ids=TOKENIZER.encode(token).ids)
        yield Step(end="stop")


def generate_reply(engine, template=TEMPLATE, *, stall_seconds=300, **fields):
    dialect = tailrace.get_dialect("hermes")
    renderer = PromptRenderer(ChatTemplate(template), dialect, TOKENIZER)
    model = Model("toy", engine, renderer, dialect, 1000, stall_seconds=stall_seconds, capabilities=engine.capabilities)

    async def collect_events():
        async with generate(model, Request(HELLO, **fields)) as generation:
            return [event async for events in generation for event in events]

    reply = tailrace.Reply.from_events(asyncio.run(collect_events()))
    return reply.reasoning, reply.content, reply.finish_reason


def test_reopened_reasoning_is_closed_again():
    engine = FakeEngine(["<think>", "Ebb", *" or" * 99], ["<think>", *"more" * 99], ["Flow."])
    assert generate_reply(engine, thinking_budget=2) == ("Ebb", "Flow.", "stop")


def test_endless_reasoning_finishes_with_length():
    engine = FakeEngine(*[["<think>", "Ebb", "Ebb"]] * 9)
    assert (generate_reply(engine, thinking_budget=2), len(engine.jobs)) == (("Ebb", "", "length"), 4)


@pytest.mark.parametrize(
    ("script", "reasoning", "job_count"),
    [
        (["</", "th", "ink", ">", "Flow."], "Ebb", 1),
        (["</", "th", "ing>", "more"], "Ebb</thing>", 2),
        (["", "🌊", "more"], "Ebb🌊", 2),
        (["<"] * 99, "Ebb" + "<" * 17, 2),
    ],
)
def test_budget_does_not_split_end_tag_or_character(script, reasoning, job_count):
    engine = FakeEngine(["<think>", "Ebb", *script], ["Flow."])
    assert (generate_reply(engine, thinking_budget=3), len(engine.jobs)) == ((reasoning, "Flow.", "stop"), job_count)


def test_wait_for_second_job_does_not_trigger_stall_timeout():
    engine = FakeEngine(["<think>", "Ebb", "Ebb"], [0.5, "Flow."])
    assert generate_reply(engine, thinking_budget=2, stall_seconds=0.2) == ("Ebb", "Flow.", "stop")


@pytest.mark.parametrize("gives_token_ids", [True, False])
def test_control_token_sampled_as_plain_text_stays_text(gives_token_ids):
    engine = FakeEngine(["<think>", "<|im", "_start|>", "more"], ["Flow."], gives_token_ids=gives_token_ids)
    generate_reply(engine, thinking_budget=3)
    first, second = engine.jobs
    appended_tokens = [TOKENIZER.id_to_token(id) for id in second.prompt_ids[len(first.prompt_ids) :]]
    assert appended_tokens == ["<think>", *"<|im_start|>", "Ċ", "</think>", "Ċ", "Ċ"]


@pytest.mark.parametrize("start_tag", ["", "<think>\n"])
@pytest.mark.parametrize(
    "script",
    [
        ["Is `</think>` so?", "</think>", "Free prose"],
        ["Is `</think>` so?</th", "ink>Free prose"],
        ["Is `</think>` so?"],
    ],
)
def test_deferred_grammar_is_applied_to_second_job(start_tag, script):
    engine = FakeEngine(script, ["{}"], grammar_waits_for_reasoning=True)
    assert generate_reply(engine, TEMPLATE + start_tag, answer_schema={"type": "object"}) == (
        "Is `</think>` so?",
        "{}",
        "stop",
    )
    assert [bool(job.grammar) for job in engine.jobs] == [False, True]
    assert engine.jobs[1].prompt.endswith("</think>\n\n")


def test_grammar_is_not_deferred_without_reasoning():
    engine = FakeEngine(["{}"], grammar_waits_for_reasoning=True)
    assert generate_reply(engine, TEMPLATE + "<think></think>", answer_schema={"type": "object"}) == ("", "{}", "stop")
    assert engine.jobs[0].grammar


@pytest.mark.parametrize(
    ("script", "content"),
    [
        (["Hi", *"\n" * 20, 60.0], "Hi"),
        (["Hi" + " " * 40 + "\n" * 20, 60.0], "Hi" + " " * 40),
        (["<think>", *"\n" * 40, "</think>", "\n\n", "Hi", "\n", "there"], "Hi"),
    ],
)
def test_newline_run_matches_stop_string(script, content):
    assert generate_reply(FakeEngine(script), stop=("\n",), stall_seconds=5) == ("", content, "stop")
