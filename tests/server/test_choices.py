"""`n` above 1."""

import asyncio
import time
from contextlib import asynccontextmanager, contextmanager
from unittest.mock import patch

import openai
import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.models.model import Defaults
from tailrace.prompts.renderer import PromptRenderer
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.server.limits import ServerLimits
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, make_model, parametrize_stream
from tests.server.harness import run_test_server

LONG_SCRIPT = Script(["ebb "] * 200, delay=0.05)


class InstrumentedEngine(ScriptedEngine):
    def __init__(self):
        super().__init__()
        self.seeds, self.active_count = [], 0

    @asynccontextmanager
    async def generate(self, job):
        self.seeds.append(job.sampling.seed)
        self.active_count += 1
        try:
            async with super().generate(job) as steps:
                yield steps
        finally:
            self.active_count -= 1


@pytest.fixture(scope="module")
def client():
    engine = InstrumentedEngine()
    backend = RawBackend(
        make_model(
            engine,
            context_length=5000,
            capabilities=engine.capabilities,
            defaults=Defaults(calls="live", max_retries=0),
        )
    )
    with serve_in_background(create_app(backend, limits=ServerLimits(max_requests=4))) as url:
        yield Client(f"{url}/v1", engine)


@contextmanager
def keep_choices_running(client, n):
    client.engine.add(*[LONG_SCRIPT] * n)
    with client.sdk.chat.completions.create(model="any", messages=HELLO, stream=True, n=n) as chunks:
        next(chunks)
        yield
    deadline = time.monotonic() + 5
    while client.engine.active_count and time.monotonic() < deadline:
        time.sleep(0.01)


@parametrize_stream
def test_each_choice_has_its_own_parser_seed_and_call_ids(client, stream):
    scripts = [TIDE_CALL, "<think>Ebb", TIDE_CALL]
    client.engine.add(*scripts)
    reply = client.create_completion(stream=stream, n=3, seed=7, tools=[TIDE_TOOL], logprobs=True)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert sorted(client.engine.seeds[-3:]) == [7, 8, 9]
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls or ()}) == 2
    generated_texts = ["".join(entry.token for entry in choice.logprobs.content) for choice in reply.choices]
    assert sorted(generated_texts) == sorted(scripts)
    assert reply.usage.prompt_tokens == len(client.engine.prompts[-1])
    assert reply.usage.completion_tokens == sum(map(len, scripts))


def test_choices_start_in_index_order_if_accepted_in_reverse():
    class ReversedBackend(RawBackend):
        @asynccontextmanager
        async def generate(self, request, observer=None):
            await asyncio.sleep(0.03 * (2 - request.sample_index))
            async with super().generate(request, observer) as generation:
                yield generation

    engine = ScriptedEngine()
    engine.add(*["Hi"] * 3)
    with serve_in_background(create_app(ReversedBackend(make_model(engine)))) as url:
        reply = Client(f"{url}/v1", engine).create_completion(stream=True, n=3)
    assert [choice.message.content for choice in reply.choices] == ["Hi"] * 3


def test_notice_includes_choice_index(client):
    client.engine.add("<think>Ebb", "<think>Flow")
    assert [notice["choice"] for notice in client.create_completion(stream=False, n=2).tailrace["notices"]] == [0, 1]


def test_choices_interleave_under_one_id(client):
    client.engine.add(*[Script(list("abcdefgh"), delay=0.01)] * 2)
    chunks = client.stream_chunks(n=2)
    order = [chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.content]
    assert order not in (sorted(order), sorted(order, reverse=True))
    assert len({chunk.id for chunk in chunks}) == 1


@parametrize_stream
def test_failure_in_one_choice_cancels_all(client, stream):
    client.engine.add(LONG_SCRIPT, Script("Hi", end="error"))
    with pytest.raises(openai.APIError, match="as its script asked"):
        client.create_completion(stream=stream, n=2)
    assert client.engine.active_count == 0


def test_disconnect_cancels_all_choices(client):
    with keep_choices_running(client, 3):
        assert client.engine.active_count == 3
    assert client.engine.active_count == 0


def test_each_choice_uses_one_slot(client):
    with pytest.raises(openai.BadRequestError, match="--max-requests"):
        client.create_completion(stream=False, n=5)
    with keep_choices_running(client, 3):
        with pytest.raises(openai.RateLimitError):
            client.create_completion(stream=False, n=2)
        assert client.run_script("Hi", stream=False).choices[0].message.content == "Hi"


def test_rejected_streaming_request_returns_error_status(client):
    with pytest.raises(openai.BadRequestError, match="too long"):
        client.stream_chunks([{"role": "user", "content": "ebb " * 2000}], n=2)


@pytest.mark.parametrize(
    ("path", "method_name"), [("/v1/chat/completions", "render"), ("/v1/completions", "encode_reply")]
)
def test_choices_share_one_rendering_and_keep_their_seeds(path, method_name):
    engine = ScriptedEngine(*["Ebb"] * 64)
    with (
        run_test_server(engine) as client,
        patch.object(
            PromptRenderer, method_name, autospec=True, side_effect=getattr(PromptRenderer, method_name)
        ) as spy,
        patch.object(engine, "generate", wraps=engine.generate) as generate,
    ):
        assert client.send_request({"messages": HELLO, "prompt": "a", "n": 64, "seed": 5}, path=path)[0] == 200
    assert spy.call_count == 1
    assert sorted(call.args[0].sampling.seed for call in generate.call_args_list) == list(range(5, 69))
