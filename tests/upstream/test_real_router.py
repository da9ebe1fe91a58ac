"""Two tailrace workers, in front of vLLM's router, in front of two vLLM processes."""

import re

import pytest

from tests.cli.serve_process import run_server_process
from tests.contract.suite import CONTROL, CONTROL_ID, QUESTION, WITH_TOOL, build_request
from tests.http_client import summarize_completion
from tests.upstream import mocks
from tests.upstream.programs import UpstreamProcess, find_free_port

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def engines():
    with UpstreamProcess("vllm") as one, UpstreamProcess("vllm") as other:
        yield one, other


@pytest.fixture(scope="module")
def client(engines):
    with (
        UpstreamProcess("vllm-router", find_free_port(), *(engine.url for engine in engines)) as router,
        run_server_process("--upstream", router.url, "--workers", "2") as (client, _),
    ):
        yield client


def get_prompt_token_counts(engines):
    pattern = re.compile(r"^vllm:prompt_tokens_total\S* (\S+)", re.MULTILINE)
    return [float(pattern.search(engine.fetch_path("/metrics")[1])[1]) for engine in engines]


def find_serving_engine(client, engines, session):
    before = get_prompt_token_counts(engines)
    client.create_completion(
        **build_request("Hello"), stream=False, max_tokens=1, extra_headers={"X-Session-ID": session}
    )
    (index,) = (index for index, count in enumerate(get_prompt_token_counts(engines)) if count > before[index])
    return index


def test_tool_loop_without_session_header_stays_on_one_engine(client):
    first = client.create_completion(QUESTION, stream=False, max_tokens=60, **WITH_TOOL)
    message = first.choices[0].message
    assert summarize_completion(first).calls == [("tide_table", '{"port": "Oban"}')]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"high_tide": "06:10"}'}
    second = client.create_completion([*QUESTION, message.to_dict(), result], stream=True, max_tokens=60, **WITH_TOOL)
    assert "6:10" in summarize_completion(second).content
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_sessions_are_distributed_and_sticky(client, engines):
    sessions = {}
    for number in range(40):
        sessions.setdefault(find_serving_engine(client, engines, f"session-{number}"), f"session-{number}")
        if len(sessions) == len(engines):
            break
    assert len(sessions) == len(engines)
    for index, session in [*sessions.items()] * 3:
        assert find_serving_engine(client, engines, session) == index


def test_router_preserves_control_token(client):
    reply = client.create_completion(**build_request("Hello"), stream=True, max_tokens=2, logit_bias={CONTROL_ID: 100})
    assert summarize_completion(reply).content == CONTROL * 2


def test_router_preserves_cache_salt(client):
    def has_cache_hit(salt):
        fields = {"extra_body": {"cache_salt": salt}, "extra_headers": {"X-Session-ID": "salted"}}
        reply = client.create_completion(QUESTION, stream=False, max_tokens=1, **WITH_TOOL, **fields)
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [has_cache_hit(salt) for salt in ("one", "one", "other")] == [False, True, False]


def test_router_forwards_every_request_field(exit_stack, model_directory):
    mock = exit_stack.enter_context(mocks.Vllm())
    mock.routes["/health"] = {}
    router = exit_stack.enter_context(UpstreamProcess("vllm-router", find_free_port(), mock.url))
    fields = {"top_k": 5, "min_p": 0.5, "seed": 3, "logit_bias": {"5": 2}, "priority": -1, "cache_salt": "a"}
    for url in (mock.url, router.url):
        with run_server_process(model_directory, "--upstream", url) as (client, _):
            mock.add("Hi.")
            assert summarize_completion(client.create_completion(stream=False, extra_body=fields)).content == "Hi."
    direct, routed = (request.body for request in mock.received)
    assert {name: routed.get(name) for name in direct} == direct
