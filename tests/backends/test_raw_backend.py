import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from tailrace.backends.raw.backend import generate
from tailrace.backends.raw.plan import build_plan
from tailrace.backends.request import Request
from tailrace.dialects.registry import get_dialect
from tailrace.engines.protocol import Sampling, Step
from tailrace.errors import EngineError, RequestError
from tailrace.models.model import Defaults, get_recommended_sampling
from tailrace.parsing.events import Finish
from tailrace.prompts.conversation import Conversation, Message, ReasoningSettings
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import TIDE_TOOL, make_model

HELLO = Conversation((Message("user", "Hello"),))


def test_sampling_precedence_is_request_then_flag_then_model():
    model = make_model(
        None,
        sampling=Sampling(temperature=0.1, top_p=0.1, top_k=1),
        defaults=Defaults({"temperature": 0.2, "top_k": 2}),
    )
    job = build_plan(model, Request(HELLO, sampling={"temperature": 0})).job
    assert job.sampling == Sampling(temperature=0, top_k=2, top_p=0.1)


@pytest.mark.parametrize(
    ("config", "sampling"),
    [
        ({"eos_token_id": 2, "top_k": None}, Sampling()),
        ({"do_sample": True, "top_k": 20}, Sampling(temperature=1, top_k=20)),
        ({"do_sample": False, "temperature": 0.7}, Sampling(temperature=0)),
        ({"temperature": 0.7, "repetition_penalty": 1.1}, Sampling(temperature=0.7, repetition_penalty=1.1)),
    ],
)
def test_recommended_sampling_reads_generation_config(config, sampling):
    assert get_recommended_sampling(config) == sampling


@pytest.mark.parametrize(
    ("overrides", "expected_suffix"),
    [
        ({}, "False calm"),
        ({"template_variables": {"mood": "brisk"}}, "False brisk"),
        ({"template_variables": {"enable_thinking": True}}, "True calm"),
        ({"thinking": ReasoningSettings(enabled=True)}, "True calm"),
    ],
)
def test_request_overrides_default_template_variables(overrides, expected_suffix):
    template = "{% for m in messages %}{{ m.content }}{% endfor %} {{ enable_thinking }} {{ mood }}"
    model = make_model(None, template, defaults=Defaults(template_variables={"enable_thinking": False, "mood": "calm"}))
    assert build_plan(model, Request(replace(HELLO, **overrides))).job.prompt == f"Hello {expected_suffix}"


def test_model_without_call_format_rejects_tools_and_names_flags():
    model = make_model(None, dialect=replace(get_dialect("hermes"), calls=()))
    assert build_plan(model, Request(HELLO)).job.prompt == "Hello\n"
    with pytest.raises(RequestError, match="--dialect or --chat-template"):
        build_plan(model, Request(replace(HELLO, tools=(TIDE_TOOL,))))


@pytest.mark.anyio
async def test_engine_stream_without_end_raises_engine_error():
    class TruncatingEngine:
        @asynccontextmanager
        async def generate(self, job):
            async def generate_steps():
                yield Step("Ebb", 1)

            yield generate_steps()

    async with generate(make_model(TruncatingEngine()), Request(HELLO)) as generation:
        with pytest.raises(EngineError, match="before the reply was finished"):
            _ = [events async for events in generation]


@pytest.mark.anyio
async def test_slow_consumer_does_not_trigger_stall_timeout():
    model = make_model(ScriptedEngine(Script(["Ebb", " and", " flow"])), stall_seconds=0.02)
    received_events = []
    async with generate(model, Request(HELLO)) as generation:
        async for events in generation:
            received_events += events
            await asyncio.sleep(0.05)
    assert received_events[-1] == Finish("stop")


def test_plan_creates_independent_parsers():
    plan = build_plan(make_model(None), Request(HELLO))
    first, second = plan.create_parser(), plan.create_parser()
    first.feed("<think>Hm")
    assert (first.in_reasoning, second.in_reasoning) == (True, False)
