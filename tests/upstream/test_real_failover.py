"""The manual's failover recipe: `tailrace serve`, in front of vLLM's router, in front of two real replicas."""

import re
import time

import openai
import pytest

from tests.cli.serve_process import run_server_process
from tests.upstream.programs import GRANITE, SCRIPTS, UpstreamProcess, find_free_port

pytestmark = pytest.mark.heavy

_SESSIONS = [f"session-{number}" for number in range(40)]
_TOKEN_COUNT_PATTERN = re.compile(r"^(?:vllm:generation|llamacpp:)\S*tokens\w*_total\S* (\S+)", re.MULTILINE)


def read_recipe_flags():
    section = (SCRIPTS.parent / "docs/upstreams.md").read_text().partition("### Failover between two replicas")[2]
    return re.search(r"--retry-max-retries.*", section)[0].split()


def count_tokens(replica):
    return sum(map(float, _TOKEN_COUNT_PATTERN.findall(replica.fetch_path("/metrics")[1])))


def send_greeting(client, session, *, stream=False):
    reply = client.create_completion(stream=stream, max_tokens=2, extra_headers={"X-Session-ID": session})
    assert reply.choices[0].message.content


def find_session(client, replica):
    """Return a session that the router assigns to `replica`, or None."""
    for session in _SESSIONS:
        initial_count = count_tokens(replica)
        send_greeting(client, session)
        if count_tokens(replica) > initial_count:
            return session
    return None


@pytest.mark.parametrize(("engine", "flags"), [("llamacpp", ["--metrics"]), ("vllm", [])], ids=["llamacpp", "vllm"])
def test_requests_succeed_after_a_replica_is_killed(exit_stack, engine, flags):
    killed, surviving = (exit_stack.enter_context(UpstreamProcess(engine, *flags)) for _ in range(2))
    router = exit_stack.enter_context(
        UpstreamProcess("vllm-router", find_free_port(), killed.url, surviving.url, *read_recipe_flags())
    )
    client, _ = exit_stack.enter_context(run_server_process(GRANITE, "--upstream", router.url))
    session = find_session(client, killed)
    assert session

    chunks = client.sdk.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Count from 1 to 500."}],
        stream=True,
        max_tokens=800,
        extra_body={"ignore_eos": True},
        extra_headers={"X-Session-ID": session},
    )
    next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    killed.kill()
    with pytest.raises(openai.APIError, match="upstream"):
        list(chunks)

    for index, each_session in enumerate([session, session, *_SESSIONS[:4]]):
        send_greeting(client, each_session, stream=bool(index % 2))

    killed.start()
    deadline = time.monotonic() + 120
    while not count_tokens(killed):
        assert time.monotonic() < deadline, "the router did not use the restarted replica"
        send_greeting(client, session)
